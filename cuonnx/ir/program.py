"""Segments: what a walk records, up to the point where the host needs a value."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from cuonnx.ir import graph
from cuonnx.ir import primitives as p
from cuonnx.ir.dtypes import held
from cuonnx.ir.sizes import plain
from cuonnx.ir.tensor import Tensor


@dataclass(frozen=True)
class Segment:
    """Work that is right for every call whose sizes satisfy the guards.

    A Program is a tree of these. A segment that is not `final` hands its first output to the
    host, whose elements become further sizes; the guards of the next segments choose among them.
    """

    guards: tuple[str, ...]
    symbol_count: int
    outputs: tuple[Tensor, ...]
    final: bool
    keys: tuple[int, ...] = ()  # under which later segments find the outputs after the first
    on_host: bool = False  # it needs only sizes and small feeds, so the GPU is not worth asking

    def __str__(self) -> str:
        return "\n".join([*(f"if {guard}" for guard in self.guards), graph.describe(self.outputs)])


def freeze(outputs: Sequence[Tensor], ready: Mapping[Tensor, int]) -> tuple[Tensor, ...]:
    """A copy of a graph with plain sizes, equal tensors merged, and `ready` ones as inputs."""
    new: dict[Tensor, Tensor] = {}
    merged: dict[Hashable, Tensor] = {}

    def copy(x: Tensor, op: p.Primitive, args: Sequence[Tensor]) -> Tensor:
        shape, dtype = tuple(map(plain, x.shape)), held(x.dtype)
        if isinstance(op, p.Reshape | p.Broadcast) and shape == args[0].shape:
            return args[0]
        if isinstance(op, p.Bitcast) and op.source == op.target:
            return args[0]
        key = (op, shape, dtype, *args)
        if key not in merged:
            merged[key] = Tensor(op, args, shape, dtype, x.origin)
        return merged[key]

    def find(x: Tensor) -> Tensor:
        return copy(x, p.Input(ready[x]), []) if x in ready else new[x]

    for x in graph.ordered(outputs, stop=ready.__contains__):
        new[x] = copy(x, x.op.with_sizes(plain), [*map(find, x.args)])
    return tuple(map(find, outputs))
