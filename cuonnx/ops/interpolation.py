"""Reading an image between its pixels: the weights of the neighbours, and GridSample."""

from __future__ import annotations

import itertools
from functools import reduce

from cuonnx.errors import InvalidArgument
from cuonnx.ir.dtypes import FLOAT64, FLOATS, INT64, computed
from cuonnx.ir.expr import Dim
from cuonnx.ir.functions import (
    channels_first,
    channels_last,
    clamp,
    floor,
    gather,
    iota,
    maximum,
    minimum,
    where,
)
from cuonnx.ir.tensor import Tensor, apply, as_tensor
from cuonnx.ops.registry import one_of, op


def linear_weight(distance: Tensor) -> Tensor:
    return maximum(1 - distance, 0)


def cubic_weight(distance: Tensor, a: float = -0.75) -> Tensor:
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    far = ((distance * a - 5 * a) * distance + 8 * a) * distance - 4 * a
    return where(distance >= 2, 0, where(distance <= 1, near, far))


_OFFSETS = {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}


@op()
def GridSample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    one_of("mode", mode := mode.removeprefix("bi"), _OFFSETS)
    one_of("padding_mode", padding_mode, ["zeros", "border", "reflection"])
    image, rank = channels_last(x), x.rank - 2
    if grid.rank != x.rank or grid.shape[-1] != rank or grid.shape[0] != x.shape[0]:
        raise InvalidArgument(f"the grid must hold {rank} coordinates for each point of each image")
    if x.dtype not in FLOATS and mode != "nearest":
        image = image.cast(FLOAT64)
    grid = grid.cast(computed(grid.dtype))

    def neighbours(axis: int, size: Dim) -> list[tuple[Tensor, Tensor, Tensor]]:
        """The index of each along one axis, whether it is in the image, and its weight."""
        unit = grid.slice(rank + 1, rank - 1 - axis, 1) + 1
        at = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
        if mode != "cubic":
            at = _brought_inside(at, size, padding_mode, align_corners)
        base = apply("rint", at) if mode == "nearest" else floor(at)
        weigh = cubic_weight if mode == "cubic" else linear_weight
        found = []
        for offset in _OFFSETS[mode]:
            pixel = _brought_inside(base + offset, size, padding_mode, align_corners)
            inside = (pixel >= 0) & (pixel <= size - 1)
            weight = weigh(abs(at - base - offset))
            found.append((where(inside, pixel, 0).cast(INT64).squeeze(-1), inside, weight))
        return found

    terms = []
    for corner in itertools.product(*map(neighbours, range(rank), x.shape[2:])):
        indices, inside, weights = zip(*corner, strict=True)
        value = gather(image, [iota(x.shape[0], 0, rank + 1), *indices])
        if mode != "nearest":
            value *= reduce(Tensor.__mul__, weights).cast(image.dtype, rounds=False)
        terms.append(where(reduce(Tensor.__and__, inside), value, 0))
    return channels_first(sum(terms[1:], terms[0]).cast(x.dtype))


def _brought_inside(at: Tensor, size: Dim, padding_mode: str, align_corners: int) -> Tensor:
    if padding_mode == "reflection":
        margin = 0 if align_corners else 0.5
        period = maximum(as_tensor(2 * (size - 1 if align_corners else size), at.dtype), 1)
        turn = apply("mod", at + margin, period)
        at = minimum(turn, period - turn) - margin
    return at if padding_mode == "zeros" else clamp(at, 0, size - 1)
