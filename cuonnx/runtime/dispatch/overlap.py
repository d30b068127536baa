"""Overlaps the upload of a large batch with its computation, by running it in two halves."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any, TypeAlias

from cuonnx.ir.dtypes import Array
from cuonnx.runtime.pool import ContextPool
from cuonnx.runtime.race import Race
from cuonnx.runtime.stages.compiled import CompiledStage

MIN_HALVED = 4 << 20  # bytes from the host; fewer arrive before another replay could start
CALLS_BEFORE_TRIAL = 100  # The trial then adds one timing to each call, until it has a winner.

Feeds: TypeAlias = Mapping[Any, Array]


class Schedule(Enum):
    """The candidates for a large batch. The first is the default."""

    WHOLE = auto()
    HALVES = auto()


class CopyComputeOverlap:
    """Uploads the second half of a batch while the first is computed, for one call signature.

    That pays only if the host is slow to copy, and the GPU nearly as efficient on half a batch. So
    autotuning decides. The results go to the host.
    """

    def __init__(self, pool: ContextPool, stage: CompiledStage, feeds: Feeds) -> None:
        self._pool, self._stage, self._calls = pool, stage, 0
        self._sizes, self._batched = _sizes_of(feeds), stage.executable.batched_inputs
        self._middle = len(feeds[self._batched[0]]) // 2
        self._halves = [
            (items, _sizes_of({**feeds, **self._cut(feeds, items)}))
            for items in (slice(self._middle), slice(self._middle, None))
        ]
        self._race = Race([schedule.name for schedule in Schedule])
        self._tuning_key = ("halves", stage.executable.description, self._sizes)

    @classmethod
    def of(
        cls,
        pool: ContextPool,
        stage: CompiledStage,
        feeds: Feeds,
        guards_hold: Callable[[tuple[int, ...]], bool],
    ) -> CopyComputeOverlap | None:
        """Returns None unless the batch is large, lies on the host, and has independent items."""
        context = pool.current
        on_host = {key: x for key, x in feeds.items() if not context.backend.owns(x)}
        if not context.autotuner.enabled or sum(x.nbytes for x in on_host.values()) < MIN_HALVED:
            return None
        if not ((batched := stage.executable.batched_inputs) and on_host.keys() >= {*batched}):
            return None
        overlap = cls(pool, stage, feeds)
        can_split = overlap._middle and all(guards_hold(sizes) for _, sizes in overlap._halves)
        return overlap if can_split else None

    def admit(self, feeds: Feeds) -> bool:
        """Counts a call, and says whether it should run in halves."""
        self._calls += 1
        if self._calls >= CALLS_BEFORE_TRIAL and self._is_untuned():
            if self._calls < CALLS_BEFORE_TRIAL + 2:
                return True  # These calls instantiate and capture the halves, before any timing.
            self._take_timing(feeds)
        return self._prefers_halves()

    def warm_up(self, feeds: Feeds) -> None:
        """Autotunes now. The whole batch must have been warmed up already."""
        if self._prefers_halves() or self._is_untuned():
            self.run(feeds, warm_up=True)
        while self._is_untuned():
            self._take_timing(feeds)

    def run(self, feeds: Feeds, *, warm_up: bool = False) -> dict[int, Array]:
        """Computes the stage's results in two halves, and waits for them."""
        context, executable = self._pool.current, self._stage.executable
        backend = context.backend
        outputs = zip(executable.outputs, executable.output_shapes(*self._sizes), strict=True)
        results = {k: context.transfers.allocate_output(shape, t) for (k, _, t), shape in outputs}
        first, later = (self._cut(feeds, items) for items, _ in self._halves)
        uploaded = {key: backend.empty(x.shape, x.dtype) for key, x in later.items()}
        backend.synchronize()  # Whoever had that memory before is done with it.

        def start(inputs: Feeds, items: slice, sizes: tuple[int, ...]) -> None:
            instance = self._stage.select(sizes, warm_up)
            instance.copy_in({**feeds, **inputs}, sizes)
            instance.launch(warm_up)
            for key, x, _ in executable.outputs:
                if (target := results[key][items]).nbytes:
                    backend.copy(target.ctypes.data, instance.bindings.addresses[x], target.nbytes)

        start(first, *self._halves[0])
        context.upload_meanwhile([(backend.address(uploaded[key]), x) for key, x in later.items()])
        start(uploaded, *self._halves[1])
        context.finish()
        return results

    def _prefers_halves(self) -> bool:
        return self._pool.current.autotuner.select(self._tuning_key, Schedule) is Schedule.HALVES

    def _is_untuned(self) -> bool:
        return bool(self._pool.current.autotuner.untuned([self._tuning_key]))

    def _take_timing(self, feeds: Feeds) -> None:
        def halves(_stream: int) -> None:
            self.run(feeds)

        def whole(_stream: int) -> None:
            self._stage.run(feeds, self._sizes, self._stage.stage.keys, False, None)

        context, race = self._pool.current, self._race
        replays = {Schedule.WHOLE.name: whole, Schedule.HALVES.name: halves}
        context.without_yielding(lambda: race.step(replays, context.backend))
        if race.winner:
            context.autotuner.record(self._tuning_key, race.winner)

    def _cut(self, feeds: Feeds, items: slice) -> dict[Any, Array]:
        return {key: feeds[key][items] for key in self._batched}


def _sizes_of(feeds: Feeds) -> tuple[int, ...]:
    """Gives the values of a call's symbols, which are all dimensions of its feeds in order."""
    return tuple(size for array in feeds.values() for size in array.shape)
