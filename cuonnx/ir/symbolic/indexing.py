"""Index expressions, which map an element of a view to the element of its operand."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from cuonnx.ir import primitives as p
from cuonnx.ir.symbolic.expr import Dim, Shape, Symbol, substitute, symbols, variable
from cuonnx.ir.tensor import Tensor

Index: TypeAlias = tuple[Dim, ...]


def coordinates(shape: Shape, prefix: str = "i") -> Index:
    """Returns one index variable for each axis of `shape`, or 0 where the dimension is 1."""
    return tuple(variable(f"{prefix}{axis}", size) for axis, size in enumerate(shape))


def flatten(index: Index, shape: Shape) -> Dim:
    """Returns the row-major position of `index` in `shape`."""
    position: Dim = 0
    for coordinate, size in zip(index, shape, strict=True):
        position = position * size + coordinate
    return position


def unflatten(position: Dim, shape: Shape) -> Index:
    """Returns the coordinates of a row-major `position` in `shape`."""
    index: list[Dim] = [0] * len(shape)
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    for axis in reversed(axes):
        outer = 0 if axis == axes[0] else position // shape[axis]
        index[axis], position = position - outer * shape[axis], outer
    return tuple(index)


def split_among(axes: Sequence[Symbol], position: Dim) -> dict[Symbol, Dim]:
    """Returns the value of each index variable in `axes` at their row-major `position`."""
    return dict(zip(axes, unflatten(position, extents(axes)), strict=True))


def extents(axes: Sequence[Symbol]) -> Shape:
    return tuple(axis.extent or 1 for axis in axes)


def substituted(index: Index, at: Mapping[Any, Dim]) -> Index:
    return tuple(substitute(coordinate, at) for coordinate in index)


def broadcast_index(index: Index, operand: Tensor) -> Index:
    """Returns the index at which the element at `index` reads a broadcast `operand`."""
    return tuple(0 if size == 1 else i for i, size in zip(index, operand.shape, strict=False))


def source_index(view: Tensor, index: Index) -> Index:
    """Returns the index into the operand of `view` for the view's element at `index`."""
    (source,) = view.args
    match view.op:
        case p.Broadcast():
            return broadcast_index(index, source)
        case p.Permute(order):
            return tuple(index[order.index(axis)] for axis in range(view.rank))
        case p.Slice(starts, steps):
            return tuple(a + i * step for a, i, step in zip(starts, index, steps, strict=True))
        case p.Unfold(axis, stride, dilation):
            position = index[axis] * stride + index[axis + 1] * dilation
            return (*index[:axis], position, *index[axis + 2 :])
    result: Index = ()
    for new, old in matching_axes(view.shape, source.shape):
        result += unflatten(flatten(index[new], view.shape[new]), source.shape[old])
    return result


def base_index(x: Tensor, index: Index) -> Index:
    """Returns the index into `x.base` for the element of `x` at `index`."""
    for view in x.views():
        index = source_index(view, index)
    return index


def repeats(x: Tensor, axis: int, run: Dim | None = None) -> bool:
    """True if the view `x` has one element throughout each `run` along an axis, or all of it."""
    index, size = [*coordinates(x.shape)], x.shape[axis]
    within = variable("within", size if run is None else run)
    index[axis] = within if run is None else variable("run", size // run) * run + within
    return "within" not in symbols(flatten(base_index(x, tuple(index)), x.base.shape))


def matching_axes(first: Shape, second: Shape) -> Iterator[tuple[slice, slice]]:
    """Yields the shortest ranges of axes that hold the same elements on both sides of a reshape."""
    ends: dict[Dim, int] = {}
    count: Dim = 1
    for axis, size in enumerate(second, 1):
        ends[count := count * size] = axis
    start = other = 0
    count = 1
    for axis, size in enumerate(first, 1):
        if ends.get(count := count * size, 0) > other:
            yield slice(start, axis), slice(other, ends[count])
            start, other = axis, ends[count]
    yield slice(start, None), slice(other, None)
