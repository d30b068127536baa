"""Quantises the operands of large GEMMs to float8, as if the model had been exported in that form.

Each row of the activations and each column of the weights has a scale of its own, which maps its
largest magnitude to that of float8_e4m3fn. So no calibration is needed, and nothing saturates.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from cuonnx.compiler.passes.autocast import Precision
from cuonnx.ir import graph
from cuonnx.ir import primitives as p
from cuonnx.ir.dtypes import FLOAT8, FLOAT32, HALVES, normal_range
from cuonnx.ir.extern.quantized import PackedWeights
from cuonnx.ir.functions import maximum
from cuonnx.ir.program import freeze
from cuonnx.ir.scalar.subbyte import narrowed, widened
from cuonnx.ir.tensor import Tensor

_LEAST_SIDE = 512  # of the weights; a smaller GEMM would not make up for quantising its operand
_LEAST_SCALE = 2.0**-100  # for a row of zeros


def quantize_gemms(outputs: Sequence[Tensor], precision: Precision) -> list[Tensor]:
    """Returns a graph whose large half-precision GEMMs with weights read dequantised float8."""
    quantized = cache(_quantized)  # Siblings share their operand.

    def change(old: Tensor, x: Tensor) -> Tensor:
        is_gemm = type(x.op) is p.MatMul and x.rank == 2 and x.dtype in HALVES
        if not is_gemm or x.is_constant or precision.exempts(x) or not _is_large(x.args[1]):
            return x
        return Tensor(x.op, [quantized(x.args[0], 1), quantized(x.args[1], 0)], x.shape, x.dtype)

    return [*freeze(graph.rebuild(outputs, change), {})]


def _is_large(weights: Tensor) -> bool:
    if not weights.is_constant or min(map(int, weights.shape)) < _LEAST_SIDE:
        return False
    return not any(isinstance(x.op, PackedWeights) for x in graph.toposort([weights]))


def _quantized(x: Tensor, axis: int) -> Tensor:
    # The work goes beneath a reshape, where it can share a kernel with the norm that gave `x`.
    if isinstance(x.op, p.Reshape) and axis == 1 and x.args[0].shape[-1:] == x.shape[-1:]:
        return _quantized(x.args[0], x.args[0].rank - 1).reshaped(x.shape)
    wide = x.cast(FLOAT32)
    # With the reduction last, the kernel that quantises a row can also store its scale.
    scale = maximum(abs(wide) * (1 / normal_range(FLOAT8)[1]), _LEAST_SCALE).max(axis)
    return (widened(narrowed(wide * (1 / scale), FLOAT8)) * scale).cast(x.dtype, rounds=False)
