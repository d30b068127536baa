"""Chooses the kernel of a Fusion that has no anchor, and generates the plainest kind."""

from __future__ import annotations

from collections.abc import Mapping

from cuonnx.compiler.calls import Target
from cuonnx.compiler.fusion import Fusion
from cuonnx.ir import expr
from cuonnx.ir.dtypes import FLOATS, DType
from cuonnx.ir.expr import Symbol, content
from cuonnx.ir.indexing import split_among
from cuonnx.ir.tensor import Tensor
from cuonnx.kernels import rows, transposed
from cuonnx.kernels.elements import Elements
from cuonnx.kernels.source import (
    BLOCK,
    Capacity,
    Geometry,
    Kernel,
    Scope,
    block,
    block_size,
    wait_or_leave,
)


def generate(fusion: Fusion, storage: Mapping[Tensor, DType], target: Target) -> Kernel:
    types = {storage[x] for x in (*fusion.reads, *fusion.writes)}
    lanes = min(8, 16 // min(dtype.itemsize for dtype in (types & FLOATS or types)))
    scope = Scope(storage, fusion.writes)
    if fusion.reductions:
        return rows.generate(fusion, scope, lanes, target)
    return transposed.generate(fusion, storage) or _pointwise(fusion, scope, lanes)


def _pointwise(fusion: Fusion, scope: Scope, lanes: int) -> Kernel:
    """A thread takes one run of elements. Buffers are padded, so the last run may overhang."""
    count = fusion.root.size
    elements = Elements(fusion, scope, lanes)
    position = expr.of(Symbol("run", extent=expr.ceil_divide(count, lanes))) * lanes + elements.lane
    packs, stores = elements.stores(fusion.stores, split_among(fusion.axes, position))
    row, chunk, lane = elements.end_pass()
    work = [*row, *chunk, *packs, *elements.each_lane(lane), *stores]
    if content(count) % lanes:
        # A test for each lane would make its loads wait for those of the lane before.
        tested = block(f"if ({scope.index(position)} < {scope.index(count)})", lane)
        last = [*row, *chunk, *packs, *elements.each_lane(tested), *stores]
        whole = f"if (run < {scope.index(count // lanes)})"
        work = [*block(whole, work), *block("else", last)]
    body = [
        "const Index run = Index(blockIdx.x) * blockDim.x + threadIdx.x;",
        *wait_or_leave(f"run * {lanes} >= {scope.index(count)}", count),
        *work,
    ]

    def geometry(capacity: Capacity) -> Geometry:
        runs = -(-capacity(count) // lanes)
        return Geometry(-(-runs // block_size(runs)), block_size(runs))

    code = scope.function("fused.cuh", "pointwise", BLOCK, body)
    return Kernel(code, scope.buffers, [count], geometry, elements.checks)
