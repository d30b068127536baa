"""The Launchable of a norm and its GEMM, which for a single row does the norm in its prologue."""

from __future__ import annotations

from collections.abc import Iterator

from cuonnx.codegen.dedup import KernelCache
from cuonnx.compiler.lowered_ops import WeightOnlyGemm
from cuonnx.compiler.schedule.fusion import Fusion
from cuonnx.cuda.launch import Code
from cuonnx.cuda.protocol import Backend
from cuonnx.ir.symbolic.bounds import Bounds
from cuonnx.kernels.gemm import weight_only
from cuonnx.kernels.gemm.weight_operands import WeightOperands
from cuonnx.kernels.launchable import Bindings, Candidate, Candidates, Launchable
from cuonnx.kernels.sequence import KernelSequence

_MAX_FUSED = 3  # configs


class NormAndGemm(Launchable):
    """With more rows, it launches the norm's own kernel before any candidate of the GEMM."""

    compiles_slowly = True

    def __init__(self, norm: Fusion, fusion: Fusion, gemm: Launchable, cache: KernelCache) -> None:
        self._norm, self._gemm = KernelSequence(cache.generate(norm)), gemm
        self._operands = operands = WeightOperands(fusion, cache, norm)
        x, self._rows = operands.x, operands.x.shape[0]
        suits = isinstance(x.op, WeightOnlyGemm) or weight_only.suits(x, cache.target)
        self._fuses = suits and weight_only.has_config(operands, 1)
        self.buffers, self.checks = [*gemm.buffers, *self._norm.buffers], gemm.checks
        self.rounded = [*gemm.rounded, *self._norm.rounded]
        self.padded_rows, self.exact = gemm.padded_rows, gemm.exact

    def precompiled(self) -> list[Code]:
        fused = [weight_only.default_code(self._operands, 1)] if self._fuses else []
        if fused and self._rows == 1:
            return fused
        return [*fused, *self._gemm.precompiled(), *self._norm.precompiled()]

    def candidates(self, bindings: Bindings) -> Candidates:
        apart, capacity = self._gemm.candidates(bindings), bindings.bounds.capacity

        def after_norm(gemm: Candidate) -> Candidate:
            return Candidate(gemm.name, lambda: [*self._norm.launches(capacity), *gemm.launches()])

        def generate() -> Iterator[Candidate]:
            if self._fuses and capacity(self._rows) == 1:
                yield from weight_only.candidates(self._operands, 1)[:_MAX_FUSED]
            yield from map(after_norm, apart)

        return Candidates((apart.tuning_key, *self._norm.precompiled()), generate)

    def peak_seconds(self, bounds: Bounds, backend: Backend) -> float:
        return self._gemm.peak_seconds(bounds, backend)
