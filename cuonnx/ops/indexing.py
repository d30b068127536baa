"""Operators that pick elements by position."""

from __future__ import annotations

from cuonnx.errors import InvalidArgument
from cuonnx.ir import ordering
from cuonnx.ir.dtypes import BOOL, INT64
from cuonnx.ir.functions import gather, iota, take, where
from cuonnx.ir.tensor import Tensor, make
from cuonnx.ops.registry import Read, op


@op()
def Gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return take(x, indices, axis)


@op()
def GatherElements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    if indices.rank != x.rank:
        raise InvalidArgument("the data and the indices differ in rank")
    positions = [iota(size, n, x.rank) for n, size in enumerate(indices.shape)]
    positions[x.axis(axis)] = indices
    return gather(x, positions)


@op()
def GatherND(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    depth = int(indices.shape[-1]) if indices.rank > batch_dims else 0
    if not 1 <= depth <= x.rank - batch_dims:
        raise InvalidArgument("the last axis of the indices does not suit the data's rank")
    batches = [iota(indices.shape[n], n, indices.rank - 1) for n in range(batch_dims)]
    picks = [indices.slice(indices.rank - 1, n, 1).squeeze(-1) for n in range(depth)]
    return gather(x, batches + picks)


@op()
def Trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    rows, columns = x.shape[-2:]
    column, diagonal = iota(columns, 1, 2), iota(rows, 0, 2) + (k.reshape(()) if k else 0)
    return where(column >= diagonal if upper else column <= diagonal, x, 0)


@op()
def NonZero(x: Tensor, *, read: Read) -> Tensor:
    found = x.cast(BOOL).reshaped(x.shape or (1,))
    (count,) = read(found.cast(INT64).sum(range(found.rank)))
    return make(ordering.NonZero(), [found], (x.rank, count), INT64)


@op()
def Compress(x: Tensor, condition: Tensor, *, axis: int | None = None, read: Read) -> Tensor:
    positions = NonZero(condition, read=read).squeeze(0)
    return take(x.reshaped((x.size,)), positions, 0) if axis is None else take(x, positions, axis)
