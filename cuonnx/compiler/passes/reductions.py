"""Rewrites reductions so that only memory bandwidth bounds their speed."""

from __future__ import annotations

from cuonnx.ir import primitives as p
from cuonnx.ir.functions import pad
from cuonnx.ir.scalar.table import REDUCTIONS
from cuonnx.ir.symbolic.expr import ceil_divide, hint, product
from cuonnx.ir.tensor import Tensor

_LONG_ROW = 1 << 17
_LONG_COLUMN = 1 << 10  # Far fewer threads share a row where rows are adjacent in memory.
_FEW_ROWS = 128
_FEW_COLUMNS = 1 << 12
_PARTS = 512
_LANES = 8  # A part begins where a vector load can.


def split(x: Tensor) -> Tensor | None:
    """Splits a reduction of a few long rows, which would leave most SMs idle, into two steps."""
    if not isinstance(x.op, p.Reduce):
        return None
    (source,), function, axes = x.args, x.op.function, x.op.axes
    length = product(source.shape[axis] for axis in axes)
    kept = [axis for axis in range(x.rank) if axis not in axes]
    inner = [axis for axis in kept if axis > axes[0] and x.shape[axis] != 1]
    if inner and len(axes) > 1 and (not isinstance(length, int) or length > _LONG_COLUMN):
        # The pixels of a channels-last image: down all its columns at once, and then across.
        return source.reduce(function, axes[0]).reduce(function, axes[1:])
    long, few = (8 * _LONG_COLUMN, _FEW_COLUMNS) if inner else (_LONG_ROW, _FEW_ROWS)
    # The total of a whole tensor grows with the batch, however small the first call was.
    is_whole = x.size == 1 and not isinstance(source.base.op, p.Reduce)
    may_grow = is_whole and not isinstance(length, int)
    if not may_grow and (hint(length) < long or hint(x.size) > few):
        return None
    outer = [axis for axis in kept if axis not in inner]
    before, after = (product(x.shape[axis] for axis in side) for side in (outer, inner))
    rows = source.permute([*outer, *axes, *inner]).reshaped((before, length, after))
    each = ceil_divide(length, _PARTS * _LANES) * _LANES
    identity = REDUCTIONS[function].identity(x.dtype)
    rows = pad(rows, [0] * 3, (before, each * _PARTS, after), identity)
    parts = rows.reshaped((before, _PARTS, each, after)).reduce(function, 2)
    return parts.reduce(function, 1).reshaped(x.shape)
