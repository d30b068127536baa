"""Tensors that lie in some columns of a wider buffer, so that joining them moves no data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cuonnx.ir.primitives import ExternOp, Pointwise
from cuonnx.ir.symbolic.expr import Dim
from cuonnx.ir.symbolic.indexing import Index, flatten
from cuonnx.ir.tensor import Tensor


class Place(NamedTuple):
    """The columns from `offset` on, in rows of `pitch` elements."""

    buffer: int  # a number that tells it from others
    offset: int
    pitch: int


@dataclass(frozen=True)
class Placed(Pointwise):
    """A copy that is stored in its place."""

    place: Place


@dataclass(frozen=True)
class Joined(ExternOp):
    """Its operands, which are Placed side by side. It needs no launch."""

    is_continuous = True

    place: Place


def place_of(x: Tensor) -> Place | None:
    return x.op.place if isinstance(x.op, Placed | Joined) else None


def address_of(x: Tensor, index: Index) -> Dim:
    """Gives the position of an element of the stored tensor `x` in its buffer."""
    if place := place_of(x):
        return place.offset + flatten(index, (*x.shape[:-1], place.pitch))
    return flatten(index, x.shape)


def owners(order: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    """Maps each tensor that shares a buffer to the Joined that fills all of that."""
    places = {x: place for x in order if (place := place_of(x))}
    whole = {place.buffer: x for x, place in places.items() if x.shape[-1] == place.pitch}
    return {x: whole[place.buffer] for x, place in places.items()}
