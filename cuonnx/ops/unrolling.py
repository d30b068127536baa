"""Traces many iterations of a loop's body as one, so that one CUDA graph runs them all.

That serves a body with no graph break, whose carried values keep their types and shapes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from cuonnx.ir.dtypes import BOOL, INT64
from cuonnx.ir.functions import concat, where
from cuonnx.ir.tensor import Tensor, as_tensor

ITERATIONS = 32

Iteration: TypeAlias = Callable[..., list[Any]]  # traces the body once


def loop(
    count: int, iteration: Iteration, counter: Tensor, going: Tensor, *values: Any
) -> list[Tensor]:
    """Gives the condition, the last counter, the `count` carried values and the stacked outputs.

    Once the condition fails, the remaining iterations repeat the last one and their results are
    dropped. So none of them can meet a bad index, or anything else that the loop would not have.
    """
    inputs, others = values[:count], values[count:]
    carried, collected, first = inputs, [], counter
    is_live = as_tensor(True, BOOL)
    for n in range(ITERATIONS):
        again, *results = iteration(counter, going, *inputs, *others)
        collected.append(results[count:])
        carried = _chosen(is_live, results[:count], carried)
        if again is not going and again.scalar != 1:
            goes_on = again.reshaped(()).cast(BOOL)
            is_live = goes_on if is_live.scalar else is_live & goes_on
        if n + 1 < ITERATIONS:
            inputs = _chosen(is_live, carried, inputs)
            counter = first + (n + 1) if is_live.scalar else counter + is_live.cast(INT64)
    return [going if is_live.scalar else is_live, counter, *carried, *_stacked(collected)]


def scan(count: int, scanned: int, iteration: Iteration, *values: Any) -> list[Tensor]:
    """Gives the `count` states and the stacked outputs. Each scanned input has ITERATIONS rows."""
    states, rows, others = (
        values[:count],
        values[count : count + scanned],
        values[count + scanned :],
    )
    collected = []
    for n in range(ITERATIONS):
        results = iteration(*states, *(x.slice(0, n, 1).squeeze(0) for x in rows), *others)
        states = (*results[:count],)
        collected.append(results[count:])
    return [*states, *_stacked(collected)]


def _chosen(is_live: Tensor, new: Sequence[Tensor], old: Sequence[Tensor]) -> tuple[Tensor, ...]:
    pairs = zip(new, old, strict=True)
    return (*(a if is_live.scalar or a is b else where(is_live, a, b) for a, b in pairs),)


def _stacked(iterations: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    return [concat([x.unsqueeze(0) for x in each], 0) for each in zip(*iterations, strict=True)]
