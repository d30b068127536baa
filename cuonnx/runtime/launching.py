"""Turns the launches of a Plan into functions, once their addresses and bounds are known."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from cuonnx.compiler.calls import Linear, Target, TiledConv
from cuonnx.compiler.fusion import Fusion
from cuonnx.compiler.plan import CallLaunch, Plan
from cuonnx.ir.primitives import Call
from cuonnx.ir.tensor import Tensor
from cuonnx.kernels import few_rows, fused, matmul, recipe
from cuonnx.kernels.convolution import Convolution
from cuonnx.kernels.depthwise import Channelwise
from cuonnx.kernels.matmul import Product
from cuonnx.kernels.source import Chain, Code, Geometry, Kernel
from cuonnx.kernels.stencil import Stencil
from cuonnx.runtime.buckets import Bounds
from cuonnx.runtime.device import Device, Launch, in_turn
from cuonnx.runtime.faults import Faults

_MOST_PRODUCTS = 3  # of cuBLASLt's, as rivals of a convolution

Work: TypeAlias = Chain | Stencil[Any] | Product
# Takes a problem, and a function that counts the ways to solve it. The first is the best guess.
Choose: TypeAlias = Callable[[Hashable, Callable[[], int]], int]


class Place(NamedTuple):
    """Where the launches of one bucket work."""

    addresses: Mapping[Tensor, int]
    sizes: int  # their address
    bounds: Bounds


class Bound(NamedTuple):
    launch: Launch
    codes: Sequence[Code] = ()
    library: str = ""  # whose kernels it runs, if not ours


class Launcher:
    def __init__(self, plan: Plan, device: Device) -> None:
        self._device = device
        self.work = {  # by the root of each launch
            launch.root: _work(launch, plan, device.target)
            for launch in (*plan.setup, *plan.launches)
        }
        self._functions: dict[bool, dict[Code, Any]] = {}
        kernels = {x: work for x, work in self.work.items() if not isinstance(work, Product)}
        self.faults = Faults({x: kernel.checks for x, kernel in kernels.items()}, device)

    def bind(self, root: Tensor, place: Place, choose: Choose) -> Bound:
        work = self.work[root]
        if isinstance(work, Product):
            return self._bind_product(work, place, choose)
        if isinstance(work, Stencil):
            return self._bind_stencil(work, place, choose)
        launches = [self._bind_kernel(root, kernel, place) for kernel in work.kernels]
        codes = [kernel.code for kernel in work.kernels]
        return Bound(launches[0] if len(launches) == 1 else in_turn(launches), codes)

    def load_rivals(self, bounds: Bounds) -> None:
        """Compile, side by side, what tuning is about to try one by one."""
        stencils = [work for work in self.work.values() if isinstance(work, Stencil)]
        if bounds.sizes is not None:
            self._load([s.code(way) for s in stencils for way in s.rivals(bounds.exact)], bounds)

    def _bind_kernel(self, root: Tensor, kernel: Kernel, place: Place) -> Launch:
        geometry, arguments = (
            kernel.geometry(place.bounds.capacity),
            self._arguments(root, kernel, place),
        )
        return self._bind_code(kernel.code, geometry, arguments, place.bounds)

    def _bind_product(self, work: Product, place: Place, choose: Choose) -> Bound:
        """Its ways are ours first, and then the library's."""
        device, bounds = self._device, place.bounds
        pointers = [place.addresses[x] for x in work.buffers]
        problem, operands = work.resolve(pointers, bounds.capacity, bounds.exact)
        splits = few_rows.splits(problem, device.target)
        choice = choose(problem, lambda: len(splits) + device.matmul(problem).algorithms())
        if choice >= len(splits):
            theirs = device.matmul(problem).bind(operands, work.op.alpha, choice - len(splits))
            return Bound(theirs, library="cuBLASLt")
        split = splits[choice]
        launch = few_rows.launch_of(problem, split, operands, work.op.alpha, device.tensor_map)
        code = few_rows.code(work.dtype, split.tile)
        return Bound(self._bind_code(code, *launch, bounds), [code])

    def _bind_stencil(self, work: Stencil[Any], place: Place, choose: Choose) -> Bound:
        """A library needs exact sizes, so only a bucket for one set of them has a choice."""
        bounds, address = place.bounds, place.addresses.__getitem__
        capacity = bounds.capacity if bounds.sizes is None else bounds.exact
        way = work.guess(capacity)
        if bounds.sizes is not None:
            ways = list(dict.fromkeys([way, *work.rivals(capacity)]))
            problem = (work.code(way).text, *map(bounds.exact, work.anchor.shape), *ways)
            choice = choose(problem, lambda: len(ways) + len(self._libraries(work, place)))
            if choice < len(ways):
                way = ways[choice]
            elif chosen := self._libraries(work, place)[choice - len(ways) :]:
                return chosen[0]
        code, geometry, shared_bytes, leading = work.setting(way, capacity, address)
        arguments = [x if isinstance(x, int) else self._device.tensor_map(x) for x in leading]
        arguments += self._arguments(work.fusion.root, work, place)
        function = self._load([code], bounds)[code]
        return Bound(self._device.bind(function, geometry, shared_bytes, arguments), [code])

    def _libraries(self, work: Stencil[Any], place: Place) -> list[Bound]:
        """The ways in which cuBLASLt and cuDNN could run a convolution and all of its epilogue."""
        found = recipe.recognise(work.fusion, work.storage)
        if found is None:
            return []
        problem = found.problem(place.bounds.exact)
        pointers = found.pointers(place.bounds.exact, place.addresses.__getitem__)
        launches = []
        if product := problem.as_product():
            operands, library = matmul.Pointers(*pointers[:4]), self._device.matmul(product)
            ranks = range(min(library.algorithms(), _MOST_PRODUCTS))
            launches += [Bound(library.bind(operands, 1.0, n), library="cuBLASLt") for n in ranks]
        if plans := self._device.convolution(problem):
            launches += [Bound(plans.bind(pointers, n), library="cuDNN") for n in range(len(plans))]
        return launches

    def _arguments(
        self, root: Tensor, work: Kernel | Stencil[Any], place: Place
    ) -> list[int | bytes]:
        pointers = [place.addresses[x] for x in work.buffers]
        return [place.sizes, self.faults.addresses.get(root, 0), *pointers]

    def _bind_code(
        self, code: Code, geometry: Geometry, arguments: list[int | bytes], bounds: Bounds
    ) -> Launch:
        function = self._load([code], bounds)[code]
        return self._device.bind(function, geometry, code.shared_bytes, arguments)

    def _load(self, codes: Iterable[Code], bounds: Bounds) -> dict[Code, Any]:
        """The first time it also loads what any size may need, so that no later call compiles."""
        if bounds.wide not in self._functions:
            # The kernels of products take longest to compile, so they should start first.
            works = sorted(self.work.values(), key=lambda work: not isinstance(work, Product))
            codes = [*(code for work in works for code in self._usual(work)), *codes]
        functions = self._functions.get(bounds.wide, {})
        if new := [code for code in dict.fromkeys(codes) if code not in functions]:
            functions.update(zip(new, self._device.load(new, wide=bounds.wide), strict=True))
        return self._functions.setdefault(bounds.wide, functions)

    def _usual(self, work: Work) -> list[Code]:
        if isinstance(work, Product):
            ours = work.weights and few_rows.serves(work.dtype, self._device.target)
            return [few_rows.code(work.dtype, tile) for tile in few_rows.TILES if ours]
        return work.usual() if isinstance(work, Stencil) else [k.code for k in work.kernels]


def _work(launch: Fusion | CallLaunch, plan: Plan, target: Target) -> Work:
    if isinstance(launch, CallLaunch):
        x = launch.root
        if isinstance(x.op, Linear):
            return matmul.describe(x)
        assert isinstance(x.op, Call)
        module = importlib.import_module(f"cuonnx.kernels.{x.op.kernel}")
        return Chain(*module.generate(x, plan.storage, target))
    if launch.anchor is None:
        return Chain(fused.generate(launch, plan.storage, target))
    kind = Convolution if isinstance(launch.anchor.op, TiledConv) else Channelwise
    return kind(launch, plan.storage, target)
