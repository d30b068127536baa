"""Recognises a tensor that DequantizeLinear has made from bytes, and finds its parts."""

from __future__ import annotations

from typing import NamedTuple

from cuonnx.ir import primitives as p
from cuonnx.ir.dtypes import FLOAT32, HALVES, INT32
from cuonnx.ir.extern.quantized import BYTES, IntegerSteps, PackedWeights
from cuonnx.ir.tensor import Tensor, as_tensor

_FLOATS = HALVES | {FLOAT32}


class Dequantized(NamedTuple):
    """`(codes - zero) * scale`. All three are views that have the shape of the result."""

    codes: Tensor
    zero: Tensor  # in int32, or for the codes of float8_e4m3fn in float32
    scale: Tensor  # in float32

    @property
    def is_float8(self) -> bool:
        return self.zero.dtype == FLOAT32


def dequantized(x: Tensor) -> Dequantized | None:
    """Returns the parts of `x`, which may have been rearranged and cast to half precision."""
    product = x.base
    while isinstance(product.op, p.Cast) and {product.op.source, product.dtype} <= _FLOATS:
        product = product.args[0]
    is_scaled = product.op == p.Pointwise("mul")  # A scale of 1 leaves no trace.
    steps, scale = product.args if is_scaled else (product, as_tensor(1, FLOAT32))
    if product.dtype != FLOAT32 or steps.shape != product.shape:
        return None
    if steps.op == p.Cast(INT32, FLOAT32, rounds=True):
        (steps,) = steps.args
        steps = steps.args[0] if isinstance(steps.op, IntegerSteps) else steps
    is_shifted = steps.op == p.Pointwise("sub")
    wide, zero = steps.args if is_shifted else (steps, as_tensor(0, steps.dtype))
    is_integer = isinstance(wide.op, p.Cast) and wide.op.source in BYTES and wide.dtype == INT32
    if not (is_integer or wide.op == p.Pointwise("from_float8")) or wide.shape != product.shape:
        return None
    (codes,) = wide.args
    codes = codes.args[0] if isinstance(codes.op, PackedWeights) else codes
    return Dequantized(*(x.with_base(y.broadcast(product.shape)) for y in (codes, zero, scale)))
