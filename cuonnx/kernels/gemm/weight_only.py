"""Configures the weight-only GEMM, for a few rows and weights of up to 16 bits."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cuonnx.codegen.builder import C_TYPES, KernelBuilder
from cuonnx.codegen.dedup import KernelCache
from cuonnx.codegen.epilogue import Epilogue, generate_epilogue
from cuonnx.compiler.lowered_ops import WeightOnlyGemm, is_weight_gemm
from cuonnx.compiler.passes.operands import laid_out, matrix
from cuonnx.compiler.schedule.fusion import Fusion
from cuonnx.compiler.target import Target
from cuonnx.cuda.launch import Code, LaunchDims
from cuonnx.ir.dtypes import FLOAT16
from cuonnx.ir.symbolic.expr import gcd_of_coefficients
from cuonnx.ir.tensor import Tensor
from cuonnx.kernels.launchable import Bindings, Candidate, Candidates, Launchable, LaunchSpec
from cuonnx.kernels.registry import implements

MAX_DENSE_ROWS = 32
_NAME = "gemm_weight_only"
_HEIGHTS = (8, 16, 32)  # rows of a block on the tensor cores
_SUMS = {1: "SimtSums", 2: "CodeSums"}  # for other heights
_MAX_PARTIALS = 8192  # floats in a block's shared memory
_MAX_OPERAND_REGISTERS = 88  # of a thread, for the activations and the weights of one turn
_MAX_CANDIDATES = 6


class Config(NamedTuple):
    height: int  # rows of a block
    tiles: int  # of a block
    warps: int
    loads: int  # vectors that a lane reads of a column in one turn


class WeightOnlyKernel:
    """The kernel for one Fusion: a WeightOnlyGemm or a Linear that `suits`, and its epilogue."""

    def __init__(self, fusion: Fusion, cache: KernelCache) -> None:
        self._fusion, self._target = fusion, cache.target
        self._x = x = fusion.anchor or fusion.root
        self._builder = KernelBuilder(cache.storage, fusion.writes)
        self._k, self._n = int(x.args[0].shape[1]), int(x.shape[1]) // fusion.parts
        self._vector = 128 // (x.op.bits if isinstance(x.op, WeightOnlyGemm) else 16)
        self._heights: Sequence[int] = _HEIGHTS
        if not cache.target.allows_mma_in_half(x.dtype):
            self._heights = (1,)
        elif isinstance(x.op, WeightOnlyGemm) and (x.dtype == FLOAT16 or x.op.bits < 8):
            self._heights = (2, *_HEIGHTS)
        self._codes: dict[Config, Code] = {}

    @staticmethod
    def suits(x: Tensor, target: Target) -> bool:
        """True for a Linear with weights of 16 bits, whose operands have aligned rows along K."""
        if not (is_weight_gemm(x) and target.allows_mma_in_half(x.dtype)):
            return False
        a, b = map(matrix, x.args[:2])
        if not (a and b and a.by_rows and not b.by_rows):
            return False
        starts = (a.offset, a.pitch, b.offset, b.pitch, x.args[0].shape[1])
        return all(gcd_of_coefficients(n) % 8 == 0 for n in starts)

    @functools.cached_property
    def epilogue(self) -> Epilogue:
        return generate_epilogue(self._fusion, self._builder, 1)

    def _height(self, rows: int) -> int:
        """Chooses the rows of a block, for a result that has this many."""
        return next((n for n in self._heights if n >= rows), self._heights[-1])

    def candidates(self, rows: int) -> list[Candidate]:
        """Lists a candidate for each config, the default first."""
        launches = functools.partial(self._launches, rows)
        configs = self._configs(rows)
        return [Candidate(f"{_NAME} {x}", functools.partial(launches, x)) for x in configs]

    def default_code(self, rows: int) -> Code:
        return self._code(self._configs(rows)[0])

    def _configs(self, rows: int) -> Sequence[Config]:
        height, parts, sm_count = self._height(rows), self._fusion.parts, self._target.sm_count
        return _configs(height, self._k, self._n, parts, self._vector, sm_count)

    def _code(self, config: Config) -> Code:
        if config not in self._codes:
            math = _SUMS.get(config.height, "TensorCoreSums")
            numbers = ", ".join(map(str, (math, self._k, self._n, self._fusion.parts, *config)))
            body = [*self.epilogue.lines, *self._operands(numbers)]
            bounds = f"{32 * config.warps}, {1 if config.height > 16 else 16 // config.warps}"
            self._codes[config] = self._builder.function("gemm/weight_only.cu", _NAME, bounds, body)
        return self._codes[config]

    def _operands(self, numbers: str) -> Iterator[str]:
        """Emits the description of each operand, and the call."""
        x, render, pointer = self._x, self._builder.index, self._builder.pointer
        a, kind = x.args[0], C_TYPES[x.dtype]

        def rows(y: Tensor) -> str:
            view = laid_out(y)
            sizes = ", ".join(map(render, (view.strides[0], y.shape[0])))
            return f"{{{pointer(y.base)} + {render(view.offset)}, {sizes}}}"

        yield f"const Rows<const {kind}> a{rows(a)};"
        if isinstance(x.op, WeightOnlyGemm):
            siblings = x.op.siblings(x.args)
            zero = C_TYPES[siblings[0][2].dtype] if x.op.has_zeros else "Symmetric"
            form = f"{kind}, {x.op.bits}, {x.op.block}, {self._k}, {zero}"
            yield f"using Weights = QuantizedWeights<{form}>;"
            pointers = ([*(pointer(y.base) for y in each), "nullptr"][:3] for each in siblings)
            fields = zip(pointers, siblings, strict=True)
            weights = [f"{{{', '.join(own)}, {each[0].shape[0]}}}" for own, each in fields]
        else:
            yield f"using Weights = DenseWeights<{kind}>;"
            weights = [rows(x.args[1].transposed)]
        yield f"weight_only_gemm<{numbers}>(a, epilogue, Weights{', Weights'.join(weights)});"

    def _launches(self, rows: int, config: Config) -> list[LaunchSpec]:
        blocks = -(-rows // config.height) * _across(config, self._n, self._fusion.parts)
        code = self._code(config)  # Generating it is what collects the buffers.
        return [LaunchSpec(code, LaunchDims(blocks, 32 * config.warps), self._builder.buffers)]


@implements(WeightOnlyGemm)
class QuantizedGemm(Launchable):
    """A GEMM of a few rows with quantised weights, for which there is no other kernel."""

    compiles_slowly = True

    def __init__(self, fusion: Fusion, cache: KernelCache) -> None:
        self._x = x = fusion.anchor or fusion.root
        self._kernel = WeightOnlyKernel(fusion, cache)
        self.buffers = [*fusion.writes, *fusion.loads, *(arg.base for arg in x.args)]
        self.checks, self.rounded = self._kernel.epilogue.checks, [x.shape[0]]

    def precompiled(self) -> list[Code]:
        op, rows, kernel = self._x.op, self._x.shape[0], self._kernel
        assert isinstance(op, WeightOnlyGemm)
        counts = [rows] if isinstance(rows, int) else range(op.rows[0], op.rows[1] + 1)
        return [*dict.fromkeys(map(kernel.default_code, counts))]

    def candidates(self, bindings: Bindings) -> Candidates:
        op, kernel = self._x.op, self._kernel
        assert isinstance(op, WeightOnlyGemm)
        rows = min(bindings.bounds.capacity(self._x.shape[0]), op.rows[1])
        return Candidates((kernel.default_code(rows), rows), lambda: iter(kernel.candidates(rows)))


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
        tiles, warps = 2 if height <= 8 else 4, 16 if waves <= 1 else 8
        return max(0.9 - waves, 0), abs(config.tiles - tiles), abs(config.warps - warps)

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
