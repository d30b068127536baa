"""Makes a traced segment ready to run: splits it into stages, and gives each to its tier."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from cuonnx.compiler import partition
from cuonnx.compiler.partition import Stage, Tier
from cuonnx.compiler.passes.autocast import Precision, autocast
from cuonnx.compiler.passes.determinism import make_deterministic
from cuonnx.compiler.passes.float8 import quantize_gemms
from cuonnx.compiler.passes.renumber import renumber
from cuonnx.errors import Fail
from cuonnx.ir.evaluator import Constants
from cuonnx.ir.program import Segment
from cuonnx.ir.tensor import Tensor
from cuonnx.runtime.blueprint import Blueprint, Compilation, PartBlueprint
from cuonnx.runtime.dispatch.program import Part, Specialization, StageExecutor
from cuonnx.runtime.pool import ContextPool
from cuonnx.runtime.stages.compiled import CompiledStage
from cuonnx.runtime.stages.eager import EagerStage

_log = logging.getLogger("cuonnx")


@dataclass(frozen=True)
class Settings:
    """The session's options, as far as the runtime depends on them."""

    compiles: bool = True
    captures: bool = True
    deterministic: bool = False
    falls_back_to_cpu: bool = True
    seed: int | None = None  # for random operators that have none
    precision: Precision | None = None


class Specializer:
    """Turns segments into Specializations. It holds the constants of the CuPy and NumPy tiers."""

    def __init__(self, pool: ContextPool, settings: Settings) -> None:
        self._pool, self._settings, self.best = pool, settings, Tier.NUMPY
        self._backend = pool.first.backend if pool.first else None
        if self._backend:
            self.best = Tier.COMPILED if settings.compiles else Tier.CUPY
        self._constants: dict[Tier, Constants] = {}

    @property
    def identity(self) -> list[object]:
        """All that its results depend on besides the model."""
        precision = (p := self._settings.precision) and (p.dtype.name, sorted(p.exempt), p.float8)
        return [self._backend and self._backend.target, self._settings.deterministic, precision]

    def reset(self) -> None:
        self._constants = {}

    def split(self, segment: Segment, *, is_late: bool) -> Blueprint:
        """Gives a Blueprint that is not compiled yet. A late segment gets only its own sizes."""

        def part(work: Mapping[int, Tensor], best: Tier) -> PartBlueprint:
            outputs, symbols = [*work.values()], None
            if is_late:
                outputs, symbols = renumber(outputs)
            if (precision := self._settings.precision) and work is segment.work:
                outputs = autocast(outputs, precision)
                # Without tensor cores for it, float8 would only add error. NumPy shows that error.
                if precision.float8 and (not self._backend or self._backend.target.has_fp8):
                    outputs = quantize_gemms(outputs, precision)
            if self._settings.deterministic and best == Tier.COMPILED:
                outputs = make_deterministic(outputs)
            stages, keys = partition.split(outputs, best)
            return PartBlueprint(stages, dict(zip(work, keys, strict=True)), symbols, {})

        kinds = ((segment.host_work, Tier.NUMPY), (segment.work, self.best))
        return Blueprint(segment, [part(work, best) for work, best in kinds if work])

    def build(self, blueprint: Blueprint) -> tuple[Specialization, Blueprint]:
        """Compiles what the Blueprint lacks, and loads the weights. Gives the completed one too."""
        segment, parts, completed = blueprint.segment, [], []
        if segment.fallback and self._backend:
            self._report(segment.origin, segment.fallback, Tier.NUMPY)
        for part in blueprint.parts:
            count = segment.symbol_count if part.symbols is None else len(part.symbols)
            stages = [
                self._executor(stage, count, part.compilations.get(n))
                for n, stage in enumerate(part.stages)
            ]
            compiled = ((n, x) for n, x in enumerate(stages) if isinstance(x, CompiledStage))
            made = {n: stage.executable.compilation for n, stage in compiled}
            parts.append(Part(stages, part.keys, part.symbols))
            completed.append(part._replace(compilations=made))
        return Specialization(segment, parts), Blueprint(segment, completed)

    def _executor(
        self, stage: Stage, symbol_count: int, stored: Compilation | None
    ) -> StageExecutor:
        for origin, reason in stage.reasons.items():
            self._report(origin, reason, stage.tier)
        if self._backend and stage.tier == Tier.COMPILED:
            return CompiledStage(stage, symbol_count, self._pool, stored)
        xp = self._backend.xp if self._backend and stage.tier == Tier.CUPY else np
        constants = self._constants.setdefault(stage.tier, Constants(xp))
        return EagerStage(stage, symbol_count, constants, self._pool)

    def _report(self, origin: str, reason: str, tier: Tier) -> None:
        if tier != Tier.NUMPY:
            _log.info("%s: %s, so it runs on CuPy", origin, reason)
        elif self._settings.falls_back_to_cpu:
            _log.warning("%s: %s, so it runs on NumPy", origin, reason)
        else:
            raise Fail(f"{origin}: {reason}, and falling back to the CPU is disabled")
