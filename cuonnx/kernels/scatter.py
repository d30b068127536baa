"""Fits scatter.cu to a Scatter."""

from __future__ import annotations

from collections.abc import Mapping

from cuonnx.compiler.calls import Target
from cuonnx.ir.dtypes import DType
from cuonnx.ir.ordering import Scatter
from cuonnx.ir.tensor import Tensor
from cuonnx.kernels.grid import Grid, calling
from cuonnx.kernels.source import Kernel, literal


def generate(x: Tensor, storage: Mapping[Tensor, DType], target: Target) -> list[Kernel]:
    assert isinstance(x.op, Scatter)
    rows, places = x.args
    identity, atomic = literal(x.op.identity(x.dtype), x.dtype), f"atomics::{x.op.function}{{}}"
    return [
        calling(x, storage, "scattering::fill", Grid(x.size), x.size, identity),
        calling(
            x, storage, "scattering::scatter", Grid(rows.size), rows, places, *rows.shape, atomic
        ),
    ]
