"""Our own product of a few rows with a weight matrix, few_rows.cu: when it applies, and how."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cuonnx.compiler import Target
from cuonnx.ir.dtypes import DType
from cuonnx.kernels.matmul import Pointers, Problem
from cuonnx.kernels.source import C_TYPES, Code, Geometry

_MOST_ROWS = 256
_SLAB = 128  # bytes of the inner axis in one stage


class Tile(NamedTuple):
    height: int
    width: int
    groups: int
    stages: int

    @property
    def threads(self) -> int:
        return 2 * self.height * self.groups


class Split(NamedTuple):
    tile: Tile
    parts: int  # of the inner axis


TILES = [Tile(64, 96, 2, 4)]


def serves(dtype: DType, target: Target) -> bool:
    return target.architecture >= 90 and target.is_coarse(dtype)


def code(dtype: DType, tile: Tile) -> Code:
    kind = C_TYPES[dtype]
    text = f"""#include "few_rows.cu"

extern "C" __global__ void __launch_bounds__({tile.threads}, 1) few_rows(
    {kind}* result, const {kind}* a, const {kind}* weights, const {kind}* bias, Int64 rows,
    Int64 columns, Int64 inner, Int64 a_pitch, Int64 pitch, Int64 parts, Int64 alpha, Int64 gelu
) {{
    multiply_few_rows<{kind}, {", ".join(map(str, tile))}>(
        {{result, Index(columns), Index(rows)}}, {{a, Index(a_pitch), Index(rows)}},
        {{weights, Index(pitch), Index(columns)}}, bias, inner, parts, __uint_as_float(alpha), gelu);
}}
"""
    return Code("few_rows", text, max(tile.stages * (tile.height + tile.width) * _SLAB, tile.height * (tile.width + 8) * 4))


def splits(problem: Problem, target: Target) -> list[Split]:
    """The ways in which the kernel could compute `problem`, the most promising first."""
    a, b, size = problem.a, problem.b, problem.dtype.itemsize
    if not (problem.weights and serves(problem.dtype, target) and problem.rows <= _MOST_ROWS):
        return []
    lengths = (problem.inner, problem.columns, a.pitch, b.pitch)
    if not a.by_rows or b.by_rows or min(a.alignment, b.alignment) < 16 or any(n * size % 16 for n in lengths):
        return []
    options = [Split(tile, parts) for tile in TILES for parts in (1, 2, 3, 4, 6, 8)]
    options = [split for split in options if 36 <= _blocks(problem, split) <= 200]
    return sorted(options, key=lambda split: abs(_blocks(problem, split) - 120))


def launch_of(problem: Problem, split: Split, pointers: Pointers, alpha: float) -> tuple[Geometry, list[int]]:
    sizes = [problem.rows, problem.columns, problem.inner, problem.a.pitch, problem.b.pitch]
    options = [split.parts, int(np.float32(alpha).view(np.uint32)), int(problem.gelu)]
    return Geometry(_blocks(problem, split), split.tile.threads, 1, split.parts), [*pointers, *sizes, *options]


def _blocks(problem: Problem, split: Split) -> int:
    return -(-problem.rows // split.tile.height) * -(-problem.columns // split.tile.width) * split.parts
