"""Builds a Plan: the launches of a stage, in order, and the arena slots of their tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cuonnx.compiler.analysis.index_width import index_limits
from cuonnx.compiler.placement import Joined, owners
from cuonnx.compiler.schedule import memory
from cuonnx.compiler.schedule.fusion import Fusion
from cuonnx.compiler.schedule.grouping import fuse
from cuonnx.compiler.schedule.joining import joined_norms, joined_writes
from cuonnx.compiler.schedule.steps import ExternStep, PlanStep, extern_of, nodes_of
from cuonnx.ir import graph
from cuonnx.ir import primitives as p
from cuonnx.ir.dtypes import DType
from cuonnx.ir.extern.state import WriteRows, state_beneath
from cuonnx.ir.symbolic.expr import Dim
from cuonnx.ir.tensor import Tensor


@dataclass(frozen=True)
class Plan:
    """The compiled schedule of a stage, valid for all shapes that satisfy the segment's guards."""

    inputs: Mapping[str | int, Tensor]  # those that are copied into the arena
    states: Mapping[Tensor, str | int]  # what lies in the memory of a feed, with that feed's key
    outputs: Sequence[Tensor]  # each is empty, or the whole of its base
    setup: Sequence[PlanStep]  # run once, to prepare weights
    launches: Sequence[PlanStep]  # run in every call
    storage: Mapping[Tensor, DType]
    slots: Sequence[Sequence[Tensor]]

    @property
    def indexed(self) -> set[Dim]:
        """The sizes that the kernels' index type must be able to hold."""
        return index_limits(self.storage)

    def __str__(self) -> str:
        lines = []
        for launch in self.launches:
            kind = extern.op if (extern := extern_of(launch)) else "Kernel"
            lines.append(f"{kind} -> {launch.writes}  # {', '.join(nodes_of(launch))}")
        return "\n".join(lines)


def make_plan(outputs: Sequence[Tensor]) -> Plan:
    """Fuses a lowered graph into launches, orders them, and assigns their tensors to slots."""
    filled = [x for x in outputs if x.size != 0]
    order = graph.toposort(filled)
    storage = memory.storage_types(order, filled)
    fusions, prologues = fuse(order, filled, storage)
    anchors = {fusion.anchor for fusion in fusions}
    launched = ((n, x) for n, x in enumerate(order) if not isinstance(x.op, Joined))
    externs = [
        ExternStep(x, n, (), prologues.get(x)) for n, x in launched if isinstance(x.op, p.ExternOp)
    ]
    everything: list[Fusion | ExternStep] = [*fusions]
    everything += (step for step in externs if step.root not in anchors)
    everything.sort(key=lambda launch: launch.position)
    setup = [launch for launch in everything if launch.root.is_constant]
    launches = joined_norms(joined_writes(x for x in everything if not x.root.is_constant))
    written = (y for x in order if isinstance(x.op, WriteRows) for y in (x.args[0].base, x))
    states = {x: key for x in written if (key := state_beneath(x)) is not None}
    inputs = {x.op.key: x for x in order if isinstance(x.op, p.Input) and x not in states}
    kept = list(dict.fromkeys([*inputs.values(), *(x.base for x in filled)]))
    slots = memory.assign_slots(launches, kept, storage, states, owners(order))
    return Plan(inputs, states, outputs, setup, launches, storage, slots)
