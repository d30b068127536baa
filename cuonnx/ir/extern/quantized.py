"""The primitives of quantised models, and the functions that make them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from types import ModuleType

from cuonnx.errors import InvalidArgument
from cuonnx.ir import primitives as p
from cuonnx.ir.dtypes import FLOAT64, INT32, INT64, UINT8, Array, DType
from cuonnx.ir.extern.conv_pool import IntegerConv
from cuonnx.ir.external_data import largest
from cuonnx.ir.functions import iota, make_matmul, matmul_shape, pad
from cuonnx.ir.scalar.subbyte import INT8, width
from cuonnx.ir.symbolic.expr import Shape, ceil_divide, product
from cuonnx.ir.tensor import Tensor, full, make

BYTES = (INT8, UINT8)
_FEW_CODES = 1024  # Up to this many weights are not worth a launch in each call.


@dataclass(frozen=True)
class PackedWeights(p.Pointwise):
    """A copy that marks quantised weights, of which each byte has `bits` bits in use.

    A Plan keeps the weights packed, and dequantises them in each call. The eager tiers would be
    slow at that, so they cache the dequantised result.
    """

    bits: int


@dataclass(frozen=True)
class IntegerSteps(p.Pointwise):
    """A copy that marks a matrix of codes less their zero points, so that a matmul can find both.

    Each of the two has `bits` bits, and counts from `least`.
    """

    bits: int
    least: int
    scale_type: DType  # of the scales that they are multiplied by


@dataclass(frozen=True)
class IntegerMatMul(p.MatMul):
    """A matmul of 8-bit integers, each operand signed or unsigned, with an int32 result."""

    def evaluate(self, xp: ModuleType, shape: p.Extents, /, *args: Array) -> Array:
        # BLAS has no integers, but float64 holds every accumulated value exactly.
        a, b = (x.astype(FLOAT64) for x in args)
        return xp.matmul(a, b).astype(INT64).astype(INT32)


@dataclass(frozen=True)
class BlockMatMul(p.MatMul):
    """A matmul of a few rows with weights that are quantised in blocks along K.

    After the two matrices come the operands that the second was dequantised from, which a Plan
    reads instead: packed codes, scales and optional zero points. Each of these has one row for each
    column of the result.
    """

    bits: int
    block: int
    rows: tuple[int, int]  # the fewest and the most that the guards allow

    def evaluate(self, xp: ModuleType, shape: p.Extents, /, *args: Array) -> Array:
        return xp.matmul(*args[:2])


def kept_packed(x: Tensor) -> Tensor:
    """Returns `x`, marked as PackedWeights if it is a large constant of 8 bits or fewer."""
    if not (x.is_constant and x.dtype.itemsize == 1 and x.size > _FEW_CODES):
        return x
    return make(PackedWeights("copy", width(x.dtype)), [x], x.shape, x.dtype)


def unpacked(x: Tensor, bits: int) -> Tensor:
    """Splits each byte into fields of `bits` bits along the last axis, lowest field first."""
    if bits == 8:
        return x
    count = 8 // bits
    fields = (x.unsqueeze(-1) >> (iota(count) * bits).cast(UINT8)) & (1 << bits) - 1
    return fields.reshaped((*x.shape[:-1], x.shape[-1] * count))


def packed(codes: Tensor, bits: int) -> Tensor:
    """Packs the codes along the last axis into bytes, which undoes `unpacked`."""
    count, (*rows, length) = 8 // bits, codes.shape
    size = ceil_divide(length, count)
    whole = pad(codes, [0] * codes.rank, (*rows, size * count))
    return joined(whole.reshaped((*rows, size, count)), bits)


def joined(fields: Tensor, bits: int) -> Tensor:
    """Joins the fields along the last axis into one integer, lowest field first."""
    parts = [fields.slice(fields.rank - 1, n, 1) for n in range(int(fields.shape[-1]))]
    shifted = (x << n * bits if n else x for n, x in enumerate(parts))
    return reduce(Tensor.__or__, shifted).reshaped(fields.shape[:-1])


def integer_matmul(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    """Returns `(a - a_zero) @ (b - b_zero)` in int32. Zero points may vary by row and column."""
    if a.dtype not in BYTES or b.dtype not in BYTES or 0 in (a.rank, b.rank):
        raise InvalidArgument(f"cannot multiply {a} by {b} as 8-bit integers")
    if a.rank == 1:
        return integer_matmul(a.unsqueeze(0), b, a_zero, b_zero).squeeze(-min(b.rank, 2))
    if b.rank == 1:
        return integer_matmul(a, b.unsqueeze(1), a_zero, b_zero).squeeze(-1)
    shape, inner = matmul_shape(a, b), a.shape[-1]
    y = full(shape, 0, INT32) if inner == 0 else make_matmul(IntegerMatMul(), a, b, shape, INT32)
    # An operand minus its zero point does not fit in 8 bits, so those terms are subtracted later.
    rows, columns = (*a.shape[:-1], 1), (*b.shape[:-2], 1, b.shape[-1])
    a_zero, b_zero = _offset(a_zero, a), _offset(b_zero, b)
    if b_zero:
        y -= a.cast(INT32).sum(-1) * b_zero.compact(columns)
    if a_zero:
        b_sums = b.cast(INT32).sum(-2)
        y -= a_zero.compact(rows) * (b_sums - b_zero * inner if b_zero else b_sums)
    return y


def integer_convolve(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None,
    w_zero: Tensor | None,
    op: IntegerConv,
    shape: Shape,
) -> Tensor:
    """Convolves `x - x_zero` with `w - w_zero`, which may vary by output channel, in int32."""
    if 0 in x.shape:
        return full(shape, 0, INT32)
    x_offset, w_offset, channels = _offset(x_zero, x), _offset(w_zero, w), shape[-1]
    fill = [x_zero.reshape(())] if x_zero and x_offset else []
    y = make(op, [x, w, *fill], shape, INT32)
    sums = w.cast(INT32).sum(range(1, w.rank)).reshaped((channels,))
    if w_offset:
        ones = full((op.groups, *w.shape[1:]), 1, w.dtype)
        totals = make(op, [x, ones, *fill], (*shape[:-1], op.groups), INT32).unsqueeze(-1)
        w_offset = w_offset.reshaped((w_offset.size,))
        y -= (
            totals.broadcast((*totals.shape[:-1], channels // op.groups)).reshaped(shape) * w_offset
        )
        sums -= w_offset * product(w.shape[1:])
    return y - x_offset.reshape(()) * sums if x_offset else y


def _offset(zero: Tensor | None, x: Tensor) -> Tensor | None:
    """Returns the zero point of `x` in int32, or None if it is absent or known to be 0."""
    if zero and zero.dtype != x.dtype:
        raise InvalidArgument(f"the zero point of {x} cannot be {zero.dtype}")
    if not zero or (isinstance(op := zero.base.op, p.Constant) and not largest(op.array)):
        return None
    return zero.cast(INT32)
