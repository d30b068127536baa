"""The Attention operator, spelled out. The compiler finds it again like any other attention."""

from __future__ import annotations

import math

from cuonnx.errors import InvalidArgument, Unsupported
from cuonnx.ir.dtypes import BOOL
from cuonnx.ir.expr import Dim
from cuonnx.ir.functions import concat, iota, isnan, matmul, softmax, tanh, where
from cuonnx.ir.tensor import Tensor, full
from cuonnx.ops.registry import op


@op(since=23)
def Attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    nonpad_kv_seqlen: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if nonpad_kv_seqlen or left_window_size >= 0 or right_window_size >= 0:
        raise Unsupported("nonpad_kv_seqlen and sliding windows are not supported")
    packed = q.rank == 3
    if packed:
        q, k, v = _unpack(q, q_num_heads), _unpack(k, kv_num_heads), _unpack(v, kv_num_heads)
    if past_key and past_value:
        k, v = concat([past_key, k], 2), concat([past_value, v], 2)
    batch, heads, queries, width = q.shape
    keys = k.shape[2]

    scaled = matmul(q, _share(k, heads).transposed) * (
        int(width) ** -0.5 if scale is None else scale
    )
    scores = capped = tanh(scaled / softcap) * softcap if softcap else scaled
    if mask:
        if mask.shape[-1] < keys:
            hidden = False if mask.dtype == BOOL else -math.inf
            padding = full((*mask.shape[:-1], keys - mask.shape[-1]), hidden, mask.dtype)
            mask = concat([mask, padding], -1)
        scores += where(mask, full((), 0, q.dtype), -math.inf) if mask.dtype == BOOL else mask
    if is_causal:
        past = past_key.shape[2] if past_key else 0
        scores = where(iota(keys, 1, 2) <= iota(queries, 0, 2) + past, scores, -math.inf)
    weights = softmax(scores, -1)
    if mask:
        weights = where(isnan(weights), 0, weights)  # a query that may see no key gets zeros

    y = matmul(weights.cast(v.dtype), _share(v, heads))
    if packed:
        y = y.permute([0, 2, 1, 3]).reshaped((batch, queries, heads * y.shape[3]))
    return y, k, v, (scaled, capped, scores, weights)[qk_matmul_output_mode]


def _unpack(x: Tensor, heads: int) -> Tensor:
    if heads <= 0:
        raise InvalidArgument("inputs of rank 3 need q_num_heads and kv_num_heads")
    return x.reshape((*x.shape[:2], heads, x.shape[2] // heads)).permute([0, 2, 1, 3])


def _share(x: Tensor, heads: Dim) -> Tensor:
    """Keys or values repeated for each query head of their group."""
    batch, groups, length, width = x.shape
    if groups == heads:
        return x
    repeated = x.unsqueeze(2).broadcast((batch, groups, heads // groups, length, width))
    return repeated.reshape((batch, heads, length, width))
