"""Finds the keys that each query sees under masks which are data, so that attention skips the rest.

Causal, windowed and padding masks all leave a query one range of keys. One reduction of the mask
finds those ranges, and serves all the layers that share it.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import reduce

from cuonnx.compiler.lowered_ops import Attention, Bias, Mask
from cuonnx.compiler.passes.operands import strided
from cuonnx.compiler.target import Target
from cuonnx.ir.dtypes import FLOAT16, HALVES, INT64, DType
from cuonnx.ir.functions import iota, where
from cuonnx.ir.graph import Uses, ValueNumbering, rewrite
from cuonnx.ir.symbolic.guards import unguarded
from cuonnx.ir.tensor import Tensor, put

LOWEST_HALF = -65504.0
_VERY_LOW = -1e30


def hiding_level(op: Attention, dtype: DType) -> float:
    """Gives the highest fill that no score and no other step can make up for."""
    is_biased = any(isinstance(step, Bias) or step.fill > 0 for step in op.steps)
    return LOWEST_HALF if dtype == FLOAT16 and not is_biased else _VERY_LOW


def add_spans(outputs: Sequence[Tensor], target: Target) -> list[Tensor]:
    """Gives spans to each Attention whose masks all heads share."""
    numbering, numbers = ValueNumbering(), dict[Tensor, int]()
    known: dict[Hashable, Tensor] = {}

    def with_spans(x: Tensor, _: Uses) -> Tensor | None:
        if not (isinstance(op := x.op, Attention) and x.dtype in HALVES):
            return None
        queries, keys = (y.shape[2] for y in x.args[:2])
        if keys == queries and not target.has_wgmma_for(x.dtype):  # No kernel would use them.
            return None
        masks = [_without_repeats(y) for y in op.split(x.args).masks]
        if not (masks and all(y.shape[1] == 1 for y in masks) and _only_hides(op, x.dtype)):
            return None
        numbering.extend(numbers, masks)
        if (key := (x.dtype, unguarded(keys), *map(numbers.get, masks))) not in known:
            level = LOWEST_HALF if x.dtype == FLOAT16 else _VERY_LOW
            known[key] = _spans([y.broadcast(put(y.shape, 3, keys)) for y in masks], level)
        spans = known[key].broadcast(put(x.args[0].shape, 3, 1))
        return Tensor(replace(op, has_spans=True), [*x.args, spans], x.shape, x.dtype)

    return rewrite(outputs, with_spans)


def _only_hides(op: Attention, dtype: DType) -> bool:
    """True if no step can bring back a score that another has hidden."""
    level = hiding_level(op, dtype)
    masks = [step for step in op.steps if isinstance(step, Mask)]
    return len(op.steps) - len(masks) <= 1 and all(step.fill <= level for step in masks)


def _without_repeats(x: Tensor) -> Tensor:
    """Cuts each axis along which a view repeats its data down to 1."""
    view = strided(x)
    for axis, stride in enumerate(view.strides if view else ()):
        x = x.slice(axis, 0, 1) if isinstance(stride, int) and stride == 0 else x
    return x.compact(x.shape)


def _spans(masks: Sequence[Tensor], level: float) -> Tensor:
    """Packs for each row what `KeySpan.within` takes. A mask is of bools, or else a bias."""
    is_bias = [y.dtype.kind != "b" for y in masks]
    plain = (y.equals(0) if bias else y for y, bias in zip(masks, is_bias, strict=True))
    hidden = (y <= level if bias else ~y for y, bias in zip(masks, is_bias, strict=True))
    is_plain, is_hidden = reduce(Tensor.__and__, plain), reduce(Tensor.__or__, hidden)
    keys = is_plain.shape[3]
    begin = where(is_hidden, keys, key := iota(keys, 3, 4)).min(3)
    end = where(is_hidden, 0, key + 1).max(3)
    has_no_gaps = is_plain.cast(INT64).sum(3).equals(end - begin)
    return begin + end * 2**31 + has_no_gaps.cast(INT64) * 2**62
