"""Our own product of a few rows with a weight matrix, few_rows.cu: when it applies, and how."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cuonnx.compiler import Target
from cuonnx.ir.dtypes import DType
from cuonnx.kernels.matmul import Pointers, Problem
from cuonnx.kernels.source import C_TYPES, Code, Geometry

_HEIGHT = 64
_THREADS = 128
_SLAB = 128  # bytes of the inner axis in one stage
_PARTS = (1, 2, 3, 4, 6, 8)  # few_rows.cu has a case for each
_MOST_ROWS = 256  # from here on, cuBLASLt is as fast
_MOST_SPLITS = 8


class Tile(NamedTuple):
    width: int
    stages: int


class Split(NamedTuple):
    tile: Tile
    parts: int  # of the inner axis


class Boxes(NamedTuple):
    """A matrix, to be copied in boxes of `height` rows by 128 bytes."""

    dtype: DType
    address: int
    rows: int
    columns: int
    pitch: int
    height: int


# Two blocks of the first fit on a processor, and one of the second.
TILES = (Tile(64, 6), Tile(96, 10))


def serves(dtype: DType, target: Target) -> bool:
    return target.architecture == 90 and target.is_coarse(dtype)


@functools.cache
def code(dtype: DType, tile: Tile) -> Code:
    kind = C_TYPES[dtype]
    text = f"""#include "few_rows.cu"

extern "C" __global__ void __launch_bounds__({_THREADS}, 1) few_rows(
    const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap weights,
    const {kind}* bias, {kind}* result,
    Int64 rows, Int64 columns, Int64 inner, Int64 parts, Int64 alpha, Int64 gelu
) {{
    multiply_few_rows<{kind}, {tile.width}, {tile.stages}>(
        a, weights, bias, {{result, Index(columns), Index(rows)}},
        inner, parts, __uint_as_float(alpha), gelu);
}}
"""
    each_stage = (_HEIGHT + tile.width) * _SLAB + 8
    return Code("few_rows", text, tile.stages * each_stage + tile.width * dtype.itemsize)


@functools.lru_cache(maxsize=1024)
def splits(problem: Problem, target: Target) -> list[Split]:
    """The ways in which the kernel could compute `problem`, the most promising first."""
    a, b, size = problem.a, problem.b, problem.dtype.itemsize
    if not (problem.weights and serves(problem.dtype, target) and problem.rows <= _MOST_ROWS):
        return []
    aligned = all(n * size % 16 == 0 for n in (problem.columns, a.pitch, b.pitch))
    if not (a.by_rows and not b.by_rows and aligned and min(a.alignment, b.alignment) >= 16):
        return []

    def load(split: Split) -> float:
        return _blocks(problem, split) / target.processors

    def promise(split: Split) -> tuple[bool, float, int]:
        """One wave of blocks that fills over half of the GPU, in as few parts as can be."""
        return load(split) > 1, max(0.54 - load(split), 0), split.parts

    slabs = -(-problem.inner * size // _SLAB)
    options = [Split(tile, parts) for tile in TILES for parts in _PARTS if parts <= slabs]
    return sorted((split for split in options if load(split) < 1.5), key=promise)[:_MOST_SPLITS]


def launch_of(
    problem: Problem,
    split: Split,
    pointers: Pointers,
    alpha: float,
    tensor_map: Callable[[Boxes], bytes],
) -> tuple[Geometry, list[int | bytes]]:
    dtype, rows, columns, inner = problem.dtype, problem.rows, problem.columns, problem.inner
    a = tensor_map(Boxes(dtype, pointers.a, rows, inner, problem.a.pitch, _HEIGHT))
    b = tensor_map(Boxes(dtype, pointers.b, columns, inner, problem.b.pitch, split.tile.width))
    options = (split.parts, int(np.float32(alpha).view(np.uint32)), int(problem.gelu))
    geometry = Geometry(_blocks(problem, split), _THREADS, cluster=split.parts)
    return geometry, [a, b, pointers.bias, pointers.result, rows, columns, inner, *options]


def _blocks(problem: Problem, split: Split) -> int:
    return -(-problem.rows // _HEIGHT) * -(-problem.columns // split.tile.width) * split.parts
