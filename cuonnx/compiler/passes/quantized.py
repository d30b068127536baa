"""Runs the matmuls and convolutions of a QDQ model on its bytes, and then scales their results."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from cuonnx.compiler.passes.memoize import memoized, values_of
from cuonnx.compiler.target import Target
from cuonnx.ir import primitives as p
from cuonnx.ir.dequantized import Dequantized, dequantized
from cuonnx.ir.dtypes import FLOAT32, INT32
from cuonnx.ir.extern.conv_pool import Conv, IntegerConv, Pool
from cuonnx.ir.extern.quantized import integer_convolve, integer_matmul
from cuonnx.ir.symbolic.expr import product
from cuonnx.ir.symbolic.indexing import repeats
from cuonnx.ir.tensor import Tensor, make

_MAX_PRODUCTS = (2**31 - 1) // 255**2  # whose sum always fits in an int32
_MIN_FLOAT8_GROUP = 16  # channels


@dataclass(frozen=True)
class Float8Conv(Conv):
    """A convolution of the codes of float8_e4m3fn, with a float32 result and no bias."""


def lower(x: Tensor, target: Target) -> Tensor | None:
    """Moves the dequantisation of the operands of `x` after it, if it commutes with `x`."""
    if type(x.op) not in (Conv, p.MatMul, Pool) or x.is_constant:
        return None
    if not (a := dequantized(x.args[0])):
        return None
    if isinstance(x.op, Pool):
        return _pooled(x, x.op, a)
    b = dequantized(x.args[1]) if x.args[1].is_constant else None
    if not b or a.is_float8 != b.is_float8:
        return None
    # Hopper adds the products of float8 with about 14 bits, which is like TF32 or half precision.
    if a.is_float8 and not (target.has_fp8 and target.is_low_precision(x.dtype)):
        return None
    if isinstance(x.op, Conv):
        return _convolved(x, x.op, a, b)
    return _multiplied(x, a, b) if x.rank == 2 else None


def _pooled(x: Tensor, op: Pool, a: Dequantized) -> Tensor | None:
    """The largest value has the largest code, if the scale is positive."""
    zero, scale = (_along(y, None) for y in a[1:])
    if op.function != "max" or a.is_float8 or not (zero and scale and (scale.scalar or 0) > 0):
        return None
    if not all(
        w.always_meets_input(*sizes)
        for w, *sizes in zip(op.windows, a.codes.shape[1:], x.shape[1:], strict=False)
    ):
        return None
    steps = make(op, [a.codes], x.shape, a.codes.dtype).cast(INT32) - zero
    return (steps.cast(FLOAT32) * scale).cast(x.dtype, rounds=False)


def _convolved(x: Tensor, op: Conv, a: Dequantized, b: Dequantized) -> Tensor | None:
    def convolve(a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
        if a.is_float8:
            return make(Float8Conv(op.windows, op.groups), [a.codes, b.codes], x.shape, FLOAT32)
        kind = IntegerConv(op.windows, op.groups)
        return integer_convolve(a.codes, b.codes, a_zero, b_zero, kind, x.shape)

    is_small = op.groups > 1 and int(b.codes.shape[-1]) < _MIN_FLOAT8_GROUP
    if (a.is_float8 and is_small) or int(product(b.codes.shape[1:])) > _MAX_PRODUCTS:
        return None
    y = _scaled(convolve, a, None, b, 0)
    return y and (y + x.args[2].cast(FLOAT32) if x.args[2:] else y).cast(x.dtype, rounds=False)


def _multiplied(x: Tensor, a: Dequantized, b: Dequantized) -> Tensor | None:
    def multiply(a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
        if a.is_float8:
            return make(Float8Conv(()), [a.codes, b.codes.transposed], x.shape, FLOAT32)
        return integer_matmul(a.codes, b.codes, a_zero, b_zero)

    if not a.is_float8 and int(b.codes.shape[0]) > _MAX_PRODUCTS:
        return None
    y = _scaled(multiply, a, 0, b, 1)
    return y and y.cast(x.dtype, rounds=False)


def _scaled(
    accumulate: Callable[[Tensor | None, Tensor | None], Tensor],
    a: Dequantized,
    row: int | None,
    b: Dequantized,
    column: int,
) -> Tensor | None:
    """Scales what `accumulate` makes of the zero points, unless a scale varies within a sum.

    Those of `a` may vary along its axis `row`, and those of `b` along `column`.
    """
    a_zero, a_scale = (_along(y, row) for y in a[1:])
    b_zero, b_scale = (_along(y, column) for y in b[1:])
    if not (a_zero and a_scale and b_zero and b_scale):
        return None
    zeros = [None if y.is_constant and _is_zero(y) else y for y in (a_zero, b_zero)]
    if a.is_float8 and any(zeros):
        return None
    pairs = zip(zeros, (a.codes, b.codes), strict=True)
    acc = accumulate(*(y and y.cast(codes.dtype) for y, codes in pairs)).cast(FLOAT32)
    b_scale = b_scale.reshaped((b_scale.size,))
    return acc * (a_scale * b_scale) if a_scale.size == 1 else acc * a_scale * b_scale


def _along(x: Tensor, axis: int | None) -> Tensor | None:
    """Cuts a view down to its distinct elements, if they differ along this one axis at most."""
    if x.base.size == 1:
        return x.base.reshaped(())
    for n in range(x.rank):
        if repeats(x, n):
            x = x.slice(n, 0, 1)
        elif n != axis:
            return None
    return x


@memoized
def _is_zero(x: Tensor) -> bool:
    return not values_of(x).any()
