"""Turns the group and instance norms of channels-last images into a factor and a shift per channel.

As plain reductions they would read an image three times, and their groups would keep it from
staying channels-last.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cuonnx.compiler.lowered_ops import NormFactors
from cuonnx.compiler.passes.matching import both_orders, operands_of
from cuonnx.ir import graph
from cuonnx.ir import primitives as p
from cuonnx.ir.dtypes import FLOAT32, computed
from cuonnx.ir.extern.conv_pool import Sliding
from cuonnx.ir.functions import channels_last
from cuonnx.ir.origins import joint
from cuonnx.ir.symbolic.expr import Shape, product
from cuonnx.ir.tensor import Tensor, apply, full


class _Norm(NamedTuple):
    """`standardised(image) * scale + shift`. The last two are float32, and one for each channel."""

    image: Tensor
    op: NormFactors
    scale: Tensor
    shift: Tensor
    replaced: tuple[Tensor, ...]

    def computed_as(self, shape: Shape) -> Tensor:
        image = self.image
        batch, channels, *pixels = image.shape
        rows = channels_last(image).reshaped((batch, product(pixels), channels))
        args, height = [rows, self.scale, self.shift], self.op.rows(batch)
        both = Tensor(self.op, args, (height, channels), FLOAT32, joint(self.replaced))
        factor, shift = (
            both.slice(0, first, batch).reshaped((batch, channels, *[1] * len(pixels)))
            for first in (0, batch)
        )
        return (
            (image.cast(FLOAT32) * factor + shift).cast(image.dtype, rounds=False).reshaped(shape)
        )

    def followed_by(self, x: Tensor, function: str, values: Tensor) -> _Norm:
        scale = self.scale * values if function == "mul" else self.scale
        shift = apply(function, self.shift, values)
        return self._replace(scale=scale, shift=shift, replaced=(*self.replaced, x))

    def per_channel(self, y: Tensor, like: Tensor) -> Tensor | None:
        """Gives a constant operand of `like` for each channel, if it depends on nothing else."""
        channels, count = int(self.image.shape[1]), like.shape[1] if like.rank > 1 else 0
        is_by_channel = y.size == 1 or y.shape == (1, count, *[1] * (like.rank - 2))
        is_aligned = like.shape[:1] == self.image.shape[:1] and count in (channels, self.op.groups)
        if not (y.is_constant and is_by_channel and is_aligned):
            return None
        column = y.cast(FLOAT32).reshaped((y.size, 1))
        return column.broadcast((count, channels // count)).reshaped((channels,))


def lower(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Replaces each norm of an image, and the constant scales and shifts that follow it."""
    order = graph.toposort(outputs)
    uses, images = graph.count_uses(order, outputs), _images(order)
    norms: dict[Tensor, _Norm] = {}  # by the tensors that they replace, which have one reader
    new: dict[Tensor, Tensor] = {}

    def change(old: Tensor, x: Tensor) -> Tensor:
        norm = None
        if (found := _standardised(old)) and found[0] in images:
            ones = full(found[0].shape[1:2], 1, FLOAT32)
            norm = _Norm(new[found[0]], found[1], ones, ones - 1, (old,))
        elif isinstance(old.op, p.Reshape):
            norm = norms.get(old.args[0])
        for function in ("mul", "add"):
            for y, other in both_orders(old, function):
                inner = norms.get(y) if y.shape == old.shape else None
                if inner and (values := inner.per_channel(new[other], old)):
                    norm = inner.followed_by(old, function, values)
        if norm and uses[old] == 1:
            norms[old] = norm
        new[old] = norm.computed_as(old.shape) if norm else x
        return new[old]

    return graph.rebuild(outputs, change) if images else [*outputs]


def _images(order: Sequence[Tensor]) -> set[Tensor]:
    """Finds the tensors whose axis 1 is a convolution's or a pool's channels, and so lies last.

    A LayerNorm of tokens has the form of an instance norm, but its rows are adjacent already.
    """
    axes: dict[Tensor, int] = {}  # of the channels
    for x in order:
        source = next((arg for arg in x.args if arg in axes), None)
        if isinstance(x.op, Sliding):
            axes[x] = x.rank - 1
        elif source is None or isinstance(x.op, p.ExternOp):
            continue
        elif isinstance(x.op, p.Permute):
            axes[x] = x.op.order.index(axes[source])
        elif not isinstance(x.op, p.Reshape):
            axes |= {x: axes[source]} if x.rank == source.rank else {}
        elif x.shape[: (end := axes[source] + 1)] == source.shape[:end]:
            axes[x] = axes[source]
        elif x.shape[(start := axes[source] - source.rank) :] == source.shape[start:]:
            axes[x] = x.rank + start
    return {x for x, axis in axes.items() if axis == 1}


def _standardised(x: Tensor) -> tuple[Tensor, NormFactors] | None:
    """Finds the image of whose groups `x` is `(groups - mean) * (1 / sqrt(variance + epsilon))`."""
    try:
        centred, inverse = operands_of(x, "mul")
        groups, mean = operands_of(centred, "sub")
        one, root = operands_of(inverse, "div")
        (widened,) = operands_of(root, "sqrt")
        variance, epsilon = operands_of(widened, "add")
        (total, count), (squares, same) = operands_of(mean, "div"), operands_of(variance, "div")
    except ValueError:
        return None
    over_pixels = p.Reduce("add", tuple(n for n in range(2, x.rank) if x.shape[n] != 1))
    if not (total.op == squares.op == over_pixels and total.args == (groups,)):
        return None
    if operands_of(squares.args[0], "mul") != (centred, centred) or one.scalar != 1:
        return None
    if epsilon.scalar is None or not all(_is_count(n, x.shape[2:]) for n in (count, same)):
        return None
    image = groups.args[0] if isinstance(groups.op, p.Reshape) else groups
    if image.rank < 3 or image.shape[0] != x.shape[0] or computed(x.dtype) != FLOAT32:
        return None
    channels, number = image.shape[1], x.shape[1]
    if not (isinstance(channels, int) and isinstance(number, int) and channels % number == 0):
        return None
    return image, NormFactors(number, float(epsilon.scalar))


def _is_count(x: Tensor, shape: Shape) -> bool:
    """True if the scalar `x` is the number of elements in `shape`."""
    while isinstance(x.op, p.View) or (isinstance(x.op, p.Cast) and not x.op.rounds):
        x = x.args[0]
    return x.op == p.Sizes((product(shape),)) or x.scalar == product(shape)
