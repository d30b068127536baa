"""Builds a Plan: the launches of a stage, in order, and the arena slots of their tensors."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from cuonnx.compiler.analysis.index_width import index_limits
from cuonnx.compiler.placement import Joined, owners
from cuonnx.compiler.schedule import memory
from cuonnx.compiler.schedule.fusion import Fusion, stored_operands
from cuonnx.compiler.schedule.grouping import fuse
from cuonnx.ir import graph, origins
from cuonnx.ir import primitives as p
from cuonnx.ir.dtypes import DType
from cuonnx.ir.extern.state import WriteRows, state_beneath
from cuonnx.ir.origins import Label
from cuonnx.ir.symbolic.expr import Dim
from cuonnx.ir.tensor import Tensor


@dataclass(frozen=True, eq=False)
class ExternStep:
    """The launch of an ExternOp that has no fused epilogue."""

    root: Tensor
    position: int
    siblings: Sequence[Tensor] = ()  # results of the same ExternOp, which the launch gives too
    prologue: Fusion | None = None

    @property
    def reads(self) -> list[Tensor]:
        return [y for x in self.writes for y in stored_operands(x, self.prologue)]

    @property
    def writes(self) -> list[Tensor]:
        return [self.root, *self.siblings]

    @property
    def inplace_candidates(self) -> list[Tensor]:
        """The reads that the result may overwrite, of which an ExternOp has none."""
        return []


PlanStep: TypeAlias = Fusion | ExternStep


def tensors_of(launch: PlanStep) -> list[Tensor]:
    """Returns the tensors that a launch computes, operands first."""
    own = [*reversed(launch.members)] if isinstance(launch, Fusion) else launch.writes
    return [*reversed(launch.prologue.members), *own] if launch.prologue else own


def extern_of(launch: PlanStep) -> Tensor | None:
    """Returns the ExternOp's tensor in a launch, or None for a purely generated kernel."""
    return launch.anchor if isinstance(launch, Fusion) else launch.root


def nodes_of(launch: PlanStep) -> list[Label]:
    """Returns the ONNX nodes whose work a launch does, with those of its ExternOp first."""
    tensors, extern = tensors_of(launch), extern_of(launch)
    working = [x for x in tensors if not isinstance(x.op, p.View)]
    return [*dict.fromkeys(origins.leads([extern] if extern else []) + origins.nodes(working))]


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
    everything: list[PlanStep] = [*fusions, *(step for step in externs if step.root not in anchors)]
    everything.sort(key=lambda launch: launch.position)
    setup = [launch for launch in everything if launch.root.is_constant]
    launches = _joined_writes(launch for launch in everything if not launch.root.is_constant)
    written = (y for x in order if isinstance(x.op, WriteRows) for y in (x.args[0].base, x))
    states = {x: key for x in written if (key := state_beneath(x)) is not None}
    inputs = {x.op.key: x for x in order if isinstance(x.op, p.Input) and x not in states}
    kept = list(dict.fromkeys([*inputs.values(), *(x.base for x in filled)]))
    slots = memory.assign_slots(launches, kept, storage, states, owners(order))
    return Plan(inputs, states, outputs, setup, launches, storage, slots)


def _joined_writes(launches: Iterable[PlanStep]) -> list[PlanStep]:
    """Joins steps that write the same rows of different States, as those of keys and values do.

    A write can wait for a later one until something reads its result.
    """
    joined: list[PlanStep] = []
    unread: dict[Hashable, PlanStep] = {}  # by the rows that each writes
    for step in launches:
        reads = set(step.reads) if unread else set()
        unread = {rows: x for rows, x in unread.items() if reads.isdisjoint(x.writes)}
        if isinstance((x := step.root).op, WriteRows):
            rows = x.dtype, x.args[1].shape, x.args[2].base
            if earlier := unread.get(rows):
                joined.remove(earlier)
            unread[rows] = ExternStep(x, step.position, earlier.writes if earlier else ())
            joined.append(unread[rows])
        else:
            joined.append(step)
    return joined
