"""Generates the prologue through which a hand-written kernel gets an operand, computed or stored.

It is a C++ lambda that is applied in two steps, as an epilogue is: `operand(vector)(row)` gives a
vector of adjacent columns of a matrix.
"""

from __future__ import annotations

from cuonnx.codegen.builder import C_TYPES, KernelBuilder, indented
from cuonnx.codegen.emitter import ExprEmitter, Level, Value
from cuonnx.compiler.schedule.fusion import Fusion
from cuonnx.ir.dtypes import computed
from cuonnx.ir.symbolic.expr import product, variable
from cuonnx.ir.tensor import Tensor


def prologue_emitter(
    fusion: Fusion, builder: KernelBuilder, lanes: int, loops: tuple[str, str], checks: list[str]
) -> ExprEmitter:
    """Makes an emitter for the operands of a Fusion's ExternOp. It adds its asserts to `checks`."""
    prologue = fusion.prologue or Fusion.prologue_of(fusion.root)
    emitter = ExprEmitter(prologue, builder, lanes, loops=loops, prefix="w")
    emitter.checks = checks
    return emitter


def generate_prologue(
    name: str,
    x: Tensor,
    fusion: Fusion,
    builder: KernelBuilder,
    lanes: int,
    checks: list[str],
    loaded: Tensor | None = None,
) -> list[str]:
    """Generates the lambda for the operand `x`, which is a matrix or a column.

    If the kernel has `loaded` the same elements of another tensor, it passes them after the row.
    """
    emitter = prologue_emitter(fusion, builder, lanes, ("vector", "row"), checks)
    pack, parameters = f"Pack<{C_TYPES[x.dtype]}, {lanes}>", "Index row"
    lane = builder.index(emitter.lane)
    if loaded:
        parameters += f", const {pack}& loaded"
        value = f"{C_TYPES[computed(x.dtype)]}(loaded.lanes[{lane}])"
        emitter.given[loaded] = Value(value, Level.LANE)
    column = variable("vector", product(x.shape[1:]) // lanes) * lanes + emitter.lane
    result = emitter.operand(x, (variable("row", x.shape[0]), column)[: x.rank])
    for_vector, for_row, for_lane = emitter.end_pass()
    work = emitter.each_lane([*for_lane, f"result.lanes[{lane}] = {result.text};"])
    inner = [*for_row, f"{pack} result;", *work, "return result;"]
    outer = [*for_vector, f"return [=]({parameters}) {{", *indented(inner), "};"]
    return [f"const auto {name} = [=](Index vector) {{", *indented(outer), "};"]
