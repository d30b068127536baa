"""The compiler: pure functions that split a segment into stages, and turn a stage into a Plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cuonnx.compiler.passes import (
    attention,
    attention_spans,
    convolutions,
    group_norms,
    joins,
    layout,
    matmuls,
    operands,
    packing,
    prologues,
    quantized,
    reciprocals,
    reductions,
    requantizing,
    upsampling,
    views,
)
from cuonnx.compiler.schedule.plan import Plan, make_plan
from cuonnx.compiler.target import Target
from cuonnx.ir.graph import rewrite
from cuonnx.ir.program import freeze
from cuonnx.ir.tensor import Tensor


def compile_plan(
    outputs: Sequence[Tensor], target: Target, is_resident: Callable[[Tensor], bool]
) -> Plan:
    """Runs the passes on the graph of `outputs`, in order, and schedules the result as a Plan.

    `is_resident` is true of a constant that an earlier Plan has stored.
    """
    outputs = requantizing.simplify(rewrite(outputs, lambda x, _: quantized.lower(x, target)))
    outputs = rewrite(outputs, lambda x, _: packing.keep_packed(x, target) or views.shorten(x))
    outputs = rewrite(outputs, lambda x, uses: attention.fuse(x, uses, target))
    outputs = attention_spans.add_spans(outputs, target)
    outputs = rewrite(outputs, lambda x, uses: matmuls.lower(x) or matmuls.fuse(x, uses, target))
    outputs = matmuls.merge_siblings(outputs, is_resident)
    outputs = rewrite(outputs, lambda x, uses: matmuls.lower_integers(x, target))
    outputs = layout.keep_channels_last(group_norms.lower(outputs))
    outputs = rewrite(outputs, convolutions.fold)
    outputs = joins.place_pieces(rewrite(outputs, lambda x, _: upsampling.convolve_first(x)))
    outputs = rewrite(outputs, lambda x, uses: convolutions.lower(x) or reciprocals.multiply(x))
    outputs = rewrite(outputs, prologues.inline)
    outputs = rewrite(outputs, lambda x, uses: reductions.split(x) or operands.lay_out(x))
    outputs = [operands.contiguous(x) for x in outputs]
    return make_plan(freeze(outputs, {}))
