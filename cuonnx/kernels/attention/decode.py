"""Configures the attention kernel for a few queries and a KV cache."""

from __future__ import annotations

from cuonnx.codegen.kernel import Kernel
from cuonnx.cuda.launch import LaunchDims
from cuonnx.ir.symbolic import expr
from cuonnx.ir.symbolic.bounds import Capacity, power_of_two
from cuonnx.ir.symbolic.expr import Dim
from cuonnx.kernels.attention.heads import MAX_KV_SPLITS, Heads

_WARPS = 8
_ROWS = 8  # of a block


def extents(heads: Heads) -> list[Dim]:
    blocks = heads.batch * heads.groups * expr.ceil_divide(heads.rows, _ROWS)
    return [blocks, heads.keys]


def generate(heads: Heads) -> Kernel:
    target, keys = heads.target, 32 if heads.widest <= 128 else 16
    numbers = heads.template(keys, heads.op.zeroes_nan)
    body = [f"decode_attention<{numbers}>({heads.arguments}, {heads.splits.value});"]
    bounds = f"{32 * _WARPS}, {2 if heads.widest <= 64 else 1}"
    code, sizes = (
        heads.code("attention/decode.cu", "attention_decode", bounds, body),
        extents(heads),
    )

    def launch_dims(capacity: Capacity) -> LaunchDims:
        blocks = capacity(sizes[0])
        wanted = power_of_two(-(-capacity(heads.keys) // (_WARPS * keys)))
        splits = min(MAX_KV_SPLITS, wanted, power_of_two(target.sm_count // blocks + 1) // 2) or 1
        return LaunchDims((blocks | 1) * splits, 32 * _WARPS, cluster=splits)

    return Kernel(code, heads.buffers, sizes, launch_dims)
