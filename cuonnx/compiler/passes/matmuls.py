"""Lowers matmuls to GEMMs, and fuses into each the neighbours that cuBLASLt's epilogue takes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from cuonnx.compiler.lowered_ops import Linear, WeightOnlyGemm
from cuonnx.compiler.passes.matching import (
    both_orders,
    is_ordinary,
    is_private,
    operands_of,
    scaled,
)
from cuonnx.compiler.passes.operands import contiguous, matrix
from cuonnx.compiler.passes.packing import Int8Gemm
from cuonnx.compiler.target import Target
from cuonnx.ir import graph
from cuonnx.ir import primitives as p
from cuonnx.ir.dtypes import FLOAT32, FLOAT64, FLOATS
from cuonnx.ir.extern.conv_pool import IntegerConv
from cuonnx.ir.extern.quantized import IntegerMatMul
from cuonnx.ir.functions import concat, pad
from cuonnx.ir.graph import Uses
from cuonnx.ir.origins import joint
from cuonnx.ir.symbolic.expr import ceil_divide, gcd_of_coefficients, hint, product
from cuonnx.ir.symbolic.indexing import base_index, coordinates
from cuonnx.ir.tensor import Tensor, full, put

_MAX_HEADS = 128


def lower(x: Tensor) -> Tensor | None:
    """Turns a float MatMul into a Linear."""
    if not (isinstance(x.op, p.MatMul) and x.dtype in FLOATS):
        return None
    return _with_batch_in_rows(x) or Tensor(Linear(), x.args, x.shape, x.dtype)


def _with_batch_in_rows(x: Tensor) -> Tensor | None:
    """Gives each head one GEMM for the whole batch, if its right operand would be copied per item.

    That is how relative positions meet the queries.
    """
    a, b = x.args
    if not any(isinstance(view.op, p.Broadcast) for view in b.views()) or matrix(b):
        return None
    count, (rows, columns) = product(x.shape[:-2]), x.shape[-2:]
    factor = gcd_of_coefficients(count)
    for heads in (n for n in range(2, _MAX_HEADS + 1) if factor % n == 0 and n != count):
        left, right = (y.reshaped((count // heads, heads, *y.shape[-2:])) for y in (a, b))
        index = coordinates(right.shape)
        if base_index(right, index) != base_index(right, put(index, 0, 0)):
            continue
        left = left.permute([1, 0, 2, 3]).reshaped((heads, count // heads * rows, a.shape[-1]))
        if not (matrix(left) or hint(a.size) <= hint(b.size)):
            return None
        args = [left, right.slice(0, 0, 1).reshaped(right.shape[1:])]
        whole = Tensor(Linear(), args, (*left.shape[:2], columns), x.dtype, x.origin)
        by_head = whole.reshaped((heads, count // heads, rows, columns))
        return by_head.permute([1, 0, 2, 3]).reshaped(x.shape)
    return None


def lower_integers(x: Tensor, target: Target) -> Tensor | None:
    """Lowers an integer matmul: 8 bits to the tensor cores, others to a generated reduction."""
    if not isinstance(x.op, p.MatMul):
        return None
    a, b = x.args[0], x.args[1].transposed
    if isinstance(x.op, IntegerMatMul) and x.rank == 2 and b.is_constant:
        return Tensor(IntegerConv(()), [a, b], x.shape, x.dtype)  # That has an epilogue.
    if isinstance(x.op, IntegerMatMul) and target.mma != "none":
        inner = ceil_divide(a.shape[-1], 16) * 16
        args = [pad(y, [0] * y.rank, (*y.shape[:-1], inner)) for y in (a, b)]
        return Tensor(Int8Gemm(), args, x.shape, x.dtype)
    a, b = a.cast(x.dtype).unsqueeze(-2), b.cast(x.dtype).unsqueeze(-3)
    products = Tensor(p.Pointwise("mul"), [a, b], (*x.shape, a.shape[-1]), x.dtype)
    return products.sum(-1).reshaped(x.shape)


def fuse(x: Tensor, uses: Uses, target: Target) -> Tensor | None:
    """Fuses a factor, a bias or a GELU into the GEMM before it.

    Relu stays outside, because cuBLASLt's turns NaN into 0.
    """
    if not isinstance(x.op, p.Pointwise):
        return None

    def gemm_behind(y: Tensor, inner: Sequence[Tensor] = ()) -> tuple[Tensor, Linear] | None:
        source = y.args[0] if isinstance(y.op, p.Reshape) else y
        if isinstance(source.op, Linear) and not source.op.gelu and y.shape == x.shape:
            return (source, source.op) if is_private({y, source, *inner}, x, uses) else None
        return None

    def rebuilt(old: Tensor, op: Linear, *bias: Tensor, inner: Sequence[Tensor] = ()) -> Tensor:
        origin = joint([old, *inner, x])
        return Tensor(op, [*old.args, *bias], old.shape, old.dtype, origin).reshaped(x.shape)

    if (pair := scaled(x)) and (found := gemm_behind(pair[0])) and len(found[0].args) == 2:
        alpha = found[1].alpha * pair[1]
        return rebuilt(found[0], Linear(alpha)) if is_ordinary(alpha) else None
    for y, bias in both_orders(x, "add") if x.dtype != FLOAT64 else ():
        if (found := gemm_behind(y)) and len(found[0].args) == 2 and found[0].rank == 2:
            columns = found[0].shape[1]
            if bias.shape[-1:] == (columns,) and bias.size == columns:
                return rebuilt(*found, bias.reshaped((columns,)))
    # The library's tanh is an approximation, about as precise as a low-precision GEMM.
    gelu = target.is_low_precision(x.dtype) and _tanh_gelu_input(x)
    if gelu and (found := gemm_behind(*gelu)) and found[0].rank == 2:
        return rebuilt(found[0], replace(found[1], gelu=True), inner=gelu[1])
    return None


def merge_siblings(
    outputs: Sequence[Tensor], is_resident: Callable[[Tensor], bool]
) -> list[Tensor]:
    """Merges GEMMs that multiply one tensor by different weights, like Q, K and V, into one.

    A weight that is on the GPU already stays out of a new merger, which would store it again.
    Quantised weights stay apart in memory, since their kernel takes several matrices.
    """
    families: dict[Hashable, list[Tensor]] = defaultdict(list)
    for x in graph.toposort(outputs):
        if isinstance(x.op, Linear) and x.rank == 2 and not x.is_constant:
            weighted = all(arg.is_constant for arg in x.args[1:])
            if weighted and int(x.shape[1]) * x.dtype.itemsize % 16 == 0:  # each part stays aligned
                families[x.op, x.args[0]].append(x)
        elif isinstance(x.op, WeightOnlyGemm) and int(x.shape[1]) % x.op.TILE == 0:
            families[x.op, x.args[0], x.args[-1].dtype].append(x)
    for family in families.values():
        is_stacked = len(family) > 1 and not isinstance(family[0].op, WeightOnlyGemm)
        if is_stacked and not is_resident(_stacked(family)):
            family[:] = [x for x in family if not is_resident(_stacked([x]))]
    family_of = {x: family for family in families.values() for x in family}
    parts: dict[Tensor, Tensor] = {}

    def change(old: Tensor, x: Tensor) -> Tensor:
        family = family_of.get(old, [])
        if len(family) > 1 and old not in parts:
            parts.update(zip(family, _merged(x.args[0], family), strict=True))
        return parts.get(old, x)

    return graph.rebuild(outputs, change)


def _stacked(family: Sequence[Tensor]) -> Tensor:
    """Returns the weights as one matrix, of which each is a part as its own GEMM would store it."""
    return concat([contiguous(x.args[1].transposed) for x in family], 0)


def _merged(a: Tensor, family: Sequence[Tensor]) -> list[Tensor]:
    """Returns each GEMM of `family` as a slice of one GEMM of `a` with all their weights."""
    widths = [x.shape[1] for x in family]
    args = [a, *_merged_weights(family)]
    whole = Tensor(family[0].op, args, (a.shape[0], sum(widths)), family[0].dtype, joint(family))
    ends = accumulate(widths)
    return [whole.slice(1, end - width, width) for end, width in zip(ends, widths, strict=True)]


def _merged_weights(family: Sequence[Tensor]) -> list[Tensor]:
    if isinstance(family[0].op, WeightOnlyGemm):
        return [arg for x in family for arg in x.args[1:]]
    if all(len(x.args) == 2 for x in family):
        return [_stacked(family).transposed]
    biases = [x.args[2] if len(x.args) == 3 else full(x.shape[1:], 0, x.dtype) for x in family]
    return [_stacked(family).transposed, concat(biases, 0)]


def _tanh_gelu_input(x: Tensor) -> tuple[Tensor, list[Tensor]] | None:
    """Returns `y` and the intermediate tensors, if `x` is the tanh form of GELU on `y`.

    That form is `y/2 * (1 + tanh(sqrt(2/pi) * (y + 0.044715 * y**3)))`.
    """
    inner: list[Tensor] = []

    def times(product: Tensor, constant: float, count: int) -> list[Tensor]:
        """Returns the other `count` factors of `product` if `constant` is a factor, else []."""
        factors = [product]
        while len(factors) <= count and (part := next(filter(_is_mul, factors), None)):
            factors.remove(part)
            factors += part.args
            inner.append(part)
        others = [factor for factor in factors if not _is_constant(factor, constant)]
        return others if len(others) == count == len(factors) - 1 else []

    outer = times(x, 0.5, 2)
    for y, gate in (outer, outer[::-1]) if outer else ():
        for one, curve in both_orders(gate, "add"):
            if one.scalar != 1 or not operands_of(curve, "tanh"):
                continue
            for polynomial in times(curve.args[0], math.sqrt(2 / math.pi), 1):
                for linear, cubic in both_orders(polynomial, "add"):
                    if linear is y and times(cubic, 0.044715, 3) == [y] * 3:
                        return y, [t for t in (*inner, gate, curve, polynomial) if t is not x]
    return None


def _is_mul(x: Tensor) -> bool:
    return bool(operands_of(x, "mul"))


def _is_constant(x: Tensor, value: float) -> bool:
    return any(x.scalar == float(np.array(value).astype(dtype)) for dtype in (x.dtype, FLOAT32))
