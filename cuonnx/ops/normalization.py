"""Normalisation over the last axes."""

from __future__ import annotations

from onnx.helper import tensor_dtype_to_np_dtype

from cuonnx.ir.functions import sqrt
from cuonnx.ir.tensor import Tensor
from cuonnx.ops.registry import op


@op()
def LayerNormalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    axes = range(x.axis(axis), x.rank)
    mean = x.mean(axes)
    centred = x - mean
    inverse = _inverse_root_mean_square(centred, axes, epsilon)
    y = centred * inverse * scale.broadcast(x.shape)
    stash = tensor_dtype_to_np_dtype(stash_type)
    return (
        y + bias.broadcast(x.shape) if bias else y,
        mean.cast(stash, rounds=False),
        inverse.cast(stash, rounds=False),
    )


@op()
def RMSNormalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    normal = x * _inverse_root_mean_square(x, range(x.axis(axis), x.rank), epsilon)
    return normal.cast(scale.dtype) * scale.broadcast(x.shape)


def _inverse_root_mean_square(x: Tensor, axes: range, epsilon: float) -> Tensor:
    return 1 / sqrt((x * x).mean(axes) + epsilon)
