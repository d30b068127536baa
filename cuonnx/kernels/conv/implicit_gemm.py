"""Configures the implicit GEMM convolution: its mainloop, its tile and its split-K."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cuonnx.codegen.builder import C_TYPES
from cuonnx.codegen.dedup import KernelCache
from cuonnx.compiler.lowered_ops import TiledConv
from cuonnx.compiler.schedule.fusion import Fusion
from cuonnx.compiler.target import Target
from cuonnx.cuda.launch import Code, LaunchDims, TmaDescriptor
from cuonnx.cuda.problems import GemmPointers
from cuonnx.ir.dtypes import DType
from cuonnx.ir.symbolic.bounds import Capacity
from cuonnx.kernels.conv import library_match
from cuonnx.kernels.conv.base import WindowKernel
from cuonnx.kernels.gemm import library
from cuonnx.kernels.gemm.pingpong_sm90 import PingpongGemm
from cuonnx.kernels.launchable import Bindings, Candidate, LaunchSpec
from cuonnx.kernels.registry import implements

_HEADER, _NAME = "conv/implicit_gemm.cu", "conv_implicit_gemm"
_BLOCK_K_BYTES = 128
_STAGE_BYTES = 96 << 10  # of one block, so that two fit on an SM of sm_90, and one elsewhere
_OLD_STAGE_BYTES = 32 << 10  # where that does not fit
_SPLITS_K = (1, 2, 3, 4, 6, 8)
_BATCH = 8  # pixels whose epilogues load together, if they load anything
_MAX_CONFIGS = 5
_MAX_ALGORITHMS = 3  # of cuBLASLt


class Tile(NamedTuple):
    height: int  # in pixels
    width: int  # in channels

    @property
    def occupancy(self) -> int:
        """The number of blocks that must fit in the registers of an SM."""
        return 1 if self.height * self.width > 128 * 128 else 2


class Config(NamedTuple):
    tile: Tile
    split_k: int  # blocks that share a tile


DEFAULT_TILES = (Tile(64, 64), Tile(128, 128))
TUNED_TILES = (Tile(64, 32), Tile(64, 128), Tile(128, 64), Tile(192, 64))
WGMMA_TILES = (Tile(128, 256), Tile(192, 128))


def mainloop(dtype: DType, target: Target) -> str:
    """Names the mainloop of conv/implicit_gemm.cu that suits a type and a GPU."""
    if not target.allows_tensor_cores(dtype):
        return "SimtMainloop"
    return "WgmmaMainloop" if target.mma == "wgmma" else "MmaMainloop"


@implements(TiledConv)
class ImplicitGemm(WindowKernel[Config]):
    """A convolution as a GEMM, in which M is the pixels, N the channels and K the window."""

    def __init__(self, fusion: Fusion, cache: KernelCache) -> None:
        assert fusion.anchor
        assert isinstance(fusion.anchor.op, TiledConv)
        self._groups = fusion.anchor.op.groups
        super().__init__(fusion, cache, self._groups)
        self._weights = weights = self.anchor.args[1]
        self._outputs, self._k = int(self.channels) // self._groups, int(weights.shape[1])
        self._k_tiles = -(-self._k * weights.dtype.itemsize // _BLOCK_K_BYTES)
        self._mainloop = mainloop(weights.dtype, cache.target)
        self._uses_wgmma = self._mainloop == "WgmmaMainloop"
        self._is_simt = self._mainloop == "SimtMainloop"
        self._default_tiles = self._fitted(DEFAULT_TILES[:1] if self._is_simt else DEFAULT_TILES)
        self._codes: dict[Tile, Code] = {}
        self._pingpong = PingpongGemm(fusion, cache.storage, cache.target)  # for a 1x1 window
        self._storage = cache.storage

    def default_config(self, capacity: Capacity) -> Config:
        return self._ranked(self._default_tiles, capacity(self.pixels))[0]

    def precompiled(self) -> list[Code]:
        if isinstance(self.pixels, int):
            return [self.code(self.default_config(int))]
        return [self.code(Config(tile, 1)) for tile in self._default_tiles]

    def configs(self, capacity: Capacity) -> list[Config]:
        if self._is_simt:
            return []
        tiles = self._fitted(DEFAULT_TILES + TUNED_TILES + WGMMA_TILES * self._uses_wgmma)
        return self._ranked(tiles, capacity(self.pixels))[:_MAX_CONFIGS]

    def code(self, config: Config) -> Code:
        if config.tile not in self._codes:
            self._codes[config.tile] = self._generate(config.tile)
        return self._codes[config.tile]

    def launch_spec(self, config: Config, capacity: Capacity, bindings: Bindings) -> LaunchSpec:
        (tile, split_k), code = config, self.code(config)
        blocks = self._blocks(config, capacity(self.pixels))
        dims = LaunchDims(blocks, 2 * tile.height, cluster=split_k)
        if not self._uses_wgmma:
            return LaunchSpec(code, dims, self.buffers)
        # Blocks that start early crowd onto the first idle SMs, unless two cannot fit.
        apart = blocks <= self.target.sm_count and tile.height > 64
        address, n, k = bindings.addresses[self._weights.base], int(self.channels), self._k
        weights = TmaDescriptor(self._weights.dtype, address, n, k, k, tile.width)
        return LaunchSpec(code, dims, self.buffers, [weights, split_k], code.shared_bytes * apart)

    def other_candidates(self, bindings: Bindings) -> Iterator[Candidate]:
        """Lists our GEMM if the window is 1x1."""
        conv = library_match.match_conv(self.fusion) if self._weights.is_constant else None
        if conv and (gemm := conv.problem(bindings.bounds.exact).as_gemm()):
            operands = GemmPointers(*conv.pointers(bindings)[:4])
            yield from self._pingpong.candidates(gemm._replace(weights=True), operands)

    def library_candidates(self, bindings: Bindings) -> Iterator[Candidate]:
        """Lists cuBLASLt's algorithms if the window is 1x1, and then cuDNN's plans."""
        backend, exact = bindings.backend, bindings.bounds.exact
        if whole := library_match.match_conv_bias_act(self.fusion, self._storage):
            problem, pointers = whole.problem(exact), whole.pointers(bindings)
            if gemm := problem.as_gemm():
                operands = GemmPointers(*pointers[:4])
                yield from library.candidates(gemm, operands, backend, _MAX_ALGORITHMS)
            yield from library_match.cudnn_candidates(problem, pointers, backend)

    def _fitted(self, tiles: Iterable[Tile]) -> list[Tile]:
        """Narrows each tile as far as it can without the channels needing more tiles.

        A tile of which shared memory cannot hold two stages gets half the width.
        """
        most = (self.target.max_shared_bytes - 1) // (2 * _BLOCK_K_BYTES)
        tiles = [Tile(h, w if h + w <= most else w // 2) for h, w in tiles]
        counts = [(height, -(-self._outputs // width)) for height, width in tiles]
        return [*dict.fromkeys(Tile(h, -(-self._outputs // (16 * n)) * 16) for h, n in counts)]

    def _ranked(self, tiles: Iterable[Tile], pixels: int) -> list[Config]:
        splits = [n for n in _SPLITS_K if n == 1 or (self._uses_wgmma and 2 * n <= self._k_tiles)]
        configs = [Config(tile, split_k) for tile in tiles for split_k in splits]
        return sorted(configs, key=lambda config: self._microseconds(config, pixels))

    def _microseconds(self, config: Config, pixels: int) -> float:
        """Estimates a time for ranking. It is fitted to ResNet and MobileNet layers on an H200."""
        (height, width), split_k = config
        usable = self.target.sm_count * (1 if split_k <= 2 else 0.85)  # Clusters leave some idle.
        load, k_tiles = -(-self._blocks(config, pixels) // usable), -(-self._k_tiles // split_k)
        busy = load * height * (k_tiles * (width + 140) * 1e-5 + width * 1e-4)
        waiting = -(-load // config.tile.occupancy) * k_tiles * 0.25
        return busy + waiting + (1.3 + load * height * width * 3e-5) * (split_k > 1)

    def _blocks(self, config: Config, pixels: int) -> int:
        (height, width), split_k = config
        return -(-pixels // height) * -(-self._outputs // width) * self._groups * split_k

    def _stages(self, tile: Tile) -> int:
        room = _STAGE_BYTES if self.target.max_shared_bytes > _STAGE_BYTES else _OLD_STAGE_BYTES
        fitting = 2 * room // tile.occupancy // (sum(tile) * _BLOCK_K_BYTES)
        return min(self._k_tiles, max(fitting, 2))

    def _generate(self, tile: Tile) -> Code:
        inputs = self.anchor.args[0].shape[-1] // self._groups
        batch = 2 if all(x.is_constant for x in self.fusion.loads) else _BATCH
        layer = [self.accumulator_type, self._groups, inputs, self._outputs, self.lanes, batch]
        layer.append(str(self._weights.is_constant).lower())
        types = f"Layer<{', '.join(map(str, layer))}>, {tile.height}, {tile.width}"
        leading, shared_bytes = [], 0
        if self._uses_wgmma:
            leading = ["const __grid_constant__ TensorMap weights", "Int64 split_k"]
            how = "WgmmaMainloop{weights}, split_k"
            shared_bytes = self.target.max_shared_bytes // 2 + 1536  # so that two do not fit
        else:
            rows = "{" + f"{self.pointers[1]}, {self._k}, {self.channels}" + "}"
            how = f"{self._mainloop}<{C_TYPES[self.anchor.dtype]}>{{{rows}}}, 1"
        call = f"implicit_gemm<{types}, {self._stages(tile)}>(images, {how}, epilogue);"
        bounds, body = f"{2 * tile.height}, {tile.occupancy}", [*self.head, call]
        return self.builder.function(_HEADER, _NAME, bounds, body, shared_bytes, leading)
