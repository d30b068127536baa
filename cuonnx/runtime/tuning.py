"""Chooses among the ways to do a piece of work, by timing whole replays.

A launch timed alone finds its weights in the cache and no neighbour to overlap with, so it
ranks the ways differently from a real call.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Hashable, Iterable, Mapping

from cuonnx.kernels import cache
from cuonnx.runtime.device import Device, Launch
from cuonnx.views.progress import progress

CALLS_FOR_EACH_PROBLEM = 500  # tuning takes about as long as this many calls, for each problem
_REPEATS = 9
_LEAST_GAIN = 0.002


class Tuner:
    def __init__(self, device: Device, *, enabled: bool) -> None:
        self._device, self.enabled = device, enabled
        self._choices: dict[Hashable, int | None] = {}

    def choice(self, problem: Hashable) -> int:
        """Which of the ways to compute `problem` to use. The first is the best guess."""
        return self._tuned(problem) or 0

    def untuned(self, problems: Iterable[Hashable]) -> list[Hashable]:
        return [problem for problem in problems if self.enabled and self._tuned(problem) is None]

    def tune(
        self, problems: Mapping[Hashable, Callable[[], int]], capture: Callable[[], Launch]
    ) -> None:
        """Each problem comes with a function that counts its ways.

        `capture` makes a replay with the present choices, which must be harmless to run.
        """
        untuned = self.untuned(problems)
        for problem in progress(untuned, len(untuned), "tuning"):
            replays = []
            try:
                for rank in range(problems[problem]()):
                    self._choices[problem] = rank
                    replays.append(capture())
            finally:
                self._choices[problem] = None
            # In turns, so that a drifting clock favours none.
            rounds = [[*map(self._time, replays)] for _ in range(_REPEATS)]
            seconds = [statistics.median(times) for times in zip(*rounds, strict=True)]
            seconds[0] *= 1 - _LEAST_GAIN
            best = self._choices[problem] = seconds.index(min(seconds))
            cache.store(self._key(problem), bytes([best]))

    def _tuned(self, problem: Hashable) -> int | None:
        if self.enabled and problem not in self._choices:
            stored = cache.load(self._key(problem))
            self._choices[problem] = stored[0] if stored else None
        return self._choices.get(problem)

    def _key(self, problem: Hashable) -> str:
        return f"{self._device.identity}: {problem}"

    def _time(self, replay: Launch) -> float:
        start = time.perf_counter()
        replay(self._device.stream)
        replay(self._device.stream)
        self._device.synchronize()
        return time.perf_counter() - start
