"""Configures the GEMM that dequantises its weights for a middling number of rows."""

from __future__ import annotations

from functools import partial

from cuonnx.cuda.launch import Code, LaunchDims
from cuonnx.cuda.protocol import Backend
from cuonnx.kernels.gemm.weight_operands import WeightOperands
from cuonnx.kernels.launchable import Candidate, LaunchSpec
from cuonnx.kernels.splits import Splits

_NAME = "gemm_dequantizing"
_THREADS = 256
_COLUMNS = 128  # of a block
_TALLEST = 160  # rows of a block; it spares a second pass over the weights for just over 128
ROW_STEP = 32  # One kernel serves the rows from one multiple of this to the next.
_MIN_K = 256  # of a block that splits K
_SPLITS_K = (8, 6, 4, 3, 2, 1)


def default_code(operands: WeightOperands, rows: int) -> Code:
    splits, uses_wgmma = Splits(operands.target), operands.target.mma == "wgmma"
    call = operands.call("dequantizing_gemm", _height(operands, rows), uses_wgmma)
    call, leading = f"{call}split_k, {splits.value}, ", ["Int64 split_k", *splits.parameters]
    return operands.code("gemm/dequantizing.cu", _NAME, f"{_THREADS}, 2", call, *leading)


def candidates(operands: WeightOperands, rows: int, backend: Backend) -> list[Candidate]:
    """Lists a candidate for the three most splits of K at which all blocks still run at once."""
    splits, height = Splits(operands.target), _height(operands, rows)
    tiles = -(-rows // height) * -(-operands.n * operands.parts // _COLUMNS)
    most = max(min(2 * operands.target.sm_count // tiles, operands.k // _MIN_K), 1)

    def launches(split_k: int) -> list[LaunchSpec]:
        dims = LaunchDims(tiles * split_k, _THREADS, cluster=splits.cluster(split_k))
        leading = [split_k, *splits.arguments(split_k, backend)]
        return [LaunchSpec(default_code(operands, rows), dims, operands.buffers, leading)]

    counts = [n for n in _SPLITS_K if n <= most and splits.fits(tiles, n, 4 * height * _COLUMNS)]
    return [Candidate(f"{_NAME} split_k={n}", partial(launches, n)) for n in counts[:3]]


def _height(operands: WeightOperands, rows: int) -> int:
    """Chooses the rows of a block. The sums of 128 need more than 64 KiB of shared memory."""
    if rows <= 64 or operands.target.max_shared_bytes <= 64 << 10:
        return 64
    return _TALLEST if 128 < rows <= _TALLEST and operands.target.mma == "wgmma" else 128
