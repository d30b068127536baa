"""Chooses the operands that an ExternOp computes as it reads them, so that none is stored."""

from __future__ import annotations

from cuonnx.compiler.lowered_ops import Attention, Inlined, TiledConv
from cuonnx.compiler.passes.matching import is_private
from cuonnx.compiler.passes.operands import aligned_rows
from cuonnx.compiler.placement import Placed
from cuonnx.ir import graph
from cuonnx.ir import primitives as p
from cuonnx.ir.dtypes import FLOATS
from cuonnx.ir.extern.conv_pool import Sliding
from cuonnx.ir.extern.scan_sort_scatter import Scatter
from cuonnx.ir.graph import Uses
from cuonnx.ir.symbolic.expr import hint
from cuonnx.ir.tensor import Tensor

_QUICK = {"add", "sub", "mul", "max", "min", "neg", "where", "is_negative"}
_MAX_STEPS = 8  # of a convolution's prologue
_MAX_OUTPUTS = 256  # channels; each tile of them runs the prologue again


def inline(x: Tensor, uses: Uses) -> Tensor | None:
    """Marks the operands of `x` that its prologue should compute."""
    if x.is_constant:
        return None
    if type(x.op) is Scatter:
        args = [_inlined(y) if _is_computed_for(y, x, uses) else y for y in x.args]
    elif isinstance(x.op, Attention):
        masks = x.op.split(x.args).masks
        args = [_inlined(y) if y in masks and _is_expanded(y, x, uses) else y for y in x.args]
    elif isinstance(x.op, TiledConv) and (source := _streamed(x, x.op, uses)):
        args = [source, *x.args[1:], _inlined(x.args[0])]
    else:
        return None
    return Tensor(x.op, args, x.shape, x.dtype)


def _inlined(x: Tensor) -> Tensor:
    return Tensor(Inlined("copy"), [x], x.shape, x.dtype)


def _is_computed_for(y: Tensor, reader: Tensor, uses: Uses) -> bool:
    """True if `y` is pointwise work or a gather that nothing else needs."""
    is_computed = isinstance(y.base.op, p.Pointwise | p.Cast | p.Gather) and not y.is_constant
    is_whole = y.size == y.base.size and not isinstance(y.base.op, Placed)
    return is_computed and is_whole and is_private({*y.views(), y.base}, reader, uses)


def _is_expanded(y: Tensor, reader: Tensor, uses: Uses) -> bool:
    """True if `y` is computed from smaller tensors alone, as a relative position bias is."""
    work = graph.toposort([y], stop=lambda x: x.size != y.size or isinstance(x.op, p.ExternOp))
    is_elementwise = all(map(_is_cheap_in_attention, work))
    inputs = {arg for x in work for arg in x.args} - {*work}
    is_grown = is_elementwise and all(hint(x.size) < hint(y.size) for x in inputs)
    return is_grown and _is_computed_for(y, reader, uses) and is_private(work, reader, uses)


def _is_cheap_in_attention(x: Tensor) -> bool:
    """A gather is only if it reads a table of weights, which stays in the cache."""
    is_lookup = isinstance(x.op, p.Gather) and x.args[0].is_constant
    return is_lookup or isinstance(x.op, p.View | p.Pointwise | p.Cast)


def _streamed(x: Tensor, op: TiledConv, uses: Uses) -> Tensor | None:
    """Finds the matrix of which the operand of a 1x1 convolution is a quick function.

    That is how a pre-activation block has its norm and Relu. Work that is the only reader of
    another convolution is better left to that one's epilogue.
    """
    rows, image = x.args[0], x.args[0].base
    if op.windows or op.groups > 1 or x.dtype not in FLOATS or int(x.shape[1]) > _MAX_OUTPUTS:
        return None
    if rows.dtype != x.dtype or any(not isinstance(y.op, p.Reshape) for y in rows.views()):
        return None

    def is_quick(y: Tensor) -> bool:
        is_listed = isinstance(y.op, p.Pointwise) and y.op.function in _QUICK
        return y.shape == image.shape and (is_listed or isinstance(y.op, p.Cast))

    work = graph.toposort([image], stop=lambda y: not is_quick(y))
    sources = {arg for y in work for arg in y.args if arg.shape == image.shape} - {*work}
    if len(sources) != 1 or len(work) > _MAX_STEPS:
        return None
    (source,) = sources
    is_shared = not is_private({source, *work, *rows.views()}, x, uses)
    is_stored = isinstance(source.base.op, p.ExternOp) and not isinstance(source.base.op, Sliding)
    is_suited = source.dtype == x.dtype and is_private({*work, *rows.views()}, x, uses)
    matrix = source.reshaped(rows.shape)
    is_aligned = aligned_rows(matrix) is matrix
    return matrix if is_suited and is_aligned and (is_stored or is_shared) else None
