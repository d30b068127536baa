"""Lists the ways to cut a convolution into tiles, and estimates which of them is fastest."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cuonnx.compiler.lowered_ops import TiledConv
from cuonnx.compiler.target import Target
from cuonnx.ir.symbolic.bounds import Capacity
from cuonnx.ir.symbolic.expr import Dim, ceil_divide, hint, product
from cuonnx.ir.tensor import Tensor
from cuonnx.kernels.splits import Splits

_BLOCK_K_BYTES = 128
_STAGE_BYTES = 96 << 10  # of one block, so that two fit on an SM of sm_90, and one elsewhere
_OLD_STAGE_BYTES = 32 << 10  # where that does not fit
_SPARE_BYTES = 2 << 10  # of a block's shared memory, for the driver and the barriers
_PATCH_STAGES = range(3, 7)
_THREADS_OF_AN_SM = ((32, 1024), (64, 768), (128, 512))  # up to each width, with a patch
_SPLITS_K = (1, 2, 3, 4, 6, 8)
_MIN_FILL = 0.7  # of the rows of a patch's tile that are pixels, on average
_MIN_REUSE = 2  # times that the windows of a tile read each pixel of its patch
_MAX_PIXEL = 2 << 10  # bytes in a patch; the smallest block loads that many at once
_MAX_CONFIGS = 6
_MAX_UNROLLED = 48  # k-tiles
_NARROW = 32  # channels
_MUCH_WORK = 4e8  # multiplications
_MMA_SLOWNESS, _SIMT_SLOWNESS = 1.5, 6  # of a k-tile, beside wgmma's
_MAX_SLOWDOWN = 1.5  # that is estimated for a config that autotuning still tries


class Tile(NamedTuple):
    height: int  # in pixels
    width: int  # in channels
    box: tuple[int, ...] = ()  # the pixels along each axis, if it is loaded as a patch


class Config(NamedTuple):
    tile: Tile
    split_k: int  # blocks that share a tile


DEFAULT_TILES = (Tile(64, 64), Tile(128, 128))
TUNED_TILES = (Tile(64, 32), Tile(64, 128), Tile(128, 64), Tile(192, 64))
WGMMA_TILES = (Tile(128, 256), Tile(192, 128))
PATCH_TILES = (*(Tile(128, n) for n in (128, 64, 80, 160, 256)), Tile(64, 64), Tile(64, 128))
TALL_TILES = (Tile(256, 128), Tile(192, 64))  # of patches; a default must be narrow to be tall


class Tiling:
    """The tiles of one TiledConv. Each takes any size, but a box suits that of the first call."""

    def __init__(self, x: Tensor, target: Target) -> None:
        assert isinstance(x.op, TiledConv)
        self._x, self._op, self._target = x, x.op, target
        self.outputs = int(x.shape[-1]) // x.op.groups
        dtype = x.args[0].dtype
        self._k_tiles = -(-int(x.args[1].shape[1]) * dtype.itemsize // _BLOCK_K_BYTES)
        self._pixel_bytes = int(x.args[0].shape[-1]) // x.op.groups * dtype.itemsize
        is_chunked = self._pixel_bytes % _BLOCK_K_BYTES == 0
        self._chunks = self._pixel_bytes // _BLOCK_K_BYTES if is_chunked else 1
        has_mma = target.allows_tensor_cores(dtype)
        self._has_wgmma = has_mma and target.mma == "wgmma"
        self._slowness = 1 if self._has_wgmma else _MMA_SLOWNESS if has_mma else _SIMT_SLOWNESS
        # Doubles, and floats for which the user has turned TF32 off, get one small kernel.
        self.is_main_path = has_mma or (dtype.itemsize <= 4 and not target.has_ampere_mma)
        self.count = functools.cache(self._count)
        self.occupancy = functools.cache(self._occupancy)
        self.defaults = [*dict.fromkeys([*self._fitted(DEFAULT_TILES[:1]), *self._large_default()])]

    def _large_default(self) -> list[Tile]:
        """Chooses the tile for large calls, which is fitted to the first call if that is one."""
        gathered = self._fitted(DEFAULT_TILES[1:] * self.is_main_path)
        if hint(self._x.size) * int(self._x.args[1].shape[1]) < _MUCH_WORK:
            return self._patches(PATCH_TILES[:1], hint) or gathered
        tiles = PATCH_TILES + TALL_TILES[:1] * (self.outputs <= _NARROW)
        ranked = self._ranked([*gathered, *self._patches(tiles, hint)], hint)
        return [config.tile for config in ranked[:1]]

    def default(self, capacity: Capacity) -> Config:
        return self._ranked(self.defaults, capacity)[0]

    def contenders(self, exact: Capacity) -> list[Config]:
        """Lists the configs that may be fastest, with the best of each loader among them."""
        if not self.is_main_path:
            return []
        tiles = self._fitted(DEFAULT_TILES + TUNED_TILES + WGMMA_TILES * self._has_wgmma)
        ranked = self._ranked([*tiles, *self._patches(PATCH_TILES + TALL_TILES, exact)], exact)
        leaders = {bool(config.tile.box): config for config in reversed(ranked)}
        limit = _MAX_SLOWDOWN * self.microseconds(ranked[0], exact)
        close = (x for x in ranked if self.microseconds(x, exact) <= limit)
        return [*dict.fromkeys([*leaders.values(), *close])][:_MAX_CONFIGS]

    def _count(self, tile: Tile) -> Dim:
        """Counts the boxes of all images, or their pixels if the tile has no box."""
        batch, *sizes, _ = self._x.shape
        return batch * product(map(ceil_divide, sizes, tile.box) if tile.box else sizes)

    def blocks(self, config: Config, capacity: Capacity) -> int:
        tile, count = config.tile, capacity(self.count(config.tile))
        down = count if tile.box else -(-count // tile.height)
        return down * -(-self.outputs // tile.width) * self._op.groups * config.split_k

    def _occupancy(self, tile: Tile) -> int:
        """Counts the blocks that must fit in the registers and the shared memory of an SM."""
        if not tile.box:
            return 1 if tile.height * tile.width > 128 * 128 else 2
        threads = next((n for widest, n in _THREADS_OF_AN_SM if tile.width <= widest), 0)
        most = max(threads // (2 * tile.height), 1)
        # A short tile gives up more for a third block: its second patch, and its fourth stage.
        patches = min(self._chunks, 1 if tile.height == 64 else 2)
        has_room = self._room_for_weights(tile, patches, 3) >= 3 + (tile.height > 64)
        return min(most, 2 + has_room)

    def stages(self, tile: Tile) -> int:
        if tile.box:
            room = self._room_for_weights(tile, self.patch_buffers(tile), self.occupancy(tile))
            return min(self._k_tiles, room, _PATCH_STAGES[-1])
        room = _STAGE_BYTES if self._target.max_shared_bytes > _STAGE_BYTES else _OLD_STAGE_BYTES
        fitting = 2 * room // self.occupancy(tile) // ((tile.height + tile.width) * _BLOCK_K_BYTES)
        return min(self._k_tiles, max(fitting, 2))

    def unrolled(self, tile: Tile) -> int:
        """Counts the k-tiles that the mainloop unrolls, which makes a patch's taps constants."""
        grain = self._k_tiles // self._grains(tile)
        return grain if grain <= _MAX_UNROLLED else 1

    def patch_buffers(self, tile: Tile) -> int:
        """Gives 2 if there is a next patch, and room to load it ahead."""
        room = self._room_for_weights(tile, 2, self.occupancy(tile))
        return 1 + (self._chunks > 1 and room >= _PATCH_STAGES[0])

    def microseconds(self, config: Config, capacity: Capacity) -> float:
        """Estimates a time for ranking. It is fitted to the layers of common models on an H200."""
        tile, split_k = config
        usable = self._target.sm_count * (1 if split_k <= 2 else 0.85)  # Clusters leave some idle.
        load, grains = -(-self.blocks(config, capacity) // usable), self._grains(tile)
        own, area = -(-grains // split_k), tile.height * tile.width
        k_tiles, merging = own * self._k_tiles / grains, (1.3 + load * area * 3e-5) * (split_k > 1)
        if tile.box:
            busy = k_tiles * area * 1.45e-5 + own * self._patch_bytes(tile) * 1.4e-5
            waiting = k_tiles * 0.12 + 1.6 + 0.4 * (own - 1) * (self.patch_buffers(tile) == 1)
        else:
            busy = k_tiles * tile.height * (tile.width + 140) * 1e-5 * self._slowness
            waiting = k_tiles * 0.25
        rounds = -(-load // self.occupancy(tile))
        return load * (busy + area * 1e-4) + rounds * waiting + merging * (1.4 if tile.box else 1)

    def _ranked(self, tiles: Iterable[Tile], capacity: Capacity) -> list[Config]:
        groups = {tile: self.blocks(Config(tile, 1), capacity) for tile in tiles}
        splits = Splits(self._target)

        def may_split(tile: Tile, n: int) -> bool:
            is_long = self.is_main_path and 2 * n <= self._k_tiles and n <= self._grains(tile)
            return is_long and splits.fits(groups[tile], n, 4 * tile.height * tile.width)

        configs = [Config(x, n) for x in groups for n in _SPLITS_K if n == 1 or may_split(x, n)]
        return sorted(configs, key=lambda config: self.microseconds(config, capacity))

    def _grains(self, tile: Tile) -> int:
        """Counts the parts of K that no split divides."""
        return self._chunks if tile.box else self._k_tiles

    def _fitted(self, tiles: Iterable[Tile]) -> list[Tile]:
        """Narrows each tile as far as it can without the channels needing more tiles.

        A tile of which shared memory cannot hold two stages gets half the width.
        """
        most = (self._target.max_shared_bytes - 1) // (2 * _BLOCK_K_BYTES)
        tiles = [Tile(h, w if h + w <= most else w // 2) for h, w, _ in tiles]
        counts = [(height, -(-self.outputs // width)) for height, width, _ in tiles]
        return [*dict.fromkeys(Tile(h, -(-self.outputs // (16 * n)) * 16) for h, n in counts)]

    def _patches(self, tiles: Iterable[Tile], likely: Capacity) -> list[Tile]:
        """Gives each tile a box, and keeps those for which a patch pays and fits."""
        sizes, windows = tuple(map(likely, self._x.shape[1:-1])), self._op.windows
        is_loadable = self._pixel_bytes % 32 == 0 and self._pixel_bytes <= _MAX_PIXEL * self._chunks
        if not (self._has_wgmma and sizes and all(sizes) and is_loadable):
            return []
        reaches = tuple((window.stride, int(window.span(0))) for window in windows)
        taps, kept = math.prod(window.taps for window in windows), []
        for tile in self._fitted(tiles):
            tile = tile._replace(box=(box := _box(sizes, reaches, tile.height)))
            is_full = math.prod(sizes) >= _MIN_FILL * _count(sizes, box) * tile.height
            is_reused = taps * math.prod(box) >= _MIN_REUSE * self._patch_pixels(tile)
            fits = self._room_for_weights(tile, 1, self.occupancy(tile)) >= _PATCH_STAGES[0]
            if is_full and is_reused and fits:
                kept.append(tile)
        return kept

    def _patch_pixels(self, tile: Tile) -> int:
        return math.prod(int(w.span(n)) for w, n in zip(self._op.windows, tile.box, strict=True))

    def _patch_bytes(self, tile: Tile) -> int:
        return self._patch_pixels(tile) * (self._pixel_bytes // self._chunks + 16)

    def _room_for_weights(self, tile: Tile, patches: int, blocks: int) -> int:
        """Counts the k-tiles of weights that each of an SM's blocks can keep beside its patches."""
        room = self._target.max_shared_bytes // blocks - _SPARE_BYTES
        return (room - patches * self._patch_bytes(tile)) // (tile.width * _BLOCK_K_BYTES)


def _count(sizes: Sequence[int], box: Sequence[int]) -> int:
    return math.prod(-(-size // side) for size, side in zip(sizes, box, strict=True))


@functools.lru_cache(maxsize=1024)
def _box(
    sizes: tuple[int, ...], reaches: tuple[tuple[int, int], ...], most: int
) -> tuple[int, ...]:
    """Finds a box of up to `most` pixels, of which few cover an image, and whose patch is small.

    Along each axis, a patch has the first of `reaches` for each pixel, and then the second.
    """

    def cost(box: tuple[int, ...]) -> float:
        patch = math.prod(n * each + extra for n, (each, extra) in zip(box, reaches, strict=True))
        conflicts = 1 if box[-1] % 8 == 0 else 1.05  # An ldmatrix then crosses the end of a line.
        return _count(sizes, box) * (most + patch / 4) * conflicts

    sides = ({-(-size // -(-size // n)) for n in range(1, most + 1)} for size in sizes[1:])
    inner = (each for each in itertools.product(*sides) if math.prod(each) <= most)
    return min(((min(most // math.prod(x), sizes[0]), *x) for x in sorted(inner)), key=cost)
