"""Keeps images channels-last from one convolution or pool to the next.

Each of those permutes its result to the order that ONNX has. This pass moves such a Permute past
the work that follows, until it meets the opposite one of the next convolution and both vanish.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import TypeVar

from cuonnx.ir import graph
from cuonnx.ir import primitives as p
from cuonnx.ir.indexing import matching_axes
from cuonnx.ir.sliding import Sliding
from cuonnx.ir.tensor import Tensor

_T = TypeVar("_T")


def keep_channels_last(outputs: Sequence[Tensor]) -> list[Tensor]:
    images: set[Tensor] = set()  # those whose axes are in the order in which they are best stored

    def change(old: Tensor, x: Tensor) -> Tensor:
        if isinstance(x.op, p.Permute):
            return x.args[0].permute(x.op.order)
        for arg in x.args if isinstance(x.op, p.Map | p.Concat) else x.args[:1]:
            spans = arg.shape == x.shape or not isinstance(x.op, p.Map)
            if isinstance(arg.op, p.Permute) and arg.args[0] in images and spans:
                x = _permuted_last(x, arg.op.order)
                break
        inner = x.args[0] if isinstance(x.op, p.Permute) else x
        inherits = not isinstance(inner.op, p.Call) and not images.isdisjoint(inner.args)
        if inherits or isinstance(inner.op, Sliding):
            images.add(inner)
        return x

    return graph.rebuild(outputs, change)


def _permuted_last(x: Tensor, order: Sequence[int]) -> Tensor:
    """`x`, worked out with each axis `n` at `order[n]`, and only then permuted."""
    inverse = _inverse(order)

    def moved(values: Sequence[_T]) -> tuple[_T, ...]:
        return tuple(values[axis] for axis in inverse)

    op = x.op
    match op:
        case p.Reshape():
            return _reshaped_first(x, order)
        case p.Concat(axis):
            op = p.Concat(order[axis])
        case p.Reduce(function, axes):
            op = p.Reduce(function, tuple(sorted(order[axis] for axis in axes)))
        case p.Slice(starts, steps):
            op = p.Slice(moved(starts), moved(steps))
        case p.Pad(starts):
            op = p.Pad(moved(starts))
        case p.Gather(axis) if [index.rank for index in x.args[1:]] == [1]:
            source = x.args[0].permute(inverse)
            picked = Tensor(p.Gather(order[axis]), [source, x.args[1]], moved(x.shape), x.dtype)
            return picked.permute(order)
        case _ if not isinstance(op, p.Map | p.Cast | p.Broadcast):
            return x
    args = [arg.permute(inverse) for arg in x.args]
    return Tensor(op, args, moved(x.shape), x.dtype).permute(order)


def _reshaped_first(x: Tensor, order: Sequence[int]) -> Tensor:
    """The same for a Reshape, if the axes that it merges are neighbours where they are stored."""
    (view,) = x.args
    long = [axis for axis in _inverse(order) if view.shape[axis] != 1]
    runs = []
    for new, old in matching_axes(x.shape, view.shape):
        places = [long.index(axis) for axis in range(view.rank)[old] if axis in long]
        if any(b != a + 1 for a, b in pairwise(places)):
            return x
        runs.append((places[:1], range(x.rank)[new]))
    stored = [axis for _, axes in sorted(runs, key=lambda run: run[0]) for axis in axes]
    return view.args[0].reshaped(tuple(x.shape[axis] for axis in stored)).permute(_inverse(stored))


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)
