"""Folds a convolution's neighbours into it, and lowers it to a form that a kernel can read."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from cuonnx.compiler.lowered_ops import Depthwise, TiledConv
from cuonnx.compiler.passes.matching import both_orders
from cuonnx.compiler.passes.memoize import memoized, values_of
from cuonnx.compiler.passes.operands import aligned_pixels, aligned_rows, contiguous, strided
from cuonnx.ir import primitives as p
from cuonnx.ir.dtypes import FLOAT64, FLOATS, normal_range
from cuonnx.ir.extern.conv_pool import Conv, IntegerConv, Pool, Window
from cuonnx.ir.functions import pad, unfold
from cuonnx.ir.graph import Uses
from cuonnx.ir.origins import joint
from cuonnx.ir.scalar.table import REDUCTIONS
from cuonnx.ir.symbolic.expr import Dim, hint, nonnegative, product
from cuonnx.ir.tensor import Operand, Tensor, apply, put

_VECTOR_BYTES = 16  # bytes that one instruction loads
_SMALL_GROUP = 4  # channels; up to here the tensor cores would multiply mostly padding
_LARGE_WINDOW = 64  # taps
_LONG_ROW = 512  # of quantised weights; to pad a shorter one would lose much of what they save


def fold(x: Tensor, uses: Uses) -> Tensor | None:
    """Folds preceding zero padding, or a following per-channel scale or shift, into a Conv."""
    if type(x.op) is Conv:
        return _with_padding(x, x.op)
    if x.dtype not in FLOATS:
        return None
    pairs = [*both_orders(x, "add"), *both_orders(x, "mul")]
    pairs += [*both_orders(x, "sub")[:1], *both_orders(x, "div")[:1]]
    for y, other in pairs:
        if not (type(y.op) is Conv and uses[y] == 1 and y.shape == x.shape):
            continue
        image, weights, *bias = y.args
        is_per_channel = other.is_constant and other.size == other.shape[-1]
        if not (is_per_channel and all(z.is_constant for z in (weights, *bias))):
            continue
        assert isinstance(x.op, p.Pointwise)
        function, channels = x.op.function, other.reshaped((other.size,))
        bias = [apply(function, b, channels) for b in bias]
        if function in ("add", "sub"):
            bias = bias or [(channels if function == "add" else -channels).broadcast(y.shape[-1:])]
        elif _can_scale(weights, function, channels, y.op.groups):
            weights = apply(function, weights, channels.unsqueeze(range(1, weights.rank)))
        else:
            continue
        if all(map(_is_in_range, bias)):
            return Tensor(y.op, [image, weights, *bias], y.shape, y.dtype, joint([y, x]))
    return None


def lower(x: Tensor) -> Tensor | None:
    """Lowers a convolution or a pool so that its kernel can load adjacent channels as vectors."""
    if isinstance(x.op, Pool):
        return _lowered_pool(x, x.op)
    if not isinstance(x.op, Conv):
        return None
    windows, groups, (image, weights, *third) = x.op.windows, x.op.groups, x.args
    unit, each = _VECTOR_BYTES // image.dtype.itemsize, int(weights.shape[-1])
    fill, channels = None, x.shape[-1]
    if isinstance(x.op, IntegerConv) and third:
        fill, third = third[0], [third[0].broadcast((unit,))]
    third = [*map(contiguous, third)]
    if groups > 1 and each == 1:  # Each output gets a copy of its input.
        repeated = image.unsqueeze(-1).broadcast((*image.shape, channels // groups))
        image, groups = repeated.reshaped((*image.shape[:-1], channels)), int(channels)
    if groups > 1 and groups * each == channels and min(unit, _SMALL_GROUP) % each == 0:
        args = [aligned_pixels(image), contiguous(weights.permute([*range(1, x.rank), 0])), *third]
        return Tensor(Depthwise(windows), args, x.shape, x.dtype)

    last = windows[-1] if windows else Window(1)
    if groups == 1 and each < unit and last.taps > 1 and last.dilation == 1:
        image, weights = _lines_as_channels(image, weights, last, x.shape[-2], fill or 0)
        windows = (*windows[:-1], Window(1))
    else:
        image = _with_zeros(image, unit, groups)
    weights = _with_zeros(weights, unit)
    weights = weights.reshaped((channels, weights.size // channels))
    if groups == 1:  # TMA is slow on rows that are not whole cache lines.
        is_short = image.dtype.itemsize == 1 and int(weights.shape[1]) < _LONG_ROW
        weights = _with_zeros(weights, (2 if is_short else 8) * unit)
    image, shape = aligned_rows(image), x.shape
    if image.shape[:-1] == shape[:-1] and set(windows) == {Window(1)}:
        rows = image.reshaped((product(shape[:-1]), image.shape[-1]))
        if strided(rows):  # It is a plain GEMM, and needs no coordinates.
            image, windows, shape = rows, (), (rows.shape[0], channels)
    axes = zip(windows, image.shape[1:], shape[1:], strict=False)
    needs_no_fill = fill and all(window.stays_inside(*sizes) for window, *sizes in axes)
    args = [image, contiguous(weights), *([] if needs_no_fill else third)]
    return Tensor(TiledConv(windows, groups), args, shape, x.dtype).reshaped(x.shape)


def _lowered_pool(x: Tensor, op: Pool) -> Tensor:
    (image,), taps = x.args, math.prod(window.taps for window in op.windows)
    if taps <= max(_LARGE_WINDOW, hint(product(x.shape[1:-1]))):
        return Tensor(op, [aligned_pixels(image)], x.shape, x.dtype)
    # A few large windows are better shared among threads, as a reduction's rows are.
    fill = REDUCTIONS[op.function].identity(x.dtype)
    for axis, window in reversed(list(enumerate(op.windows, 1))):
        image = unfold(image, axis, window, x.shape[axis], fill)
    return image.reduce(op.function, range(2, image.rank - 1, 2)).reshaped(x.shape)


def _with_padding(x: Tensor, op: Conv) -> Tensor | None:
    """Returns the convolution `x` with a preceding zero Pad absorbed into its windows, or None."""
    padded = x.args[0]
    if not isinstance(padded.op, p.Pad) or padded.args[1].scalar != 0:
        return None
    image, starts = padded.args[0], padded.op.starts
    axes = zip(starts, image.shape, padded.shape, strict=True)
    sides = [(-start, new + start - old) for start, old, new in axes]
    only_grows = all(nonnegative(before) and nonnegative(after) for before, after in sides)
    if not (only_grows and sides[0] == sides[-1] == (0, 0)):
        return None
    pairs = zip(op.windows, starts[1:], strict=False)
    windows = tuple(window._replace(start=window.start + start) for window, start in pairs)
    origin = joint([padded, x])
    return Tensor(replace(op, windows=windows), [image, *x.args[1:]], x.shape, x.dtype, origin)


@memoized
def _can_scale(weights: Tensor, function: str, factors: Tensor, groups: int) -> bool:
    """True if the weights stay in their type's range when multiplied or divided by `factors`.

    No weight may overflow. At the other end, the largest weight of each output channel and of each
    input channel must stay a normal number, so that those which underflow hardly count beside it.
    """
    outputs, (least, most) = int(weights.shape[0]), normal_range(weights.dtype)
    inputs = int(weights.shape[-1])
    by_tap = np.abs(values_of(weights)).reshape(groups, outputs // groups, -1, inputs)
    before = by_tap.max(2).astype(FLOAT64)
    sizes = np.abs(np.broadcast_to(values_of(factors), outputs)).reshape(groups, -1, 1)
    with np.errstate(all="ignore"):
        after = before * sizes if function == "mul" else before / sizes
    stay_normal = (((after.max(n) >= 4 * least) | (before.max(n) == 0)).all() for n in (1, 2))
    return bool(after.max() <= most and all(stay_normal))


@memoized
def _is_in_range(bias: Tensor) -> bool:
    return bool(np.abs(values_of(bias)).max() <= normal_range(bias.dtype)[1])


def _lines_as_channels(
    image: Tensor, weights: Tensor, window: Window, outputs: Dim, fill: Operand
) -> tuple[Tensor, Tensor]:
    """Treats all the taps along the last spatial axis as the channels of one pixel.

    Three channels would leave most of each vector load empty, but seven pixels of three channels do
    not. The new pixels overlap in a copy of the image that is padded until each is aligned. If a
    copy in which they lie apart is no larger, that spares the GEMM the padding between the taps.
    """
    unit, axis = _VECTOR_BYTES // image.dtype.itemsize, image.rank - 2
    multiple = unit // math.gcd(unit, window.stride)
    width, padded = window.taps * (each := int(image.shape[-1])), each + -each % multiple
    if padded > each and width + -width % unit <= window.stride * padded:
        pixels = unfold(image, axis, window, outputs, fill)
        pixels = _with_zeros(pixels.reshaped((*image.shape[:axis], outputs, width)), unit)
        return contiguous(pixels), weights.reshaped((*weights.shape[:-2], 1, width))
    image, weights = _with_zeros(image, multiple), _with_zeros(weights, multiple)
    length = (outputs + (window.taps - 1) // window.stride) * window.stride
    starts, shape = put((0,) * image.rank, axis, window.start), put(image.shape, axis, length)
    stored = contiguous(pad(image, starts, shape, fill))
    step, width = window.stride * int(shape[-1]), window.taps * int(shape[-1])
    lines = stored.reshaped((*shape[:axis], length * shape[-1]))
    pixels = Tensor(p.Unfold(axis, step, 1), [lines], (*shape[:axis], outputs, width), image.dtype)
    return pixels, weights.reshaped((*weights.shape[:-2], 1, width))


def _with_zeros(x: Tensor, multiple: int, groups: int = 1) -> Tensor:
    """Returns `x` with each group along its last axis zero-padded to a multiple of `multiple`."""
    each = int(x.shape[-1]) // groups
    if each % multiple == 0:
        return x
    grouped, filled = x.reshaped((*x.shape[:-1], groups, each)), each + -each % multiple
    padded = pad(grouped, [0] * grouped.rank, put(grouped.shape, x.rank, filled))
    return padded.reshaped((*x.shape[:-1], groups * filled))
