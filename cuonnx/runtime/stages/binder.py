"""Compiles the kernels of a Plan, and binds them to the addresses and bounds of a bucket."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from cuonnx.cuda.launch import Code
from cuonnx.cuda.nvrtc import MANY_SOURCES
from cuonnx.cuda.protocol import Backend, sequence
from cuonnx.ir.tensor import Tensor
from cuonnx.kernels.launchable import Bindings, BoundLaunch, Candidate, Launchable, LaunchSpec
from cuonnx.runtime.autotune import POLL
from cuonnx.runtime.stages.device_asserts import DeviceAsserts


class Binder:
    """Holds the loaded functions and the assert flags that all Instances of a Plan share."""

    def __init__(self, launchables: Mapping[Tensor, Launchable], backend: Backend) -> None:
        self.launchables, self._backend = launchables, backend
        self.asserts = DeviceAsserts({root: x.checks for root, x in launchables.items()}, backend)
        self._functions: dict[bool, dict[Code, Any]] = {}  # by whether indices have 64 bits
        self._complete: set[bool] = set()
        self._is_compiled: Callable[[], bool] = lambda: True

    def start_compiling(self, steps: Iterable[Launchable]) -> None:
        """Starts on the code that these steps may need, if it is much, for a later `bind`."""
        if len(codes := _precompiled(steps)) >= MANY_SOURCES:
            self._is_compiled = self._backend.compile_in_background(codes, index64=False)

    def load_setup(self, steps: Iterable[Launchable], *, index64: bool) -> None:
        """Loads the code of the steps that prepare weights, without waiting for the rest."""
        self._load(_precompiled(steps), index64)

    def load_all(self, steps: Iterable[Launchable], *, index64: bool) -> None:
        """Loads the code that a call's steps may need, so that no later shape compiles."""
        if index64 not in self._complete:
            while not self._is_compiled():
                time.sleep(POLL)
            self._load(_precompiled(steps), index64)
            self._complete.add(index64)

    def bind(self, root: Tensor, candidate: Candidate, bindings: Bindings) -> BoundLaunch:
        """Joins all launches of one candidate for the step that computes `root`."""
        bound = [
            self._bind_kernel(root, x, bindings) if isinstance(x, LaunchSpec) else x
            for x in candidate.launches()
        ]
        if len(bound) == 1:
            return bound[0]
        codes = [*dict.fromkeys(code for x in bound for code in x.codes)]
        return BoundLaunch(sequence([x.launch for x in bound]), codes, bound[0].library)

    def compile_in_background(
        self, candidates: Iterable[Candidate], *, index64: bool
    ) -> Callable[[], bool]:
        """Starts to compile in other processes. The result tells whether they have finished."""
        return self._backend.compile_in_background(_codes(candidates), index64=index64)

    def _bind_kernel(self, root: Tensor, spec: LaunchSpec, bindings: Bindings) -> BoundLaunch:
        code, dims, buffers, leading, shared_bytes = spec
        arguments = [x if isinstance(x, int) else self._backend.tensor_map(x) for x in leading]
        if buffers:
            arguments += bindings.sizes_address, self.asserts.addresses.get(root, 0)
            arguments += map(bindings.addresses.__getitem__, buffers)
        function = self._load([code], bindings.bounds.index64)[code]
        return BoundLaunch(self._backend.bind(function, dims, shared_bytes, arguments), [code])

    def _load(self, codes: Iterable[Code], index64: bool) -> dict[Code, Any]:
        functions = self._functions.get(index64, {})
        if new := [code for code in dict.fromkeys(codes) if code not in functions]:
            functions.update(zip(new, self._backend.load(new, index64=index64), strict=True))
        return self._functions.setdefault(index64, functions)


def _precompiled(steps: Iterable[Launchable]) -> list[Code]:
    slowest_first = sorted(steps, key=lambda x: not x.compiles_slowly)
    return [*dict.fromkeys(code for x in slowest_first for code in x.precompiled())]


def _codes(candidates: Iterable[Candidate]) -> list[Code]:
    launches = (x for candidate in candidates for x in candidate.launches())
    return [*dict.fromkeys(x.code for x in launches if isinstance(x, LaunchSpec))]
