"""The Calls whose elements depend on the order of others."""

from __future__ import annotations

from dataclasses import dataclass
from types import ModuleType

from cuonnx.ir.dtypes import Array
from cuonnx.ir.primitives import Call, Extents, check_range


@dataclass(frozen=True)
class CumSum(Call):
    axis: int

    def evaluate(self, xp: ModuleType, shape: Extents, /, *args: Array) -> Array:
        return args[0].cumsum(self.axis)


@dataclass(frozen=True)
class NonZero(Call):
    """The coordinates of the true elements, one row for each axis."""

    def evaluate(self, xp: ModuleType, shape: Extents, /, *args: Array) -> Array:
        return xp.stack(xp.nonzero(args[0]))


@dataclass(frozen=True)
class Scatter(Call):
    """A vector of zeros, with the first operand's elements at the positions in the second."""

    def evaluate(self, xp: ModuleType, shape: Extents, /, *args: Array) -> Array:
        values, positions = args
        check_range(positions, 0, shape[0])
        result = xp.zeros(shape, values.dtype)
        result[positions] = values
        return result
