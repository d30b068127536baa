"""Turns a division into a multiplication, where the last bit that this may change cannot matter."""

from __future__ import annotations

from cuonnx.compiler.passes.matching import as_softmax, operands_of, scaled
from cuonnx.ir.functions import erf
from cuonnx.ir.tensor import Tensor


def multiply(x: Tensor) -> Tensor | None:
    """Rewrites a softmax, and the `erf(y / sqrt(2))` of a GELU. Division is a third of their work.

    A softmax's total is at least 1, so its reciprocal is safe.
    """
    if softmax := as_softmax(x):
        return softmax.powers * (1 / softmax.total)
    for operand in operands_of(x, "erf"):
        if operands_of(operand, "div") and (found := scaled(operand)):
            return erf(found[0] * found[1])
    return None
