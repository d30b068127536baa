"""Writes the statements that compute one element of a fused tensor."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from cuonnx.codegen.builder import C_TYPES, KernelBuilder, block, literal, unrolled
from cuonnx.compiler.placement import address_of
from cuonnx.compiler.schedule.fusion import Fusion, needs_no_load
from cuonnx.ir import primitives as p
from cuonnx.ir.dtypes import BOOL, FLOATS, HALVES, INTEGERS, DType, computed
from cuonnx.ir.scalar.table import SCALARS
from cuonnx.ir.symbolic import expr
from cuonnx.ir.symbolic.expr import Dim, gcd_of_coefficients, nonnegative, variable
from cuonnx.ir.symbolic.indexing import (
    Index,
    base_index,
    broadcast_index,
    flatten,
    source_index,
    substituted,
)
from cuonnx.ir.tensor import Tensor, put


class Level(enum.IntEnum):
    """How often a statement runs. Each is put in the outermost loop that it can be."""

    ROW = 0
    CHUNK = 1  # once for each vector
    LANE = 2  # once for each element of the vector


class Value(NamedTuple):
    """A C expression, and the level of the loop in which it is defined."""

    text: str
    level: Level


class ExprEmitter:
    """Emits the statements that compute a Fusion's elements, a vector of `lanes` at a time.

    With a number of `chunks`, it keeps values in registers for later passes along the row.
    """

    def __init__(
        self,
        fusion: Fusion,
        builder: KernelBuilder,
        lanes: int,
        chunks: int | None = None,
        *,
        loops: tuple[str, str] = ("row", "vector"),
        loads_early: bool = False,
        prefix: str = "v",  # of the names that it defines
    ) -> None:
        """`loops` names the variables that change at the first two levels."""
        self.lane = variable("lane", lanes)
        self.statements: dict[Level, list[str]] = defaultdict(list)
        self.registers: list[str] = []  # declarations of the kept values
        self.early: list[str] = []  # loads of weights that need not wait for the previous kernel
        # What the kernel has worked out by other means.
        self.given: dict[Tensor, Value | Callable[[Index], Value]] = {}
        self.checks: list[str] = []
        self._fusion, self._builder, self._lanes, self._chunks = fusion, builder, lanes, chunks
        self._levels = dict(zip((*loops, "lane"), Level, strict=True))
        self._known: dict[tuple[Tensor, Index], Value] = {}
        self._loads_early, self._prefix, self._count = loads_early, prefix, 0
        builder.variables.update((name, name) for name in self._levels)

    def end_pass(self) -> tuple[list[str], list[str], list[str]]:
        """Takes the statements of each level that were emitted since the last pass."""
        row, chunk, lane = (self.statements.pop(level, []) for level in Level)
        return row, chunk, lane

    def forget(self) -> None:
        """Makes the next pass compute again all values but those that hold for a whole row."""
        self._known = {key: v for key, v in self._known.items() if v.level == Level.ROW}

    @staticmethod
    def depends_on_data(address: Dim) -> bool:
        return any(symbol.startswith("u") for symbol in expr.symbols(address))

    def vector_start(self, address: Dim) -> Dim | None:
        """Gives the address of lane 0, or None unless the lanes are adjacent and aligned."""
        start = self._builder.narrowed(address) - self.lane
        aligned = self._level(start) < Level.LANE and gcd_of_coefficients(start) % self._lanes == 0
        return start if aligned and self._lanes > 1 else None

    def value(self, x: Tensor, index: Index) -> Value:
        """Emits an element of `x`, rounded as its readers see it."""
        value = self._unrounded(x, index)
        if x in self._fusion.members and x in self._fusion.rounded:
            return value._replace(text=_rounded(value.text, x.dtype))
        return value

    def operand(self, x: Tensor, index: Index) -> Value:
        """Emits an element of an ExternOp's operand, which is rounded to its type."""
        value = self.value(x.base, base_index(x, index))
        is_rounded = self._is_rounded(x.base)
        return value if is_rounded else value._replace(text=_rounded(value.text, x.dtype))

    def _unrounded(self, x: Tensor, index: Index) -> Value:
        if given := self.given.get(x):
            return given if isinstance(given, Value) else given(index)
        if (x, index) not in self._known:
            inline = x in self._fusion.members or needs_no_load(x)
            self._known[x, index] = self._compute(x, index) if inline else self._load(x, index)
        return self._known[x, index]

    def _compute(self, x: Tensor, index: Index) -> Value:
        match x.op:
            case p.View():
                return self.value(x.args[0], source_index(x, index))
            case p.Constant(array):
                return Value(literal(array.item(), x.dtype), Level.ROW)
            case p.Iota():
                return Value(f"Int64({self._builder.index(index[0])})", self._level(index[0]))
            case p.Sizes(sizes):
                values = (Value(self._builder.value(size), Level.ROW) for size in sizes)
                return self._choose(x, flatten(index, x.shape), [*enumerate(values, 1)])
            case p.Concat(axis):
                return self._concat(x, index, axis)
            case p.Pad(starts):
                return self._pad(x, index, starts)
            case p.Gather(axis):
                return self._gather(x, index, axis)
        args = [self.value(arg, broadcast_index(index, arg)) for arg in x.args]
        operands = [
            _rounded(value.text, arg.dtype)
            if x.op.rounds_operands and not self._is_rounded(arg)
            else value.text
            for value, arg in zip(args, x.args, strict=True)
        ]
        if isinstance(x.op, p.Pointwise) and (failure := SCALARS[x.op.function].assert_message):
            operands.append(self._assert_number(x, failure))
        text = _expression(x.op, x.dtype).format(*operands)
        return self._define(C_TYPES[computed(x.dtype)], text, max(arg.level for arg in args))

    def _is_rounded(self, x: Tensor) -> bool:
        """True if the value of `x` has no more precision than its type."""
        while x in self._fusion.members and isinstance(x.op, p.View):
            x = x.args[0]
        if x in self._fusion.members:
            return x in self._fusion.rounded
        return not needs_no_load(x) and self._is_stored_rounded(x)

    def _is_stored_rounded(self, x: Tensor) -> bool:
        return self._builder.stored_type(x) == C_TYPES[x.dtype]

    def _assert_number(self, x: Tensor, failure: str) -> str:
        if (message := f"{x.origin}: {failure}") not in self.checks:
            self.checks.append(message)
        return str(self.checks.index(message) + 1)

    def _load(self, x: Tensor, index: Index) -> Value:
        builder, address = self._builder, address_of(x, index)
        kind = C_TYPES[computed(x.dtype)]
        start = self.vector_start(address)

        def if_any(kind: str, load: str, zero: str) -> str:
            """Guards the load, because a piece of a Concat may be empty."""
            if not isinstance(x.op, p.Input | p.View | p.Cast):
                return load
            doubts = [builder.index(size) for size in x.shape if not nonnegative(size - 1)]
            return f"{' && '.join(doubts)} ? ({kind}){load} : ({kind}){zero}" if doubts else load

        if start is None:
            load = if_any(kind, f"{builder.pointer(x)}[{builder.index(address)}]", "0")
            return self._define(kind, load, self._level(address))
        pack, level = f"Pack<{builder.stored_type(x)}, {self._lanes}>", self._level(start)
        load = f"{pack}::load({builder.pointer(x)} + {builder.index(start)})"
        lane = self._define(pack, if_any(pack, load, f"{pack}{{}}"), level).text + ".lanes[lane]"
        is_weight = x.is_constant and not self.depends_on_data(start)
        if self._loads_early and is_weight and level == Level.CHUNK:
            self.early.append(self.statements[level].pop())
        return Value(f"{kind}({lane})" if x.dtype in HALVES else lane, Level.LANE)

    def _gather(self, x: Tensor, index: Index, axis: int) -> Value:
        source, *indices = x.args
        number, picked = self._assert_number(x, p.BAD_INDEX), list[Dim]()
        for tensor, size in zip(indices, source.shape[axis:], strict=False):
            at = broadcast_index(index[axis:], tensor)
            if isinstance(tensor.base.op, p.Iota) and nonnegative(size - tensor.base.size):
                picked += base_index(tensor, at)  # as along the other axes of GatherElements
                continue
            raw = self.value(tensor, at)
            text = f"checked({raw.text}, {self._builder.index(size)}, assert_flag, {number})"
            picked.append(self._unknown(text, raw.level, size))
        return self.value(source, (*index[:axis], *picked, *index[axis + indices[0].rank :]))

    def _pad(self, x: Tensor, index: Index, starts: Index) -> Value:
        source, fill = x.args
        wanted = [i + start for i, start in zip(index, starts, strict=True)]
        nearest = tuple(
            i if (start, size) == (0, padded) else self._nearest(i, size)
            for i, start, size, padded in zip(wanted, starts, source.shape, x.shape, strict=True)
        )
        misses = [a - b for a, b in zip(wanted, nearest, strict=True) if a != b]
        inside = self.value(source, nearest)
        if not misses:
            return inside
        outside = self.value(fill, broadcast_index(index, fill))
        test = " & ".join(f"({self._builder.index(miss)} == 0)" for miss in misses)
        level = max(inside.level, *map(self._level, misses))
        text = f"{test} ? {inside.text} : {outside.text}"
        return self._define(C_TYPES[computed(x.dtype)], text, level)

    def _concat(self, x: Tensor, index: Index, axis: int) -> Value:
        """Reads every piece that may hold the element, at the nearest position that it has."""
        position, options = index[axis], []
        end: Dim = 0
        for piece in x.args:
            size = piece.shape[axis]
            local, end = position - end, end + size
            if nonnegative(-local - 1) or nonnegative(local - size):
                continue
            options.append((end, self.value(piece, put(index, axis, self._nearest(local, size)))))
        return self._choose(x, position, options)

    def _nearest(self, position: Dim, size: Dim) -> Dim:
        """Clamps `position` to an axis of this size, keeping the lanes of a vector together."""
        if nonnegative(position) and nonnegative(size - 1 - position):
            return position
        start = (
            self.vector_start(position) if gcd_of_coefficients(size) % self._lanes == 0 else None
        )
        unit, lane = (1, 0) if start is None else (self._lanes, self.lane)
        count, wanted = size // unit, (position - lane) // unit
        text = "clamp<Index>({}, 0, {})".format(*map(self._builder.index, (wanted, count - 1)))
        return self._unknown(text, self._level(wanted), count) * unit + lane

    def compute(self, stores: Mapping[Tensor, Index], at: Mapping[Any, Dim]) -> None:
        """Emits the values of `stores`. No load may pass a store, so all chunks do this first."""
        for x, index in stores.items():
            self.value(x, substituted(index, at))

    def stores(
        self, stores: Mapping[Tensor, Index], at: Mapping[Any, Dim]
    ) -> tuple[list[str], list[str]]:
        """Emits the stores of one lane. Returns the lines that go before and after all lanes."""
        builder, before, after = self._builder, [], []
        for n, (x, index) in enumerate(stores.items()):
            index = substituted(index, at)
            value = (self._unrounded if self._is_stored_rounded(x) else self.value)(x, index)
            address = address_of(x, index)
            target = f"{builder.pointer(x)}[{builder.index(address)}]"
            if (start := self.vector_start(address)) is not None:
                target = f"out{n}.lanes[lane]"
                before.append(f"Pack<{builder.stored_type(x)}, {self._lanes}> out{n};")
                after.append(f"out{n}.store({builder.pointer(x)} + {builder.index(start)});")
            self.statements[Level.LANE].append(f"{target} = {value.text};")
        return before, after

    def each_chunk(self, lines: list[str]) -> list[str]:
        return unrolled("chunk", self._chunks or 1, lines)

    def each_lane(self, lines: list[str]) -> list[str]:
        return each_lane(self._lanes, lines)

    def _choose(self, x: Tensor, position: Dim, options: Sequence[tuple[Dim, Value]]) -> Value:
        """Selects the first of the `options` whose end lies past `position`."""
        render = self._builder.index
        tests = [f"{render(position)} < {render(end)} ? {v.text} : " for end, v in options[:-1]]
        level = max(self._level(position if tests else 0), *(v.level for _, v in options))
        return self._define(C_TYPES[computed(x.dtype)], "".join(tests) + options[-1][1].text, level)

    def _unknown(self, text: str, level: Level, extent: Dim) -> Dim:
        """Defines a coordinate that is only known when the kernel runs."""
        value = self._define("Index", text, level)
        name = f"u{self._prefix}{self._count}"
        self._levels[name], self._builder.variables[name] = level, value.text
        return variable(name, extent)

    def _define(self, kind: str, text: str, level: Level) -> Value:
        self._count += 1
        name = f"{self._prefix}{self._count}"
        if self._chunks is None or level == Level.ROW:
            self.statements[level].append(f"const {kind} {name} = {text};")
            return Value(name, level)
        in_lane = level == Level.LANE
        self.registers.append(f"{kind} {name}[{self._chunks}]{f'[{self._lanes}]' * in_lane};")
        name += "[chunk]" + "[lane]" * in_lane
        self.statements[level].append(f"{name} = {text};")
        return Value(name, level)

    def _level(self, x: Dim) -> Level:
        symbols = expr.symbols(self._builder.narrowed(x))
        return max((self._levels.get(s, Level.ROW) for s in symbols), default=Level.ROW)


def each_lane(lanes: int, lines: list[str]) -> list[str]:
    if lanes == 1 or not lines:
        return lines
    return ["#pragma unroll", *block(f"for (Index lane = 0; lane < {lanes}; ++lane)", lines)]


def _expression(op: p.Primitive, dtype: DType) -> str:
    if isinstance(op, p.Pointwise):
        return SCALARS[op.function].expression(dtype)
    if isinstance(op, p.Bitcast):
        return f"same_bits<{C_TYPES[op.target]}, {C_TYPES[op.source]}>({{0}})"
    assert isinstance(op, p.Cast)
    if op.target == BOOL:
        return "{0} != 0"
    wraps = op.source in FLOATS and op.target in INTEGERS and op.target.itemsize < 8
    text = f"({C_TYPES[computed(op.target)]})" + ("Int64({0})" if wraps else "{0}")
    return _rounded(text, op.target) if op.rounds else text


def _rounded(text: str, dtype: DType) -> str:
    return f"float({C_TYPES[dtype]}({text}))" if dtype in HALVES else text
