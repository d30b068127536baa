"""Lays out the operands of ExternOps: as strides into stored tensors, or else through a copy."""

from __future__ import annotations

import math
from dataclasses import dataclass

from cuonnx.compiler.lowered_ops import Attention, Linear, NormFactors, WeightOnlyGemm
from cuonnx.compiler.placement import address_of
from cuonnx.ir import primitives as p
from cuonnx.ir.extern.state import WriteRows, state_beneath
from cuonnx.ir.symbolic import expr
from cuonnx.ir.symbolic.expr import Dim, Shape, gcd_of_coefficients, nonnegative
from cuonnx.ir.symbolic.indexing import Index, base_index, coordinates, flatten
from cuonnx.ir.tensor import Tensor


@dataclass(frozen=True)
class Strided:
    """The offset and strides of a view, in elements. An axis of size 1 has stride 0."""

    offset: Dim
    strides: Shape


@dataclass(frozen=True)
class Matrix:
    """A batch of matrices as BLAS describes them, in elements."""

    offset: Dim
    pitch: Dim
    by_rows: bool
    batch_stride: Dim


def strided(x: Tensor) -> Strided | None:
    """Returns `x` as an offset and strides into its base, or None if its views have none."""
    index = coordinates(x.shape)
    address = _address(x, index)
    strides: list[Dim] = []
    for coordinate in index:
        atom = expr.lone_atom(coordinate)
        parts = {
            tuple(other for other in atoms if other != atom): factor
            for atoms, factor in expr.terms(address).items()
            if atom in atoms
        }
        strides.append(expr.from_terms(parts))
        address -= strides[-1] * coordinate
    if any(s.extent is not None for part in (address, *strides) for s in expr.symbols(part)):
        return None
    return Strided(address, tuple(strides))


def laid_out(x: Tensor) -> Strided:
    """Returns the strides of an ExternOp's operand, which `lay_out` or a lowering has ensured."""
    view = strided(x)
    assert view is not None, "the compiler has laid the operands out"
    return view


def matrix(x: Tensor) -> Matrix | None:
    """Returns `x` as a strided batch of matrices, or None if BLAS cannot address it."""
    if (view := strided(x)) is None:
        return None
    batch = [(n, stride) for n, stride in zip(x.shape[:-2], view.strides, strict=False) if n != 1]
    step = expected = batch[-1][1] if batch else 0
    for size, stride in reversed(batch):
        if stride != expected or not (nonnegative(stride) or _runs_forwards(x)):
            return None
        expected *= size
    for by_rows, outer, inner in ((True, -2, -1), (False, -1, -2)):
        pitch = x.shape[inner] if x.shape[outer] == 1 else view.strides[outer]
        is_dense = x.shape[inner] == 1 or view.strides[inner] == 1
        if is_dense and nonnegative(pitch - x.shape[inner]):
            return Matrix(view.offset, pitch, by_rows, step)
    return None


def can_pad_rows(a: Tensor) -> bool:
    """True if a GEMM may read more rows than `a` has, since its buffer grows with the row count."""
    view = matrix(a) if a.rank == 2 else None
    if not (view and view.by_rows and isinstance(view.pitch, int)) or state_beneath(a) is not None:
        return False
    fits = nonnegative(view.pitch - view.offset - a.shape[1])
    return fits and a.base.size == a.shape[0] * view.pitch


def contiguous(x: Tensor) -> Tensor:
    """Returns `x` as the whole of a stored tensor in row-major order, copying it if necessary."""
    index = coordinates(x.shape)
    in_order = x.size == x.base.size and _address(x, index) == flatten(index, x.shape)
    source = x.args[0] if isinstance(x.op, p.Reshape) else x
    return x if in_order or x.size == 0 else _copy(source).reshaped(x.shape)


def aligned_rows(x: Tensor, alignment: int = 16) -> Tensor:
    """Returns `x` with dense rows that begin at multiples of `alignment` bytes, or a copy."""
    view = strided(x)
    if view is None or (view.strides[-1] != 1 and x.shape[-1] != 1):
        return _copy(x)
    starts = (view.offset, *view.strides[:-1])
    is_misaligned = any(gcd_of_coefficients(n) * x.dtype.itemsize % alignment for n in starts)
    return _copy(x) if is_misaligned else x


def aligned_pixels(image: Tensor) -> Tensor:
    """Returns `image` with each pixel aligned for the widest vector that divides its channels."""
    pixel_bytes = gcd_of_coefficients(image.shape[-1]) * image.dtype.itemsize
    return aligned_rows(image, math.gcd(16, pixel_bytes))


def lay_out(x: Tensor) -> Tensor | None:
    """Rewrites an ExternOp so that its kernel or library can read all its operands."""
    if isinstance(x.op, Linear):
        a, b, *bias = x.args
        args = [_left_matrix(a), _right_matrix(b), *map(contiguous, bias)]
    elif isinstance(x.op, Attention):
        qkv, masks = x.args[:3], x.args[3:]
        args = [*map(aligned_rows, qkv)]
        args += [y if strided(y) else _copy(y.compact(y.shape)).broadcast(y.shape) for y in masks]
    elif isinstance(x.op, WeightOnlyGemm):
        args = [aligned_rows(x.args[0]), *map(contiguous, x.args[1:])]
    elif isinstance(x.op, NormFactors):
        args = [aligned_pixels(x.args[0]), *map(contiguous, x.args[1:])]
    elif isinstance(x.op, WriteRows):
        args = [x.args[0], aligned_rows(x.args[1]), contiguous(x.args[2])]
    elif isinstance(x.op, p.ExternOp) and x.op.has_kernel:
        args = [*map(contiguous, x.args)]
    else:
        return None
    return Tensor(x.op, args, x.shape, x.dtype)


def _address(x: Tensor, index: Index) -> Dim:
    return address_of(x.base, base_index(x, index))


def _runs_forwards(x: Tensor) -> bool:
    """True if no view reverses an axis.

    No stride is negative then, even if a size such as `n // 5 - 1` prevents a proof of that.
    """
    return not any(isinstance(view.op, p.Slice) and min(view.op.steps) < 0 for view in x.views())


def _copy(x: Tensor) -> Tensor:
    return Tensor(p.Pointwise("copy"), [x], x.shape, x.dtype, x.origin)


def _left_matrix(a: Tensor) -> Tensor:
    # Without padding, every number of rows would need a CUDA graph of its own.
    wants_padding = a.rank == 2 and not isinstance(a.shape[0], int) and isinstance(a.shape[1], int)
    return a if (can_pad_rows(a) if wants_padding else matrix(a)) else _copy(a)


def _right_matrix(b: Tensor) -> Tensor:
    view = matrix(b)
    if b.is_constant and b.rank == 2 and 1 not in b.shape and (not view or view.by_rows):
        return _copy(b.transposed).transposed  # Tensor cores are fastest with K innermost.
    return b if view else _copy(b)
