"""The compiled tier: finds or makes the Instance that serves the sizes of a call, and runs it."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from cuonnx.compiler.partition import Stage
from cuonnx.cuda.protocol import ProfileHook
from cuonnx.ir.dtypes import Array
from cuonnx.ir.symbolic.bounds import Bounds
from cuonnx.ir.tensor import Tensor
from cuonnx.ir.values import ValueKey
from cuonnx.runtime.blueprint import Compilation
from cuonnx.runtime.buckets.exact_shapes import ExactShapePolicy
from cuonnx.runtime.buckets.reuse import BucketReusePolicy
from cuonnx.runtime.buckets.rounding import BucketKey
from cuonnx.runtime.context import ExecutionContext
from cuonnx.runtime.pool import ContextPool
from cuonnx.runtime.stages.binder import Binder
from cuonnx.runtime.stages.executable import Executable
from cuonnx.runtime.stages.instance import Instance

_MAX_INSTANCES = 256
_FEW_INSTANCES = 4  # Until it has made this many, a stage's shapes do not count as varied.


class _Key(NamedTuple):
    """The calls that one Instance serves."""

    bucket: BucketKey
    sizes: tuple[int, ...] | None  # if it serves no others
    states: tuple[int, ...]  # the addresses of the feeds that it updates in place


class CompiledStage:
    """An Executable with its weights, and in each ExecutionContext an Instance for each bucket."""

    def __init__(
        self, stage: Stage, symbol_count: int, pool: ContextPool, stored: Compilation | None
    ) -> None:
        self.stage, self._pool, context = stage, pool, pool.current
        self._tunes = context.autotuner.enabled
        # A deterministic session's Plans must not depend on its earlier calls.
        is_resident = context.weights.has if self._tunes else lambda _: False
        target = context.backend.target
        self.executable = Executable(stage, symbol_count, target, is_resident, stored)
        self._caches = {context: (cache := _InstanceCache(self.executable, context))}
        plan, transfers = self.executable.plan, context.transfers
        cache.binder.start_compiling(self.executable.steps)  # while the weights are uploaded
        self._weights = context.weights.prepare(plan, cache.binder, transfers)
        self._exact_shapes = ExactShapePolicy()
        self.repeat = self._exact_shapes.repeat
        self.epoch = 0  # grows whenever an Instance is made, which may displace others

    def run(
        self,
        values: Mapping[ValueKey, Array],
        sizes: tuple[int, ...],
        to_host: Container[int],
        warm_up: bool,
        profile_hook: ProfileHook | None,
    ) -> dict[int, Array]:
        """Computes the stage's results. It waits for the GPU only if one goes `to_host`."""
        instance = self.select(sizes, warm_up, self.states(values))
        instance.copy_in(values, sizes)
        if profile_hook:
            instance.launch_one_by_one(profile_hook)
        else:
            instance.launch(warm_up)
        return instance.copy_out(values, sizes, to_host)

    def states(self, values: Mapping[Any, Array]) -> tuple[int, ...]:
        """Gives the addresses of the feeds that a call updates in place."""
        keys = self.executable.states
        return (*map(self._pool.current.backend.address, map(values.get, keys)),) if keys else ()

    def select(
        self, sizes: tuple[int, ...], warm_up: bool = False, states: tuple[int, ...] = ()
    ) -> Instance:
        """Counts a call with these sizes, and gives the Instance that should serve it."""
        is_exact = self._exact_shapes.admit(sizes, warm_up, self._gains_from_exact_shapes)
        key = _Key(self.executable.rounder.key(sizes), sizes if is_exact else None, states)
        cache = self._cache
        if instance := cache.instances.get(key):
            return instance
        # Like autotuning, reusing a larger bucket changes the last bits of a result.
        if self._tunes and not (warm_up or is_exact):
            key = key._replace(bucket=cache.bucket_to_reuse(key))
            if instance := cache.instances.get(key):
                return instance
        self.epoch += 1
        return cache.instantiate(key, self._weights)

    def is_settled(self, sizes: tuple[int, ...], states: tuple[int, ...]) -> bool:
        """True if `select` will give the same Instance in this epoch, while `repeat` holds."""
        is_exact = self._exact_shapes.is_hot(sizes)
        key = _Key(self.executable.rounder.key(sizes), sizes if is_exact else None, states)
        return key in self.instances

    @property
    def instances(self) -> dict[_Key, Instance]:
        return self._cache.instances

    @property
    def latest_instance(self) -> Instance:
        return max(self._cache.made.values(), key=lambda instance: instance.last_used)

    @property
    def _cache(self) -> _InstanceCache:
        if (context := self._pool.current) not in self._caches:
            self._caches[context] = _InstanceCache(self.executable, context)
        return self._caches[context]

    def _gains_from_exact_shapes(self, sizes: tuple[int, ...]) -> bool:
        rounder = self.executable.rounder
        bounds = rounder.bounds(rounder.key(sizes), sizes)
        gains = (x.gains_from_exact_shapes(bounds) for x in self.executable.launchables.values())
        return self._tunes and any(gains)


class _InstanceCache:
    """The Instances of one Executable in one ExecutionContext."""

    def __init__(self, executable: Executable, context: ExecutionContext) -> None:
        self._executable, self._context = executable, context
        self.binder = Binder(executable.launchables, context.backend)
        self.made: dict[_Key, Instance] = {}
        self._count, self._generation = 0, context.arena.generation
        self._reuse = BucketReusePolicy(executable.rounder, executable.steps, context.backend)

    @property
    def instances(self) -> dict[_Key, Instance]:
        """The valid ones, of which there are none once the arena has moved."""
        return self.made if self._generation == self._context.arena.generation else {}

    def bucket_to_reuse(self, own: _Key) -> BucketKey:
        if self._count < _FEW_INSTANCES or not self.instances:
            return own.bucket
        made = (x.bucket for x in self.made if x.sizes is None and x.states == own.states)
        return self._reuse.key(own.bucket, made, self._fits)

    def instantiate(self, key: _Key, weights: dict[Tensor, int]) -> Instance:
        self._reuse.reconsider()
        self._count += 1
        executable, arena = self._executable, self._context.arena
        bounds = executable.rounder.bounds(key.bucket, key.sizes)
        instance = Instance(executable, bounds, weights, key.states, self.binder, self._context)
        if self._generation != arena.generation:
            self.made.clear()
            self._generation = arena.generation
        if len(self.made) >= _MAX_INSTANCES:
            del self.made[min(self.made, key=lambda key: self.made[key].last_used)]
        self.made[key] = instance
        return instance

    def _fits(self, bounds: Bounds) -> bool:
        return self._executable.slot_offsets(bounds)[-1] <= self._context.arena.size
