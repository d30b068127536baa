"""Configures the implicit GEMM convolution: its loader, its mainloop and its candidates."""

from __future__ import annotations

from collections.abc import Iterator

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
from cuonnx.kernels.conv.tiling import Config, Tile, Tiling
from cuonnx.kernels.gemm import library
from cuonnx.kernels.gemm.pingpong_sm90 import PingpongGemm
from cuonnx.kernels.launchable import Bindings, Candidate, LaunchSpec
from cuonnx.kernels.registry import implements

_HEADER, _NAME = "conv/implicit_gemm.cu", "conv_implicit_gemm"
_BATCH = 8  # pixels whose epilogues load together, if they load anything
_MAX_ALGORITHMS = 3  # of cuBLASLt


def mainloop(dtype: DType, target: Target) -> str:
    """Names the mainloop of conv/mainloops.cuh that suits a type and a GPU."""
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
        self._k, self._mainloop = int(weights.shape[1]), mainloop(weights.dtype, cache.target)
        self._uses_wgmma = self._mainloop == "WgmmaMainloop"
        self._tiling = Tiling(self.anchor, cache.target)
        self.rounded = [*dict.fromkeys(map(self._tiling.count, self._tiling.defaults))]
        self._codes: dict[Tile, Code] = {}
        self._pingpong = PingpongGemm(fusion, cache.storage, cache.target)  # for a 1x1 window
        self._storage = cache.storage

    def default_config(self, capacity: Capacity) -> Config:
        return self._tiling.default(capacity)

    def precompiled(self) -> list[Code]:
        if isinstance(self.pixels, int):
            return [self.code(self.default_config(int))]
        return [self.code(Config(tile, 1)) for tile in self._tiling.defaults]

    def configs(self, capacity: Capacity) -> list[Config]:
        return self._tiling.contenders(capacity)

    def code(self, config: Config) -> Code:
        if config.tile not in self._codes:
            self._codes[config.tile] = self._generate(config.tile)
        return self._codes[config.tile]

    def launch_spec(self, config: Config, capacity: Capacity, bindings: Bindings) -> LaunchSpec:
        (tile, split_k), code = config, self.code(config)
        blocks = self._tiling.blocks(config, capacity)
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

    def _generate(self, tile: Tile) -> Code:
        inputs = self.anchor.args[0].shape[-1] // self._groups
        batch = 2 if all(x.is_constant for x in self.fusion.loads) else _BATCH
        layer = [self.accumulator_type, self._groups, inputs, self._tiling.outputs, self.lanes]
        layer += batch, str(self._weights.is_constant).lower()
        box = (1, 1, *tile.box)[-3:] if tile.box else ()
        loader = ["This", "decltype(images)", tile.height, self._tiling.stages(tile), *box]
        types = [
            f"using This = Layer<{', '.join(map(str, layer))}>;",
            f"using Loader = {'Patch' if box else 'Gather'}Loader<{', '.join(map(str, loader))}>;",
        ]
        leading, shared_bytes = [], 0
        if self._uses_wgmma:
            leading = ["const __grid_constant__ TensorMap weights", "Int64 split_k"]
            how = "WgmmaMainloop{weights}, split_k"
            shared_bytes = self.target.max_shared_bytes // 2 + 1536  # so that two do not fit
        else:
            rows = "{" + f"{self.pointers[1]}, {self._k}, {self.channels}" + "}"
            how = f"{self._mainloop}<{C_TYPES[self.anchor.dtype]}>{{{rows}}}, 1"
        call = f"implicit_gemm<This, Loader, {tile.width}>(images, {how}, epilogue);"
        bounds, body = f"{2 * tile.height}, {tile.occupancy}", [*self.head, *types, call]
        return self.builder.function(_HEADER, _NAME, bounds, body, shared_bytes, leading)
