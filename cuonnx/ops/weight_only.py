"""Matmuls with weights that are quantised in blocks along K, however a model writes them."""

from __future__ import annotations

from typing import NamedTuple

from cuonnx.ir import primitives as p
from cuonnx.ir.dequantized import dequantized
from cuonnx.ir.dtypes import FLOAT32, HALVES, INT32, UINT8
from cuonnx.ir.extern.quantized import (
    BlockMatMul,
    IntegerSteps,
    PackedWeights,
    kept_packed,
    packed,
    unpacked,
)
from cuonnx.ir.functions import matmul, take
from cuonnx.ir.graph import rebuild
from cuonnx.ir.symbolic import expr
from cuonnx.ir.symbolic.indexing import repeats
from cuonnx.ir.tensor import Tensor, apply, full, make
from cuonnx.ops.quantization import spread

MAX_GEMV_ROWS = 8  # With more, only the tensor cores beat dequantising the weights first.
_MAX_ROWS = 256  # With more, a library's GEMM makes up for expanding the weights first.
_MIN_BLOCK = 16


class BlockWeights(NamedTuple):
    """Weights in MatMulNBits's form. Each tensor has one row for each column of the result."""

    codes: Tensor  # whole blocks, packed into bytes
    scales: Tensor
    zeros: Tensor | None  # packed like the codes, or floats; without them, the middle of the range
    bits: int
    block: int

    def times(self, a: Tensor, groups: Tensor | None = None) -> Tensor:
        """Returns `a @ weights.T`. With `groups`, each place along K names its own block."""
        *batch, k = a.shape
        rows, columns = expr.product(batch), self.codes.shape[0]
        flat, weights = a.reshaped((rows, k)), self._dequantized(int(k), groups).transposed
        operands = [self.codes, self.scales, *filter(None, [self.zeros])]
        has_kernel = a.dtype in (*HALVES, FLOAT32) and int(self.codes.shape[1]) % 16 == 0
        has_kernel &= not self.zeros or self.zeros.dtype in (UINT8, a.dtype)
        has_kernel &= all(x.is_constant for x in operands) and not a.is_constant
        least = 1
        for most in (MAX_GEMV_ROWS, _MAX_ROWS)[: 1 + (a.dtype in HALVES)]:
            if k and has_kernel and not groups and rows <= most:
                op = BlockMatMul(self.bits, self.block, (least, most))
                y = make(op, [flat, weights, *operands], (rows, columns), a.dtype)
                return y.reshaped((*batch, columns))
            least = most + 1
        return matmul(flat, weights).reshaped((*batch, columns))

    def _dequantized(self, k: int, groups: Tensor | None) -> Tensor:
        codes, points = unpacked(kept_packed(self.codes), self.bits).slice(1, 0, k), self.zeros
        if points and points.dtype == UINT8:
            points = unpacked(kept_packed(points), self.bits).slice(1, 0, self.scales.shape[1])

        def of_each_code(values: Tensor) -> Tensor:
            each = take(values, groups, 1) if groups else spread(values, codes, 1, self.block)
            return each.slice(1, 0, k).cast(FLOAT32)

        steps = codes.cast(FLOAT32) - (of_each_code(points) if points else 1 << self.bits - 1)
        return (steps * of_each_code(self.scales)).cast(self.scales.dtype)


def weight_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Returns `a @ b`, without expanding a `b` that DequantizeLinear gave if `a` has few rows."""
    is_suited = b.rank == 2 and b.is_constant and a.dtype == b.dtype and a.rank > 0
    weights = _block_weights(b) if is_suited else None
    # If `a` is dequantised too, the compiler multiplies the integers.
    if weights and not (dequantized(a) and dequantized(b)) and a.shape[-1] == b.shape[0]:
        return weights.times(a)
    return matmul(a, b)


def _block_weights(b: Tensor) -> BlockWeights | None:
    """Recognises `(codes - zeros) * scales`, as DequantizeLinear makes it of integer weights."""
    is_transposed = isinstance(b.op, p.Permute)
    product = _uncast(b.args[0] if is_transposed else b)
    if product.op != p.Pointwise("mul") or product.dtype != FLOAT32:
        return None
    steps, scales = map(_uncast, product.args)
    if not isinstance(form := steps.op, IntegerSteps) or form.scale_type != b.dtype:
        return None
    # The codes are packed anew, once, so the mark that defers their work to each call must go.
    (steps,) = rebuild(steps.args, lambda _, x: x.args[0] if isinstance(x.op, PackedWeights) else x)
    k = int(b.shape[0])
    codes, *zeros = steps.args if steps.op == p.Pointwise("sub") else (steps,)

    def by_column(x: Tensor) -> Tensor:
        whole = x.broadcast(product.shape)
        return whole if is_transposed else whole.transposed

    def as_bytes(x: Tensor) -> Tensor:
        return packed((x - form.least).cast(UINT8), form.bits)

    shared = [*map(by_column, (scales, *zeros))]
    sizes = (k, *(1 << n for n in reversed(range(k.bit_length()))))
    block = next(n for n in sizes if k % n == 0 and all(repeats(x, 1, n) for x in shared))
    if block < _MIN_BLOCK or k * form.bits % 128:
        return None
    scales, *zeros = (x.slice(1, 0, k // block, block) for x in shared)
    if not (zeros or form.least):
        zeros = [full(scales.shape, 0, INT32)]
    points = as_bytes(zeros[0]) if zeros else None
    scales = apply("copy", scales.cast(b.dtype))  # The GEMMs of few rows and of many share this.
    return BlockWeights(as_bytes(by_column(codes)), scales, points, form.bits, block)


def _uncast(x: Tensor) -> Tensor:
    """Returns `x` before a cast, whose result may have been broadcast."""
    y = x.args[0] if isinstance(x.op, p.Broadcast) else x
    return y.args[0].broadcast(x.shape) if isinstance(y.op, p.Cast) else x
