"""Conversions between element types."""

from __future__ import annotations

from onnx.helper import tensor_dtype_to_np_dtype

from cuonnx.errors import Unsupported
from cuonnx.ir.dtypes import ON_GPU, STRING, DType
from cuonnx.ir.tensor import Tensor
from cuonnx.ops.registry import op


@op(since=6)
def Cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return _cast(x, tensor_dtype_to_np_dtype(to))


@op()
def CastLike(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return _cast(x, like.dtype)


def _cast(x: Tensor, dtype: DType) -> Tensor:
    if dtype not in ON_GPU and dtype not in (STRING, x.dtype):
        raise Unsupported(f"casting to {dtype} is not supported")
    return x.cast(dtype)
