"""Generates the kernel of a Fusion that reads along one axis and writes along another.

A block takes a tile. Its threads lie `across` the tile to load it into shared memory, and then
`along` it to compute and store, so that neighbouring threads always touch neighbouring memory.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from cuonnx.codegen.builder import C_TYPES, KernelBuilder, block, unrolled, wait_or_leave
from cuonnx.codegen.emitter import ExprEmitter, Level, Value
from cuonnx.codegen.kernel import Kernel
from cuonnx.compiler.placement import address_of
from cuonnx.compiler.schedule.fusion import Fusion
from cuonnx.cuda.launch import LaunchDims
from cuonnx.ir import primitives as p
from cuonnx.ir.dtypes import DType, computed
from cuonnx.ir.symbolic import expr
from cuonnx.ir.symbolic.bounds import Capacity, power_of_two
from cuonnx.ir.symbolic.expr import (
    Dim,
    Symbol,
    ceil_divide,
    gcd_of_coefficients,
    hint,
    product,
    variable,
)
from cuonnx.ir.symbolic.indexing import Index, extents, flatten, split_among, unflatten
from cuonnx.ir.tensor import Tensor

_BLOCK = 512
_SHORTEST = 16  # With less on either side, the cache makes up for loads that lie apart.
_SHARED_BYTES = 48 << 10


class Sides(NamedTuple):
    """The two sides of a transpose. Each is some adjacent axes of the root, which count as one."""

    across: list[Symbol]  # contiguous where it is read
    along: list[Symbol]  # contiguous where it is written


class Tile(NamedTuple):
    wide: int
    high: int

    def fitted(self, width: Dim, height: Dim) -> Tile:
        """Shrinks a side to a short, fixed dimension, and gives its area to the other side."""
        area = self.wide * self.high
        if isinstance(width, int) and width < self.wide:
            wide = max(power_of_two(width), area // _BLOCK)
            return Tile(wide, area // wide)
        if isinstance(height, int) and height < self.high:
            high = max(power_of_two(height), area // _BLOCK)
            return Tile(area // high, high)
        return self


# The first is the default: at odd sizes, long contiguous stores gain more than long loads.
TILES = (Tile(32, 128), Tile(64, 64), Tile(32, 256), Tile(64, 128))


def generate(
    fusion: Fusion,
    storage: Mapping[Tensor, DType],
    sides: Sides,
    tile: Tile,
    builder: KernelBuilder,
) -> Kernel:
    others = [axis for axis in fusion.axes if axis not in sides.across + sides.along]
    width, height = (product(extents(side)) for side in sides)
    wide, high = tile = tile.fitted(builder.narrowed(width), builder.narrowed(height))
    grid = (product(extents(others)), ceil_divide(width, wide), ceil_divide(height, high))
    count = product(grid)

    emitter = _Staged(fusion, builder, storage, tile, width)
    outer, left, top = unflatten(variable("tile", count), grid)
    at = split_among(others, outer)
    at |= split_among(sides.across, variable("across", width))
    at |= split_among(sides.along, variable("along", height))
    emitter.compute(fusion.stores, at)
    before, computing, _ = emitter.end_pass()
    emitter.stores(fusion.stores, at)
    storing = emitter.end_pass()[Level.LANE]

    def each_place(lines: list[str], *, x_first: bool, lanes: int = 1) -> list[str]:
        side = (wide if x_first else high) // lanes
        first = f"threadIdx.x % {side} * {lanes}"
        second = f"threadIdx.x / {side} + chunk * {_BLOCK // side}"
        x, y = (first, second) if x_first else (second, first)
        chunks = wide * high // lanes // _BLOCK
        return unrolled("chunk", chunks, [f"const int x = {x}, y = {y};", *lines])

    def nearest(lanes: int) -> list[str]:
        """Clamps to the edges, because a branch around the loads would serialise them."""
        return [
            f"const Index across = lesser_of<Index>(left + x, {builder.index(width - lanes)});",
            f"const Index along = lesser_of<Index>(top + y, {builder.index(height - 1)});",
        ]

    filling = []
    for fill, lanes in emitter.fills:
        filling += each_place(nearest(lanes) + fill, x_first=True, lanes=lanes)
    inside = f"if (across < {builder.index(width)} && along < {builder.index(height)})"
    storing = ["const Index across = left + x, along = top + y;", *block(inside, storing)]
    body = [
        "const Index tile = blockIdx.x;",
        *wait_or_leave(f"tile >= {builder.index(count)}", count),
        f"const Index left = {builder.index(left * wide)}, top = {builder.index(top * high)};",
        *emitter.registers,
        *filling,
        "__syncthreads();",
        *before,
        *each_place(nearest(1) + computing, x_first=False),
        *each_place(storing, x_first=False),
    ]
    code = builder.function("common.cuh", "transpose", _BLOCK, body)
    return Kernel(code, builder.buffers, [count], _BlockPerTile(count), emitter.checks)


@dataclass(frozen=True)
class _BlockPerTile:
    """The grid of a transpose."""

    tiles: Dim

    def __call__(self, capacity: Capacity) -> LaunchDims:
        return LaunchDims(capacity(self.tiles), _BLOCK)


class _Staged(ExprEmitter):
    """Stages in shared memory the inputs that are contiguous across a tile, while they fit."""

    def __init__(
        self,
        fusion: Fusion,
        builder: KernelBuilder,
        storage: Mapping[Tensor, DType],
        tile: Tile,
        width: Dim,
    ) -> None:
        super().__init__(fusion, builder, 1, math.prod(tile) // _BLOCK, loops=("tile", "along"))
        self._levels["across"], builder.variables["across"] = Level.CHUNK, "across"
        self.fills: list[tuple[list[str], int]] = []  # statements, and the elements that they move
        self._storage, self._tile, self._width, self._room = storage, tile, width, _SHARED_BYTES

    def _load(self, x: Tensor, index: Index) -> Value:
        builder, address, dtype = self._builder, address_of(x, index), self._storage[x]
        if not (place := self._place_for(address, dtype)):
            return super()._load(x, index)
        steps = (address - variable("across", self._width), self._width)
        lanes = math.gcd(_word(dtype), *(gcd_of_coefficients(builder.narrowed(n)) for n in steps))
        source = f"{builder.pointer(x)} + {builder.index(address)}"
        load = f"Pack<{C_TYPES[dtype]}, {lanes}>::load({source})"
        self.fills.append(([f"{load}.store(&{place});"], lanes))
        return self._define(C_TYPES[computed(x.dtype)], place, Level.CHUNK)

    def _gather(self, x: Tensor, index: Index, axis: int) -> Value:
        dtype = computed(x.dtype)
        if not (_picks_elements(x) and (place := self._place_for(flatten(index, x.shape), dtype))):
            return super()._gather(x, index, axis)
        emitter = ExprEmitter(self._fusion, self._builder, 1, prefix=f"g{len(self.fills)}_")
        emitter.checks = self.checks
        value = emitter._gather(x, index, axis)
        self.fills.append(([*chain(*emitter.end_pass()), f"{place} = {value.text};"], 1))
        return self._define(C_TYPES[dtype], place, Level.CHUNK)

    def _place_for(self, address: Dim, dtype: DType) -> str | None:
        """Declares a tile for what is read at `address`, if it needs one and there is room."""
        wide, high = self._tile
        pitch = wide + _word(dtype)  # A column is then spread over all the banks.
        size = high * pitch * dtype.itemsize
        transposes = _stride(address, "across") == 1 and "along" in expr.symbols(address)
        if not transposes or self.depends_on_data(address) or size > self._room:
            return None
        self._room -= size
        name = f"tile{len(self.fills)}"
        self.registers.append(f"alignas(8) __shared__ {C_TYPES[dtype]} {name}[{high}][{pitch}];")
        return f"{name}[y][x]"


class _Addresses(ExprEmitter):
    """Notes where the tensors are read that are at least as large as the result."""

    def __init__(self, fusion: Fusion, storage: Mapping[Tensor, DType]) -> None:
        super().__init__(fusion, KernelBuilder(storage, fusion.writes), 1)
        self.found: list[Dim] = []
        self.value(fusion.root, fusion.stores[fusion.root])

    def _load(self, x: Tensor, index: Index) -> Value:
        self._note(address_of(x, index))
        return Value("", Level.ROW)

    def _gather(self, x: Tensor, index: Index, axis: int) -> Value:
        if _picks_elements(x):
            self._note(flatten(index, x.shape))
        return super()._gather(x, index, axis)

    def _note(self, address: Dim) -> None:
        if expr.symbols(address) >= {*self._fusion.axes} and not self.depends_on_data(address):
            self.found.append(address)


def find_sides(fusion: Fusion, storage: Mapping[Tensor, DType]) -> Sides | None:
    """Finds the sides of the transpose in a Fusion, if it has one that is worth a tile."""
    if not any(isinstance(x.op, p.Permute) for x in fusion.members):
        return None
    for address in _Addresses(fusion, storage).found:
        *groups, along = _contiguous_groups(fusion.axes, address)
        for across in groups:
            shorter = min(hint(product(extents(side))) for side in (across, along))
            if _stride(address, across[-1]) == 1 and shorter >= _SHORTEST:
                return Sides(across, along)
    return None


def _picks_elements(gather: Tensor) -> bool:
    """True if a Gather indexes its source's last axis. It then reads best in its own order."""
    assert isinstance(gather.op, p.Gather)
    return gather.op.axis + len(gather.args) - 1 == gather.args[0].rank


def _word(dtype: DType) -> int:
    """Counts the elements in a bank of shared memory."""
    return max(1, 4 // dtype.itemsize)


def _contiguous_groups(axes: list[Symbol], address: Dim) -> list[list[Symbol]]:
    groups: list[list[Symbol]] = [[]]
    for previous, axis in zip([None, *axes], axes, strict=False):
        stride = _stride(address, axis)
        if previous and (not stride or _stride(address, previous) != stride * (axis.extent or 1)):
            groups.append([])
        groups[-1].append(axis)
    return groups


def _stride(address: Dim, name: str) -> Dim | None:
    """Gives the stride of the variable `name` in `address`, or None if it has no fixed one."""
    terms = {atoms: factor for atoms, factor in expr.terms(address).items() if name in atoms}
    if name in expr.symbols(address - expr.from_terms(terms)):
        return None
    return expr.from_terms({tuple(a for a in atoms if a != name): n for atoms, n in terms.items()})
