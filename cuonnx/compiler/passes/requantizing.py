"""Spares QuantizeLinear its slow instructions, which would take longer than the GEMM before it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cuonnx.compiler.passes.matching import both_orders, operands_of
from cuonnx.ir import graph
from cuonnx.ir import primitives as p
from cuonnx.ir.dequantized import dequantized
from cuonnx.ir.dtypes import FLOAT32, INT32, DType, limits
from cuonnx.ir.extern.conv_pool import IntegerConv
from cuonnx.ir.extern.quantized import BYTES, IntegerMatMul
from cuonnx.ir.functions import clamp, maximum
from cuonnx.ir.tensor import Tensor, as_tensor

_ROUNDER = 1.5 * 2**23  # Its last bit counts 1, and so does that of its sum with any byte.


class _Quantizing(NamedTuple):
    """`rint(value / scale) + zero`, saturated to `dtype`."""

    value: Tensor
    scale: float
    zero: int
    dtype: DType

    def undone(self) -> Tensor | None:
        """Finds the codes, if the value was dequantised in the same way, with at most a Relu."""
        clipped = [y for y, limit in both_orders(self.value, "max") if limit.scalar == 0]
        value = clipped[0] if clipped else self.value
        is_exact = not isinstance(value.base.op, p.Cast) or value.base.op.source == INT32
        if not (is_exact and (parts := dequantized(value))) or parts.is_float8:
            return None
        if (parts.scale.scalar, parts.zero.scalar, parts.codes.dtype) != self[1:]:
            return None
        return maximum(parts.codes, self.zero) if clipped else parts.codes

    def quickly(self) -> Tensor:
        """Rounds by an addition, which is exact, and multiplies by the scale's reciprocal.

        That may move a value on the border of two steps, as an integer GEMM's exact sums may too.
        """
        least, most = (limit - self.zero for limit in limits(self.dtype))
        steps = clamp(self.value * (1 / self.scale), least, most) + _ROUNDER
        return (steps.bitcast(INT32) + self.zero).cast(self.dtype)


def simplify(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Drops each quantisation that only undoes another, and speeds up those after integer GEMMs."""
    after = set[Tensor]()

    def change(old: Tensor, x: Tensor) -> Tensor:
        follows = not (isinstance(old.op, p.ExternOp) or after.isdisjoint(old.args))
        if follows or isinstance(old.op, IntegerConv | IntegerMatMul):
            after.add(old)
        if not (found := _quantizing(x)):
            return x
        return found.undone() or (found.quickly() if follows else x)

    return graph.rebuild(outputs, change)


def _quantizing(x: Tensor) -> _Quantizing | None:
    """Recognises what `to_integers` makes, with one known scale and zero point."""
    if not (isinstance(x.op, p.Cast) and x.op.source == FLOAT32 and x.dtype in BYTES):
        return None
    try:
        raised, most = operands_of(x.args[0], "min")
        shifted, least = operands_of(raised, "max")
        rounded, zero = operands_of(shifted, "add") or (shifted, as_tensor(0, FLOAT32))
        (steps,) = operands_of(rounded, "rint")
    except ValueError:
        return None
    bottom, top = limits(x.dtype)
    offset = zero.scalar
    is_whole = offset is not None and offset % 1 == 0 and bottom <= offset <= top
    if (least.scalar, most.scalar) != (bottom, top) or not is_whole:
        return None
    pair = operands_of(steps, "div")
    scale = (pair[1].scalar or 0) if pair else 0
    value, scale = (pair[0], scale) if 1e-30 < scale < 1e30 else (steps, 1)
    return _Quantizing(value, scale, int(offset or 0), x.dtype)
