"""Configures the flash attention kernel that serves any sizes on any GPU with tensor cores."""

from __future__ import annotations

from cuonnx.codegen.builder import WAIT
from cuonnx.codegen.kernel import Kernel
from cuonnx.compiler.passes.attention_spans import LOWEST_HALF
from cuonnx.cuda.launch import LaunchDims
from cuonnx.ir.symbolic import expr
from cuonnx.ir.symbolic.bounds import Capacity
from cuonnx.ir.symbolic.expr import Dim
from cuonnx.kernels.attention.heads import MAX_KV_SPLITS, QUERY_TILE, Heads

_THREADS = 128
_FEW_BLOCKS = 64  # up to this many, warps share queries, which makes more blocks
_SHORT_CACHE = 6  # Up to this many tiles take less time than splitting them would save.


def extents(heads: Heads) -> list[Dim]:
    """Self-attention has blocks enough once it is long, so only a cache is ever split."""
    if not heads.has_cache:
        return [heads.tiles]
    height = QUERY_TILE * 16 // _key_tile(heads)
    small_blocks = heads.batch * heads.groups * expr.ceil_divide(heads.rows, height)
    return [heads.tiles, small_blocks, heads.keys]


def generate(heads: Heads) -> Kernel:
    render, key_tile, sizes = heads.render, _key_tile(heads), extents(heads)
    kv_warps, may_split, kv_end = key_tile // 16, len(sizes) > 1, render(heads.keys)
    if (causal := heads.causal) and causal.diagonal is not None:
        last = f"quotient(block.first_query + block.height - 1, {heads.sharing})"
        kv_end = f"{last} + {render(causal.diagonal + 1)}"
    is_small = f"{render(heads.tiles)} <= {_FEW_BLOCKS}"
    is_small += f" || {render(heads.rows)} <= {QUERY_TILE // kv_warps}" if heads.has_cache else ""
    body = [
        f"const AttentionBlock<{heads.template(key_tile, heads.op.zeroes_nan, may_split)}> block(",
        f"    {is_small}, {render(heads.groups)}, {render(heads.rows)});",
        f"if (block.batch >= {render(heads.batch)}) return;",
        *([WAIT] if heads.op.has_lengths else []),
        "const auto own = heads_of(block.batch, block.group);",
        f"block.run(own, {kv_end}, {LOWEST_HALF / 2}f, {heads.splits.value});",
    ]

    def launch_dims(capacity: Capacity) -> LaunchDims:
        most = capacity(heads.tiles)
        grid = max(most, kv_warps * min(most, _FEW_BLOCKS))
        if not may_split:
            return LaunchDims(grid, _THREADS)
        grid, tiles = min(grid, capacity(sizes[1])) | 1, -(-capacity(heads.keys) // key_tile)
        splits = _kv_splits(tiles, heads.target.sm_count // grid) if most <= _FEW_BLOCKS else 1
        return LaunchDims(grid * splits, _THREADS, cluster=splits)

    code = heads.code("attention/flash.cu", "attention", _THREADS, body)
    return Kernel(code, heads.buffers, sizes, launch_dims)


def _key_tile(heads: Heads) -> int:
    """Chooses the keys of a tile, so that two buffers fit every GPU."""
    lines = sum(-(-width * heads.x.dtype.itemsize // 128) for width in heads.widths)
    return 64 if lines <= 4 else 32


def _kv_splits(tiles: int, room: int) -> int:
    """Chooses how many blocks split the key tiles. Each gets two or more, to fill its buffers."""
    most = min(MAX_KV_SPLITS, tiles // 2, room) if tiles > _SHORT_CACHE else 1
    return 1 << max(most, 1).bit_length() - 1
