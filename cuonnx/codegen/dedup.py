"""Generates one kernel for all the Fusions of a Plan that differ only in their buffers."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from cuonnx.codegen import pointwise
from cuonnx.codegen.kernel import Kernel
from cuonnx.compiler.placement import place_of
from cuonnx.compiler.schedule.fusion import Fusion, needs_no_load
from cuonnx.compiler.target import Target
from cuonnx.ir.dtypes import DType
from cuonnx.ir.tensor import Tensor


class KernelCache:
    """Generates the kernels of one Plan. In another Plan, a symbol may mean a different size."""

    def __init__(
        self, storage: Mapping[Tensor, DType], target: Target, defaults: dict[Tensor, Kernel]
    ) -> None:
        """It looks for kernels in `defaults`, by the Fusion's root, and adds those it makes."""
        self.storage, self.target, self._defaults = storage, target, defaults
        self._firsts: dict[Hashable, tuple[Kernel, Sequence[Tensor]]] = {}

    def generate(self, fusion: Fusion) -> Kernel:
        """Gives what `pointwise.generate` would, reusing the code of an earlier, equal Fusion."""
        operands = (arg for x in fusion.members for arg in x.args)
        tensors = [*dict.fromkeys([*fusion.members, *operands])]
        if first := self._firsts.get(structure := self._structure(fusion, tensors)):
            kernel, theirs = first
            return kernel.with_buffers(dict(zip(theirs, tensors, strict=True)))
        known = self._defaults.get(fusion.root)
        kernel = pointwise.generate(fusion, self.storage, self.target, known)
        self._defaults[fusion.root] = known or replace(kernel, variants=None)
        if not kernel.checks:  # The messages of its asserts name its own nodes.
            self._firsts[structure] = kernel, tensors
        return kernel

    def _structure(self, fusion: Fusion, tensors: Sequence[Tensor]) -> Hashable:
        """Makes a key of all that the kernel depends on. The Fusion's axes follow from that."""
        numbers = {x: n for n, x in enumerate(tensors)}

        def describe(x: Tensor) -> tuple[object, ...]:
            is_computed = x in fusion.members or needs_no_load(x)
            making = (x.op, *map(numbers.get, x.args)) if is_computed else (type(x.op), place_of(x))
            places = fusion.stores.get(x), fusion.reductions.get(x)
            types = x.dtype, self.storage.get(x), is_computed and x in fusion.rounded
            return making, places, x.shape, types, x.is_constant

        return tuple(map(describe, tensors))
