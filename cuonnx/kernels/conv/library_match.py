"""Describes a convolution and its epilogue in the terms of a library, where that can be done."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from cuonnx.compiler.lowered_ops import TiledConv
from cuonnx.compiler.passes.matching import both_orders
from cuonnx.compiler.passes.operands import contiguous, laid_out
from cuonnx.compiler.schedule.fusion import Fusion, needs_no_load
from cuonnx.cuda.problems import ConvPointers, ConvProblem
from cuonnx.cuda.protocol import Backend
from cuonnx.ir import primitives as p
from cuonnx.ir.dtypes import FLOAT64, DType
from cuonnx.ir.symbolic.bounds import Capacity
from cuonnx.ir.symbolic.expr import nonnegative
from cuonnx.ir.tensor import Tensor
from cuonnx.kernels.launchable import Bindings, BoundLaunch, Candidate


@dataclass(frozen=True)
class ConvPattern:
    """The pattern `relu(convolution + bias + residual)`, with symbolic sizes."""

    result: Tensor
    convolution: Tensor
    residual: Tensor | None
    relu: bool

    def problem(self, exact: Capacity) -> ConvProblem:
        x = self.convolution
        view = laid_out(x.args[0])
        assert isinstance(x.op, TiledConv)
        shapes = (x.args[0].shape, view.strides, x.shape)
        images, strides, result = (tuple(map(exact, shape)) for shape in shapes)
        op = x.op.with_sizes(exact)
        extras = (len(x.args) == 3, self.residual is not None, self.relu, int(x.args[1].shape[1]))
        return ConvProblem(x.dtype, images, strides, result, op.windows, op.groups, *extras)

    def pointers(self, bindings: Bindings) -> ConvPointers:
        exact, address = bindings.bounds.exact, bindings.addresses.__getitem__
        images, weights, *bias = self.convolution.args
        view = laid_out(images)
        first = address(images.base) + exact(view.offset) * images.dtype.itemsize
        optional = (address(y.base) if y else 0 for y in (next(iter(bias), None), self.residual))
        return ConvPointers(address(self.result), first, address(weights.base), *optional)


def _suits_libraries(anchor: Tensor) -> bool:
    if anchor.dtype == FLOAT64 or anchor.dtype != anchor.args[0].dtype:
        return False
    if any(needs_no_load(y.base) for y in anchor.args):  # A bias of one channel is never stored.
        return False
    view, (*sizes, channels) = laid_out(anchor.args[0]), anchor.args[0].shape
    steps = [step for step, size in zip(view.strides, sizes, strict=False) if size != 1]
    # Otherwise its pixels overlap, repeat or run backwards.
    return all(nonnegative(step - channels) for step in steps)


def match_conv_bias_act(fusion: Fusion, storage: Mapping[Tensor, DType]) -> ConvPattern | None:
    """Matches a whole Fusion, if its epilogue is no more than a bias, a residual and Relu."""
    anchor, x = fusion.anchor, _unshaped(fusion.root)
    if not (anchor and _suits_libraries(anchor)) or fusion.prologue:
        return None
    clipped = [y for y, limit in both_orders(x, "max") if limit.scalar == 0]
    x = _unshaped(clipped[0]) if clipped else x
    residual = None
    for y, other in both_orders(x, "add"):
        stored = other.base in fusion.reads and storage[other.base] == anchor.dtype
        is_residual = stored and other.shape == y.shape and contiguous(other) is other
        if _unshaped(y) is anchor and is_residual:
            x, residual = anchor, other
    whole = x is anchor and len(fusion.writes) == 1 and storage[fusion.root] == anchor.dtype
    return ConvPattern(fusion.root, anchor, residual, relu=bool(clipped)) if whole else None


def cudnn_candidates(
    problem: ConvProblem, pointers: ConvPointers, backend: Backend
) -> list[Candidate]:
    """Lists a candidate for each of cuDNN's plans, if cuDNN is installed."""
    if not (plans := backend.convolution(problem)):
        return []

    def launches(name: str) -> list[BoundLaunch]:
        return [BoundLaunch(plans.bind(pointers, name), library="cuDNN")]

    return [Candidate(name, partial(launches, name)) for name in plans.names()]


def _unshaped(x: Tensor) -> Tensor:
    while isinstance(x.op, p.Reshape):
        x = x.args[0]
    return x
