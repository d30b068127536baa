"""Control flow, and operators that pass their input on."""

from __future__ import annotations

from cuonnx.errors import Unsupported
from cuonnx.ir.dtypes import BOOL
from cuonnx.ir.tensor import Tensor, full
from cuonnx.ops.registry import Subgraph, op


@op()
def If(condition: bool, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Tensor]:
    return then_branch() if condition else else_branch()


@op()
def Identity(x: Tensor) -> Tensor:
    return x


@op(since=7)
def Dropout(
    x: Tensor, ratio: float = 0.5, training_mode: bool = False, *, seed: int = 0
) -> tuple[Tensor, Tensor]:
    if training_mode and ratio != 0:
        raise Unsupported("training mode is not supported")
    return x, full(x.shape, True, BOOL)
