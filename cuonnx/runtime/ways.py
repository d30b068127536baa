"""The ways to do each launch's work in one bucket, among which tuning chooses.

They come lazily, and the best guess first. So a launch that is not tuned generates no further
source, and asks no library for its plans.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from cuonnx.ir.tensor import Tensor
from cuonnx.kernels import few_rows, many_rows, recipe
from cuonnx.kernels.blas import Pointers, Problem
from cuonnx.kernels.convolution import Convolution
from cuonnx.kernels.matmul import Product
from cuonnx.kernels.source import Capacity, Chain, Code, Kernel, Rivals, Setting
from cuonnx.kernels.stencil import Stencil
from cuonnx.runtime.buckets import Bounds
from cuonnx.runtime.device import Device, Launch

LEAST_TUNED = 1 << 21  # elements; a generated kernel with fewer spends most of its time starting
_MOST_PRODUCTS = 3  # of cuBLASLt's, as rivals of a convolution


class Place(NamedTuple):
    """Where the launches of one bucket work."""

    addresses: Mapping[Tensor, int]
    sizes: int  # their address
    bounds: Bounds


class Own(NamedTuple):
    """One of our kernels. With no `buffers`, the setting has all of its arguments."""

    setting: Setting
    buffers: Sequence[Tensor]


class Bound(NamedTuple):
    launch: Launch
    codes: Sequence[Code] = ()
    library: str = ""  # whose kernels it runs, if not ours


Work: TypeAlias = Chain | Stencil[Any] | Product
Way: TypeAlias = Callable[[], Sequence[Own | Bound]]


class Options(NamedTuple):
    problem: Hashable  # all that the best way depends on; None if there is no choice
    ways: Callable[[], Iterator[Way]]


def options(work: Work, place: Place, device: Device) -> Options:
    if isinstance(work, Product):
        return _of_product(work, place, device)
    if isinstance(work, Stencil):
        return _of_stencil(work, place, device)
    return _of_chain(work, place.bounds)


def gains_by_exact_sizes(work: Work, bounds: Bounds) -> bool:
    """Whether it has more ways in `bounds`, which are those of one set of sizes, than in others."""
    rivals = _worth_trying(work, bounds) if isinstance(work, Chain) else None
    return isinstance(work, Stencil) or bool(rivals and rivals.symbols)


def usual(work: Work, device: Device) -> list[Code]:
    """What the first way may need, whatever the sizes."""
    if isinstance(work, Stencil):
        return work.usual()
    if isinstance(work, Chain):
        return [kernel.code for kernel in work.kernels]
    codes = usual(work.after, device)
    if work.weights and few_rows.serves(work.dtype, device.target):
        codes += [few_rows.code(work.dtype, tile) for tile in few_rows.TILES]
        codes += work.whole.usual()
    return codes


def _of_chain(work: Chain, bounds: Bounds) -> Options:
    rivals = _worth_trying(work, bounds)
    known = [*map(bounds.exact, rivals.symbols)] if rivals else []

    def ways() -> Iterator[Way]:
        yield partial(_kernels, work.kernels, bounds.capacity)
        for kernel in rivals.generate(*known) if rivals else ():
            yield partial(_kernels, [kernel], bounds.exact if known else bounds.capacity)

    problem = rivals and (work.kernels[0].code, bounds.capacity(rivals.elements), *known)
    return Options(problem, ways)


def _of_product(work: Product, place: Place, device: Device) -> Options:
    bounds, target = place.bounds, device.target
    problem, pointers = work.resolve(place.addresses, bounds.capacity, bounds.exact)

    def split(way: few_rows.Split) -> list[Own | Bound]:
        own = Own(few_rows.setting(way, problem, pointers), ())
        return [own, *_kernels(work.after.kernels, bounds.capacity)]

    def library(rank: int) -> list[Own | Bound]:
        theirs = _cublaslt(device, problem, pointers, rank)
        return [*theirs, *_kernels(work.after.kernels, bounds.capacity)]

    def ways() -> Iterator[Way]:
        yield from (partial(split, way) for way in few_rows.splits(problem, target))
        tilings = many_rows.tilings(problem, target)
        whole: list[Way] = [partial(_whole, work.whole, way, problem, pointers) for way in tilings]
        ours_first = many_rows.USUAL in tilings and work.whole.is_promising
        whole.insert(1 if ours_first else 0, partial(library, 0))
        yield from whole
        yield from (partial(library, n) for n in range(1, device.matmul(problem).algorithms()))

    return Options((problem, *(kernel.code for kernel in work.after.kernels)), ways)


def _of_stencil(work: Stencil[Any], place: Place, device: Device) -> Options:
    """A library needs exact sizes, so only a bucket for one set of them has a choice."""
    bounds, address = place.bounds, place.addresses.__getitem__
    capacity = bounds.capacity if bounds.sizes is None else bounds.exact
    ours = [work.guess(capacity)]

    def own(way: object) -> list[Own]:
        return [Own(work.setting(way, capacity, address), work.buffers)]

    def ways() -> Iterator[Way]:
        yield from (partial(own, way) for way in ours)
        if isinstance(work, Convolution):
            yield from _as_product(work, place, device)
            yield from _libraries(work, place, device)

    if bounds.sizes is None:
        return Options(None, ways)
    ours = list(dict.fromkeys(ours + work.rivals(capacity)))
    return Options((work.code(ours[0]).text, *map(bounds.exact, work.anchor.shape), *ours), ways)


def _as_product(work: Convolution, place: Place, device: Device) -> Iterator[Way]:
    """A convolution of one tap is a product with weights."""
    plain = recipe.bare(work.fusion) if work.anchor.args[1].static else None
    if plain and (problem := plain.problem(place.bounds.exact).as_product()):
        addresses = plain.pointers(place.bounds.exact, place.addresses.__getitem__)
        problem, pointers = problem._replace(weights=True), Pointers(*addresses[:4])
        for way in many_rows.tilings(problem, device.target):
            yield partial(_whole, work.whole, way, problem, pointers)


def _libraries(work: Convolution, place: Place, device: Device) -> Iterator[Way]:
    """The ways in which cuBLASLt and cuDNN could run a convolution and all of its epilogue."""
    if (found := recipe.recognise(work.fusion, work.storage)) is None:
        return
    problem = found.problem(place.bounds.exact)
    pointers = found.pointers(place.bounds.exact, place.addresses.__getitem__)
    if product := problem.as_product():
        for rank in range(min(device.matmul(product).algorithms(), _MOST_PRODUCTS)):
            yield partial(_cublaslt, device, product, Pointers(*pointers[:4]), rank)
    if plans := device.convolution(problem):
        for rank in range(len(plans)):
            yield partial(lambda n: [Bound(plans.bind(pointers, n), library="cuDNN")], rank)


def _cublaslt(device: Device, problem: Problem, pointers: Pointers, rank: int) -> list[Bound]:
    return [Bound(device.matmul(problem).bind(pointers, rank), library="cuBLASLt")]


def _whole(
    kernel: many_rows.ManyRows, way: many_rows.Tiling, problem: Problem, pointers: Pointers
) -> list[Own]:
    return [Own(kernel.setting(way, problem, pointers), kernel.buffers)]


def _kernels(kernels: Sequence[Kernel], capacity: Capacity) -> list[Own]:
    return [Own(kernel.setting(capacity), kernel.buffers) for kernel in kernels]


def _worth_trying(work: Chain, bounds: Bounds) -> Rivals | None:
    rivals = work.rivals
    if rivals is None or (rivals.symbols and bounds.sizes is None):
        return None
    return rivals if bounds.capacity(rivals.elements) >= LEAST_TUNED else None
