"""The Launchable of a matmul and its epilogue, which lists the candidates of all GEMM kernels."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

from cuonnx.codegen.dedup import KernelCache
from cuonnx.compiler.lowered_ops import Linear, is_weight_gemm, streams_weights
from cuonnx.compiler.passes.operands import aligned_rows, can_pad_rows, contiguous, matrix
from cuonnx.compiler.schedule.fusion import Fusion
from cuonnx.compiler.target import Target
from cuonnx.cuda.launch import Code
from cuonnx.cuda.problems import GemmPointers, GemmProblem, Layout
from cuonnx.cuda.protocol import Backend
from cuonnx.ir.symbolic.bounds import Bounds
from cuonnx.ir.symbolic.expr import Dim, product
from cuonnx.ir.tensor import Tensor
from cuonnx.kernels.conv.implicit_gemm import ImplicitGemm
from cuonnx.kernels.gemm import library, pingpong_sm90, simt, splitk_sm90, weight_only
from cuonnx.kernels.gemm.weight_operands import WeightOperands
from cuonnx.kernels.launchable import Bindings, Candidate, Candidates, Launchable
from cuonnx.kernels.registry import implements
from cuonnx.kernels.sequence import KernelSequence

_MAX_ALGORITHMS = 8  # of cuBLASLt
_MAX_WEIGHT_ONLY = 3  # configs
_MAX_TILED = 3
_UNKNOWN_PEAK = 1e14  # FLOP/s
# With many weights and so few rows, as in a decoder's step, the weight-only GEMM is the default.
_STREAMING_ROWS = (8, 16)


@implements(Linear)
class Gemm(Launchable):
    """A GEMM with symbolic sizes. Its Fusion has an anchor if it has an epilogue."""

    compiles_slowly = True

    def __init__(self, fusion: Fusion, cache: KernelCache) -> None:
        self._x = x = fusion.anchor or fusion.root
        self._target, self._has_weights = cache.target, is_weight_gemm(x)
        self._fused = pingpong_sm90.PingpongGemm(fusion, cache.storage, cache.target)
        suits = weight_only.suits(x, cache.target)
        self._weight_only = WeightOperands(fusion, cache) if suits else None
        self._streams_weights = suits and streams_weights(x)
        self._tiled = functools.cache(functools.partial(ImplicitGemm, fusion, cache))
        self._may_tile = fusion.parts == 1 and _suits_implicit_gemm(x, cache.target)
        # Every other kernel leaves the epilogue to a launch of its own, in place where that fits.
        self._unfused_epilogue, result = KernelSequence(), fusion.scratch or fusion.root
        if fusion.anchor:
            epilogue = cache.generate(fusion.without_anchor()).with_buffers({x: result})
            self._unfused_epilogue = KernelSequence(epilogue)
        self._operands = [result, *(arg.base for arg in x.args)]  # as in GemmPointers
        self._matrices = [m for m in map(matrix, x.args[:2]) if m]  # The compiler laid both out.
        self.buffers = [*self._operands, *self._unfused_epilogue.buffers]
        self.checks = self._unfused_epilogue.checks

        *batch, m, n = x.shape
        self._batch_n_k = [product(batch), n, x.args[0].shape[-1]]
        layouts = [size for y in self._matrices for size in (y.offset, y.pitch, y.batch_stride)]
        pads = not isinstance(m, int) and isinstance(n, int) and can_pad_rows(x.args[0])
        self.padded_rows = [m] if pads else []
        self.exact = [*self._batch_n_k, *layouts, *([] if pads else [m])]

    def precompiled(self) -> list[Code]:
        codes, dtype = self._unfused_epilogue.precompiled(), self._x.dtype
        if self._has_weights and splitk_sm90.supports(dtype, self._target):
            codes += splitk_sm90.precompiled(dtype) + self._fused.precompiled()
        if self._weight_only and self._streams_weights:
            counts = [m] if isinstance(m := self._x.shape[0], int) else _STREAMING_ROWS
            few = (n for n in counts if n <= _STREAMING_ROWS[-1])
            codes += (weight_only.default_code(self._weight_only, n) for n in few)
        return codes

    def candidates(self, bindings: Bindings) -> Candidates:
        (problem, pointers), backend = self._resolve(bindings), bindings.backend

        def with_epilogue(gemm: Candidate) -> Candidate:
            epilogue, capacity = self._unfused_epilogue, bindings.bounds.capacity
            return Candidate(gemm.name, lambda: [*gemm.launches(), *epilogue.launches(capacity)])

        def generate() -> Iterator[Candidate]:
            streaming = []
            if self._weight_only and problem.m <= weight_only.MAX_ROWS:
                streaming = weight_only.candidates(self._weight_only, problem.m)[:_MAX_WEIGHT_ONLY]
            leading = int(self._streams_weights and problem.m <= _STREAMING_ROWS[-1])
            yield from streaming[:leading]
            skinny = splitk_sm90.candidates(problem, pointers, self._target)
            yield from map(with_epilogue, skinny)
            fused = self._fused.candidates(problem, pointers)
            ahead = int(bool(fused) and self._fused.is_default(problem.m))
            yield from fused[:ahead]
            best = library.candidates(problem, pointers, backend, 1)
            yield from map(with_epilogue, best)
            yield from fused[ahead:]
            yield from streaming[leading:]
            yield from self._tiled_candidates(problem.m, bindings)
            if best:
                others = library.candidates(problem, pointers, backend, _MAX_ALGORITHMS)[1:]
                yield from map(with_epilogue, others)
            elif not (skinny or fused):
                yield with_epilogue(simt.candidate(problem, pointers))

        return Candidates((problem, *self._unfused_epilogue.precompiled()), generate)

    def peak_seconds(self, bounds: Bounds, backend: Backend) -> float:
        dtype, flops = self._x.dtype, 2 * math.prod(map(bounds.exact, self._batch_n_k))
        peak = backend.properties.peak(dtype, on_tensor_cores=self._target.is_low_precision(dtype))
        return sum(map(bounds.capacity, self.padded_rows)) * flops / (peak or _UNKNOWN_PEAK)

    def _tiled_candidates(self, m: int, bindings: Bindings) -> Iterator[Candidate]:
        """Lists configs of the implicit GEMM, which fuses epilogues and splits K on any GPU."""

        def rows(_: Dim) -> int:
            return m

        configs = self._tiled().configs(rows)[:_MAX_TILED] if self._may_tile else []
        return (self._tiled().candidate(config, rows, bindings) for config in configs)

    def _resolve(self, bindings: Bindings) -> tuple[GemmProblem, GemmPointers]:
        """Puts in the sizes and addresses of one bucket."""
        x, op, bounds = self._x, self._x.op, bindings.bounds
        assert isinstance(op, Linear)
        pointers, layouts = [bindings.addresses[y] for y in self._operands], []
        for i, y in enumerate(self._matrices, 1):
            offset, pitch, batch_stride = map(bounds.exact, (y.offset, y.pitch, y.batch_stride))
            pointers[i] += offset * x.dtype.itemsize
            strides = (batch_stride * x.dtype.itemsize) | pointers[i] | 256
            layouts.append(Layout(pitch, y.by_rows, batch_stride, strides & -strides))
        m = (bounds.capacity if self.padded_rows else bounds.exact)(x.shape[-2])
        (batch, n, k), (a, b) = map(bounds.exact, self._batch_n_k), layouts
        options = (len(pointers) == 4, op.gelu, self._has_weights, op.alpha)
        return GemmProblem(x.dtype, batch, m, n, k, a, b, *options), GemmPointers(*pointers)


def _suits_implicit_gemm(x: Tensor, target: Target) -> bool:
    """True for aligned operands and dense weights, on a GPU that lacks Hopper's own GEMMs."""
    if not (is_weight_gemm(x) and target.allows_tensor_cores(x.dtype)) or target.mma == "wgmma":
        return False
    a, weights = x.args[0], x.args[1].transposed
    is_whole = int(a.shape[1]) * x.dtype.itemsize % 16 == 0
    return is_whole and aligned_rows(a) is a and contiguous(weights) is weights
