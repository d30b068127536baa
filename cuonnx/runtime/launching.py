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
from cuonnx.kernels import few_rows, fused, matmul, projection, recipe
from cuonnx.kernels.convolution import Convolution
from cuonnx.kernels.depthwise import Channelwise
from cuonnx.kernels.matmul import Product
from cuonnx.kernels.source import Capacity, Chain, Code, Kernel, Rivals, Setting
from cuonnx.kernels.stencil import Stencil
from cuonnx.runtime.buckets import Bounds
from cuonnx.runtime.device import Device, Launch, in_turn
from cuonnx.runtime.faults import Faults

_MOST_PRODUCTS = 3  # of cuBLASLt's, as rivals of a convolution
LEAST_TUNED = (
    1 << 21
)  # elements of a generated kernel; with fewer, its start takes most of its time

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
        self._device, self._storage = device, plan.storage
        self.work = {  # by the root of each launch
            launch.root: _work(launch, plan, device.target)
            for launch in (*plan.setup, *plan.launches)
        }
        self._functions: dict[bool, dict[Code, Any]] = {}
        self.faults = Faults({x: work.checks for x, work in self.work.items()}, device)

    def bind(self, root: Tensor, place: Place, choose: Choose) -> Bound:
        work = self.work[root]
        if isinstance(work, Product):
            return self._bind_product(work, place, choose)
        if isinstance(work, Stencil):
            return self._bind_stencil(work, place, choose)
        return self._bind_chain(root, work, place, choose)

    def wants_exact_sizes(self, bounds: Bounds) -> bool:
        """Whether tuning has more to try in `bounds`, which are those of one set of sizes."""
        works = self.work.values()
        rivals = (_worth_trying(work, bounds) for work in works if isinstance(work, Chain))
        return any(isinstance(w, Stencil) for w in works) or any(r and r.symbols for r in rivals)

    def load_rivals(self, roots: Iterable[Tensor], place: Place) -> None:
        """Compile, side by side, what tuning is about to try one by one."""
        codes = [code for root in roots for code in self._rivals(self.work[root], place)]
        self._load(codes, place.bounds)

    def _rivals(self, work: Work, place: Place) -> list[Code]:
        bounds, target = place.bounds, self._device.target
        if isinstance(work, Product):
            problem, _ = work.resolve(place.addresses, bounds.capacity, bounds.exact)
            ways = projection.ways(work.fusion, problem, target)
            return [projection.generate(work.fusion, self._storage, problem, w)[0] for w in ways]
        if isinstance(work, Stencil) and bounds.sizes is not None:
            return [work.code(way) for way in work.rivals(bounds.exact)]
        if isinstance(work, Chain) and (rivals := _worth_trying(work, bounds)):
            return [kernel.code for kernel in rivals.generate(*map(bounds.exact, rivals.symbols))]
        return []

    def _bind_chain(self, root: Tensor, work: Chain, place: Place, choose: Choose) -> Bound:
        bounds, kernels, capacity = place.bounds, work.kernels, place.bounds.capacity
        if rivals := _worth_trying(work, bounds):
            known = [*map(bounds.exact, rivals.symbols)]
            problem = (kernels[0].code, capacity(rivals.elements), *known)
            choice = choose(problem, lambda: 1 + len(rivals.generate(*known)))
            if choice and (chosen := rivals.generate(*known)[choice - 1 : choice]):
                kernels, capacity = chosen, bounds.exact if known else capacity
        return _in_turn(self._bind_kernels(root, kernels, capacity, place))

    def _bind_kernels(
        self, root: Tensor, kernels: Iterable[Kernel], capacity: Capacity, place: Place
    ) -> list[Bound]:
        return [self._bind_setting(root, k.setting(capacity), k.buffers, place) for k in kernels]

    def _bind_product(self, work: Product, place: Place, choose: Choose) -> Bound:
        """Ways that need no further compiling come first, and the library's lesser ones last."""
        device, bounds, root = self._device, place.bounds, work.fusion.root
        problem, pointers = work.resolve(place.addresses, bounds.capacity, bounds.exact)
        splits = few_rows.splits(problem, device.target)
        whole = projection.ways(work.fusion, problem, device.target)
        ours, epilogues = len(splits) + len(whole), [kernel.code for kernel in work.after.kernels]
        choice = choose((problem, *epilogues), lambda: ours + device.matmul(problem).algorithms())
        if len(splits) < choice <= ours:
            way = whole[choice - len(splits) - 1]
            code, buffers = projection.generate(work.fusion, self._storage, problem, way)
            setting = way.setting(code, problem, pointers, device.target)
            return self._bind_setting(root, setting, buffers, place)
        if choice < len(splits):
            code = few_rows.plain_code(work.dtype, splits[choice].tile)
            setting = splits[choice].setting(code, problem, pointers, device.target)
            first = self._bind_setting(root, setting, (), place)
        else:
            rank = max(choice - ours, 0)
            first = Bound(device.matmul(problem).bind(pointers, rank), library="cuBLASLt")
        after = self._bind_kernels(root, work.after.kernels, bounds.capacity, place)
        return _in_turn([first, *after])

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
        setting = work.setting(way, capacity, address)
        return self._bind_setting(work.fusion.root, setting, work.buffers, place)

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
            launches += [Bound(library.bind(operands, n), library="cuBLASLt") for n in ranks]
        if plans := self._device.convolution(problem):
            launches += [Bound(plans.bind(pointers, n), library="cuDNN") for n in range(len(plans))]
        return launches

    def _bind_setting(
        self, root: Tensor, setting: Setting, buffers: Sequence[Tensor], place: Place
    ) -> Bound:
        code, geometry, shared_bytes, leading = setting
        arguments = [x if isinstance(x, int) else self._device.tensor_map(x) for x in leading]
        arguments += place.sizes, self.faults.addresses.get(root, 0)
        arguments += map(place.addresses.__getitem__, buffers)
        function = self._load([code], place.bounds)[code]
        return Bound(self._device.bind(function, geometry, shared_bytes, arguments), [code])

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
            plain = [few_rows.plain_code(work.dtype, tile) for tile in few_rows.TILES if ours]
            return plain + self._usual(work.after)
        return work.usual() if isinstance(work, Stencil) else [k.code for k in work.kernels]


def _worth_trying(work: Chain, bounds: Bounds) -> Rivals | None:
    rivals = work.rivals
    if rivals is None or (rivals.symbols and bounds.sizes is None):
        return None
    return rivals if bounds.capacity(rivals.elements) >= LEAST_TUNED else None


def _in_turn(bounds: Sequence[Bound]) -> Bound:
    if len(bounds) == 1:
        return bounds[0]
    codes = [code for bound in bounds for code in bound.codes]
    return Bound(in_turn([bound.launch for bound in bounds]), codes, bounds[0].library)


def _work(launch: Fusion | CallLaunch, plan: Plan, target: Target) -> Work:
    if isinstance(launch, CallLaunch):
        x = launch.root
        if isinstance(x.op, Linear):
            return matmul.describe(Fusion(x, launch.position), plan.storage, target)
        assert isinstance(x.op, Call)
        module = importlib.import_module(f"cuonnx.kernels.{x.op.kernel}")
        return Chain(*module.generate(x, plan.storage, target))
    if launch.anchor is None:
        return fused.generate(launch, plan.storage, target)
    if isinstance(launch.anchor.op, Linear):
        return matmul.describe(launch, plan.storage, target)
    kind = Convolution if isinstance(launch.anchor.op, TiledConv) else Channelwise
    return kind(launch, plan.storage, target)
