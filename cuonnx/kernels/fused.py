"""Generates the kernel of a Fusion: how threads cover it, and the loops around its elements."""

from __future__ import annotations

import math
from collections.abc import Mapping

from cuonnx.compiler.fusion import Fusion
from cuonnx.ir import expr
from cuonnx.ir import primitives as p
from cuonnx.ir.dtypes import FLOATS, DType, computed
from cuonnx.ir.expr import Symbol, content, product
from cuonnx.ir.indexing import extents, flatten, split_among, substituted
from cuonnx.ir.scalars import REDUCTIONS, SCALARS
from cuonnx.ir.tensor import Tensor
from cuonnx.kernels.elements import Elements, Level, Value
from cuonnx.kernels.source import (
    C_TYPES,
    Capacity,
    Geometry,
    Kernel,
    Scope,
    block,
    combiner,
    literal,
)

_BLOCK = 128
_LARGEST_TEAM = 1024
_HELD = 32  # elements of a row that a thread keeps in registers
_WAIT = "wait_for_previous_kernel();"


def generate(fusion: Fusion, storage: Mapping[Tensor, DType]) -> Kernel:
    types = {storage[x] for x in (*fusion.reads, *fusion.writes)}
    lanes = min(8, 16 // min(dtype.itemsize for dtype in (types & FLOATS or types)))
    scope = Scope(storage, fusion.writes)
    return (_rows if fusion.reductions else _pointwise)(fusion, scope, lanes)


def _pointwise(fusion: Fusion, scope: Scope, lanes: int) -> Kernel:
    """A thread takes one run of elements. Buffers are padded, so the last run may overhang."""
    count = fusion.root.size
    elements = Elements(fusion, scope, lanes)
    position = expr.of(Symbol("run", extent=expr.ceil_divide(count, lanes))) * lanes + elements.lane
    packs, stores = elements.stores(fusion.stores, split_among(fusion.axes, position))
    row, chunk, lane = elements.end_pass()
    if content(count) % lanes:
        lane = block(f"if ({scope.index(position)} < {scope.index(count)})", lane)
    start = [f"if (run * {lanes} >= {scope.index(count)}) return;", _WAIT]
    body = [
        f"const Index run = Index(blockIdx.x) * {_BLOCK} + threadIdx.x;",
        # If no thread waited, the next kernel could overtake the previous one.
        *(start if expr.nonnegative(count - 1) else reversed(start)),
        *row,
        *chunk,
        *packs,
        *elements.each_lane(lane),
        *stores,
    ]

    def geometry(capacity: Capacity) -> Geometry:
        return Geometry(-(-capacity(count) // (lanes * _BLOCK)), _BLOCK)

    code = scope.function("fused.cuh", "pointwise", _BLOCK, body)
    return Kernel(code, scope.buffers, [count], geometry, elements.checks)


def _rows(fusion: Fusion, scope: Scope, lanes: int) -> Kernel:
    """A team of threads passes along a row once for each reduction, and once more to store."""
    columns = fusion.columns or []
    count, length = product(extents(fusion.rows)), product(extents(columns))
    along_y = _rows_are_neighbours(fusion)
    lanes = 1 if along_y else math.gcd(lanes, content(extents(columns)[-1] if columns else 1))
    runs = length // lanes
    # A short row of fixed length stays in registers. Any other is read again in each pass.
    held = isinstance(length, int) and length <= _HELD * _LARGEST_TEAM // 2 and not along_y
    fixed_team = _team(int(length), lanes) if held else 0
    chunks = -(-int(runs) // fixed_team) if held else None

    elements = Elements(fusion, scope, lanes, chunks)
    at = split_among(fusion.rows, expr.variable("row", count))
    at |= split_among(columns, expr.of(Symbol("run", extent=runs)) * lanes + elements.lane)

    def each_run(lines: list[str]) -> list[str]:
        if chunks is None:
            return block(f"for (Index run = member; run < {scope.index(runs)}; run += team)", lines)
        if chunks * fixed_team != runs:
            lines = block(f"if (run < {runs})", lines)
        head = f"for (int chunk = 0; chunk < {chunks}; ++chunk)"
        return [
            "#pragma unroll",
            *block(head, ["const Index run = chunk * team + member;", *lines]),
        ]

    member, row = ("y", "x") if along_y else ("x", "y")
    passes: list[str] = []
    for n, (x, index) in enumerate(reversed(fusion.reductions.items())):
        assert isinstance(x.op, p.Reduce)
        name, kind = f"r{n}", C_TYPES[computed(x.dtype)]
        combine = SCALARS[x.op.function].cuda.format
        term = elements.value(x.args[0], substituted(index, at))
        before, chunk, lane = elements.end_pass()
        passes += [
            *before,
            f"{kind} {name} = {literal(REDUCTIONS[x.op.function].identity(x.dtype), x.dtype)};",
            *each_run(chunk + elements.each_lane([*lane, f"{name} = {combine(name, term.text)};"])),
            f"{name} = reduce_along_{member}({name}, team, {combiner(x.op.function, x.dtype)});",
        ]
        elements.given[x] = Value(name, Level.ROW)

    whole = {x: i for x, i in fusion.stores.items() if any(expr.lone_atom(c) in columns for c in i)}
    packs, stores = elements.stores(whole, at)
    once = []
    for x in fusion.stores:
        if x not in whole:
            index = substituted(fusion.stores[x], at)
            target = f"{scope.pointer(x)}[{scope.index(flatten(index, x.shape))}]"
            once.append(f"if (member == 0) {target} = {elements.value(x, index).text};")
    before, chunk, lane = elements.end_pass()
    body = [
        f"const int team = {fixed_team or f'blockDim.{member}'}, member = threadIdx.{member};",
        f"const Index first = Index(blockIdx.x) * blockDim.{row};",
        f"if (first >= {scope.index(count)}) return;",
        "// Spare teams repeat the last row, so that every thread reaches every barrier.",
        f"const Index row = lesser_of<Index>(first + threadIdx.{row}, {scope.index(count - 1)});",
        *elements.registers,
        *(each_run(elements.early) if elements.early else []),
        _WAIT,
        *passes,
        *before,
        *once,
        *(each_run(chunk + packs + elements.each_lane(lane) + stores) if whole else []),
    ]

    def geometry(capacity: Capacity) -> Geometry:
        if along_y:
            team = min(32, _power_of_two(capacity(length) // 8))
            teams = max(32, _BLOCK // team)
            return Geometry(-(-capacity(count) // teams), teams, team)
        team = fixed_team or _team(capacity(length), lanes)
        teams = 1 if team > 32 else _BLOCK // team
        return Geometry(-(-capacity(count) // teams), team, teams)

    code = scope.function(
        "fused.cuh", "rows", max(fixed_team, _BLOCK) if held else _LARGEST_TEAM, body
    )
    return Kernel(code, scope.buffers, [count, length], geometry, elements.checks)


def _rows_are_neighbours(fusion: Fusion) -> bool:
    """Whether the first reduction leaves the innermost axis of its operand alone."""
    x = next(reversed(fusion.reductions))
    assert isinstance(x.op, p.Reduce)
    inner = [axis for axis, size in enumerate(x.args[0].shape) if size != 1]
    return bool(inner) and inner[-1] not in x.op.axes


def _team(length: int, lanes: int) -> int:
    """One warp at most, which needs no barrier, unless that would give each thread too much."""
    least = _power_of_two(-(-length // _HELD))
    return min(max(min(32, _power_of_two(length // lanes)), least), _LARGEST_TEAM)


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
