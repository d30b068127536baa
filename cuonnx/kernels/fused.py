"""Chooses the kernel of a Fusion that has no anchor, and generates the plainest kind."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache, partial

from cuonnx.compiler.calls import Target
from cuonnx.compiler.fusion import Fusion
from cuonnx.ir import expr
from cuonnx.ir.dtypes import FLOATS, DType
from cuonnx.ir.expr import Symbol, content, product
from cuonnx.ir.indexing import extents, split_among
from cuonnx.ir.tensor import Tensor
from cuonnx.kernels import rows, transposed
from cuonnx.kernels.elements import Elements
from cuonnx.kernels.source import (
    BLOCK,
    Capacity,
    Chain,
    Geometry,
    Kernel,
    Rivals,
    Scope,
    block,
    block_size,
    wait_or_leave,
)


def generate(fusion: Fusion, storage: Mapping[Tensor, DType], target: Target) -> Chain:
    """Its rivals share the work out differently, and know the sizes that decide on wide loads."""
    types = {storage[x] for x in (*fusion.reads, *fusion.writes)}
    lanes = min(8, 16 // min(dtype.itemsize for dtype in (types & FLOATS or types)))
    ways: list[Callable[[Scope], Kernel]] = [partial(_pointwise, fusion, lanes)]
    inner = fusion.columns or fusion.axes[1:][-1:]
    if fusion.reductions:
        ways = [partial(rows.generate, fusion, target, lanes, held) for held in rows.HELD]
    elif sides := transposed.find_sides(fusion, storage):
        ways = [partial(transposed.generate, fusion, storage, sides, t) for t in transposed.TILES]
        inner = sides.across + sides.along
    kernel = ways[0](Scope(storage, fusion.writes))
    symbols = sorted(expr.symbols(product(extents(inner))))

    @lru_cache(maxsize=256)
    def rivals(*values: int) -> list[Kernel]:
        known = dict(zip(symbols, values, strict=True))
        kernels = (way(Scope(storage, fusion.writes, known)) for way in ways)
        return [*{rival.code: rival for rival in kernels if rival.code != kernel.code}.values()]

    if len(ways) == 1 and not symbols:
        return Chain(kernel)
    elements = product(extents(fusion.axes))
    return Chain(kernel, rivals=Rivals(elements, [*map(expr.of, symbols)], rivals))


def _pointwise(fusion: Fusion, lanes: int, scope: Scope) -> Kernel:
    """A thread takes one run of elements. Buffers are padded, so the last run may overhang."""
    count = fusion.root.size
    elements = Elements(fusion, scope, lanes)
    position = expr.of(Symbol("run", extent=expr.ceil_divide(count, lanes))) * lanes + elements.lane
    packs, stores = elements.stores(fusion.stores, split_among(fusion.axes, position))
    row, chunk, lane = elements.end_pass()
    work = [*row, *chunk, *packs, *elements.each_lane(lane), *stores]
    if content(scope.narrowed(count)) % lanes:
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
