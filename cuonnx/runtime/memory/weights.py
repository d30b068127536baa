"""A session's weights on the GPU: laid out once, kept once, and shared by every Plan."""

from __future__ import annotations

from collections.abc import Iterator

from cuonnx.compiler.analysis.index_width import index_limits, needs_index64
from cuonnx.compiler.passes.operands import contiguous
from cuonnx.compiler.schedule.plan import Plan
from cuonnx.cuda.protocol import Backend, Memory, aligned
from cuonnx.errors import InvalidArgument
from cuonnx.ir import graph
from cuonnx.ir import primitives as p
from cuonnx.ir.external_data import ExternalArray
from cuonnx.ir.symbolic.bounds import Bounds
from cuonnx.ir.tensor import Tensor
from cuonnx.kernels.launchable import Bindings
from cuonnx.runtime.memory.transfers import Transfers
from cuonnx.runtime.stages.binder import Binder


class Weights:
    """Uploads constant tensors and runs the steps that lay them out, once for each value."""

    def __init__(self) -> None:
        self.release()

    def release(self) -> None:
        """Frees all weights. No Plan that has been prepared so far may run again."""
        self.size = 0
        self._numbering = graph.ValueNumbering()
        self._addresses: dict[tuple[int, object], int] = {}
        self._blocks: list[Memory] = []

    def has(self, x: Tensor) -> bool:
        """True if the constant beneath the views of `x` is stored, alone or as part of another."""
        return (self._numbering.of([x.base])[x.base], x.base.dtype) in self._addresses

    def prepare(self, plan: Plan, binder: Binder, transfers: Transfers) -> dict[Tensor, int]:
        """Puts on the GPU the constants that the Plan's calls read, and gives their addresses."""
        used = [x for launch in plan.launches for x in binder.launchables[launch.root].buffers]
        used += [x.base for x in plan.outputs if x.size != 0]
        wanted = [x for x in dict.fromkeys(used) if x.is_constant]
        numbers = self._numbering.of(wanted)
        keys = {x: (numbers[x], plan.storage[x]) for x in wanted}
        missing = [*{keys[x]: x for x in wanted if keys[x] not in self._addresses}.values()]
        if missing:
            block, addresses = _allocate(missing, plan, transfers.backend)
            _fill(addresses, self._resident(numbers, plan), plan, binder, transfers)
            self._blocks.append(block)
            self._addresses.update((keys[x], addresses[x]) for x in missing)
            for x in missing:
                for part, offset in _parts(x, plan.storage[x].itemsize):
                    key = numbers[part], plan.storage[x]
                    self._addresses.setdefault(key, addresses[x] + offset)
            self.size += sum(_bytes(x, plan) for x in missing)
        return {x: self._addresses[keys[x]] for x in wanted}

    def _resident(self, numbers: dict[Tensor, int], plan: Plan) -> dict[Tensor, int]:
        """Finds the constants that earlier Plans uploaded. Their file may have changed since."""
        keys = {x: (n, plan.storage.get(x)) for x, n in numbers.items()}
        known = {x: self._addresses[key] for x, key in keys.items() if key in self._addresses}
        return {x: address for x, address in known.items() if isinstance(x.op, p.Constant)}


def _allocate(
    tensors: list[Tensor], plan: Plan, backend: Backend
) -> tuple[Memory, dict[Tensor, int]]:
    block = backend.allocate(sum(_bytes(x, plan) for x in tensors))
    addresses, end = {}, block.ptr
    for x in tensors:
        addresses[x], end = end, end + _bytes(x, plan)
    return block, addresses


def _fill(
    targets: dict[Tensor, int],
    resident: dict[Tensor, int],
    plan: Plan,
    binder: Binder,
    transfers: Transfers,
) -> None:
    """Runs the Plan's setup steps, and frees each intermediate after its last reader."""
    needed, steps = set(targets), []
    for launch in reversed(plan.setup):
        if not needed.isdisjoint(launch.writes):
            steps.append(launch.root)
            needed.update(binder.launchables[launch.root].buffers)
    steps.reverse()
    last_use = {x: root for root in steps for x in binder.launchables[root].buffers}
    addresses = resident | targets
    scratch: dict[Tensor, Memory] = {}
    bounds = Bounds({}, {}, needs_index64(map(int, index_limits(graph.toposort(steps)))))
    _upload(targets, transfers)
    binder.load_setup(map(binder.launchables.__getitem__, steps), index64=bounds.index64)
    for root in steps:
        buffers = binder.launchables[root].buffers
        for x in buffers:
            if x not in addresses:
                scratch[x], placed = _allocate([x], plan, transfers.backend)
                _upload(placed, transfers)
                addresses |= placed
        bindings = Bindings(addresses, 0, bounds, transfers.backend)
        default = next(iter(binder.launchables[root].candidates(bindings)))
        binder.bind(root, default, bindings).launch(transfers.backend.stream)
        transfers.finish()
        for x in buffers:
            if last_use[x] is root:
                scratch.pop(x, None)
    transfers.finish()
    if message := binder.asserts.take():
        raise InvalidArgument(message)


def _upload(addresses: dict[Tensor, int], transfers: Transfers) -> None:
    for x, address in addresses.items():
        if isinstance(x.op, p.Constant) and isinstance(x.op.array, ExternalArray):
            transfers.upload_external(address, x.op.array, x.dtype)
        elif isinstance(x.op, p.Constant):
            transfers.upload(address, x.op.array.astype(x.dtype, copy=False))


def _parts(x: Tensor, itemsize: int) -> Iterator[tuple[Tensor, int]]:
    """Yields the tensors that lie whole and aligned inside a Concat, with their offsets."""
    offset = 0
    for part in x.args if x.op == p.Concat(0) else ():
        if offset % 16 == 0 and contiguous(part) is part:
            yield part.base, offset
        offset += int(part.size) * itemsize


def _bytes(x: Tensor, plan: Plan) -> int:
    return aligned(int(x.size) * plan.storage[x].itemsize)
