"""Folds a convolution's neighbours into it, and brings it to a form that a kernel can read."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from cuonnx.compiler.calls import Depthwise
from cuonnx.compiler.matching import either_way
from cuonnx.compiler.operands import aligned_rows, contiguous
from cuonnx.ir import primitives as p
from cuonnx.ir.dtypes import FLOAT16
from cuonnx.ir.evaluator import Constants
from cuonnx.ir.expr import Dim, content, nonnegative, product
from cuonnx.ir.functions import pad, unfold
from cuonnx.ir.graph import Uses
from cuonnx.ir.sliding import Conv, Sliding, Window
from cuonnx.ir.tensor import Tensor, apply, put

_UNIT = 16  # bytes that one instruction loads
_HALF_RANGE = 2.0**8  # a factor further from 1 than this could take float16 weights out of range


def fold(x: Tensor, uses: Uses) -> Tensor | None:
    """Move zero padding before a convolution, or a scale or shift of each channel after it, in."""
    if isinstance(x.op, Conv):
        return _with_padding(x, x.op)
    pairs = [
        *either_way(x, "add"),
        *either_way(x, "mul"),
        *either_way(x, "sub")[:1],
        *either_way(x, "div")[:1],
    ]
    for y, other in pairs:
        if not (isinstance(y.op, Conv) and uses[y] == 1 and y.shape == x.shape):
            continue
        image, weights, *bias = y.args
        if not (all(z.static for z in (other, weights, *bias)) and other.size == other.shape[-1]):
            continue
        assert isinstance(x.op, p.Map)
        function, channels = x.op.function, other.reshaped((other.size,))
        bias = [apply(function, b, channels) for b in bias]
        if function in ("add", "sub"):
            bias = bias or [(channels if function == "add" else -channels).broadcast(y.shape[-1:])]
        elif _is_tame(channels):
            weights = apply(function, weights, channels.unsqueeze(range(1, weights.rank)))
        else:
            continue
        return Tensor(y.op, [image, weights, *bias], y.shape, y.dtype, y.origin)
    return None


def lower(x: Tensor) -> Tensor | None:
    """A Call whose kernel finds channels side by side, in runs that it can load at once."""
    if not isinstance(x.op, Sliding):
        return None
    if not isinstance(x.op, Conv):
        return Tensor(x.op, [_in_runs(x.args[0])], x.shape, x.dtype)
    op, (image, weights, *bias) = x.op, x.args
    bias = [*map(contiguous, bias)]
    if op.groups > 1 and weights.shape[-1] == 1:
        repeats = (*image.shape, x.shape[-1] // op.groups)
        image = (
            image.unsqueeze(-1)
            .broadcast(repeats)
            .reshaped(put(image.shape, x.rank - 1, x.shape[-1]))
        )
        by_tap = weights.squeeze(-1).permute([*range(1, x.rank - 1), 0])
        args = [_in_runs(image), contiguous(by_tap), *bias]
        return Tensor(Depthwise(op.windows), args, x.shape, x.dtype)

    if int(weights.shape[-1]) * x.dtype.itemsize < _UNIT and op.windows[-1].taps > 1:
        op, image, weights = _last_taps_as_channels(op, image, weights, x.shape[-2])
    image, weights = _whole_units(image, op.groups), _whole_units(weights, 1)
    shape = x.shape
    if image.shape[:-1] == shape[:-1] and set(op.windows) == {Window(1)}:
        # It is a matrix product, and needs no coordinates.
        op, shape = replace(op, windows=()), (product(shape[:-1]), shape[-1])
        image, weights = (
            y.reshaped((product(y.shape[:-1]), y.shape[-1])) for y in (image, weights)
        )
    args = [aligned_rows(image), contiguous(weights), *bias]
    return Tensor(op, args, shape, x.dtype).reshaped(x.shape)


def _with_padding(x: Tensor, op: Conv) -> Tensor | None:
    padded = x.args[0]
    if not isinstance(padded.op, p.Pad) or padded.args[1].scalar != 0:
        return None
    image, starts = padded.args[0], padded.op.starts
    after = [
        new + start - old for new, start, old in zip(padded.shape, starts, image.shape, strict=True)
    ]
    amounts = [*after, *(-start for start in starts)]
    if (starts[0], starts[-1], after[0], after[-1]) != (0,) * 4 or not all(
        map(nonnegative, amounts)
    ):
        return None
    pairs = zip(op.windows, starts[1:], strict=False)
    windows = tuple(window._replace(start=window.start + start) for window, start in pairs)
    return Tensor(replace(op, windows=windows), [image, *x.args[1:]], x.shape, x.dtype)


def _is_tame(factors: Tensor) -> bool:
    """Whether weights can take these factors, or their inverses, and lose nothing."""
    with np.errstate(all="ignore"):
        sizes = np.abs(Constants(np).values([factors])[factors])
    most = _HALF_RANGE if factors.dtype == FLOAT16 else _HALF_RANGE**8
    return bool(((sizes <= most) & (sizes >= 1 / most)).all())


def _in_runs(image: Tensor) -> Tensor:
    return aligned_rows(image, math.gcd(_UNIT, content(image.shape[-1]) * image.dtype.itemsize))


def _last_taps_as_channels(
    op: Conv, image: Tensor, weights: Tensor, outputs: Dim
) -> tuple[Conv, Tensor, Tensor]:
    """Three channels would leave most of each load empty, but seven pixels of them do not."""
    axis, channels = image.rank - 2, weights.shape[-1]
    lines = unfold(image, axis, op.windows[-1], outputs)
    lines = lines.reshaped((*lines.shape[:-1], op.groups, channels))
    lines = lines.permute([*range(axis + 1), axis + 2, axis + 1, axis + 3])
    image = lines.reshaped((*lines.shape[: axis + 1], product(lines.shape[axis + 1 :])))
    weights = weights.reshaped((*weights.shape[:-2], 1, weights.shape[-2] * channels))
    return replace(op, windows=(*op.windows[:-1], Window(1))), image, weights


def _whole_units(x: Tensor, groups: int) -> Tensor:
    """`x` with zeros after the channels of each group."""
    channels, unit = int(x.shape[-1]) // groups, _UNIT // x.dtype.itemsize
    if channels % unit == 0:
        return x
    grouped = x.reshaped((*x.shape[:-1], groups, channels))
    padded = pad(
        grouped, [0] * grouped.rank, put(grouped.shape, x.rank, channels + -channels % unit)
    )
    return padded.reshaped((*x.shape[:-1], groups * padded.shape[-1]))
