"""The base class of convolution and pooling kernels: their window, epilogue and candidates."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import Generic, TypeVar

from cuonnx.codegen.builder import C_TYPES, KernelBuilder, indented
from cuonnx.codegen.dedup import KernelCache
from cuonnx.codegen.epilogue import generate_epilogue
from cuonnx.compiler.lowered_ops import ConvOperands, Linear, TiledConv
from cuonnx.compiler.passes.operands import laid_out
from cuonnx.compiler.schedule.fusion import Fusion
from cuonnx.cuda.launch import Code
from cuonnx.ir.dtypes import computed
from cuonnx.ir.extern.conv_pool import Pool, Sliding, Window
from cuonnx.ir.symbolic.bounds import Bounds, Capacity
from cuonnx.ir.symbolic.expr import gcd_of_coefficients, product
from cuonnx.ir.tensor import Tensor
from cuonnx.kernels import mma
from cuonnx.kernels.launchable import Bindings, Candidate, Candidates, Launchable, LaunchSpec

_Config = TypeVar("_Config")


class WindowKernel(Launchable, Generic[_Config]):
    """A kernel that slides a window over images. Each of its configs takes any size."""

    name: str  # of its kernel
    checks: list[str]

    def __init__(self, fusion: Fusion, cache: KernelCache, groups: int = 1) -> None:
        self.fusion, self.target = fusion, cache.target
        self.anchor = x = as_sliding(fusion)
        self.pixels, self.channels = product(x.shape[:-1]), x.shape[-1]
        self.rounded = [self.pixels]
        widest = mma.epilogue_lanes(fusion, cache.storage)
        self.lanes = math.gcd(widest, gcd_of_coefficients(self.channels // groups))
        self.accumulator_type = C_TYPES[computed(x.dtype)]
        self.builder = KernelBuilder(cache.storage, fusion.writes)
        images = self._images()
        epilogue = generate_epilogue(fusion, self.builder, self.lanes)
        self.head, self.checks = [*images, *epilogue.lines], epilogue.checks
        self.pointers = [self.builder.pointer(arg.base) for arg in x.args[:2]]
        self.buffers = self.builder.buffers

    @abstractmethod
    def default_config(self, capacity: Capacity) -> _Config:
        """Chooses a good config for these sizes, whose code is precompiled."""

    @abstractmethod
    def configs(self, capacity: Capacity) -> list[_Config]:
        """Lists the configs that are worth timing for these sizes."""

    @abstractmethod
    def code(self, config: _Config) -> Code: ...

    @abstractmethod
    def launch_spec(self, config: _Config, capacity: Capacity, bindings: Bindings) -> LaunchSpec:
        """Describes the launch of one config in one bucket."""

    def candidate(self, config: _Config, capacity: Capacity, bindings: Bindings) -> Candidate:
        name = f"{self.name} {config}"
        return Candidate(name, lambda: [self.launch_spec(config, capacity, bindings)])

    def preferred_candidate(self, bindings: Bindings) -> Candidate | None:
        """Gives the one of `other_candidates` that is a better default than any config."""
        return None

    def other_candidates(self, bindings: Bindings) -> Iterator[Candidate]:
        """Lists our candidates that are not configs of this kernel."""
        yield from ()

    def library_candidates(self, bindings: Bindings) -> Iterator[Candidate]:
        yield from ()

    def candidates(self, bindings: Bindings) -> Candidates:
        """The libraries need exact sizes, so only a bucket for exact shapes is tuned."""
        bounds = bindings.bounds
        capacity = bounds.capacity if bounds.sizes is None else bounds.exact
        default = self.default_config(capacity)
        own = partial(self.candidate, capacity=capacity, bindings=bindings)

        def generate() -> Iterator[Candidate]:
            if preferred := self.preferred_candidate(bindings):
                yield preferred
            yield own(default)
            yield from (own(config) for config in self.configs(capacity) if config != default)
            others = self.other_candidates(bindings)
            yield from (x for x in others if not (preferred and x.name == preferred.name))

        if bounds.sizes is None:
            return Candidates(None, generate)
        images = self.anchor.args[0]
        sizes = (*self.anchor.shape, *images.shape, *laid_out(images).strides)
        key = (self.code(default).text, *map(bounds.exact, sizes))
        return Candidates(key, generate, partial(self.library_candidates, bindings))

    def gains_from_exact_shapes(self, bounds: Bounds) -> bool:
        return True

    def _images(self) -> list[str]:
        """Emits the `Images` of conv/window.cuh, which describes the input and its window."""
        x, render = self.anchor, self.builder.index
        image, view = x.args[0], laid_out(x.args[0])
        assert isinstance(x.op, Sliding)
        axes = [*zip(x.op.windows, image.shape[1:], x.shape[1:], view.strides[1:], strict=False)]
        kinds, values = [], []
        for window, inputs, outputs, pitch in [(Window(1), 1, 1, 0)] * (3 - len(axes)) + axes:
            padded = str(not window.stays_inside(inputs, outputs)).lower()
            kinds.append(f"Axis<{window.taps}, {window.stride}, {window.dilation}, {padded}>")
            values.append(f"{{{', '.join(map(render, (inputs, outputs, window.start, pitch)))}}}")
        first = f"{self.builder.pointer(image.base)} + {render(view.offset)}"
        fields = [first, render(image.shape[0]), render(view.strides[0]), *values]
        padding = None if isinstance(x.op, Pool) else ConvOperands.of(x).padding
        fields += [self.builder.pointer(padding.base)] if padding else []
        kind = f"Images<{C_TYPES[image.dtype]}, {', '.join(kinds)}, {str(bool(padding)).lower()}>"
        return [f"const {kind} images{{", *indented([", ".join(fields) + "};"])]


def as_sliding(fusion: Fusion) -> Tensor:
    """Gives a Fusion's ExternOp. A GEMM with weights is taken as a convolution with no window."""
    if not isinstance((x := fusion.anchor or fusion.root).op, Linear):
        return x
    return Tensor(TiledConv((), 1), [x.args[0], x.args[1].transposed], x.shape, x.dtype)
