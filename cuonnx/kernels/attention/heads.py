"""Generates the code with which the attention kernels find their operands, and apply masks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from cuonnx.codegen.builder import C_TYPES, KernelBuilder, indented, literal
from cuonnx.codegen.dedup import KernelCache
from cuonnx.codegen.prologue import prologue_emitter
from cuonnx.compiler.lowered_ops import Attention, Bias, Mask
from cuonnx.compiler.passes.attention_spans import hiding_level
from cuonnx.compiler.passes.operands import Strided, laid_out
from cuonnx.compiler.schedule.fusion import Fusion
from cuonnx.cuda.launch import Code
from cuonnx.ir.dtypes import FLOAT32
from cuonnx.ir.symbolic import expr
from cuonnx.ir.symbolic.expr import Dim, Symbol
from cuonnx.ir.tensor import Tensor
from cuonnx.kernels.splits import Splits

QUERY_TILE = 64
MAX_KV_SPLITS = 8  # blocks
_MAX_LANES = 8
_COORDINATES = ("batch", "head", "query")


class Heads:
    """An Attention as matrices. Heads that share their keys are packed into the rows of one."""

    def __init__(self, fusion: Fusion, cache: KernelCache) -> None:
        x = fusion.root
        assert isinstance(x.op, Attention)
        self.x, self.op, self.target, self._fusion = x, x.op, cache.target, fusion
        self.splits, self.checks = Splits(cache.target), list[str]()
        q, k, v = x.args[:3]
        self.batch, heads, queries, _ = q.shape
        is_shared = isinstance(heads, int) and k.shape[1] == v.shape[1]
        self.sharing = heads // k.shape[1] if is_shared else 1
        self.groups, self.rows, self.keys = (
            heads // self.sharing,
            queries * self.sharing,
            k.shape[2],
        )
        self.widths = int(q.shape[3]), int(v.shape[3])
        self.widest, self.has_cache = max(self.widths), self.keys != queries
        # This is the measure of a call's size.
        self.tiles = self.batch * self.groups * expr.ceil_divide(self.rows, QUERY_TILE)
        self._builder = builder = KernelBuilder(cache.storage, [x])
        builder.variables.update((name, name) for name in (*_COORDINATES, "group"))
        self.buffers, self.render = builder.buffers, builder.index
        self._lines = {1: self._heads_of(1)}  # by the lanes of score_mod

    def template(self, *more: int) -> str:
        """Lists a kernel's template arguments, which begin with the type and the widths."""
        return ", ".join([C_TYPES[self.x.dtype], *(str(x).lower() for x in (*self.widths, *more))])

    @property
    def arguments(self) -> str:
        """The arguments of a kernel that finds its own work, and skips the masks of plain keys."""
        scale = literal(self.op.scale if self.op.cap is None else 0, FLOAT32)
        return ", ".join(
            ["heads_of", *map(self.render, (self.batch, self.groups, self.rows)), scale]
        )

    @property
    def widest_vector(self) -> int:
        """The most adjacent keys for which it pays to read the masks together."""
        has_masks = self.op.split(self.x.args).masks and not self.op.has_lengths
        return math.gcd(_MAX_LANES, expr.gcd_of_coefficients(self.keys)) if has_masks else 1

    def code(
        self, header: str, name: str, bounds: int | str, body: Sequence[str], lanes: int = 1
    ) -> Code:
        """Makes a kernel, whose `body` may call `heads_of(batch, group)` and use `splits`."""
        if lanes not in self._lines:
            self._lines[lanes] = self._heads_of(lanes)
        lines = [*self._lines[lanes], *body]
        return self._builder.function(header, name, bounds, lines, 0, self.splits.parameters)

    @property
    def causal(self) -> Mask | None:
        """The causal mask whose fill no score or other step can make up for, if there is one."""
        level, found = hiding_level(self.op, self.x.dtype), None
        for step in self.op.steps:
            if isinstance(step, Mask) and step.fill <= level and step.diagonal is not None:
                found = step
            elif isinstance(step, Mask) and step.fill > level and not step.adds:
                found = None
        return found

    def _heads_of(self, lanes: int) -> list[str]:
        """Emits the lambda that gives the Heads of rows.cuh."""
        x, builder, render, kind = self.x, self._builder, self.render, C_TYPES[self.x.dtype]
        (q, k, v), keys = x.args[:3], render(self.keys)
        heads = q.shape[1]
        masks, lengths, spans = self.op.split(x.args)

        def first(y: Tensor) -> str:
            """Gives the address of the matrix, which is that of the group's first head."""
            head = expr.of(Symbol("group")) * self.sharing
            own = head if y.shape[1] == heads else head // (heads // y.shape[1])
            start = expr.substitute(_address(laid_out(y), 2), {"head": own})
            return f"{builder.pointer(y.base)} + {render(start)}"

        def rows(name: str, y: Tensor) -> str:
            pitch = render(laid_out(y).strides[2])
            return f"const Rows<const {kind}> {name}{{{first(y)}, {pitch}, keys}};"

        def packed_rows(name: str, y: Tensor, element: str) -> str:
            _, head_pitch, pitch, _ = laid_out(y).strides
            sizes = ", ".join(map(render, (pitch, head_pitch, self.rows)))
            return f"const PackedRows<{element}, {self.sharing}> {name}{{{first(y)}, {sizes}}};"

        def of_row(head: str, lines: Iterator[str]) -> list[str]:
            query = f"const Index query = quotient(row, {self.sharing});"
            own_head = f"const Index head = (group - query) * {self.sharing} + row;"
            return [f"const auto {head} {{", *indented([query, own_head, *lines]), "};"]

        if lengths:
            keys = f"clamp<Int64>({_element(lengths, 1, builder)}, 0, {keys})"
        body = [
            f"const Index keys = {keys};",
            packed_rows("q", q, f"const {kind}"),
            *map(rows, "kv", (k, v)),
            packed_rows("out", x.permute([0, 2, 1, 3]), kind),
            *of_row(
                f"score_mod = [=](Pack<float, {lanes}> scores, Index row, Index vector)",
                self._mod(masks, lanes),
            ),
            *of_row("span_of = [=](Index row)", self._span(bool(masks), spans, builder)),
            "return heads(q, k, v, out, score_mod, span_of);",
        ]
        return ["const auto heads_of = [=](Index batch, Index group) {", *indented(body), "};"]

    def _mod(self, masks: Sequence[Tensor], lanes: int) -> Iterator[str]:
        """Emits the statements that load or compute the masks of a vector, and apply the steps."""
        loops, builder = ("row", "vector"), self._builder
        emitter = prologue_emitter(self._fusion, builder, lanes, loops, self.checks)
        key = expr.variable("vector", self.keys // lanes) * lanes + emitter.lane
        index = (*map(expr.variable, _COORDINATES, self.x.args[0].shape[:3]), key)
        operands = [emitter.operand(y, index).text for y in masks]
        for_row, for_vector, for_lane = emitter.end_pass()
        score = f"float& score = scores.lanes[{builder.index(emitter.lane)}];"
        yield from (*for_row, *for_vector)
        yield from emitter.each_lane([*for_lane, score, *self._steps(iter(operands), key)])
        yield "return scores;"

    def _steps(self, operands: Iterator[str], key: Dim) -> Iterator[str]:
        """Emits the statements that scale, cap, bias and mask a score before the softmax."""
        op, builder = self.op, self._builder
        yield f"score *= {literal(op.scale, FLOAT32)};"
        if op.cap is not None:
            yield f"score = tanh(score) * {literal(op.cap, FLOAT32)};"
        for step in op.steps:
            if isinstance(step, Bias):
                yield f"score += {next(operands)};"
                continue
            tests = [next(operands)] if step.has_operand else []
            if step.diagonal is not None:
                tests.append(f"({builder.index(key)} <= query + {builder.index(step.diagonal)})")
            seen, fill = " & ".join(tests), literal(step.fill, FLOAT32)
            operator, kept = ("+=", "0.f") if step.adds else ("=", "score")
            yield f"score {operator} {seen} ? {kept} : {fill};"

    def _span(self, has_masks: bool, spans: Tensor | None, builder: KernelBuilder) -> Iterator[str]:
        """Emits the statements that find a row's KeySpan."""
        steps, causal = self.op.steps, self.causal
        yield "KeySpan span = KeySpan::all(keys);"
        if spans:
            yield f"span.within({_element(spans, 3, builder)});"
        elif has_masks:
            yield "span.plain_end = 0;"
        limits = {
            step: f"query + {builder.index(step.diagonal + 1)}"
            for step in steps
            if isinstance(step, Mask) and step.diagonal is not None
        }
        yield from (f"span.plain_before({limit});" for limit in limits.values())
        hide = [f"span.hidden_from({limits[causal]});"] if causal else []
        if all(isinstance(step, Mask) and step.fill == -math.inf for step in steps):
            yield from hide
        else:
            lines = [*hide, "span.hide_nothing_unless_some_are_plain(keys);"]
            yield from lines[::-1] if causal and causal.fill == -math.inf else lines
        yield "return span;"


def _element(x: Tensor, axes: int, builder: KernelBuilder) -> str:
    return f"{builder.pointer(x.base)}[{builder.index(_address(laid_out(x), axes))}]"


def _address(view: Strided, axes: int) -> Dim:
    """Gives the offset at the kernel's coordinates along the first `axes`, and 0 along the rest."""
    steps = zip(_COORDINATES[:axes], view.strides, strict=False)
    return view.offset + sum(expr.of(Symbol(name)) * stride for name, stride in steps)
