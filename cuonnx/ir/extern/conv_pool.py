"""Convolution and pooling: the ExternOps that slide a window over channels-last images.

Their first operand and their result are [batch, *space, channel].
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from types import ModuleType
from typing import NamedTuple, Self

import numpy as np

from cuonnx.ir import primitives as p
from cuonnx.ir.dtypes import FLOAT64, INT32, INT64, Array
from cuonnx.ir.scalar.table import REDUCTIONS, SCALARS
from cuonnx.ir.symbolic.expr import Dim, nonnegative


class Window(NamedTuple):
    """Along one axis, output `i` reads the inputs at `start + i * stride + tap * dilation`.

    Positions outside the input are padding. How much follows the input is implied by the number
    of outputs.
    """

    taps: int
    stride: int = 1
    dilation: int = 1
    start: Dim = 0

    def span(self, outputs: Dim = 1) -> Dim:
        """Returns the distance from the first position that is read to just past the last."""
        return (outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    def stays_inside(self, inputs: Dim, outputs: Dim) -> bool:
        """True if the window provably reads no padding."""
        return nonnegative(self.start) and nonnegative(inputs - self.start - self.span(outputs))

    def always_meets_input(self, inputs: Dim, outputs: Dim) -> bool:
        """True if provably no output reads padding alone."""
        last = self.start + (outputs - 1) * self.stride
        reaches = nonnegative(self.start + self.taps - 1) and nonnegative(inputs - 1 - last)
        return reaches and self.dilation == 1


@dataclass(frozen=True)
class Sliding(p.ExternOp):
    """The base of convolutions and pools, with one Window for each spatial axis."""

    is_continuous = True

    windows: tuple[Window, ...]

    def with_sizes(self, change: Callable[[Dim], Dim]) -> Self:
        return replace(self, windows=tuple(w._replace(start=change(w.start)) for w in self.windows))

    def _patches(self, xp: ModuleType, shape: p.Extents, x: Array, fill: float) -> Array:
        """Returns a view of the padded input as [batch, *space, *taps, channel]."""
        space = shape[1:-1]
        spans = (int(w.span(size)) for w, size in zip(self.windows, space, strict=True))
        starts = (0, *(w.start for w in self.windows), 0)
        x = p.Pad(starts).evaluate(xp, (shape[0], *spans, x.shape[-1]), x, xp.asarray(fill))
        steps = list(zip(self.windows, x.strides[1:], strict=False))
        strides = [w.stride * step for w, step in steps] + [w.dilation * step for w, step in steps]
        return xp.lib.stride_tricks.as_strided(
            x,
            (*shape[:-1], *(w.taps for w in self.windows), x.shape[-1]),
            (x.strides[0], *strides, x.strides[-1]),
        )


@dataclass(frozen=True)
class Conv(Sliding):
    """A convolution, with an optional bias as its third operand.

    The weights are [output channel, *taps, input channel of the group].
    """

    groups: int = 1

    def evaluate(self, xp: ModuleType, shape: p.Extents, /, *args: Array) -> Array:
        x, weights, *bias = args
        total = self._convolved(xp, shape, x, weights, 0)
        return total + bias[0] if bias else total

    def _convolved(
        self, xp: ModuleType, shape: p.Extents, x: Array, weights: Array, fill: Array
    ) -> Array:
        patches, taps = self._patches(xp, shape, x, fill), weights.shape[1:-1]
        if self.groups == x.shape[-1] == shape[-1]:
            by_tap = xp.ascontiguousarray(xp.moveaxis(weights[..., 0], 0, -1))
            terms = (patches[..., *tap, :] * by_tap[tap] for tap in np.ndindex(taps))
        else:
            # One matmul for each line of taps, which keeps the unfolded input small.
            lines = np.ndindex(taps[:-1])
            terms = (self._grouped_matmul(patches[..., *at, :, :], weights[:, *at]) for at in lines)
        return reduce(operator.iadd, terms).reshape(shape)

    def _grouped_matmul(self, patches: Array, weights: Array) -> Array:
        inner = math.prod(weights.shape[1:])
        by_group = patches.reshape(*patches.shape[:-1], self.groups, -1)
        a = by_group.transpose(-2, *range(by_group.ndim - 2), -1).reshape(self.groups, -1, inner)
        return (a @ weights.reshape(self.groups, -1, inner).swapaxes(1, 2)).swapaxes(0, 1)


@dataclass(frozen=True)
class IntegerConv(Conv):
    """A convolution of 8-bit integers, each operand signed or unsigned, with an int32 result.

    It has no bias. An optional third operand is the value of the padding.
    """

    def evaluate(self, xp: ModuleType, shape: p.Extents, /, *args: Array) -> Array:
        # BLAS has no integers, but float64 holds every accumulated value exactly.
        x, weights, *fill = (array.astype(FLOAT64) for array in args)
        total = self._convolved(xp, shape, x, weights, fill[0] if fill else 0)
        return total.astype(INT64).astype(INT32)


@dataclass(frozen=True)
class Pool(Sliding):
    """Combines the inputs under each window, by one of the REDUCTIONS. Padding has no effect."""

    function: str

    def evaluate(self, xp: ModuleType, shape: p.Extents, /, *args: Array) -> Array:
        (x,) = args
        patches = self._patches(xp, shape, x, REDUCTIONS[self.function].identity(x.dtype))
        taps = np.ndindex(*(w.taps for w in self.windows))
        combine = partial(SCALARS[self.function].array, xp)
        return reduce(combine, (patches[..., *tap, :] for tap in taps))
