"""Configures the kernel for depthwise convolutions and pools."""

from __future__ import annotations

from cuonnx.codegen.builder import combiner, identity
from cuonnx.codegen.dedup import KernelCache
from cuonnx.compiler.lowered_ops import Depthwise
from cuonnx.compiler.schedule.fusion import Fusion
from cuonnx.cuda.launch import Code, LaunchDims
from cuonnx.ir.extern.conv_pool import Pool, Sliding
from cuonnx.ir.symbolic.bounds import Capacity
from cuonnx.ir.symbolic.expr import product
from cuonnx.kernels.conv.base import WindowKernel
from cuonnx.kernels.launchable import Bindings, LaunchSpec
from cuonnx.kernels.registry import implements

_HEADER = "conv/depthwise.cu"
_THREADS = 128
_STRIPS = (1, 2, 4, 7)
_LONG_STRIP = 4
_BUSY = 512  # threads for each SM; with fewer, short strips finish sooner
# Unless it is told how few blocks will do, the compiler saves registers by serialising loads.
_BOUNDS = f"{_THREADS}, {_BUSY // _THREADS}"


@implements(Depthwise, Pool)
class DepthwiseKernel(WindowKernel[int]):
    """A depthwise convolution or a pool. Its config is the number of pixels for each thread."""

    name = "conv_depthwise"

    def __init__(self, fusion: Fusion, cache: KernelCache) -> None:
        super().__init__(fusion, cache)
        assert isinstance(self.anchor.op, Sliding)
        across = self.anchor.op.windows[-1]
        self._overlaps = across.taps > across.stride and across.stride <= 2
        self._lines = product(self.anchor.shape[:-2])
        self.rounded = [self.pixels, self._lines, self.channels]
        self._codes: dict[int, Code] = {}

    def default_config(self, capacity: Capacity) -> int:
        busy = self._threads(_LONG_STRIP, capacity) >= _BUSY * self.target.sm_count
        return _LONG_STRIP if busy and self._overlaps else 1

    def precompiled(self) -> list[Code]:
        if all(isinstance(size, int) for size in self.rounded):
            return [self.code(self.default_config(int))]
        return [self.code(strip) for strip in (1, _LONG_STRIP)[: 1 + self._overlaps]]

    def configs(self, capacity: Capacity) -> list[int]:
        return list(_STRIPS) if self._overlaps else []

    def code(self, config: int) -> Code:
        if config not in self._codes:
            x, types = self.anchor, f"{self.lanes}, {config}, {self.accumulator_type}"
            if isinstance(x.op, Pool):
                nothing = identity(x.op.function, x.dtype)
                name, what = "pool", f"{nothing}, {combiner(x.op.function, x.dtype)}"
            else:
                name, what = "depthwise_conv", self.pointers[1]
                types += f", {x.args[1].shape[-2]}"
            arguments = f"images, {self.builder.index(self.channels)}, {what}, epilogue"
            body = [*self.head, f"{name}<{types}>({arguments});"]
            self._codes[config] = self.builder.function(_HEADER, self.name, _BOUNDS, body)
        return self._codes[config]

    def launch_spec(self, config: int, capacity: Capacity, bindings: Bindings) -> LaunchSpec:
        blocks = -(-self._threads(config, capacity) // _THREADS)
        return LaunchSpec(self.code(config), LaunchDims(blocks, _THREADS), self.buffers)

    def _threads(self, strip: int, capacity: Capacity) -> int:
        strips = (capacity(self.pixels) + capacity(self._lines) * (strip - 1)) // strip
        return strips * capacity(self.channels) // self.lanes
