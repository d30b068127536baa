"""Generates the epilogue that the kernel of a GEMM, convolution or pool applies to its results.

It is a C++ lambda that is applied in three steps: `epilogue(vector)(row)(acc)`. The first two load
what they can, and the last one stores. `vector` counts vectors of adjacent columns, or channels.
If the Fusion reads several parts of a GEMM, `acc` has a vector of each, one after another.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cuonnx.codegen.builder import C_TYPES, KernelBuilder, indented, literal
from cuonnx.codegen.emitter import ExprEmitter, Level, Value
from cuonnx.compiler.lowered_ops import ConvOperands, Depthwise, Linear, TiledConv
from cuonnx.compiler.schedule.fusion import Fusion
from cuonnx.ir.dtypes import computed
from cuonnx.ir.symbolic.expr import Dim, product, variable
from cuonnx.ir.symbolic.indexing import split_among, unflatten


class Epilogue(NamedTuple):
    lines: Sequence[str]
    checks: list[str]


def generate_epilogue(fusion: Fusion, builder: KernelBuilder, lanes: int) -> Epilogue:
    """Generates the lambda, which begins with the ExternOp's own scale, bias and GELU."""
    x = fusion.anchor or fusion.root
    emitter = ExprEmitter(fusion, builder, lanes, loops=("vector", "row"))
    kind, columns = C_TYPES[computed(x.dtype)], x.shape[-1] // fusion.parts
    column = variable("vector", columns // lanes) * lanes + emitter.lane
    own = x.op if isinstance(x.op, Linear) else Linear()
    bias = ConvOperands.of(x).bias if isinstance(x.op, Linear | TiledConv | Depthwise) else None
    for part in range(fusion.parts):
        acc = f"acc.lanes[{builder.index(part * lanes + emitter.lane)}]"
        if isinstance(x.op, Linear) or bias:
            shift = literal(-0.0, x.dtype)
            if bias:
                at = unflatten(part * columns + column, bias.base.shape)
                shift = emitter.value(bias.base, at).text
            alpha, gelu = literal(own.alpha, x.dtype), str(own.gelu).lower()
            acc = f"gemm_epilogue<{kind}>({acc}, {alpha}, {shift}, {gelu})"
        emitter.statements[Level.LANE].append(f"const {kind} result{part} = {acc};")

    def result(at: Sequence[Dim]) -> Value:
        part = builder.index(at[1] // columns) if fusion.parts > 1 else "0"
        text = f"result{part}" if part.isdigit() else f"({part} ? result1 : result0)"
        return Value(text, Level.LANE)

    emitter.given[x] = result
    position = variable("row", product(x.shape[:-1])) * columns + column
    packs, stores = emitter.stores(fusion.stores, split_among(fusion.axes, position))
    for_vector, for_row, for_lane = emitter.end_pass()
    lines = [*packs, *emitter.each_lane(for_lane), *stores]
    for head, before in (
        (f"return [=](const Pack<{kind}, {lanes * fusion.parts}>& acc)", for_row),
        ("return [=](Index row)", for_vector),
        ("const auto epilogue = [=](Index vector)", []),
    ):
        lines = [*before, head + " {", *indented(lines), "};"]
    return Epilogue(lines, emitter.checks)
