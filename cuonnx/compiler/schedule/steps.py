"""The kinds of step that a Plan has, besides the Fusion, and what each of them computes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from cuonnx.compiler.schedule.fusion import Fusion, stored_operands
from cuonnx.ir import origins
from cuonnx.ir import primitives as p
from cuonnx.ir.origins import Label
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


@dataclass(frozen=True, eq=False)
class NormedGemm:
    """A norm, and the GEMM that reads it next. For a single row they take one kernel."""

    norm: Fusion
    gemm: Fusion | ExternStep

    @property
    def root(self) -> Tensor:
        return self.gemm.root

    @property
    def reads(self) -> list[Tensor]:
        return [*self.norm.reads, *(x for x in self.gemm.reads if x is not self.norm.root)]

    @property
    def writes(self) -> list[Tensor]:
        return [*self.gemm.writes, *self.norm.writes]

    @property
    def inplace_candidates(self) -> list[Tensor]:
        return []


PlanStep: TypeAlias = Fusion | ExternStep | NormedGemm


def tensors_of(launch: PlanStep) -> list[Tensor]:
    """Returns the tensors that a launch computes, operands first."""
    if isinstance(launch, NormedGemm):
        return tensors_of(launch.norm) + tensors_of(launch.gemm)
    own = [*reversed(launch.members)] if isinstance(launch, Fusion) else launch.writes
    return [*reversed(launch.prologue.members), *own] if launch.prologue else own


def extern_of(launch: PlanStep) -> Tensor | None:
    """Returns the ExternOp's tensor in a launch, or None for a purely generated kernel."""
    if isinstance(launch, NormedGemm):
        return extern_of(launch.gemm)
    return launch.anchor if isinstance(launch, Fusion) else launch.root


def nodes_of(launch: PlanStep) -> list[Label]:
    """Returns the ONNX nodes whose work a launch does, with those of its ExternOp first."""
    tensors, extern = tensors_of(launch), extern_of(launch)
    working = [x for x in tensors if not isinstance(x.op, p.View)]
    return [*dict.fromkeys(origins.leads([extern] if extern else []) + origins.nodes(working))]
