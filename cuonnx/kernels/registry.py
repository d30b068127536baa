"""Finds the kernel family for each step of a Plan. A family registers for the ops that it runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias, TypeVar

from cuonnx.codegen.dedup import KernelCache
from cuonnx.codegen.kernel import Kernel
from cuonnx.compiler.schedule.fusion import Fusion
from cuonnx.compiler.schedule.plan import Plan
from cuonnx.compiler.schedule.steps import ExternStep, NormedGemm, PlanStep, extern_of
from cuonnx.ir.primitives import ExternOp
from cuonnx.ir.tensor import Tensor
from cuonnx.kernels.gemm.normed import NormAndGemm
from cuonnx.kernels.launchable import Launchable
from cuonnx.kernels.sequence import KernelSequence

# The Fusion is an ExternOp with its epilogue. The cache holds the Plan's storage types and Target.
Family: TypeAlias = Callable[[Fusion, KernelCache], Launchable]
Generator: TypeAlias = Callable[[Tensor, KernelCache], list[Kernel]]
_Family = TypeVar("_Family", bound=Family)

_FAMILIES: dict[type, Family] = {}


def implements(*ops: type[ExternOp]) -> Callable[[_Family], _Family]:
    """Registers a Launchable class for some kinds of ExternOp."""

    def register(family: _Family) -> _Family:
        _FAMILIES.update(dict.fromkeys(ops, family))
        return family

    return register


def generates(*ops: type[ExternOp]) -> Callable[[Generator], Family]:
    """Registers a function that gives the kernels of an ExternOp with no epilogue and no tuning."""
    register = implements(*ops)
    return lambda generate: register(lambda x, cache: KernelSequence(*generate(x.root, cache)))


def launchables(plan: Plan, cache: KernelCache) -> dict[Tensor, Launchable]:
    """Gives the implementation of each step of a Plan, by the step's root."""

    def implement(step: PlanStep) -> Launchable:
        if isinstance(step, NormedGemm):
            return NormAndGemm(step.norm, _as_fusion(step.gemm), implement(step.gemm), cache)
        if extern := extern_of(step):
            return _FAMILIES[type(extern.op)](_as_fusion(step), cache)
        return KernelSequence(cache.generate(_as_fusion(step)))

    return {step.root: implement(step) for step in (*plan.setup, *plan.launches)}


def _as_fusion(step: Fusion | ExternStep) -> Fusion:
    if isinstance(step, Fusion):
        return step
    fusion = Fusion(step.root, step.position)
    fusion.prologue = step.prologue
    fusion.stores |= dict.fromkeys(step.siblings, fusion.stores[step.root])
    return fusion
