"""Turns the launches of a Plan into functions, once their addresses and bounds are known."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from cuonnx.compiler.calls import Linear
from cuonnx.compiler.fusion import Fusion
from cuonnx.compiler.plan import Plan
from cuonnx.errors import InvalidArgument
from cuonnx.ir.primitives import BAD_INDEX
from cuonnx.ir.tensor import Tensor
from cuonnx.kernels import attention, few_rows, fused, matmul
from cuonnx.kernels.matmul import Problem, Product
from cuonnx.kernels.source import Code, Geometry, Kernel
from cuonnx.runtime.buckets import Bounds
from cuonnx.runtime.device import Device, Launch

Work: TypeAlias = Kernel | Product
Choose: TypeAlias = Callable[[Problem], int]


class Launcher:
    def __init__(self, plan: Plan, device: Device) -> None:
        self._device = device
        self.work: dict[Tensor, Work] = {}  # by the root of each launch
        for launch in (*plan.setup, *plan.launches):
            if isinstance(launch, Fusion):
                self.work[launch.root] = fused.generate(launch, plan.storage)
            elif isinstance(launch.root.op, Linear):
                self.work[launch.root] = matmul.describe(launch.root)
            else:
                self.work[launch.root] = attention.generate(launch.root, plan.storage)
        self._kernels = {x: work for x, work in self.work.items() if isinstance(work, Kernel)}
        self._functions: dict[bool, dict[Code, Any]] = {}
        # Kernels write their faults straight to the host, so a call pays no copy to see them.
        self._checked = [x for x, kernel in self._kernels.items() if kernel.checks]
        self._faults = np.zeros(0, np.int32)
        if self._checked:
            self._faults = device.allocate_pinned(4 * len(self._checked)).view(np.int32)
            self._faults[:] = 0
        self._no_faults = self._faults.tobytes()

    def bind(
        self,
        root: Tensor,
        addresses: Mapping[Tensor, int],
        sizes: int,
        bounds: Bounds,
        choose: Choose,
    ) -> Launch:
        work = self.work[root]
        pointers = [addresses[x] for x in work.buffers]
        if isinstance(work, Kernel):
            fault = self._faults.ctypes.data + 4 * self._checked.index(root) if work.checks else 0
            geometry = work.geometry(bounds.capacity)
            return self._bind_code(work.code, geometry, [sizes, fault, *pointers], bounds)
        problem, operands = work.resolve(pointers, bounds.capacity, bounds.exact)
        choice, splits = choose(problem), few_rows.splits(problem, self._device.target)
        if choice >= len(splits):
            return self._device.matmul(problem).bind(operands, work.op.alpha, choice - len(splits))
        split, tensor_map = splits[choice], self._device.tensor_map
        launch = few_rows.launch_of(problem, split, operands, work.op.alpha, tensor_map)
        return self._bind_code(few_rows.code(work.dtype, split.tile), *launch, bounds)

    def choices(self, problem: Problem) -> int:
        """How many ways there are to compute a product: ours first, and then the library's."""
        ours = few_rows.splits(problem, self._device.target)
        return len(ours) + self._device.matmul(problem).algorithms()

    def raise_faults(self) -> None:
        """Report an index that was out of range. The GPU must have finished."""
        if self._faults.tobytes() != self._no_faults:
            first = int(self._faults.nonzero()[0][0])
            origin = self._kernels[self._checked[first]].checks[self._faults[first] - 1]
            self._faults[:] = 0
            raise InvalidArgument(f"{origin}: {BAD_INDEX}")

    def _bind_code(
        self, code: Code, geometry: Geometry, arguments: list[int | bytes], bounds: Bounds
    ) -> Launch:
        function = self._load(wide=bounds.wide)[code]
        return self._device.bind(function, geometry, code.shared_bytes, arguments)

    def _load(self, *, wide: bool) -> dict[Code, Any]:
        """Everything that any size may call for, so that no later call has to compile."""
        if wide not in self._functions:
            codes = [kernel.code for kernel in self._kernels.values()]
            weighted = {w.dtype for w in self.work.values() if isinstance(w, Product) and w.weights}
            for dtype in sorted(weighted, key=str):
                if few_rows.serves(dtype, self._device.target):
                    codes += [few_rows.code(dtype, tile) for tile in few_rows.TILES]
            functions = self._device.load(codes, wide=wide)
            self._functions[wide] = dict(zip(codes, functions, strict=True))
        return self._functions[wide]
