"""The values besides tensors that flow along a graph's edges, and the host ops that use them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Protocol, TypeAlias

from cuonnx.ir.dtypes import Array, DType
from cuonnx.ir.tensor import Tensor

ValueKey: TypeAlias = str | int  # a feed's name, or the number of a result within a call


@dataclass(frozen=True)
class Stored:
    """A sequence or a map that exists only at run time, so that its contents need no guards."""

    key: ValueKey


class Map(dict[Any, Any]):
    """A map that was fed. It keeps its declared types, which its Python numbers do not show."""

    def __init__(
        self, items: Iterable[tuple[Any, Any]], key_dtype: DType, value_dtype: DType
    ) -> None:
        super().__init__(items)
        self.key_dtype, self.value_dtype = key_dtype, value_dtype


# An optional is its element, or None. A list is a sequence whose tensors the trace knows.
Lazy: TypeAlias = Tensor | Stored | list[Tensor] | None
TensorType: TypeAlias = tuple[DType, tuple[int, ...]]  # the element type and the shape
Value: TypeAlias = Any  # a Lazy at run time: an array, a dict, a list of either, or None


class HostContext(Protocol):
    """The services that a HostOp may use.

    The arrays that a HostOp is given may be on the host or on the GPU, and it must not modify them.
    """

    @property
    def xp(self) -> ModuleType: ...

    def to_host(self, array: Array) -> Array:
        """Returns `array` on the host, waiting for the GPU unless it is there already."""

    def to_device(self, array: Array) -> Array: ...

    def run(self, body: Hashable, values: Sequence[Value]) -> list[Value]:
        """Runs a subgraph as a Program of its own, and returns its outputs."""

    def may_unroll(self) -> bool:
        """True if the last `run` was a few compiled launches, so that the host took longer."""

    def infer(self, body: Hashable, values: Sequence[Value], first: int) -> list[TensorType]:
        """Returns the types of a subgraph's outputs from number `first` on, without running it."""


# Python that runs at a graph break, on a HostContext and some values. Results may have any shape.
HostOp: TypeAlias = Callable[..., Sequence[Value]]


def holds_maps(value: Value) -> bool:
    """True for a map, and for a sequence of at least one map."""
    return isinstance(value[0] if isinstance(value, list) and value else value, dict)


def tensors_in(values: Sequence[Lazy]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, list):
            yield from value
        elif isinstance(value, Tensor):
            yield value
