"""Generates the kernel of a Fusion with reductions.

A group of threads passes along a row once for each reduction, and once more to store. In a
persistent reduction the group holds the row in registers, so only the first pass reads memory.
A looped reduction reads it in every pass.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from cuonnx.codegen import reduction_config
from cuonnx.codegen.builder import C_TYPES, WAIT, KernelBuilder, block, combiner, identity
from cuonnx.codegen.emitter import ExprEmitter, Level, Value, each_lane
from cuonnx.codegen.kernel import Kernel
from cuonnx.codegen.reduction_config import (
    IN_FLIGHT,
    MIN_HELD,
    ReductionConfig,
    ReductionSchedule,
    RowGroup,
)
from cuonnx.compiler.placement import address_of
from cuonnx.compiler.schedule.fusion import Fusion
from cuonnx.compiler.target import Target
from cuonnx.ir import primitives as p
from cuonnx.ir.dtypes import computed
from cuonnx.ir.scalar.table import SCALARS
from cuonnx.ir.symbolic import expr
from cuonnx.ir.symbolic.expr import Dim, Symbol, gcd_of_coefficients, product
from cuonnx.ir.symbolic.indexing import Index, extents, split_among, substituted
from cuonnx.ir.tensor import Tensor

_LONGEST_IN_HALVES = 1024  # Past this, to hold a free length is slower than to read it again.
_ANY = 2**30
_SHORTEST_REALIGNED = 512  # A shorter row is mostly ends and spare vectors.


@dataclass(frozen=True)
class _Reduction:
    """The kernel that is being generated, and how its variable `row` counts."""

    fusion: Fusion
    builder: KernelBuilder
    schedule: ReductionSchedule
    checks: list[str] = field(default_factory=list)
    copy: str = ""  # In a prologue, this array in shared memory gets the root too.

    @property
    def step(self) -> int:
        """The number of rows that `row` counts as one: those of a group, if they divide evenly."""
        count, each = self.builder.narrowed(self.schedule.count), self.schedule.rows_per_group
        return 1 if gcd_of_coefficients(count) % each else each

    @property
    def last(self) -> Dim:
        """The greatest value of `row`. The last group may share some rows with the one before."""
        return self.schedule.count // self.step - self.schedule.rows_per_group // self.step

    @property
    def row(self) -> Dim:
        """The first row of a group."""
        return expr.variable("row", self.last + 1) * self.step


def generate(
    fusion: Fusion, target: Target, widest: int, config: ReductionConfig, builder: KernelBuilder
) -> Kernel:
    """Generates the kernel for one config. One instruction can load `widest` elements."""
    sizes = [*map(builder.narrowed, extents(fusion.columns or []))]
    length, axis = product(sizes), group_axis(fusion)
    lanes = math.gcd(widest, gcd_of_coefficients(sizes[-1])) if sizes and axis == "x" else 1
    rereads = len(fusion.reductions) > 1 or bool(_stored_whole(fusion))
    blocks = reduction_config.LARGEST_CLUSTER if rereads and target.has_clusters else 1
    height = _rows_per_group(fusion, widest, builder) if config.wide_loads and axis == "y" else 1
    group = None
    if config.held and isinstance(length, int):
        for_each_row = config._replace(held=config.held // height)
        group = reduction_config.persistent_group(length, axis, for_each_row, blocks)
    realigns = lanes < widest and fusion.lies_densely
    longest = 0 if not rereads else _LONGEST_IN_HALVES if realigns and widest == 8 else _ANY
    count, vectors = product(extents(fusion.rows)), length // lanes
    schedule = ReductionSchedule(count, length, axis, group, longest, height)
    kernel = _Reduction(fusion, builder, schedule)

    def persistent(chunks: int) -> list[str]:
        return _passes(kernel, [_Span(kernel, vectors, lanes, chunks, is_persistent=True)])

    def looped() -> list[str]:
        chunks = max(2, IN_FLIGHT // lanes // height)
        return _passes(kernel, [_Span(kernel, vectors, lanes, chunks)])

    if group:
        threads = math.prod(group)
        width = min(widest, max(2, threads // 4))  # There must be a thread for each of the ends.
        shortest = 2 * width if config.wide_loads else _SHORTEST_REALIGNED
        is_ragged = realigns and int(length) >= shortest and length % width != 0
        chunks = -(-int(length // width if is_ragged else vectors) // threads)
        work = _realigned(kernel, width, chunks) if is_ragged else persistent(chunks)
    else:
        work = _realigned(kernel, widest) if realigns else looped()
    if realigns and not (group or rereads):
        is_short = f"if ({builder.index(length)} < {_SHORTEST_REALIGNED})"
        work = [*block(is_short, looped()), *block("else", work)]
    if rereads and not isinstance(length, int):
        rendered, has_narrow_groups = builder.index(length), axis == "x" and lanes < widest
        for each in (IN_FLIGHT, MIN_HELD)[: 1 + has_narrow_groups]:
            fits = f"if (0 < {rendered} && {rendered} <= lesser_of({each} * threads, {longest}))"
            work = [*block(fits, persistent(each // lanes)), *block("else", work)]

    most = math.prod(schedule(lambda _: sys.maxsize)[1:3]) if group else None
    header, shared = "common.cuh", 0
    if schedule.blocks > 1:
        header, shared = "cluster_reduce.cuh", len(fusion.reductions) * reduction_config.WARP * 8
        work.append("cluster_sync();  // The other blocks may still be reading this one's results.")
    bounds = most or reduction_config.LARGEST_BLOCK
    code = builder.function(header, "reduction", bounds, [*_head(kernel), *work], shared)
    return Kernel(code, builder.buffers, [count, length], schedule, kernel.checks)


def generate_in_each_block(
    fusion: Fusion, builder: KernelBuilder, lanes: int, threads: int, copy: str
) -> list[str]:
    """Generates a prologue that leaves the only row of the root in a block's shared array `copy`.

    Each block computes the row, and the first one also stores what the Fusion's own kernel would.
    """
    count, length = product(extents(fusion.rows)), int(product(extents(fusion.columns or [])))
    schedule = ReductionSchedule(count, length, "x", RowGroup(threads), 0, 1)
    kernel, vectors = _Reduction(fusion, builder, schedule, copy=copy), length // lanes
    span = _Span(kernel, vectors, lanes, -(-vectors // threads), is_persistent=True)
    head = [f"const int threads = {threads}, member = threadIdx.x;", "const Index row = 0;"]
    return [*head, *_passes(kernel, [span]), "__syncthreads();"]


def _rows_per_group(fusion: Fusion, widest: int, builder: KernelBuilder) -> int:
    """Chooses the rows of a group along y, since a warp should load 128 bytes at once."""
    neighbours, most = builder.narrowed(product(extents(fusion.rows[-1:]))), widest // 2
    return most if isinstance(neighbours, int) and neighbours >= most else 1


def _head(kernel: _Reduction) -> list[str]:
    """Emits the lines that give each thread its row, and its place in that row's group."""
    schedule, render = kernel.schedule, kernel.builder.index
    axis, other = schedule.axis, "x" if schedule.axis == "y" else "y"
    threads = math.prod(schedule.fixed) if schedule.fixed else f"blockDim.{axis}"
    member, cluster = f"threadIdx.{axis}", "blockIdx.x"
    if (blocks := schedule.blocks) > 1:
        member, cluster = f"{cluster} % {blocks} * blockDim.x + {member}", f"{cluster} / {blocks}"
    wanted = f"(first + threadIdx.{other}) * {schedule.rows_per_group // kernel.step}"
    return [
        f"const int threads = {threads}, member = {member};",
        f"const Index first = Index({cluster}) * blockDim.{other};",
        f"if (first * {schedule.rows_per_group} >= {render(schedule.count)}) return;",
        "// Spare groups repeat the last row, so that every thread reaches every barrier.",
        f"const Index row = lesser_of<Index>({wanted}, {render(kernel.last)});",
    ]


def _realigned(kernel: _Reduction, lanes: int, held: int = 0) -> list[str]:
    """Emits vector loads for a row that begins anywhere, and scalar loads for both of its ends.

    If each thread keeps `held` vectors, it also keeps one element of the ends, which must have one.
    """
    length, render = kernel.schedule.length, kernel.builder.index
    kernel.builder.variables.update((name, name) for name in ("row", "skipped", "whole"))
    skipped, whole = expr.of(Symbol("skipped")), expr.of(Symbol("whole"))
    start, keeps = kernel.row * length, held > 0
    before, inner = skipped * lanes - start, whole * lanes
    middle = _Span(kernel, whole, lanes, held or 4, is_persistent=keeps, offset=before)
    ends = _Span(kernel, length - inner, 1, 2 - keeps, is_persistent=keeps, gap=(before, inner))
    return [
        f"const Index skipped = quotient({render(start + lanes - 1)}, {lanes});",
        f"const Index whole = quotient(greater_of<Index>({render(length - before)}, 0), {lanes});",
        *_passes(kernel, [middle, ends]),
    ]


def _passes(kernel: _Reduction, spans: Sequence[_Span]) -> list[str]:
    """Emits a pass over the row for each reduction, and then the stores."""
    schedule, height, lines = kernel.schedule, kernel.schedule.rows_per_group, []
    for n, (x, index) in enumerate(reversed(kernel.fusion.reductions.items())):
        assert isinstance(x.op, p.Reduce)
        name, function = f"r{n}", x.op.function
        kind, nothing = C_TYPES[computed(x.dtype)], identity(function, x.dtype)
        if height > 1:
            lines.append(f"{kind} {name}[] = {{{', '.join([nothing] * height)}}};")
            name += "[lane]"
        else:
            lines.append(f"{kind} {name} = {nothing};")
        for span in spans:
            lines += span.reduce(x, index, name, is_first=n == 0)
        combine = f"reduce_along_{schedule.axis}({name}, threads"
        if schedule.blocks > 1:
            combine = f"reduce_in_cluster<{schedule.blocks}>({name}, {n}"
        lines += each_lane(height, [f"{name} = {combine}, {combiner(function, x.dtype)});"])
    lines += spans[0].store_once()
    lines += (line for span in spans for line in span.store_whole())
    return [*(line for span in spans for line in span.preamble()), WAIT, *lines]


class _Span:
    """Vectors of a row, of which a thread takes `chunks` at a time, or all if persistent."""

    def __init__(
        self,
        kernel: _Reduction,
        vectors: Dim,
        lanes: int,
        chunks: int,
        *,
        is_persistent: bool = False,
        offset: Dim = 0,
        gap: tuple[Dim, Dim] | None = None,
    ) -> None:
        """The vectors begin at the column `offset`. A `gap` is the start and length of a hole."""
        self._kernel, self._vectors, self._chunks, self._gap = kernel, vectors, chunks, gap
        fusion, height = kernel.fusion, kernel.schedule.rows_per_group
        self._is_persistent, self._lanes_are_rows = is_persistent, height > 1
        prefix = "e" if gap else "v"
        self._emitter = emitter = ExprEmitter(
            fusion, kernel.builder, lanes * height, chunks, loads_early=is_persistent, prefix=prefix
        )
        emitter.checks = kernel.checks
        vector = expr.of(Symbol("vector", extent=vectors + gap[1] if gap else vectors))
        down, along = (emitter.lane, 0) if self._lanes_are_rows else (0, emitter.lane)
        self._at = split_among(fusion.rows, kernel.row + down)
        self._at |= split_among(fusion.columns or [], offset + vector * lanes + along)

    def preamble(self) -> list[str]:
        emitter = self._emitter
        return [*emitter.registers, *(self._each_chunk(emitter.early) if emitter.early else [])]

    def reduce(self, x: Tensor, index: Index, name: str, *, is_first: bool) -> list[str]:
        """Accumulates into the variable `name`, which is the value of `x` in later passes."""
        assert isinstance(x.op, p.Reduce)
        emitter = self._emitter
        term = emitter.value(x.args[0], substituted(index, self._at))
        before, chunk, lane = emitter.end_pass()
        combine = SCALARS[x.op.function].expression(x.dtype).format
        step = f"if (inside) {name} = {combine(name, term.text)};"
        if self._kernel.schedule.fixed:  # An `if` would become a branch, and hold up later loads.
            nothing = identity(x.op.function, x.dtype)
            counted = f"({C_TYPES[computed(x.dtype)]})(inside ? {term.text} : {nothing})"
            step = f"{name} = {combine(name, counted)};"
        work = chunk + emitter.each_lane([*lane, step])
        emitter.given[x] = Value(name, Level.LANE if self._lanes_are_rows else Level.ROW)
        if not self._is_persistent:
            emitter.forget()
        skips = self._is_persistent and not is_first
        return before + self._along(self._each_chunk(work, skips=skips))

    def store_once(self) -> list[str]:
        """Emits the stores that have one element for each row."""
        emitter, fusion, builder = self._emitter, self._kernel.fusion, self._kernel.builder
        lines = []
        for x in (x for x in fusion.stores if x not in _stored_whole(fusion)):
            index = substituted(fusion.stores[x], self._at)
            target = f"{builder.pointer(x)}[{builder.index(address_of(x, index))}]"
            lines.append(f"if (member == 0) {target} = {emitter.value(x, index).text};")
        before, _, lane = emitter.end_pass()
        if self._lanes_are_rows and lines:  # The next pass may want these values in any chunk.
            lines = emitter.each_chunk(emitter.each_lane(lane + block("if (chunk == 0)", lines)))
        return before + lines

    def store_whole(self) -> list[str]:
        """Emits the stores that have an element for each column."""
        emitter, fusion = self._emitter, self._kernel.fusion
        if not (whole := {x: fusion.stores[x] for x in _stored_whole(fusion)}):
            return []
        emitter.compute(whole, self._at)
        before, chunk, lane = emitter.end_pass()
        computing = self._each_chunk(chunk + emitter.each_lane(lane), skips=self._is_persistent)
        packs, stores = emitter.stores(whole, self._at)
        if copy := self._kernel.copy:
            shared = f"out0.store({copy} + vector * (sizeof(out0) / sizeof(*{copy})));"
            stores = [shared, *block("if (blockIdx.x == 0)", stores)]
        work = packs + emitter.each_lane(emitter.end_pass()[Level.LANE]) + stores
        return before + self._along(computing + self._each_chunk(work, skips=True))

    def _along(self, lines: list[str]) -> list[str]:
        if self._is_persistent:
            return lines
        count, step = self._kernel.builder.index(self._vectors), f"{self._chunks} * threads"
        return block(f"for (Index done = 0; done < {count}; done += {step})", lines)

    def _each_chunk(self, lines: list[str], *, skips: bool = False) -> list[str]:
        """Loops over chunks. Spare ones repeat the last, since a branch would serialise loads."""
        render, group = self._kernel.builder.index, self._kernel.schedule.fixed
        vector = wanted = f"{'' if self._is_persistent else 'done + '}chunk * threads + member"
        inside = "true"
        if not (group and self._chunks * math.prod(group) == self._vectors):
            inside = f"{wanted} <= {render(self._vectors - 1)}"
            if group:  # It has no spare chunk, so only its last can pass the end.
                inside = f"chunk < {self._chunks - 1} || {inside}"
            vector = wanted if skips else f"inside ? {wanted} : {render(self._vectors - 1)}"
            lines = block("if (inside)", lines) if skips else lines
        if self._gap:
            vector = f"leaving_out({vector}, {', '.join(map(render, self._gap))})"
        head = [f"const bool inside = {inside};", f"const Index vector = {vector};"]
        return self._emitter.each_chunk([*head, *lines])


def _stored_whole(fusion: Fusion) -> list[Tensor]:
    """Lists the stores that have an element for each column, and not just one for each row."""
    columns = fusion.columns or []
    return [x for x, i in fusion.stores.items() if any(expr.lone_atom(c) in columns for c in i)]


def group_axis(fusion: Fusion) -> Literal["x", "y"]:
    """Chooses y if rows are adjacent in memory, as when the innermost axis is not reduced."""
    x = next(reversed(fusion.reductions))
    assert isinstance(x.op, p.Reduce)
    inner = [axis for axis, size in enumerate(x.args[0].shape) if size != 1]
    return "y" if inner and inner[-1] not in x.op.axes else "x"
