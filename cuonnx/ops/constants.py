"""Operators that make a tensor from numbers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cuonnx.errors import InvalidArgument, Unsupported
from cuonnx.ir.dtypes import FLOAT32, FLOATS, INT64, STRING
from cuonnx.ir.expr import ceil_divide
from cuonnx.ir.functions import iota
from cuonnx.ir.tensor import Tensor, constant, full
from cuonnx.ops.registry import Dims, Read, op
from cuonnx.ops.shapes import checked_shape

_ATTRIBUTE_TYPES = {"value_float": FLOAT32, "value_int": INT64, "value_string": STRING}


@op()
def Constant(**attributes: Any) -> Tensor:
    ((name, value),) = attributes.items()
    if name == "sparse_value":
        raise Unsupported("sparse tensors are not supported")
    return constant(np.asarray(value, _ATTRIBUTE_TYPES.get(name.removesuffix("s"))))


@op()
def ConstantOfShape(shape: Dims, *, value: Tensor | None = None) -> Tensor:
    return full(checked_shape(shape), value.reshape(()) if value else 0, FLOAT32)


@op()
def Range(
    start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1, read: Read
) -> Tensor:
    (first,), (end,), (step,) = read(start), read(limit), read(delta)
    if step == 0:
        raise InvalidArgument("delta is 0")
    if start.dtype in FLOATS:
        count = math.ceil((end - first) / step)
    else:
        count = ceil_divide(end - first, step) if step > 0 else ceil_divide(first - end, -step)
    values: Tensor = iota(max(count, 0)).cast(start.dtype, rounds=False) * step + first
    return values
