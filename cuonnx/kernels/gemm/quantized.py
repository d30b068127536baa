"""The Launchable of a GEMM with quantised weights, which chooses a kernel by the number of rows."""

from __future__ import annotations

from collections.abc import Iterator

from cuonnx.codegen.dedup import KernelCache
from cuonnx.compiler.lowered_ops import WeightOnlyGemm
from cuonnx.compiler.schedule.fusion import Fusion
from cuonnx.cuda.launch import Code
from cuonnx.ir.symbolic.bounds import power_of_two
from cuonnx.kernels.gemm import dequantizing, weight_only
from cuonnx.kernels.gemm.weight_operands import WeightOperands
from cuonnx.kernels.launchable import Bindings, Candidate, Candidates, Launchable
from cuonnx.kernels.registry import implements


@implements(WeightOnlyGemm)
class QuantizedGemm(Launchable):
    """Few rows take the weight-only GEMM, and more the dequantising one."""

    compiles_slowly = True

    def __init__(self, fusion: Fusion, cache: KernelCache) -> None:
        self._operands = operands = WeightOperands(fusion, cache)
        x = operands.x
        assert isinstance(x.op, WeightOnlyGemm)
        self._rows, (self._least, self._most) = x.shape[0], x.op.rows
        self.buffers = [*fusion.writes, *fusion.loads, *(arg.base for arg in x.args)]
        self.checks, self.rounded = operands.epilogue.checks, [self._rows]
        if self._most > weight_only.MAX_ROWS and not isinstance(self._rows, int):
            self.padded_rows = [self._rows]

    def precompiled(self) -> list[Code]:
        counts = {*map(_served_with, range(self._least, self._most + 1))}
        counts = {self._rows} if isinstance(self._rows, int) else counts
        return [*dict.fromkeys(map(self._default_code, sorted(counts)))]

    def candidates(self, bindings: Bindings) -> Candidates:
        rows = min(bindings.bounds.capacity(self._rows), self._most)

        def generate() -> Iterator[Candidate]:
            if rows <= weight_only.MAX_ROWS:
                yield from weight_only.candidates(self._operands, rows)
            if rows > weight_only.MAX_ROWS // 2:
                yield from dequantizing.candidates(self._operands, rows, bindings.backend)

        return Candidates((self._default_code(rows), rows), generate)

    def _default_code(self, rows: int) -> Code:
        kernel = weight_only if rows <= weight_only.MAX_ROWS else dequantizing
        code: Code = kernel.default_code(self._operands, rows)
        return code


def _served_with(rows: int) -> int:
    """Rounds up to a number of rows that has the same default kernel."""
    return min(power_of_two(rows), rows + -rows % dequantizing.ROW_STEP)
