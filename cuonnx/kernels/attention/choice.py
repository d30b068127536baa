"""The Launchable of attention, which chooses among its kernels by the size of a call."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, partial

from cuonnx.codegen.dedup import KernelCache
from cuonnx.codegen.kernel import Kernel
from cuonnx.compiler.lowered_ops import Attention
from cuonnx.compiler.schedule.fusion import Fusion
from cuonnx.cuda.launch import Code
from cuonnx.ir.symbolic.bounds import Capacity
from cuonnx.kernels.attention import decode, flash, flash_sm90
from cuonnx.kernels.attention.heads import Heads
from cuonnx.kernels.launchable import Bindings, Candidate, Candidates, Launchable, LaunchSpec
from cuonnx.kernels.registry import implements

_GENERAL_FROM = 17  # rows of queries


@implements(Attention)
class FlashAttention(Launchable):
    """Each kernel is the default for a range of rows, but the persistent one must fill the GPU."""

    compiles_slowly = True

    def __init__(self, fusion: Fusion, kernels: KernelCache) -> None:
        self._heads = heads = Heads(fusion, kernels)
        self.buffers, self.checks, self.rounded = heads.buffers, heads.checks, flash.extents(heads)
        self._kernels: dict[str, Callable[[], Kernel]] = {}  # in the order of their ranges
        starts = []
        is_wide = heads.widest > Attention.WIDEST  # Only one kernel keeps queries out of registers.
        if heads.has_cache and heads.target.allows_mma_in_half(heads.x.dtype) and not is_wide:
            self._kernels["attention_decode"] = cache(partial(decode.generate, heads))
            self.rounded = [*self.rounded, *decode.extents(heads)]
            starts.append(_GENERAL_FROM)
        configs = flash_sm90.configs(heads) if heads.target.has_wgmma_for(heads.x.dtype) else {}
        if is_wide:
            only, _ = configs.popitem()
            self._kernels["attention_sm90"] = cache(partial(flash_sm90.generate, heads, only))
        else:
            self._kernels["attention"] = cache(partial(flash.generate, heads))
        self._always = len(self._kernels)
        if not isinstance(heads.tiles, int) or self._fills_gpu(int):
            for config, start in configs.items():
                generate = partial(flash_sm90.generate, heads, config)
                self._kernels[f"attention_sm90 {config}"] = cache(generate)
                starts += [start] if start else []
        # Each term is 0 or 1. Unlike the rows themselves, this makes few buckets.
        self._range = 1 + sum(2 * heads.rows // (heads.rows + start) for start in starts)
        self.rounded = [*self.rounded, self._range]

    def precompiled(self) -> list[Code]:
        names = [*self._kernels]
        if isinstance(self._range, int):
            names = [names[self._range - 1], names[min(self._range, self._always) - 1]]
        return [self._kernels[name]().code for name in names]

    def candidates(self, bindings: Bindings) -> Candidates:
        capacity, names = bindings.bounds.capacity, [*self._kernels]
        is_large = self._fills_gpu(capacity)
        usable = names if is_large else names[: self._always]
        default = usable[min(capacity(self._range), len(usable)) - 1]
        tried = dict.fromkeys([default, *usable[self._always - 1 :]] if is_large else [default])

        def launches(name: str) -> list[LaunchSpec]:
            kernel, splits = self._kernels[name](), self._heads.splits
            dims = kernel.launch_dims(capacity)  # It gives the blocks that split keys as a cluster.
            leading = splits.arguments(dims.cluster, bindings.backend)
            dims = dims._replace(cluster=splits.cluster(dims.cluster))
            return [LaunchSpec(kernel.code, dims, kernel.buffers, leading)]

        def generate() -> Iterator[Candidate]:
            return (Candidate(name, partial(launches, name)) for name in tried)

        key = (self._kernels[default]().code, *map(capacity, self.rounded))
        return Candidates(key if len(tried) > 1 else None, generate)

    def _fills_gpu(self, capacity: Capacity) -> bool:
        return capacity(self._heads.tiles) >= self._heads.target.sm_count
