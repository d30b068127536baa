"""Our own product of many rows with a weight matrix, many_rows.cu: when it applies, and how."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from cuonnx.compiler import Target
from cuonnx.kernels.few_rows import suits_copy_engine
from cuonnx.kernels.matmul import Pointers, Problem
from cuonnx.kernels.source import C_TYPES, Boxes, Code, Geometry, Scope, Setting

_HEIGHT = 128
_THREADS = 384
_SLAB = 128  # bytes of the inner axis in one stage
_SHARED_BYTES = 225 << 10
_WIDTHS = (192, 128)
_CLUSTERS = (2, 1)


class Tiling(NamedTuple):
    width: int
    cluster: int

    @staticmethod
    def lanes(problem: Problem) -> int:
        return 16 // problem.dtype.itemsize

    def code(self, problem: Problem, scope: Scope, rows: str, epilogue: Sequence[str]) -> Code:
        each_stage = (_HEIGHT + self.width) * _SLAB + 16
        stages = _SHARED_BYTES // each_stage
        numbers = (problem.inner, problem.columns, self.width, stages, self.cluster)
        types = ", ".join([C_TYPES[problem.dtype], *map(str, numbers)])
        body = [*epilogue, f"multiply_many_rows<{types}>(a, weights, {rows}, epilogue);"]
        maps = [f"const __grid_constant__ TensorMap {name}" for name in ("a", "weights")]
        shared_bytes = stages * each_stage + 16
        return scope.function(
            "many_rows.cu", "many_rows", f"{_THREADS}, 1", body, shared_bytes, maps
        )

    def setting(self, code: Code, problem: Problem, pointers: Pointers, target: Target) -> Setting:
        dtype, rows, columns, inner = problem.dtype, problem.rows, problem.columns, problem.inner
        share, hand = self.width // self.cluster, self.lanes(problem)
        a = Boxes(dtype, pointers.a, rows, inner, problem.a.pitch, _HEIGHT)
        b = Boxes(dtype, pointers.b, columns, inner, problem.b.pitch, share, hand)
        clusters = min(_tiles(problem, self), target.processors // self.cluster)
        geometry = Geometry(clusters * self.cluster, _THREADS, cluster=self.cluster)
        return Setting(code, geometry, code.shared_bytes, [a, b])


@functools.lru_cache(maxsize=1024)
def tilings(problem: Problem, target: Target) -> list[Tiling]:
    """Those that would keep at least half of the GPU busy."""
    if not suits_copy_engine(problem, target) or problem.columns % (4 * Tiling.lanes(problem)):
        return []
    options = [Tiling(width, cluster) for width in _WIDTHS for cluster in _CLUSTERS]
    return [way for way in options if 2 * _tiles(problem, way) * way.cluster >= target.processors]


def _tiles(problem: Problem, way: Tiling) -> int:
    """A cluster's count as one."""
    return -(-problem.rows // (_HEIGHT * way.cluster)) * -(-problem.columns // way.width)
