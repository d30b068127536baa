"""Resize and Upsample, which resample one axis after another.

Coordinates are computed in float32 and in onnxruntime's order of operations, so that a position
half-way between two pixels falls on the same side in both engines.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain

import numpy as np

from cuonnx.errors import InvalidArgument
from cuonnx.ir.dtypes import FLOAT32, FLOAT64, FLOATS, INT64, limits
from cuonnx.ir.functions import clamp, floor, iota, maximum, minimum, take, where
from cuonnx.ir.symbolic.expr import Dim
from cuonnx.ir.symbolic.guards import identical, size_hint
from cuonnx.ir.tensor import Tensor, apply, as_tensor, constant, from_sizes, normal_axes
from cuonnx.ops.interpolation import cubic_weight, linear_weight
from cuonnx.ops.registry import Dims, Ints, Read, one_of, op
from cuonnx.ops.shapes import checked_shape, unstack

_TIE = 1e-6  # A position this near to half-way between two pixels counts as a tie.
_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda at: floor(at) + (at - floor(at) > 0.5 + _TIE).cast(at.dtype),
    "round_prefer_ceil": lambda at: floor(at) + (at - floor(at) >= 0.5 - _TIE).cast(at.dtype),
    "floor": floor,
    "ceil": partial(apply, "ceil"),
}
# Each maps output positions to input positions, given the scale and the old and new lengths.
_TRANSFORMS: dict[str, Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]] = {
    "asymmetric": lambda i, scale, old, new: i / scale,
    "half_pixel": lambda i, scale, old, new: (i + 0.5) / scale - 0.5,
    "half_pixel_symmetric": lambda i, scale, old, new: (
        old / 2 * (1 - new / (scale * old)) + (i + 0.5) / scale - 0.5
    ),
    "pytorch_half_pixel": lambda i, scale, old, new: where(new > 1, (i + 0.5) / scale - 0.5, 0),
    "tf_half_pixel_for_nn": lambda i, scale, old, new: (i + 0.5) / scale,
    "align_corners": lambda i, scale, old, new: i * (old - 1) / maximum(new - 1, 1),
}
# With a whole factor, these settings repeat each pixel that many times.
_REPEATING = {("nearest", name, "floor") for name in ("asymmetric", "tf_half_pixel_for_nn")} | {
    ("nearest", name, f"round_prefer_{side}")
    for name in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
    for side in ("floor", "ceil")
}
_MAX_FACTOR = 16
_CROP = "tf_crop_and_resize"
_MAX_UNROLLED = 4  # More taps than this are summed by a reduction.


@op(since=11)
def Resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Dims = (),
    *,
    antialias: int = 0,
    axes: Ints = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    read: Read,
) -> Tensor:
    transform = coordinate_transformation_mode
    one_of("coordinate_transformation_mode", transform, [*_TRANSFORMS, _CROP])
    one_of("mode", mode, ["nearest", "linear", "cubic"])
    if mode == "nearest" and nearest_mode:
        one_of("nearest_mode", nearest_mode, _ROUNDINGS)
    normal_axes(axes, x.rank)
    axes = [x.axis(axis) for axis in axes or range(x.rank)]
    old = [x.shape[axis] for axis in axes]
    changes = _changes(old, scales, sizes, keep_aspect_ratio_policy, read)

    exact = x.dtype in FLOATS or mode == "nearest"
    y = x if exact else x.cast(FLOAT64)
    real = FLOAT64 if x.dtype == FLOAT64 else FLOAT32
    outside, factors = [], {}
    is_stretched = bool(sizes) and keep_aspect_ratio_policy == "stretch"
    for n, (axis, size, (length, scale)) in enumerate(zip(axes, old, changes, strict=True)):
        if (mode, transform, nearest_mode) in _REPEATING and scale:
            factors[axis] = _factor(size, length, None if is_stretched else scale)
        if factors.get(axis):
            continue
        if transform == _CROP:
            at = _cropped(roi, n, len(axes), size, length).cast(real)
            outside.append(_along((at < 0) | (at > size - 1), axis, x.rank))
        elif scale:
            lengths = as_tensor(size, real), as_tensor(length, real)
            at = _TRANSFORMS[transform](iota(length).cast(real), scale.cast(real), *lengths)
        else:
            continue
        if mode == "nearest":
            y = take(y, _index(_nearest(at, nearest_mode, scale), size), axis)
            continue
        weight_of = linear_weight if mode == "linear" else partial(cubic_weight, a=cubic_coeff_a)
        reach = 1 if mode == "linear" else 2
        shrink = minimum(scale, 1).cast(real) if antialias and scale else as_tensor(1, real)
        reach = int(read(apply("ceil", reach / shrink).cast(INT64))[0])
        positions = floor(at).unsqueeze(1) + (iota(2 * reach) + (1 - reach)).cast(real)
        weights = weight_of(abs(positions - at.unsqueeze(1)) * shrink)
        if exclude_outside:
            weights = where((positions < 0) | (positions > size - 1), 0, weights)
        if exclude_outside or antialias:
            weights /= weights.sum(1)
        y = _blend(y, axis, _index(positions, size), weights.cast(y.dtype, rounds=False))
    y = _repeated(y, factors)
    for mask in outside:
        y = where(mask, extrapolation_value, y)
    return y if exact else clamp(apply("rint", y), *limits(x.dtype)).cast(x.dtype)


@op(since=9, name="Upsample")
@op(since=10, name="Resize")
def _early_resize(x: Tensor, scales: Tensor, *, mode: str = "nearest", read: Read) -> Tensor:
    """Implements Resize of opset 10 and Upsample of opset 9.

    Their nearest mode rounds a coordinate down when it enlarges, and up when it shrinks.
    """
    resize = partial(Resize, coordinate_transformation_mode="asymmetric", mode=mode, read=read)
    if mode != "nearest":
        return resize(x, scales=scales)
    x = resize(x, scales=minimum(scales, 1), nearest_mode="ceil")
    return resize(x, scales=maximum(scales, 1), nearest_mode="floor")


@op(since=7)
def Upsample(x: Tensor, *, scales: Sequence[float], mode: str = "nearest", read: Read) -> Tensor:
    return _early_resize(x, constant(np.array(scales, FLOAT32)), mode=mode, read=read)


def _changes(
    old: Dims, scales: Tensor | None, sizes: Dims, policy: str, read: Read
) -> list[tuple[Dim, Tensor | None]]:
    """Returns the new length and the scale of each axis. The scale is None where it is 1."""
    one_of("keep_aspect_ratio_policy", policy, ["stretch", "not_larger", "not_smaller"])
    scales = scales.reshaped((scales.size,)) if scales and scales.size != 0 else None
    if bool(scales) == bool(sizes) or (scales.shape if scales else (len(sizes),)) != (len(old),):
        raise InvalidArgument(f"it needs either {len(old)} scales or {len(old)} sizes")
    before = from_sizes(old, (len(old),)).cast(FLOAT32)
    new: Dims
    if scales is None:
        new, scales = checked_shape(sizes), from_sizes(sizes, (len(old),)).cast(FLOAT32) / before
        if policy == "stretch":
            kept = [a == b for a, b in zip(old, new, strict=True)]
        else:
            common = scales.min(0) if policy == "not_larger" else scales.max(0)
            scales = common.broadcast([len(old)])
            new, kept = read(floor(before * scales + 0.5).cast(INT64)), [False] * len(old)
    else:
        if not all(read(scales > 0)):
            raise InvalidArgument("a scale is not positive")
        kept = [*map(bool, read(scales.equals(1)))]
        exact = _scaled(old, read(scales)) if scales.is_constant else None
        new = exact or read((before * scales).cast(INT64))
    return [
        (a, None) if same else (b, take(scales, constant(np.array(n)), 0))
        for n, (a, b, same) in enumerate(zip(old, new, kept, strict=True))
    ]


def _scaled(old: Dims, scales: Sequence[float]) -> Dims | None:
    """Returns the new lengths as expressions of the old, or None if float32 might round them."""
    ratios = [float(scale).as_integer_ratio() for scale in scales]
    if any(denominator > 64 for _, denominator in ratios):
        return None
    return [size * n // d for size, (n, d) in zip(old, ratios, strict=True)]


def _factor(old: Dim, new: Dim, scale: Tensor | None) -> int:
    """Returns the whole number by which an axis is known to grow, or else 0."""
    factor = size_hint(new) // max(size_hint(old), 1)
    is_exact = identical([new], [old * factor]) and (scale is None or scale.scalar == factor)
    return factor if is_exact and factor <= _MAX_FACTOR else 0


def _repeated(x: Tensor, factors: Mapping[int, int]) -> Tensor:
    """Repeats each element along some axes. As a view, a convolution can see through that."""
    if not any(factors.values()):
        return x
    pairs = [(size, factors.get(axis) or 1) for axis, size in enumerate(x.shape)]
    spread = x.reshaped(tuple(n for size, _ in pairs for n in (size, 1)))
    return spread.broadcast(chain(*pairs)).reshaped(tuple(size * n for size, n in pairs))


def _cropped(roi: Tensor | None, n: int, count: int, size: Dim, length: Dim) -> Tensor:
    """Returns the input positions of tf_crop_and_resize along the `n`th of `count` resized axes."""
    roi = roi or constant(np.repeat(np.arange(2, dtype=FLOAT32), count))  # the whole input
    if roi.shape != (2 * count,):
        raise InvalidArgument(f"{_CROP} needs a roi of {2 * count} values")
    first, last = (roi.slice(0, at, 1).cast(FLOAT32) for at in (n, count + n))
    span, steps = as_tensor(size - 1, FLOAT32), as_tensor(length - 1, FLOAT32)
    spread = first * span + iota(length).cast(FLOAT32) * (last - first) * span / steps
    return where(steps > 0, spread, (first + last) * 0.5 * span)


def _blend(x: Tensor, axis: int, positions: Tensor, weights: Tensor) -> Tensor:
    """Interpolates `x` along one axis, given `positions` and `weights` of shape [output, tap]."""
    if int(positions.shape[1]) > _MAX_UNROLLED:
        terms = take(x, positions, axis) * _along(weights, axis, x.rank + 1)
        return terms.sum(axis + 1).squeeze(axis + 1)
    pairs = zip(unstack(positions, 1), unstack(weights, 1), strict=True)
    first, *others = (take(x, at, axis) * _along(weight, axis, x.rank) for at, weight in pairs)
    return sum(others, first)


def _nearest(at: Tensor, nearest_mode: str, scale: Tensor | None) -> Tensor:
    """Rounds positions. To onnxruntime, an empty `nearest_mode` means the rule of opset 10."""
    if nearest_mode:
        return _ROUNDINGS[nearest_mode](at)
    return where(scale < 1, apply("ceil", at), floor(at)) if scale else floor(at)


def _index(position: Tensor, size: Dim) -> Tensor:
    return clamp(position.cast(INT64), 0, size - 1)


def _along(x: Tensor, axis: int, rank: int) -> Tensor:
    """Appends axes of length 1, so that `x` broadcasts from `axis` on in a tensor of `rank`."""
    return x.reshaped((*x.shape, *[1] * (rank - axis - x.rank)))
