"""Spreads NumPy's elementwise work over the cores, in bands along the first axis.

A band goes through a whole run of steps while it is still in the cache.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import numpy as np

from cuonnx.ir import primitives as p
from cuonnx.ir.dtypes import ON_GPU, Array
from cuonnx.ir.tensor import Tensor

LEAST_ELEMENTS = 1 << 17  # in a band; with fewer, the threads mostly wait for the interpreter


def _start_threads() -> None:
    global _threads
    _threads = ThreadPoolExecutor(min(8, os.cpu_count() or 1), thread_name_prefix="cuonnx")


_threads: ThreadPoolExecutor
_start_threads()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_threads)


def runs(order: Sequence[Tensor]) -> list[tuple[bool, list[Tensor]]]:
    """`order` in runs, each with whether it can be done in bands."""

    def rows(x: Tensor) -> object:
        rowwise = isinstance(x.op, p.Map | p.Cast) or (
            isinstance(x.op, p.Reduce) and 0 not in x.op.axes
        )
        numeric = all(y.dtype in ON_GPU for y in (x, *x.args))
        return x.shape[0] if rowwise and numeric and x.rank and x.shape[0] != 1 else None

    return [(key is not None, list(run)) for key, run in groupby(order, rows)]


def evaluate(
    steps: Callable[[dict[Tensor, Array]], None],
    operands: Mapping[Tensor, Array],
    results: Mapping[Tensor, Array],
    height: int,
) -> None:
    """Fill `results`, `height` rows at a time. `steps` adds a band's values to its operands."""

    def band(start: int) -> None:
        rows = slice(start, start + height)
        values = {x: array if x.shape[0] == 1 else array[rows] for x, array in operands.items()}
        with np.errstate(all="ignore"):
            steps(values)
        for x, array in results.items():
            array[rows] = values[x]

    list(_threads.map(band, range(0, len(next(iter(results.values()))), height)))
