"""The scatter operators, which write elements by index."""

from __future__ import annotations

from cuonnx.errors import InvalidArgument, InvalidGraph
from cuonnx.ir.dtypes import FLOAT64, FLOATS, INT64, INTEGERS
from cuonnx.ir.extern.arranging import flat_positions, scatter
from cuonnx.ir.extern.state import is_state, write_rows
from cuonnx.ir.functions import clamp, gather, iota, where
from cuonnx.ir.symbolic.expr import product
from cuonnx.ir.symbolic.guards import is_one
from cuonnx.ir.tensor import Tensor, apply, full, put
from cuonnx.ops.registry import one_of, op
from cuonnx.ops.shapes import unstack

_REDUCTIONS = ("none", "add", "mul", "max", "min", "mean")


@op(since=9, name="Scatter")
@op(since=11)
def ScatterElements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    if indices.rank != x.rank or indices.shape != updates.shape:
        raise InvalidArgument("the indices need the rank of the data and the shape of the updates")
    # Where one index serves whole rows, as a graph network's does, those are scattered together.
    own, axis, depth = indices.compact(indices.shape).shape, x.axis(axis), x.rank
    while (
        depth > axis + 1
        and is_one(own[depth - 1])
        and indices.shape[depth - 1] == x.shape[depth - 1]
    ):
        depth -= 1
    coordinates = [iota(size, n, depth) for n, size in enumerate(indices.shape[:depth])]
    coordinates[axis] = indices.compact(own).reshaped(own[:depth]).broadcast(indices.shape[:depth])
    return _write(x, depth, flat_positions(x.shape[:depth], coordinates), updates, reduction)


@op(since=11)
def ScatterND(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    if indices.rank == 0 or (depth := int(indices.shape[-1])) > x.rank:
        raise InvalidArgument("the last axis of the indices does not suit the data's rank")
    if updates.shape != (expected := indices.shape[:-1] + x.shape[depth:]):
        raise InvalidArgument(f"the updates must have the shape {list(expected)}")
    picks = unstack(indices, indices.rank - 1)
    places = flat_positions(x.shape[:depth], picks) if depth else full(indices.shape[:-1], 0, INT64)
    return _write(x, depth, places, updates, reduction)


@op(since=24, updates={0: 0})
def TensorScatter(
    cache: Tensor,
    update: Tensor,
    write_indices: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    one_of("mode", mode, ["linear", "circular"])
    axis = cache.axis(axis)
    if axis == 0 or update.rank != cache.rank:
        raise InvalidArgument("it needs tensors of one rank, and an axis other than the batch")
    room, length = cache.shape[axis], update.shape[axis]
    if put(update.shape, axis, room) != cache.shape or length > room:
        raise InvalidArgument("the update does not fit in the cache")
    starts = write_indices or full(cache.shape[:1], 0, INT64)
    if starts.shape != cache.shape[:1] or starts.dtype not in INTEGERS:
        raise InvalidArgument("it needs one integer write index for each sample")
    if 0 in update.shape:
        return cache
    if is_state(cache) and mode == "linear" and update.dtype == cache.dtype:
        # The kernel skips a start that is out of range. This index makes the call fail on it.
        starts = starts.cast(INT64)
        checked = flat_positions((room - length + 1,), [where(starts < 0, room, starts)])
        return write_rows(cache, update, where(checked.equals(starts), starts, -1), axis)
    starts = starts.cast(INT64).unsqueeze(range(1, axis + 1))
    *before, places = (iota(cache.shape[n], n, axis + 1) for n in range(axis + 1))
    if mode == "circular":
        offsets = apply("mod", places - starts, room)
    else:
        offsets = places - flat_positions((room - length + 1,), [where(starts < 0, room, starts)])
    written = ((offsets >= 0) & (offsets < length)).unsqueeze(range(axis + 1, cache.rank))
    return where(written, gather(update, [*before, clamp(offsets, 0, length - 1)]), cache)


def _write(x: Tensor, depth: int, places: Tensor, updates: Tensor, reduction: str) -> Tensor:
    """Scatters `updates` into `x` at `places`, the flat indices into its first `depth` axes."""
    if (reduction := reduction or "none") not in _REDUCTIONS:
        raise InvalidGraph(
            f"reduction must be one of {', '.join(_REDUCTIONS)}, not {reduction!r}; "
            "onnxruntime would overwrite the elements instead of reducing them"
        )
    count, width = places.size, product(x.shape[depth:])
    rows = x.reshaped((product(x.shape[:depth]), width))
    operands = rows, places.reshaped((count,)), updates.reshaped((count, width))
    y = _mean(*operands) if reduction == "mean" else scatter(*operands, reduction)
    return y.reshaped(x.shape)


def _mean(x: Tensor, places: Tensor, updates: Tensor) -> Tensor:
    if x.dtype != updates.dtype or x.dtype not in FLOATS | INTEGERS:
        raise InvalidArgument("a mean needs numbers of one type")
    accumulator = FLOAT64 if x.dtype in FLOATS else x.dtype if x.dtype.itemsize == 8 else INT64
    totals = scatter(x.cast(accumulator), places, updates.cast(accumulator), "add")
    own, others = (full((y.shape[0], 1), 1, accumulator) for y in (x, updates))
    counts = scatter(own, places, others, "add")
    if accumulator in INTEGERS:  # Division alone would round towards zero, and not down.
        totals -= apply("mod", totals, counts)
    return (totals / counts).cast(x.dtype)
