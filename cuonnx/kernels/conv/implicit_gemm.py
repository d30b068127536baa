"""Configures the implicit GEMM convolution: its loader, its mainloop and its candidates."""

from __future__ import annotations

from collections.abc import Iterator

from cuonnx.codegen.builder import C_TYPES
from cuonnx.codegen.dedup import KernelCache
from cuonnx.codegen.prologue import generate_prologue
from cuonnx.compiler.lowered_ops import ConvOperands, TiledConv
from cuonnx.compiler.passes.operands import can_pad_rows, laid_out, matrix
from cuonnx.compiler.schedule.fusion import Fusion
from cuonnx.compiler.target import Target
from cuonnx.cuda.launch import Code, LaunchDims, TmaDescriptor
from cuonnx.cuda.problems import GemmPointers, GemmProblem, Layout
from cuonnx.ir.dtypes import DType
from cuonnx.ir.symbolic.bounds import Bounds, Capacity
from cuonnx.kernels import mma
from cuonnx.kernels.conv import library_match
from cuonnx.kernels.conv.base import WindowKernel, as_sliding
from cuonnx.kernels.conv.tiling import Config, Tile, Tiling
from cuonnx.kernels.gemm import library
from cuonnx.kernels.gemm.pingpong_sm90 import PingpongGemm
from cuonnx.kernels.launchable import Bindings, Candidate, LaunchSpec
from cuonnx.kernels.registry import implements
from cuonnx.kernels.splits import Splits

_HEADER = "conv/implicit_gemm.cu"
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

    name = "conv_implicit_gemm"

    def __init__(self, fusion: Fusion, cache: KernelCache) -> None:
        op = as_sliding(fusion).op
        assert isinstance(op, TiledConv)
        self._groups, self._splits = op.groups, Splits(cache.target)
        super().__init__(fusion, cache, self._groups)
        image, weights, *_, computed = ConvOperands.of(self.anchor)
        self._weights = weights
        self._k, self._mainloop = int(weights.shape[1]), mainloop(weights.dtype, cache.target)
        self._uses_wgmma = self._mainloop == "WgmmaMainloop"
        self._tiling = Tiling(self.anchor, cache.target)
        self.rounded = [*dict.fromkeys(map(self._tiling.count, self._tiling.defaults))]
        self._codes: dict[Tile, Code] = {}
        self._storage = cache.storage
        self.builder.headers += mma.wgmma_headers(self.anchor) * self._uses_wgmma
        self._prologue = ["const NoPrologue prologue{};"]
        if computed:
            how = fusion, self.builder, 16 // image.dtype.itemsize, self.checks, image.base
            self._prologue = generate_prologue("prologue", computed, *how)
        is_gemm = not (op.windows or computed) and op.groups == 1 and weights.is_constant
        self._pingpong = PingpongGemm(fusion, cache.storage, cache.target) if is_gemm else None
        is_whole = can_pad_rows(image) and isinstance(laid_out(image).offset, int)
        self._prefers_pingpong = mma.takes_bytes(self.anchor) and is_whole

    def default_config(self, capacity: Capacity) -> Config:
        return self._tiling.default(capacity)

    def precompiled(self) -> list[Code]:
        large = self._pingpong.precompiled() if self._pingpong and self._prefers_pingpong else []
        if isinstance(self.pixels, int):
            return large or [self.code(self.default_config(int))]
        return [*large, *(self.code(Config(tile, 1)) for tile in self._tiling.defaults)]

    def configs(self, capacity: Capacity) -> list[Config]:
        return self._tiling.contenders(capacity)

    def code(self, config: Config) -> Code:
        if config.tile not in self._codes:
            self._codes[config.tile] = self._generate(config.tile)
        return self._codes[config.tile]

    def launch_spec(self, config: Config, capacity: Capacity, bindings: Bindings) -> LaunchSpec:
        (tile, split_k), code = config, self.code(config)
        blocks = self._tiling.blocks(config, capacity)
        dims = LaunchDims(blocks, 2 * tile.height, cluster=self._splits.cluster(split_k))
        if not self._uses_wgmma:
            leading = [split_k, *self._splits.arguments(split_k, bindings.backend)]
            return LaunchSpec(code, dims, self.buffers, leading)
        # Blocks that start early crowd onto the first idle SMs, unless two cannot fit.
        apart = blocks <= self.target.sm_count and tile.height > 64
        address, n, k = bindings.addresses[self._weights.base], int(self.channels), self._k
        weights = TmaDescriptor(self._weights.dtype, address, n, k, k, tile.width)
        return LaunchSpec(code, dims, self.buffers, [weights, split_k], code.shared_bytes * apart)

    def preferred_candidate(self, bindings: Bindings) -> Candidate | None:
        if not (self._pingpong and self._prefers_pingpong):
            return None
        is_default = self._pingpong.is_default(self._rows(bindings.bounds))
        return next(self.other_candidates(bindings), None) if is_default else None

    def other_candidates(self, bindings: Bindings) -> Iterator[Candidate]:
        """Lists our persistent GEMM if the window is 1x1."""
        image, bounds, address = self.anchor.args[0], bindings.bounds, bindings.addresses
        if not (self._pingpong and (view := matrix(image)) and view.by_rows):
            return
        sizes = self._rows(bounds), int(self.channels), int(image.shape[1])
        a, b = Layout(bounds.exact(view.pitch), True, 0, 16), Layout(self._k, False, 0, 16)
        problem = GemmProblem(image.dtype, 1, *sizes, a, b, bias=False, gelu=False, weights=True)
        first = address[image.base] + bounds.exact(view.offset) * image.dtype.itemsize
        pointers = GemmPointers(address[self.fusion.root], first, address[self._weights.base])
        yield from self._pingpong.candidates(problem, pointers)

    def library_candidates(self, bindings: Bindings) -> Iterator[Candidate]:
        """Lists cuBLASLt's algorithms if the window is 1x1, and then cuDNN's plans."""
        backend, exact = bindings.backend, bindings.bounds.exact
        if whole := library_match.match_conv_bias_act(self.fusion, self._storage):
            problem, pointers = whole.problem(exact), whole.pointers(bindings)
            if gemm := problem.as_gemm():
                operands = GemmPointers(*pointers[:4])
                yield from library.candidates(gemm, operands, backend, _MAX_ALGORITHMS)
            yield from library_match.cudnn_candidates(problem, pointers, backend)

    def _rows(self, bounds: Bounds) -> int:
        return (bounds.capacity if bounds.sizes is None else bounds.exact)(self.pixels)

    def _generate(self, tile: Tile) -> Code:
        inputs, weight = self.anchor.args[0].shape[-1] // self._groups, C_TYPES[self._weights.dtype]
        batch = 2 if all(x.is_constant for x in self.fusion.loads) else _BATCH
        layer = [self.accumulator_type, weight, self._groups, inputs, self._tiling.outputs]
        flags = self._weights.is_constant, self._tiling.is_main_path
        layer += self.lanes, batch, *(str(flag).lower() for flag in flags)
        box = (self._tiling.patch_buffers(tile), *(1, 1, *tile.box)[-3:]) if tile.box else ()
        loader = ["This", "decltype(images)", tile.height, self._tiling.stages(tile), *box]
        units = max(4, -(-4 * tile.width // tile.height))  # that a thread copies of one operand
        copies = "AsyncCopies" if self.target.has_cp_async else f"RegisterCopies<{units}>"
        leading, shared_bytes = ["Int64 split_k", *self._splits.parameters], 0
        if self._uses_wgmma:
            leading.insert(0, "const __grid_constant__ TensorMap weights")
            loop = f"WgmmaMainloop<{mma.operands(self.anchor)}> mainloop{{weights}}"
            shared_bytes = self.target.max_shared_bytes // 2 + 1536  # so that two do not fit
        else:
            rows = "{" + f"{self.pointers[1]}, {self._k}, {self.channels}" + "}"
            loop = f"{self._mainloop}<{mma.operands(self.anchor)}, {weight}> mainloop{{{{{rows}}}}}"
        shape = f"{tile.width}, {self._tiling.unrolled(tile)}"
        plugs = f"mainloop, split_k, {self._splits.value}, prologue, epilogue"
        body = [
            *self.head,
            *self._prologue,
            f"using This = Layer<{', '.join(map(str, layer))}>;",
            f"using Loader = {'Patch' if box else 'Gather'}Loader<{', '.join(map(str, loader))}>;",
            f"const {loop};",
            f"implicit_gemm<This, Loader, {shape}, {copies}>(images, {plugs});",
        ]
        bounds = f"{2 * tile.height}, {self._tiling.occupancy(tile)}"
        return self.builder.function(_HEADER, self.name, bounds, body, shared_bytes, leading)
