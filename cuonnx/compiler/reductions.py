"""Splits a reduction whose few long rows would leave most of the GPU idle."""

from __future__ import annotations

from cuonnx.ir import primitives as p
from cuonnx.ir.expr import content, hint, product
from cuonnx.ir.functions import concat
from cuonnx.ir.scalars import REDUCTIONS
from cuonnx.ir.tensor import Tensor, full

_LONG_ROW = 1 << 17
_FEW_ROWS = 128
_PARTS = 512


def split(x: Tensor) -> Tensor | None:
    if not isinstance(x.op, p.Reduce):
        return None
    (source,), function, axes = x.args, x.op.function, x.op.axes
    length = product(source.shape[axis] for axis in axes)
    if hint(length) < _LONG_ROW or hint(x.size) > _FEW_ROWS:
        return None
    kept = [axis for axis in range(x.rank) if axis not in axes]
    rows = source.permute([*kept, *axes]).reshaped((x.size, length))
    each = length // _PARTS
    if content(length) % _PARTS:
        each += 1  # so that the padding is never empty
        identity = REDUCTIONS[function].identity(x.dtype)
        rows = concat([rows, full((x.size, each * _PARTS - length), identity, x.dtype)], 1)
    parts = rows.reshaped((x.size, _PARTS, each)).reduce(function, 2)
    return parts.reduce(function, 1).reshaped(x.shape)
