"""The ways to run a product with weights and its epilogue as one kernel. Tuning tries them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from cuonnx.compiler import Target
from cuonnx.compiler.fusion import Fusion
from cuonnx.ir.dtypes import DType
from cuonnx.ir.tensor import Tensor
from cuonnx.kernels import few_rows, many_rows
from cuonnx.kernels.epilogue import generate_epilogue
from cuonnx.kernels.matmul import Problem
from cuonnx.kernels.source import Code, Scope

Way: TypeAlias = few_rows.Split | many_rows.Tiling


def ways(fusion: Fusion, problem: Problem, target: Target) -> list[Way]:
    splits = few_rows.splits(problem, target) if fusion.anchor else []
    return [*splits, *many_rows.tilings(problem, target)]


def generate(
    fusion: Fusion, storage: Mapping[Tensor, DType], problem: Problem, way: Way
) -> tuple[Code, Sequence[Tensor]]:
    """The code of one of the `ways`, and its buffers."""
    scope, x = Scope(storage, fusion.writes), fusion.anchor or fusion.root
    is_raw = isinstance(way, many_rows.Tiling)
    epilogue = generate_epilogue(fusion, scope, way.lanes(problem), raw=is_raw)
    return way.code(problem, scope, scope.index(x.shape[0]), epilogue.lines), scope.buffers
