"""Configures the weight-only GEMM, for a few rows and weights of up to 16 bits."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from cuonnx.compiler.lowered_ops import WeightOnlyGemm, is_weight_gemm
from cuonnx.compiler.passes.operands import matrix
from cuonnx.compiler.target import Target
from cuonnx.cuda.launch import Code, LaunchDims
from cuonnx.ir.dtypes import FLOAT16
from cuonnx.ir.symbolic.expr import gcd_of_coefficients
from cuonnx.ir.tensor import Tensor
from cuonnx.kernels.gemm.weight_operands import WeightOperands
from cuonnx.kernels.launchable import Candidate, LaunchSpec

MAX_ROWS = 32
_NAME = "gemm_weight_only"
_HEIGHTS = (8, 16, 32)  # rows of a block on the tensor cores
_SUMS = {1: "SimtSums", 2: "CodeSums"}  # for other heights
_MAX_PARTIALS = 8192  # floats in a block's shared memory
_MAX_OPERAND_REGISTERS = 88  # of a thread, for the activations and the weights of one turn
_MAX_CANDIDATES = 6
_MAX_NORMED = 32  # elements of a thread
_MAX_STATIC_BYTES = 47 << 10  # of shared memory; a block may have 48 KiB, and a norm needs a little
_FEWEST_WAVES = {1: 0.7, 2: 0.7, 4: 1.5}  # by a block's tiles; fitted to Llama's layers on an H200


class Config(NamedTuple):
    height: int  # rows of a block
    tiles: int  # of a block
    warps: int
    loads: int  # vectors that a lane reads of a column in one turn


def suits(x: Tensor, target: Target) -> bool:
    """True for a Linear with weights of 16 bits, whose operands have aligned rows along K."""
    if not (is_weight_gemm(x) and target.allows_mma_in_half(x.dtype)):
        return False
    a, b = map(matrix, x.args[:2])
    if not (a and b and a.by_rows and not b.by_rows):
        return False
    starts = (a.offset, a.pitch, b.offset, b.pitch, x.args[0].shape[1])
    return all(gcd_of_coefficients(n) % 8 == 0 for n in starts)


def has_config(operands: WeightOperands, rows: int) -> bool:
    return bool(_configs_for(operands, rows))


def default_code(operands: WeightOperands, rows: int) -> Code:
    return _code(operands, _configs_for(operands, rows)[0])


def candidates(operands: WeightOperands, rows: int) -> list[Candidate]:
    """Lists a candidate for each config, the default first."""

    def launches(config: Config) -> list[LaunchSpec]:
        blocks = -(-rows // config.height) * _across(config, operands.n, operands.parts)
        dims = LaunchDims(blocks, 32 * config.warps)
        return [LaunchSpec(_code(operands, config), dims, operands.buffers)]

    configs, name = _configs_for(operands, rows), f"{_NAME} with norm" if operands.norm else _NAME
    return [Candidate(f"{name} {x}", functools.partial(launches, x)) for x in configs]


def _code(operands: WeightOperands, config: Config) -> Code:
    call = operands.call("weight_only_gemm", _SUMS.get(config.height, "TensorCoreSums"), *config)
    call += f"{operands.prologue(32 * config.warps)}, "
    bounds = f"{32 * config.warps}, {1 if config.height > 16 else 16 // config.warps}"
    return operands.code("gemm/weight_only.cu", _NAME, bounds, call)


def _configs_for(operands: WeightOperands, rows: int) -> Sequence[Config]:
    dtype, bits, target = operands.x.dtype, operands.bits, operands.target
    heights = (2, *_HEIGHTS) if bits <= (8 if dtype == FLOAT16 else 4) else _HEIGHTS
    height = next(n for n in heights if n >= rows) if target.allows_mma_in_half(dtype) else 1
    configs = _configs(height, operands.k, operands.n, operands.parts, 128 // bits, target.sm_count)
    return [x for x in configs if _has_room_for_norm(x, operands)] if operands.norm else configs


def _has_room_for_norm(config: Config, operands: WeightOperands) -> bool:
    """True if the row fits in the block's registers, and in its shared memory beside the sums."""
    partials = config.warps * config.height * (config.tiles * WeightOnlyGemm.TILE + 4)
    shared_bytes = 4 * partials + operands.k * operands.x.dtype.itemsize
    return operands.k <= _MAX_NORMED * 32 * config.warps and shared_bytes <= _MAX_STATIC_BYTES


@functools.cache
def _configs(
    height: int, k: int, n: int, parts: int, vector: int, sm_count: int
) -> Sequence[Config]:
    """Lists the configs that fit in registers and in shared memory, the default first."""

    def with_loads(tiles: int, warps: int) -> Config:
        """A lane reads as many vectors as its registers hold, if every warp then still has work."""
        registers = 10 * tiles + (vector if height == 1 else max(height, 8) * vector // 16)
        most = min(_MAX_OPERAND_REGISTERS // registers, k // (4 * vector * warps))
        return Config(height, tiles, warps, next(x for x in (4, 2, 1) if x <= max(most, 1)))

    def rank(config: Config) -> tuple[float, int, int]:
        """The best fills the GPU, shares the activations among tiles, and has 16 warps an SM."""
        waves = _across(config, n, parts) / sm_count
        warps = 16 if waves <= 1 else 8 if waves <= 3 or vector == 8 else 4
        return max(_FEWEST_WAVES[config.tiles] - waves, 0), -config.tiles, abs(config.warps - warps)

    possible = [
        with_loads(tiles, warps)
        for tiles in (1, 2, 4)
        for warps in (4, 8, 16)
        if tiles % parts == 0
        and warps * height * tiles * WeightOnlyGemm.TILE <= _MAX_PARTIALS
        and (warps == 4 or warps * 4 * vector <= k)
        and (warps < 16 or height <= 16)
    ]
    return sorted(possible, key=rank)[:_MAX_CANDIDATES]


def _across(config: Config, n: int, parts: int) -> int:
    return -(-n * parts // (WeightOnlyGemm.TILE * config.tiles))
