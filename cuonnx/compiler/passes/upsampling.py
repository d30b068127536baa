"""Fuses a nearest-neighbour enlargement into the convolution that reads it.

Where each pixel is repeated twice, adjacent taps read the same value, so their weights can be added
up first. A 3x3 window then becomes four of 2x2 on the small image, which is 4/9 of the work.
"""

from __future__ import annotations

from functools import reduce

from cuonnx.compiler.passes.memoize import memoized, values_of
from cuonnx.ir import primitives as p
from cuonnx.ir.dtypes import normal_range
from cuonnx.ir.extern.conv_pool import Conv, Window
from cuonnx.ir.external_data import largest
from cuonnx.ir.functions import concat
from cuonnx.ir.symbolic.expr import ceil_divide, gcd_of_coefficients
from cuonnx.ir.symbolic.indexing import repeats
from cuonnx.ir.tensor import Tensor

_MIN_CHANNELS = 16


def convolve_first(x: Tensor) -> Tensor | None:
    """Rewrites a convolution of an image whose pixels come in pairs along some axes."""
    if type(x.op) is not Conv or x.op.groups > 1 or not isinstance(x.args[0].op, p.View):
        return None
    (image, weights, *bias), windows, sizes = x.args, [*x.op.windows], [*x.shape[:-1]]
    axes = [n for n, window in enumerate(windows, 1) if _is_paired(image, n, window)]
    is_wide = min(int(weights.shape[0]), int(weights.shape[-1])) >= _MIN_CHANNELS
    if not (axes and is_wide and weights.is_constant and _can_add_up(weights, 2 ** len(axes))):
        return None
    for axis in reversed(axes):  # Each gives a result for both phases, as further channels.
        taps, _, _, start = windows[axis - 1]
        image = image.slice(axis, 0, image.shape[axis] // 2, 2)
        weights = concat([_merged_taps(weights, axis, phase) for phase in (0, 1)], 0)
        windows[axis - 1] = Window(taps // 2 + 1, start=start // 2)
        sizes[axis] = ceil_divide(start % 2 + x.shape[axis], 2)
    bias = [concat([y] * 2 ** len(axes), 0) for y in bias]
    shape = (*sizes, weights.shape[0])
    y = Tensor(Conv(tuple(windows)), [image, weights, *bias], shape, x.dtype)

    phases = {axis: len(sizes) + n for n, axis in enumerate(axes)}
    order = [n for axis in range(len(sizes)) for n in (axis, phases.get(axis)) if n is not None]
    y = y.reshaped((*sizes, *[2] * len(axes), x.shape[-1])).permute([*order, len(order)])
    y = y.reshaped((*(size * (1 + (n in axes)) for n, size in enumerate(sizes)), x.shape[-1]))
    for axis in axes:
        y = y.slice(axis, x.op.windows[axis - 1].start % 2, x.shape[axis])
    return y


def _is_paired(image: Tensor, axis: int, window: Window) -> bool:
    """The taps must be odd. Both phases then have equally many, and none needs a weight of 0."""
    taps, stride, dilation, start = window
    is_plain = taps > 1 and taps % 2 == stride == dilation == 1 and isinstance(start, int)
    return is_plain and gcd_of_coefficients(image.shape[axis]) % 2 == 0 and repeats(image, axis, 2)


def _merged_taps(weights: Tensor, axis: int, phase: int) -> Tensor:
    """Adds up the taps that meet one pixel, if the window begins at a first or second copy."""
    taps = [weights.slice(axis, n, 1) for n in range(int(weights.shape[axis]))]
    groups = (taps[max(n, 0) : n + 2] for n in range(-phase, len(taps), 2))
    return concat([reduce(Tensor.__add__, group) for group in groups], axis)


@memoized
def _can_add_up(weights: Tensor, count: int) -> bool:
    op = weights.base.op
    most = largest(op.array if isinstance(op, p.Constant) else values_of(weights))
    return count * most <= normal_range(weights.dtype)[1]
