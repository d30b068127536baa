"""Configures Hopper's persistent attention kernel, which is for long sequences."""

from __future__ import annotations

from typing import NamedTuple

from cuonnx.codegen.kernel import Kernel
from cuonnx.cuda.launch import LaunchDims
from cuonnx.ir.symbolic.bounds import Capacity
from cuonnx.kernels.attention.heads import Heads

_WARPGROUP = 128


class Config(NamedTuple):
    keys: int  # of a tile
    consumers: int  # warpgroups, each with 64 queries
    stages: int
    holds_queries: bool  # in registers


def configs(heads: Heads) -> list[Config]:
    """Lists the configs that fit in registers and in shared memory, by the length they suit."""
    if heads.widest <= 64:  # The softmax takes as long as the GEMMs, so a third consumer helps.
        return [Config(128, 2, 4, True), Config(128, 3, 4, False)]
    return [Config(128, 2, 2, True) if heads.widest <= 128 else Config(64, 2, 2, False)]


def generate(heads: Heads, config: Config) -> Kernel:
    lanes = heads.widest_vector
    numbers = heads.template(*config, heads.op.zeroes_nan, bool(heads.op.steps), lanes)
    body = [f"PersistentAttention<{numbers}>().run({heads.arguments});"]
    threads = _WARPGROUP * (config.consumers + 1)
    code = heads.code("attention/flash_sm90.cu", "attention_sm90", f"{threads}, 1", body, lanes)

    def launch_dims(capacity: Capacity) -> LaunchDims:
        return LaunchDims(min(capacity(heads.tiles), heads.target.sm_count), threads)

    return Kernel(code, heads.buffers, [heads.tiles], launch_dims)
