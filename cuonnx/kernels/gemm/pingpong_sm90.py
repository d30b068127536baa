"""Configures the persistent, warp-specialised GEMM of Hopper, which fuses any epilogue."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cuonnx.codegen.builder import C_TYPES, KernelBuilder
from cuonnx.codegen.epilogue import generate_epilogue
from cuonnx.compiler.schedule.fusion import Fusion
from cuonnx.compiler.target import Target
from cuonnx.cuda.launch import Code, LaunchDims, TmaDescriptor
from cuonnx.cuda.problems import GemmPointers, GemmProblem
from cuonnx.ir.dtypes import DType, computed
from cuonnx.ir.symbolic.expr import hint
from cuonnx.ir.tensor import Tensor
from cuonnx.kernels import mma
from cuonnx.kernels.gemm.splitk_sm90 import supports, supports_tma
from cuonnx.kernels.launchable import Candidate, LaunchSpec

_NAME = "gemm_pingpong_sm90"
_BLOCK_M = 128
_THREADS = 384
_SHORT_K = 1024
_MANY_WAVES = 3  # of tiles over the GPU
_TILE_COST = 16  # in columns, of a tile whose epilogue only stores
_LEAST_GAIN = 0.05
_LEAST_BYTES = 512  # along K; a shorter GEMM of bytes is faster as a convolution


class Config(NamedTuple):
    block_n: int
    cluster: int  # blocks along M, which share their loads of the weights

    def tiles(self, m: int, n: int) -> int:
        """Counts the tiles of the result. Those of one cluster count as one."""
        return -(-m // (_BLOCK_M * self.cluster)) * -(-n // self.block_n)


_USUAL = Config(128, 2)
_CONFIGS = (_USUAL, Config(192, 2), Config(128, 1), Config(192, 1))


class PingpongGemm:
    """The kernel for one Fusion: a GEMM with weights, or a 1x1 convolution, and its epilogue."""

    def __init__(self, fusion: Fusion, storage: Mapping[Tensor, DType], target: Target) -> None:
        self._fusion, self._target = fusion, target
        self._x = fusion.anchor or fusion.root
        self._builder = KernelBuilder(storage, fusion.writes)
        self._builder.headers += mma.wgmma_headers(self._x)
        self._lanes = mma.epilogue_lanes(fusion, storage)
        self._codes: dict[Config, Code] = {}
        self._parts = fusion.parts

    def is_default(self, m: int) -> bool:
        """True if it is the best guess.

        It beats cuBLASLt where K is short, so that much of the work is epilogue. If that only
        stores, the gain is small, and is worth a compilation only to a large first call.
        """
        rows, k = self._x.args[0].shape
        if mma.takes_bytes(self._x):
            is_faster = int(k) >= _LEAST_BYTES
        elif self._fusion.anchor:
            is_faster = int(k) <= _SHORT_K * self._parts
        else:
            is_large = self._waves(_USUAL, min(m, hint(rows))) >= _MANY_WAVES
            is_faster = is_large and _SHORT_K // 2 <= int(k) <= _SHORT_K
        return is_faster and self._suits(self._configs[0], m)

    def precompiled(self) -> list[Code]:
        most = m if isinstance(m := self._x.shape[0], int) else sys.maxsize
        return [self._code(self._configs[0])] if self.is_default(most) else []

    def candidates(self, problem: GemmProblem, pointers: GemmPointers) -> list[Candidate]:
        """Lists a candidate for each config that suits `problem`, the default first."""
        launches, target = functools.partial(self._launches, problem, pointers), self._target
        return [
            Candidate(f"{_NAME} {config}", functools.partial(launches, config))
            for config in (self._configs if supports_tma(problem, target) else ())
            if self._suits(config, problem.m)
        ]

    @functools.cached_property
    def _configs(self) -> list[Config]:
        """The first is the usual one, unless its last wave is nearly empty in the first call."""
        m = hint(self._x.shape[0])
        if self._waves(_USUAL, m) < _MANY_WAVES:
            return [*_CONFIGS]

        def cost(config: Config) -> float:
            overhead = 0 if self._fusion.anchor else _TILE_COST
            handicap = 1 if config == _USUAL else 1 + _LEAST_GAIN
            return self._waves(config, m) * (config.block_n + overhead) * handicap

        return sorted(_CONFIGS, key=cost)

    def _waves(self, config: Config, m: int) -> int:
        clusters = max(self._target.sm_count // config.cluster, 1)
        return -(-config.tiles(m, int(self._x.shape[1])) // clusters)

    def _suits(self, config: Config, m: int) -> bool:
        """True if it can compute the result, and would keep at least half of the GPU busy."""
        n, target = int(self._x.shape[1]), self._target
        busy = 2 * config.tiles(m, n) * config.cluster >= target.sm_count
        is_whole = n % (4 * self._lanes * self._parts) == 0  # Four threads store together.
        return busy and is_whole and supports(self._x.args[0].dtype, target)

    @functools.cached_property
    def _epilogue(self) -> Sequence[str]:
        return generate_epilogue(self._fusion, self._builder, self._lanes).lines

    def _code(self, config: Config) -> Code:
        if config not in self._codes:
            x, (m, n), shared_bytes = self._x, self._x.shape, self._target.max_shared_bytes
            kinds = mma.operands(x), C_TYPES[x.args[0].dtype], C_TYPES[computed(x.dtype)]
            sizes = x.args[0].shape[1], n // self._parts, self._parts, self._lanes
            numbers = (*sizes, config.block_n, shared_bytes, config.cluster)
            types = ", ".join([*kinds, *map(str, numbers)])
            call = f"pingpong_gemm<{types}>(a, weights, {self._builder.index(m)}, epilogue);"
            maps = [f"const __grid_constant__ TensorMap {name}" for name in ("a", "weights")]
            self._codes[config] = self._builder.function(
                "gemm/pingpong_sm90.cu", _NAME, f"{_THREADS}, 1", [*self._epilogue, call], 0, maps
            )
        return self._codes[config]

    def _launches(
        self, problem: GemmProblem, pointers: GemmPointers, config: Config
    ) -> list[LaunchSpec]:
        dtype, m, n, k = problem.dtype, problem.m, problem.n, problem.k
        share = config.block_n // max(config.cluster, self._fusion.parts)
        a = TmaDescriptor(dtype, pointers.a, m, k, problem.a.pitch, _BLOCK_M)
        b = TmaDescriptor(dtype, pointers.b, n, k, problem.b.pitch, share, self._lanes)
        clusters = min(config.tiles(m, n), self._target.sm_count // config.cluster)
        dims = LaunchDims(clusters * config.cluster, _THREADS, cluster=config.cluster)
        code = self._code(config)  # Generating it is what collects the buffers.
        return [LaunchSpec(code, dims, self._builder.buffers, [a, b])]
