"""Fits convolution.cu to a layer: the multiplier, the tile, and the blocks that share one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from cuonnx.compiler import Target
from cuonnx.compiler.fusion import Fusion
from cuonnx.ir.dtypes import DType, computed
from cuonnx.ir.sliding import Conv
from cuonnx.ir.tensor import Tensor
from cuonnx.kernels.few_rows import Boxes
from cuonnx.kernels.source import C_TYPES, Capacity, Code, Geometry
from cuonnx.kernels.stencil import Setting, Stencil

_SLAB = 128  # bytes of a window in one stage
_STAGE_BYTES = 96 << 10  # of one block, so that two fit on a processor of sm_90
_OLD_STAGE_BYTES = 32 << 10
_MOST_PARTS = 8
_BATCH = 8  # pixels whose epilogues load together


class Tiling(NamedTuple):
    height: int  # in pixels
    width: int  # in channels
    parts: int = 1  # blocks that share a tile


def multiplier(dtype: DType, target: Target) -> str:
    if target.architecture < 80 or not target.is_coarse(dtype):
        return "Fmas"
    return "WideMmas" if target.architecture == 90 else "Mmas"


class Convolution(Stencil[Tiling]):
    def __init__(self, fusion: Fusion, storage: Mapping[Tensor, DType], target: Target) -> None:
        assert fusion.anchor
        assert isinstance(fusion.anchor.op, Conv)
        self._groups = fusion.anchor.op.groups
        super().__init__(fusion, storage, target, self._groups)
        self._weights = weights = self.anchor.args[1]
        self._outputs = int(self.channels) // self._groups
        self._inner = int(weights.size) // int(self.channels)
        self._slabs = -(-self._inner * weights.dtype.itemsize // _SLAB)
        self._multiplier = multiplier(weights.dtype, target)
        self._small, self._large = self._tile(64, 64), self._tile(128, 128)
        self._codes: dict[tuple[int, int], Code] = {}

    def guess(self, capacity: Capacity) -> Tiling:
        if self._multiplier == "Fmas":
            return self._small
        pixels, processors = capacity(self.pixels), self.target.processors
        large, small = (self._shared(tile, pixels) for tile in (self._large, self._small))
        return large if self._blocks(large, pixels) >= 0.7 * processors else small

    def usual(self) -> list[Code]:
        if isinstance(self.pixels, int) or self._multiplier == "Fmas":
            return [self.code(self.guess(lambda size: size if isinstance(size, int) else 1))]
        return [self.code(self._small), self.code(self._large)]

    def others(self, capacity: Capacity) -> list[Tiling]:
        if self._multiplier == "Fmas":
            return []
        pixels = capacity(self.pixels)
        tiles = {
            self._tile(*size)
            for size in (
                (64, 32),
                (64, 64),
                (64, 128),
                (128, 64),
                (128, 128),
                (128, 256),
                (256, 64),
            )
        }
        splits = (1, 2, 3, 4, 6, 8) if self._multiplier == "WideMmas" else (1,)
        ways = [tile._replace(parts=parts) for tile in sorted(tiles) for parts in splits]
        room = 2.1 * self.target.processors
        return [
            w
            for w in ways
            if w.parts == 1 or (2 * w.parts <= self._slabs and self._blocks(w, pixels) <= room)
        ]

    def code(self, way: Tiling) -> Code:
        if way[:2] not in self._codes:
            self._codes[way.height, way.width] = self._generate(way.height, way.width)
        return self._codes[way.height, way.width]

    def setting(self, way: Tiling, capacity: Capacity, address: Callable[[Tensor], int]) -> Setting:
        blocks = self._blocks(way, capacity(self.pixels))
        geometry = Geometry(blocks, 2 * way.height, cluster=way.parts)
        if self._multiplier != "WideMmas":
            return Setting(self.code(way), geometry)
        weights, rows, inner = self._weights, int(self.channels), self._inner
        boxes = Boxes(weights.dtype, address(weights.base), rows, inner, inner, way.width)
        return Setting(self.code(way), geometry, [boxes, way.parts])

    def _tile(self, height: int, widest: int) -> Tiling:
        """As narrow as it can be without taking more tiles."""
        across = -(-self._outputs // widest)
        return Tiling(height, -(-self._outputs // (16 * across)) * 16)

    def _shared(self, tile: Tiling, pixels: int) -> Tiling:
        """With as many parts as fit in one wave and have some slabs each."""
        if self._multiplier != "WideMmas":
            return tile
        fitting = self.target.processors // self._blocks(tile, pixels)
        least = 4 if tile == self._small else 8
        return tile._replace(parts=max(1, min(fitting, self._slabs // least, _MOST_PARTS)))

    def _blocks(self, way: Tiling, pixels: int) -> int:
        return -(-pixels // way.height) * -(-self._outputs // way.width) * self._groups * way.parts

    def _generate(self, height: int, width: int) -> Code:
        x, kind = self.anchor, C_TYPES[self.anchor.dtype]
        stage = (height + width) * _SLAB
        room = _STAGE_BYTES if self.target.architecture >= 80 else _OLD_STAGE_BYTES
        alone = width > 128 or height > 128
        stages = min(self._slabs, room * (1 + alone) // stage)
        sums = height * (width + 8) * computed(x.dtype).itemsize
        shared_bytes = max(stages * stage, sums) + 8 * stages

        loads = any(not y.static for y in self.fusion.loads)
        fixed = str(self._weights.static).lower()
        layer = [self.sum_type, self._groups, self._weights.shape[-1], self._outputs, self.lanes]
        layer += [_BATCH if loads else 2, fixed]
        leading = []
        if self._multiplier == "WideMmas":
            leading = ["const __grid_constant__ TensorMap weights", "Int64 parts"]
            how = "WideMmas{weights}, parts"
        else:
            rows = f"{self.pointers[1]}, {self._inner}, {self.channels}"
            how = f"{self._multiplier}<{kind}>{{{{{{{rows}}}}}}}, 1"
        types = f"Layer<{', '.join(map(str, layer))}>, {height}, {width}, {stages}"
        body = [*self.head, f"convolve<{types}>(images, {how}, epilogue);"]
        bounds = f"{2 * height}, {1 if alone else 2}"
        return self.scope.function(
            "convolution.cu", "convolution", bounds, body, shared_bytes, leading
        )
