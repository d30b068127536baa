"""Generates the kernel of a Fusion with reductions.

A team of threads passes along a row once for each reduction, and once more to store. If the team
can hold the row in registers, only the first pass reads memory.
"""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from typing import Literal, NamedTuple

from cuonnx.compiler.calls import Target
from cuonnx.compiler.fusion import Fusion
from cuonnx.ir import expr
from cuonnx.ir import primitives as p
from cuonnx.ir.dtypes import computed
from cuonnx.ir.expr import Dim, Symbol, content, product
from cuonnx.ir.indexing import extents, flatten, split_among, substituted
from cuonnx.ir.scalars import REDUCTIONS, SCALARS
from cuonnx.ir.tensor import Tensor
from cuonnx.kernels.elements import Elements, Level, Value
from cuonnx.kernels.source import (
    C_TYPES,
    WAIT,
    Capacity,
    Geometry,
    Kernel,
    Scope,
    block,
    block_size,
    combiner,
    literal,
    power_of_two,
)

_WARP = 32
_LARGEST_BLOCK = 1024
_LONE_BLOCK = 512  # the most threads that hold a row faster than a cluster does
_HOLDING_BLOCK = 256  # Some such blocks can load while others on their processor compute.
_LARGEST_CLUSTER = 8
HELD = (32, 16, 64, 0)  # elements of a row that a thread keeps in registers; the first is the usual
_IN_FLIGHT = 16  # elements that a thread loads at once, where the length is free or too long
_FEWEST_HELD = 8  # With fewer for each thread, memory would not be kept busy.
_NEIGHBOURS = 32  # rows of a block, if its teams lie along y


class Team(NamedTuple):
    threads: int  # in one block
    blocks: int = 1


@dataclass(frozen=True)
class Rows:
    fusion: Fusion
    scope: Scope
    lanes: int
    length: Dim
    axis: Literal["x", "y"]  # of a block, along which a team lies
    team: Team | None  # if it is the same in every call
    share: int  # or else, the elements to give each thread

    @property
    def count(self) -> Dim:
        return product(extents(self.fusion.rows))

    @property
    def runs(self) -> Dim:
        return self.length // self.lanes

    @property
    def blocks(self) -> int:
        """Of one team."""
        return self.team.blocks if self.team else 1

    def geometry(self, capacity: Capacity) -> Geometry:
        count, length = capacity(self.count), capacity(self.length)
        threads, _ = self.team or Team(_threads(length, _IN_FLIGHT, self.share, self.axis))
        teams = block_size(count * threads) // threads
        if self.axis == "y":
            teams = max(_NEIGHBOURS, teams)
            return Geometry(-(-count // teams), teams, threads)
        teams = 1 if threads > _WARP else teams
        return Geometry(-(-count // teams) * self.blocks, threads, teams, self.blocks)


def generate(fusion: Fusion, target: Target, lanes: int, held: int, scope: Scope) -> Kernel:
    sizes = [*map(scope.narrowed, extents(fusion.columns or []))]
    length, axis = product(sizes), _axis(fusion)
    lanes = math.gcd(lanes, content(sizes[-1])) if sizes and axis == "x" else 1
    rereads = len(fusion.reductions) > 1 or bool(_stored_whole(fusion))
    blocks = _LARGEST_CLUSTER if rereads and target.architecture == 90 else 1
    team = _holding_team(length, axis, held, blocks) if held and isinstance(length, int) else None
    rows = Rows(fusion, scope, lanes, length, axis, team, _IN_FLIGHT if rereads else HELD[0])

    checks: list[str] = []
    if team:
        chunks = -(-int(rows.runs) // (team.threads * team.blocks))
        work = _Passes(rows, checks, chunks, holds=True).lines()
    else:
        work = _Passes(rows, checks, max(2, _IN_FLIGHT // lanes), holds=False).lines()
    if rereads and not isinstance(length, int):
        chunks, runs = _IN_FLIGHT // lanes, scope.index(rows.runs)
        once = _Passes(rows, checks, chunks, holds=True).lines()
        work = [*block(f"if (0 < {runs} && {runs} <= {chunks} * team)", once), *block("else", work)]

    most = _LARGEST_BLOCK
    if team:
        most = math.prod(rows.geometry(lambda size: sys.maxsize)[1:3])
    header, shared = "fused.cuh", 0
    if rows.blocks > 1:
        header, shared = "clustered_rows.cu", len(fusion.reductions) * _WARP * 8
        work.append("sync_cluster();  // The other blocks may still be reading this one's results.")
    code = scope.function(header, "rows", most, [*_head(rows), *work], shared)
    return Kernel(code, scope.buffers, [rows.count, length], rows.geometry, checks)


def _head(rows: Rows) -> list[str]:
    axis, blocks, spell = rows.axis, rows.blocks, rows.scope.index
    other = "x" if axis == "y" else "y"
    team = rows.team.threads * blocks if rows.team else f"blockDim.{axis}"
    member, group = f"threadIdx.{axis}", "blockIdx.x"
    if blocks > 1:
        member, group = f"{group} % {blocks} * blockDim.x + {member}", f"{group} / {blocks}"
    return [
        f"const int team = {team}, member = {member};",
        f"const Index first = Index({group}) * blockDim.{other};",
        f"if (first >= {spell(rows.count)}) return;",
        "// Spare teams repeat the last row, so that every thread reaches every barrier.",
        f"const Index row = lesser_of<Index>(first + threadIdx.{other}, {spell(rows.count - 1)});",
    ]


class _Passes:
    """A thread takes `chunks` runs at a time. If it `holds` the row, those are all of its runs."""

    def __init__(self, rows: Rows, checks: list[str], chunks: int, *, holds: bool) -> None:
        self._rows, self._chunks, self._holds = rows, chunks, holds
        fusion = rows.fusion
        self._elements = Elements(fusion, rows.scope, rows.lanes, chunks, loads_early=holds)
        self._elements.checks = checks
        position = expr.of(Symbol("run", extent=rows.runs)) * rows.lanes + self._elements.lane
        self._at = split_among(fusion.rows, expr.variable("row", rows.count))
        self._at |= split_among(fusion.columns or [], position)

    def lines(self) -> list[str]:
        elements = self._elements
        passes = [*self._reduce(), *self._store()]
        early = self._each_chunk(elements.early) if elements.early else []
        return [*elements.registers, *early, WAIT, *passes]

    def _reduce(self) -> list[str]:
        elements, lines = self._elements, []
        for n, (x, index) in enumerate(reversed(self._rows.fusion.reductions.items())):
            assert isinstance(x.op, p.Reduce)
            name, function = f"r{n}", x.op.function
            term = elements.value(x.args[0], substituted(index, self._at))
            before, chunk, lane = elements.end_pass()
            step = f"if (inside) {name} = {SCALARS[function].cuda.format(name, term.text)};"
            work = chunk + elements.each_lane([*lane, step])
            combine = f"reduce_along_{self._rows.axis}({name}, team"
            if self._rows.blocks > 1:
                combine = f"reduce_in_cluster<{self._rows.blocks}>({name}, {n}"
            identity = literal(REDUCTIONS[function].identity(x.dtype), x.dtype)
            lines += [
                *before,
                f"{C_TYPES[computed(x.dtype)]} {name} = {identity};",
                *self._along_the_row(self._each_chunk(work, skips=self._holds and n > 0)),
                f"{name} = {combine}, {combiner(function, x.dtype)});",
            ]
            elements.given[x] = Value(name, Level.ROW)
            if not self._holds:
                elements.forget()
        return lines

    def _store(self) -> list[str]:
        elements, fusion, scope = self._elements, self._rows.fusion, self._rows.scope
        whole, once = {x: fusion.stores[x] for x in _stored_whole(fusion)}, []
        for x, index in fusion.stores.items():
            if x not in whole:
                index = substituted(index, self._at)
                target = f"{scope.pointer(x)}[{scope.index(flatten(index, x.shape))}]"
                once.append(f"if (member == 0) {target} = {elements.value(x, index).text};")
        elements.compute(whole, self._at)
        before, chunk, lane = elements.end_pass()
        if not whole:
            return [*before, *once]
        computing = self._each_chunk(chunk + elements.each_lane(lane), skips=self._holds)
        packs, stores = elements.stores(whole, self._at)
        work = packs + elements.each_lane(elements.end_pass()[Level.LANE]) + stores
        storing = self._each_chunk(work, skips=True)
        return [*before, *once, *self._along_the_row(computing + storing)]

    def _along_the_row(self, lines: list[str]) -> list[str]:
        if self._holds:
            return lines
        runs = self._rows.scope.index(self._rows.runs)
        return block(f"for (Index done = 0; done < {runs}; done += {self._chunks} * team)", lines)

    def _each_chunk(self, lines: list[str], *, skips: bool = False) -> list[str]:
        """Past the row's end it repeats the last run: behind a test, loads would take turns."""
        rows, wanted = self._rows, f"{'' if self._holds else 'done + '}chunk * team + member"
        if rows.team and self._chunks * math.prod(rows.team) == rows.runs:
            head = ["const bool inside = true;", f"const Index run = {wanted};"]
        else:
            last = rows.scope.index(rows.runs - 1)
            run = wanted if skips else f"inside ? {wanted} : {last}"
            head = [f"const bool inside = {wanted} <= {last};", f"const Index run = {run};"]
            lines = block("if (inside)", lines) if skips else lines
        return self._elements.each_chunk([*head, *lines])


def _stored_whole(fusion: Fusion) -> list[Tensor]:
    """The stores that have an element for each column, and not just one for each row."""
    columns = fusion.columns or []
    return [x for x, i in fusion.stores.items() if any(expr.lone_atom(c) in columns for c in i)]


def _axis(fusion: Fusion) -> Literal["x", "y"]:
    """Rows are neighbours in memory if the first reduction leaves the innermost axis alone."""
    x = next(reversed(fusion.reductions))
    assert isinstance(x.op, p.Reduce)
    inner = [axis for axis, size in enumerate(x.args[0].shape) if size != 1]
    return "y" if inner and inner[-1] not in x.op.axes else "x"


def _holding_team(length: int, axis: str, held: int, most_blocks: int) -> Team | None:
    blocks = 1
    if axis == "x" and length > held * _LONE_BLOCK:
        blocks = min(-(-length // (held * _HOLDING_BLOCK)), most_blocks)
    threads = _threads(-(-length // blocks), _FEWEST_HELD, held, axis)
    return Team(threads, blocks) if 0 < length <= held * threads * blocks else None


def _threads(length: int, fewest: int, most: int, axis: str) -> int:
    """Each gets `most` elements. But a warp needs no barrier, so along x it thins to `fewest`."""
    least = -(-length // most)
    if axis == "y":
        return min(power_of_two(least), _LARGEST_BLOCK // _NEIGHBOURS)
    if least <= _WARP:
        return min(power_of_two(max(least, length // fewest)), _WARP)
    return min(-(-least // _WARP) * _WARP, _LARGEST_BLOCK)
