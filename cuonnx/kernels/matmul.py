"""Describes a Linear Call in the terms of BLAS."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cuonnx.compiler.calls import Linear
from cuonnx.compiler.operands import can_pad_rows, matrix
from cuonnx.ir.dtypes import DType
from cuonnx.ir.expr import Dim, product
from cuonnx.ir.tensor import Tensor
from cuonnx.kernels.source import Capacity


class Layout(NamedTuple):
    pitch: int
    by_rows: bool
    batch_stride: int
    alignment: int  # of the first element, in bytes


class Problem(NamedTuple):
    """All that the choice of an algorithm depends on. The result is dense, by rows."""

    dtype: DType
    batch: int
    rows: int
    columns: int
    inner: int
    a: Layout
    b: Layout
    bias: bool
    gelu: bool
    weights: bool  # b is one matrix that never changes


class Pointers(NamedTuple):
    result: int
    a: int
    b: int
    bias: int = 0


@dataclass(frozen=True)
class Product:
    """A product with symbolic sizes. Its buffers are in the order of Pointers."""

    dtype: DType
    op: Linear
    buffers: Sequence[Tensor]
    rows: Dim
    pads_rows: bool
    exact: Sequence[Dim]  # batch, columns, inner; then offset, pitch and batch stride of a and b
    by_rows: tuple[bool, bool]
    weights: bool

    def operations(self, capacity: Capacity, exact: Capacity) -> int:
        rows = (capacity if self.pads_rows else exact)(self.rows)
        return 2 * rows * math.prod(map(exact, self.exact[:3]))

    def resolve(
        self, addresses: Sequence[int], capacity: Capacity, exact: Capacity
    ) -> tuple[Problem, Pointers]:
        batch, columns, inner, *operands = map(exact, self.exact)
        pointers, layouts = list(addresses), []
        for n, by_rows in enumerate(self.by_rows):
            offset, pitch, batch_stride = operands[3 * n : 3 * n + 3]
            pointers[n + 1] += offset * self.dtype.itemsize
            strides = (batch_stride * self.dtype.itemsize) | pointers[n + 1] | 256
            layouts.append(Layout(pitch, by_rows, batch_stride, strides & -strides))
        rows = (capacity if self.pads_rows else exact)(self.rows)
        a, b = layouts
        problem = Problem(
            self.dtype,
            batch,
            rows,
            columns,
            inner,
            a,
            b,
            bias=len(pointers) == 4,
            gelu=self.op.gelu,
            weights=self.weights,
        )
        return problem, Pointers(*pointers)


def describe(x: Tensor) -> Product:
    left = x.args[0]
    a, b = matrix(left), matrix(x.args[1])
    assert isinstance(x.op, Linear)
    assert a, "the compiler has laid the operands out"
    assert b, "the compiler has laid the operands out"
    rows, columns = x.shape[-2:]
    exact = [product(x.shape[:-2]), columns, left.shape[-1]]
    exact += [size for m in (a, b) for size in (m.offset, m.pitch, m.batch_stride)]
    pads_rows = not isinstance(rows, int) and isinstance(columns, int) and can_pad_rows(left)
    buffers = [x, *(arg.base for arg in x.args)]
    return Product(
        x.dtype,
        x.op,
        buffers,
        rows,
        pads_rows,
        exact,
        by_rows=(a.by_rows, b.by_rows),
        weights=x.rank == 2 and x.args[1].static and not x.static,
    )
