"""Keeps images channels-last from one convolution or pool to the next.

Each convolution or pool permutes its result to ONNX's channels-first order. This pass moves that
Permute past the operations that follow, until it meets the inverse Permute of the next convolution
and both cancel.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import TypeVar

from cuonnx.ir import graph
from cuonnx.ir import primitives as p
from cuonnx.ir.extern.conv_pool import Sliding
from cuonnx.ir.symbolic.expr import Dim, Shape
from cuonnx.ir.symbolic.indexing import matching_axes
from cuonnx.ir.tensor import Tensor

_T = TypeVar("_T")


def keep_channels_last(outputs: Sequence[Tensor]) -> list[Tensor]:
    layout = _Layout()
    return graph.rebuild(outputs, lambda old, x: layout.settle(x))


class _Layout:
    """The state of the pass: which tensors are images whose axes are in storage order."""

    def __init__(self) -> None:
        self._images: set[Tensor] = set()

    def settle(self, x: Tensor) -> Tensor:
        """Rewrites `x`, whose operands are settled, so that an image's Permute comes last."""
        if isinstance(x.op, p.Permute):
            return x.args[0].permute(x.op.order)
        if isinstance(x.op, p.Reshape):
            return self._reshaped(x.args[0], x.shape)
        leads = x.args if isinstance(x.op, p.Concat) else x.args[:1]
        if isinstance(x.op, p.Pointwise):
            leads = tuple(arg for arg in x.args if arg.shape == x.shape)
        for lead in leads:
            if (order := self._order(lead)) and (inner := _in_order(x, order)):
                return self._image(inner, order)
        for lead in leads if isinstance(x.op, p.Pointwise | p.Cast | p.Reduce) else ():
            regrouped = isinstance(lead.op, p.Reshape) and self._order(lead.args[0])
            if regrouped and (factors := _common_factors(lead.shape, lead.args[0].shape)):
                return self._on_factors(x, factors)
        return self._noted(x)

    def _order(self, x: Tensor) -> tuple[int, ...]:
        """Returns where each axis of `x` is stored if `x` is a Permute of an image, and else ()."""
        return x.op.order if isinstance(x.op, p.Permute) and x.args[0] in self._images else ()

    def _noted(self, x: Tensor) -> Tensor:
        """Returns `x`, and records it as an image if it is one or is computed from one."""
        inherits = not isinstance(x.op, p.ExternOp) and not self._images.isdisjoint(x.args)
        is_image = inherits or isinstance(x.op, Sliding)
        return self._image(x, range(x.rank)) if is_image else x

    def _image(self, inner: Tensor, order: Sequence[int]) -> Tensor:
        """Records `inner` as an image and permutes it, never merging two Permutes into one."""
        self._images.add(inner)
        if list(order) == sorted(order):
            return inner
        return Tensor(p.Permute(tuple(order)), [inner], _picked(inner.shape, order), inner.dtype)

    def _reshaped(self, source: Tensor, shape: Shape) -> Tensor:
        """Reshapes `source`, storing each group of new axes where its first old axis is stored."""
        x = source.reshaped(shape)
        if not (isinstance(x.op, p.Reshape) and (order := self._order(x.args[0]))):
            return self._noted(x)
        (view,) = x.args
        long = [axis for axis in _inverse(order) if view.shape[axis] != 1]
        groups, moves_data = [], False
        for new, old in matching_axes(shape, view.shape):
            places = [long.index(axis) for axis in range(view.rank)[old] if axis in long]
            if any(b != a + 1 for a, b in pairwise(places)):
                if sum(size != 1 for size in shape[new]) > 1:
                    return x  # No order of the new axes is any good; see _on_factors.
                moves_data = True
            groups.append((min(places, default=0), range(x.rank)[new]))
        stored = [axis for _, axes in sorted(groups, key=lambda group: group[0]) for axis in axes]
        inner = x.permute(stored) if moves_data else view.args[0].reshaped(_picked(shape, stored))
        return self._image(inner, _inverse(stored))

    def _on_factors(self, x: Tensor, factors: Sequence[Shape]) -> Tensor:
        """Computes `x` with each of its axes split into `factors`.

        Exporters write GroupNorm with one axis that spans some channels and all pixels.
        """

        def split(shape: Shape) -> Shape:
            pairs = zip(shape, factors, strict=True)
            return tuple(1 if size == 1 else part for size, parts in pairs for part in parts)

        op, ends = x.op, [*accumulate(map(len, factors), initial=0)]
        if isinstance(op, p.Reduce):
            axes = tuple(n for axis in op.axes for n in range(ends[axis], ends[axis + 1]))
            op = p.Reduce(op.function, axes)
        args = [self._reshaped(arg, split(arg.shape)) for arg in x.args]
        if not any(map(self._order, args)):
            return x
        return self._reshaped(self.settle(Tensor(op, args, split(x.shape), x.dtype)), x.shape)


def _in_order(x: Tensor, order: Sequence[int]) -> Tensor | None:
    """Returns the operation of `x` with each axis `n` moved to `order[n]`, or None if it cannot."""
    op, inverse = x.op, _inverse(order)
    match op:
        case p.Concat(axis):
            op = p.Concat(order[axis])
        case p.Reduce(function, axes):
            op = p.Reduce(function, tuple(sorted(_picked(order, axes))))
        case p.Slice(starts, steps):
            op = p.Slice(_picked(starts, inverse), _picked(steps, inverse))
        case p.Pad(starts):
            op = p.Pad(_picked(starts, inverse))
        case p.Gather(axis) if [index.rank for index in x.args[1:]] == [1]:
            args = [x.args[0].permute(inverse), x.args[1]]
            return Tensor(p.Gather(order[axis]), args, _picked(x.shape, inverse), x.dtype)
        case _ if not isinstance(op, p.Pointwise | p.Cast | p.Bitcast | p.Broadcast):
            return None
    return Tensor(op, [arg.permute(inverse) for arg in x.args], _picked(x.shape, inverse), x.dtype)


def _common_factors(shape: Shape, other: Shape) -> list[Shape] | None:
    """Splits each dimension of `shape` into factors that also make up the dimensions of `other`."""
    pending = [size for size in reversed(other) if size != 1]
    factors = []
    for size in shape:
        parts: list[Dim] = []
        while size != 1:
            if not pending or (size % pending[-1] != 0 and pending[-1] % size != 0):
                return None
            parts.append(part := pending[-1] if size % pending[-1] == 0 else size)
            size, pending[-1] = size // part, pending[-1] // part
            if pending[-1] == 1:
                pending.pop()
        factors.append(tuple(parts) or (1,))
    return factors


def _picked(values: Sequence[_T], places: Sequence[int]) -> tuple[_T, ...]:
    return tuple(values[place] for place in places)


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)
