"""Estimates the least work of a launch: the bytes that it must move, and its FLOPs."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from cuonnx.compiler.lowered_ops import Attention, Depthwise, Linear, TiledConv, WeightOnlyGemm
from cuonnx.compiler.passes import packing
from cuonnx.compiler.schedule.plan import Plan
from cuonnx.compiler.schedule.steps import PlanStep, extern_of, tensors_of
from cuonnx.ir import primitives as p
from cuonnx.ir.dtypes import DType
from cuonnx.ir.extern.conv_pool import Pool, Sliding
from cuonnx.ir.extern.rnn import Recurrence
from cuonnx.ir.symbolic.expr import Dim
from cuonnx.ir.symbolic.guards import compile_sizes
from cuonnx.ir.tensor import Tensor

Sizes = Callable[[Dim], int]  # evaluates a symbolic size

_ON_TENSOR_CORES = Linear | WeightOnlyGemm | TiledConv | Attention | packing.Int8Gemm


class Cost(NamedTuple):
    """The memory traffic and the arithmetic of one launch."""

    bytes: int
    operations: int  # A multiply-add is two.
    dtype: DType  # of the operands
    suits_tensor_cores: bool


def size_evaluator(symbols: tuple[int, ...]) -> Sizes:
    """Returns a function that evaluates symbolic sizes with the symbol values of one call."""
    return functools.cache(lambda size: compile_sizes([size], len(symbols))(*symbols)[0])


def cost_of(launch: PlanStep, plan: Plan, sizes: Sizes) -> Cost:
    """Computes the cost of a launch, counting each tensor that it reads or writes once."""
    tensors, extern = tensors_of(launch), extern_of(launch)
    read: Counter[Tensor] = Counter()
    for x in tensors:
        for arg in x.args:
            picks = isinstance(x.op, p.Slice | p.Gather)
            stored = arg.base if x is extern else arg
            read[stored] += min(sizes(arg.size), sizes(x.size)) if picks else sizes(arg.size)
    moved = {x: min(read[x], sizes(x.size)) for x in launch.reads}
    moved |= {x: sizes(x.size) for x in launch.writes}
    return Cost(
        sum(count * plan.storage[x].itemsize for x, count in moved.items()),
        sum(sizes(_operations(x)) for x in tensors),
        (extern.args[0] if extern and extern.args else launch.root).dtype,
        bool(extern and isinstance(extern.op, _ON_TENSOR_CORES)),
    )


def _operations(x: Tensor) -> Dim:
    """Counts FLOPs: one for any scalar function, and none for sorts, scans and users' kernels."""
    match x.op:
        case p.Pointwise(function):
            return 0 if function == "copy" else x.size
        case p.Reduce():
            return x.args[0].size
        case Linear() | WeightOnlyGemm() | packing.Int8Gemm():
            return 2 * x.size * x.args[0].shape[-1]
        case TiledConv(groups=groups):
            return 2 * x.size * _taps(x.op) * (x.args[0].shape[-1] // groups)
        case Depthwise():
            return 2 * x.size * _taps(x.op) * x.args[1].shape[-2]
        case Pool():
            return x.size * _taps(x.op)
        case Attention():
            q, k = x.args[:2]
            return 2 * (q.size + x.size) * k.shape[2]
        case Recurrence():
            return 2 * x.args[0].size * x.shape[-1]
    return 0


def _taps(op: Sliding) -> int:
    return math.prod(window.taps for window in op.windows)
