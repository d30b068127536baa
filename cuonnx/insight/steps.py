"""Watches one call, and records each of its steps: a launch, an eager node or a host op."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cuonnx.compiler import lowered_ops
from cuonnx.compiler.partition import Tier
from cuonnx.compiler.passes import packing
from cuonnx.compiler.schedule.plan import Plan
from cuonnx.compiler.schedule.steps import PlanStep, extern_of, nodes_of, tensors_of
from cuonnx.cuda.launch import Code
from cuonnx.insight.costs import Cost, Sizes, cost_of, size_evaluator
from cuonnx.ir import graph, origins
from cuonnx.ir import primitives as p
from cuonnx.ir.extern.custom import CustomKernel
from cuonnx.ir.origins import Label
from cuonnx.ir.program import Segment
from cuonnx.ir.tensor import Tensor
from cuonnx.runtime.dispatch.dispatcher import Dispatcher
from cuonnx.runtime.dispatch.frame import Frame, StageInputs
from cuonnx.runtime.dispatch.program import StageExecutor
from cuonnx.runtime.stages.compiled import CompiledStage
from cuonnx.runtime.stages.eager import EagerStage
from cuonnx.views.parts import typed

_KINDS = {
    lowered_ops.Linear: "gemm",
    lowered_ops.WeightOnlyGemm: "gemm",
    packing.Int8Gemm: "gemm",
    lowered_ops.TiledConv: "convolution",
    lowered_ops.Depthwise: "convolution",
    lowered_ops.NormFactors: "reduction",
    CustomKernel: "custom kernel",
}
_MATMUL = re.compile("MatMul|Gemm|Einsum|Attention")


@dataclass(frozen=True)
class Step:
    """One row of `explain` and `profile`."""

    kind: str
    tier: str  # compiled, cupy, numpy or python
    nodes: Sequence[Label]
    leads: Sequence[Label]  # the nodes that the step's time is attributed to
    reason: str = ""  # why the step is not in the session's best tier
    results: Sequence[str] = ()
    codes: Sequence[Code] = ()
    library: str = ""
    cost: Cost | None = None


class Watcher:
    """An Observer that records steps. A loop's body is recorded once, with an iteration count."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher = dispatcher
        self.steps: dict[object, list[Step]] = {}  # by their stage or host op
        self.turns: Counter[object] = Counter()
        self._host_op: Segment | None = None  # It runs after the stages of its segment.

    def entering(self, segment: Segment, frame: Frame) -> None:
        self._note_host_op()
        self._host_op = segment if segment.host_op else None

    def starting(self, executor: StageExecutor) -> None:
        """Does nothing, because a step is recorded after it has run."""

    def ran(self, executor: StageExecutor, inputs: StageInputs) -> None:
        self.turns[executor] += 1
        if executor not in self.steps:
            sizes = size_evaluator(inputs.sizes)
            if isinstance(executor, CompiledStage):
                self.steps[executor] = [*_launches(executor, sizes)]
            else:
                self.steps[executor] = [*self._nodes(executor, sizes)]
            self.first_ran(executor, inputs)

    def first_ran(self, executor: StageExecutor, inputs: StageInputs) -> None:
        """Lets a subclass inspect a stage just after its first run."""

    def _note_host_op(self) -> None:
        segment = self._host_op
        if segment and isinstance(segment.origin, Label):  # The one that runs regions has no node.
            nodes = [segment.origin]
            reason = segment.fallback if self.dispatcher.backend else ""
            step = Step(nodes[0].op_type, "python", nodes, nodes, reason)
            self.steps.setdefault(segment.host_op, [step])
            self.turns[segment.host_op] += 1

    def _nodes(self, executor: EagerStage, sizes: Sizes) -> Iterator[Step]:
        stage = executor.stage
        order = graph.toposort(stage.outputs, stop=lambda x: x.is_constant)
        last_tensors = {x.origin: x for x in order if not isinstance(x.op, p.Input)}
        default_reason = ""
        if self.dispatcher.backend and stage.tier == Tier.NUMPY and not stage.reasons:
            default_reason = "it computes on shapes, which the host has"
        for origin, x in last_tensors.items():
            if nodes := origins.nodes([x]):
                reason, results = stage.reasons.get(origin, default_reason), [_described(x, sizes)]
                yield Step(nodes[0].op_type, stage.tier.name.lower(), nodes, nodes, reason, results)


def _launches(stage: CompiledStage, sizes: Sizes) -> Iterator[Step]:
    plan = stage.executable.plan
    working = {node for launch in plan.launches for node in nodes_of(launch)}
    launches = stage.latest_instance.launches.bound.values()
    for launch, bound in zip(plan.launches, launches, strict=True):
        extern, tensors = extern_of(launch), tensors_of(launch)
        # A view of an ExternOp's result has the origin of a node that the ExternOp already lists.
        views = [n for n in origins.nodes(_views_read(extern) + tensors) if n not in working]
        nodes = nodes_of(launch)
        yield Step(
            _kind(launch),
            "compiled",
            nodes + views,
            origins.leads([extern]) if extern else nodes,
            results=[_described(x, sizes, plan) for x in launch.writes],
            codes=bound.codes,
            library=bound.library,
            cost=cost_of(launch, plan, sizes),
        )


def _views_read(extern: Tensor | None) -> list[Tensor]:
    return graph.toposort(
        extern.args if extern else (), stop=lambda x: not isinstance(x.op, p.View)
    )


def _kind(launch: PlanStep) -> str:
    if extern := extern_of(launch):
        kind = _KINDS.get(type(extern.op), type(extern.op).__name__.lower())
        # A matmul of bytes runs as a convolution with no windows.
        is_matmul = any(_MATMUL.search(node.op_type) for node in origins.leads([extern]))
        return "gemm" if kind == "convolution" and is_matmul else kind
    reduces = any(isinstance(x.op, p.Reduce) for x in tensors_of(launch))
    return "reduction" if reduces else "elementwise"


def _described(x: Tensor, sizes: Sizes, plan: Plan | None = None) -> str:
    return typed(plan.storage[x] if plan else x.dtype, map(sizes, x.shape))
