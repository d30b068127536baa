"""Configures Hopper's persistent attention kernel, which is for long sequences."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from cuonnx.codegen.kernel import Kernel
from cuonnx.cuda.launch import LaunchDims
from cuonnx.ir.symbolic.bounds import Capacity
from cuonnx.kernels.attention.heads import Heads

_WARPGROUP = 128
_FEWEST_ROWS, _MANY_ROWS = 96, 448
_THIRD_CONSUMER_COST = 1.24  # the time of a step, beside that of two consumers
_USUAL_KEYS = 128
_STEP_COST = 16  # in keys
_LEAST_GAIN = 0.15  # for which it pays to leave the usual tile


class Config(NamedTuple):
    keys: int  # of a tile
    consumers: int  # warpgroups, each with 64 queries
    stages: int
    holds_queries: bool  # in registers


def configs(heads: Heads) -> dict[Config, int | None]:
    """Gives each config that fits, and the rows from which on it is the default, if it ever is."""
    if heads.widest > 128:
        return {Config(64 if heads.widest <= 256 else 32, 2, 2, False): _FEWEST_ROWS}
    if heads.widest > 64:
        return {Config(_fitted(heads, range(64, 129, 16)), 2, 2, True): _FEWEST_ROWS}
    # The softmax takes as long as the GEMMs, so a third consumer helps, if the rows fill it.
    two = Config(_fitted(heads, range(64, 177, 16)), 2, 4, True)
    three = Config(_fitted(heads, (96, 128)), 3, 4, False)
    if not isinstance(rows := heads.rows, int):
        return {two: _FEWEST_ROWS, three: _MANY_ROWS}
    prefers_two = -(-rows // 128) <= -(-rows // 192) * _THIRD_CONSUMER_COST
    best, other = (two, three) if prefers_two else (three, two)
    return {best: _FEWEST_ROWS, other: None}


def _fitted(heads: Heads, sizes: Iterable[int]) -> int:
    """Chooses the keys of a tile. A fixed length, such as 257, is covered with little waste."""
    if not isinstance(keys := heads.keys, int):
        return _USUAL_KEYS
    whole = (n for n in sizes if n % (4 * heads.widest_vector) == 0)  # See WideTile.
    costs = {n: -(-keys // n) * (n + _STEP_COST) for n in whole}
    return min(costs, key=lambda n: costs[n] * (1 - _LEAST_GAIN * (n == _USUAL_KEYS)))


def generate(heads: Heads, config: Config) -> Kernel:
    lanes = heads.widest_vector
    numbers = heads.template(*config, heads.op.zeroes_nan, bool(heads.op.steps), lanes)
    body = [f"PersistentAttention<{numbers}>().run({heads.arguments});"]
    threads = _WARPGROUP * (config.consumers + 1)
    code = heads.code("attention/flash_sm90.cu", "attention_sm90", f"{threads}, 1", body, lanes)

    def launch_dims(capacity: Capacity) -> LaunchDims:
        return LaunchDims(min(capacity(heads.tiles), heads.target.sm_count), threads)

    return Kernel(code, heads.buffers, [heads.tiles], launch_dims)
