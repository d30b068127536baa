"""Memoises what a pass concludes from external weights, as their file may change between Plans."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import ParamSpec

import numpy as np

from cuonnx.ir import graph
from cuonnx.ir import primitives as p
from cuonnx.ir.dtypes import Array
from cuonnx.ir.evaluator import Constants
from cuonnx.ir.external_data import ExternalArray, note_read
from cuonnx.ir.tensor import Tensor

_Arguments = ParamSpec("_Arguments")


def memoized(predicate: Callable[_Arguments, bool]) -> Callable[_Arguments, bool]:
    """Memoises a predicate on constant tensors, so that it reads external data only once.

    The tensors must be passed as positional arguments.
    """

    @functools.wraps(predicate)
    def wrapper(*args: _Arguments.args, **options: _Arguments.kwargs) -> bool:
        order = graph.toposort(x for x in args if isinstance(x, Tensor))
        if not (array := next(filter(None, map(_external, order)), None)):
            return predicate(*args, **options)
        places: dict[object, int] = {x: n for n, x in enumerate(order)}
        work = ((_op_key(x), x.shape, x.dtype, *map(places.get, x.args)) for x in order)
        key = (predicate, *work, *(places.get(x, x) for x in args), *options.items())
        if key not in array.memo:
            array.memo[key] = predicate(*args, **options)
        for x in order:  # The answer depends on them, even if it was found earlier.
            if isinstance(x.op, p.Constant):
                note_read(x.op.array)
        return bool(array.memo[key])

    return wrapper


def values_of(x: Tensor) -> Array:
    """Computes a constant tensor on the host, for a predicate that is `memoized`."""
    with np.errstate(all="ignore"):
        return Constants(np).values([x])[x]


def _external(x: Tensor) -> ExternalArray | None:
    array = x.op.array if isinstance(x.op, p.Constant) else None
    return array if isinstance(array, ExternalArray) else None


def _op_key(x: Tensor) -> Hashable:
    """Returns a key for the operation of `x` that does not refer to an ExternalArray.

    An array in its own memo would make a reference cycle, which would keep its file open.
    """
    return (id(array.file), array.offset, array.dtype) if (array := _external(x)) else x.op
