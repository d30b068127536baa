"""Autotuning: keeps the choice among each step's candidates, and gives time to finding it.

A choice is the winner's name, because the list of candidates changes with the installed libraries.
It is provisional if some candidates were not tried.
"""

from __future__ import annotations

import time
from collections.abc import Hashable, Iterable, Iterator
from enum import Enum, auto
from typing import Protocol, TypeVar

from cuonnx import cache
from cuonnx.cuda.protocol import Backend

CALLS_PER_KEY = 500  # Autotuning one tuning key takes about as long as this many calls.
_MAX_WAITED_KEYS = 8
CALLS_PER_SLICE = 128  # Fewer than 1% of calls are slowed, which leaves the 99th percentile alone.
_SLICE = 0.012  # seconds
_MAX_SHARE = 0.2  # of a session's time
POLL = 0.002  # seconds between looks at a compilation


class Pause(Enum):
    """Why autotuning, which is an iterator, has given control back."""

    STEP_DONE = auto()
    COMPILING = auto()  # It can do nothing until other processes have finished.


class Named(Protocol):
    @property
    def name(self) -> str: ...


_Candidate = TypeVar("_Candidate", bound=Named)


class Autotuner:
    """Keeps the winner of each tuning key, in memory and in the disk cache."""

    def __init__(self, backend: Backend, *, enabled: bool) -> None:
        self._identified, self.enabled = backend, enabled
        # Changes with each choice. It changes before any timing too, which sends the calls of other
        # threads to wait for the shared lock, and so keeps them off the GPU meanwhile.
        self.generation = 0
        self._rests_until = 0.0
        self._choices: dict[Hashable, str | None] = {}
        self._provisional: set[Hashable] = set()

    def choice(self, key: Hashable) -> str | None:
        """Gives the name of the winner, or None if `key` is untuned."""
        if self.enabled and key and key not in self._choices:
            if not (stored := cache.load(self._cache_key(key, is_final=True))):
                stored = cache.load(self._cache_key(key, is_final=False))
                self._provisional.add(key)
            self._choices[key] = stored.decode() if stored else None
        return self._choices.get(key)

    def select(self, key: Hashable, candidates: Iterable[_Candidate]) -> _Candidate:
        """Gives the winner, or else the first candidate. It generates no more than it must.

        If the winner is no longer among them, the key is untuned again.
        """
        name, rest = self.choice(key), iter(candidates)
        default = next(rest)
        if name in (None, default.name):
            return default
        for candidate in rest:
            if candidate.name == name:
                return candidate
        self._choices[key] = None
        return default

    def untuned(self, keys: Iterable[Hashable]) -> list[Hashable]:
        return [key for key in keys if self.enabled and self.choice(key) is None]

    def unfinished(self, keys: Iterable[Hashable]) -> list[Hashable]:
        """Picks the keys that are untuned, or whose choice is provisional."""
        return [key for key in keys if self.untuned([key]) or key in self._provisional]

    def record(self, key: Hashable, winner: str, *, is_final: bool = True) -> None:
        self.generation += 1
        self._choices[key] = winner
        (self._provisional.discard if is_final else self._provisional.add)(key)
        cache.store(self._cache_key(key, is_final=is_final), winner.encode())

    def run_to_end(self, steps: Iterator[Pause]) -> None:
        self.generation += 1
        for pause in steps:
            if pause is Pause.COMPILING:
                time.sleep(POLL)

    def run_slice(self, steps: Iterator[Pause]) -> bool:
        """Takes steps for a short while, unless it has just done so. True if none are left."""
        if (start := time.perf_counter()) < self._rests_until:
            return False
        self.generation += 1
        try:
            for pause in steps:
                if pause is Pause.COMPILING or time.perf_counter() > start + _SLICE:
                    return False
            return True
        finally:
            self._rests_until = start + (time.perf_counter() - start) / _MAX_SHARE

    def _cache_key(self, key: Hashable, *, is_final: bool) -> str:
        return f"the {'winner' if is_final else 'leader'} on {self._identified.identity}: {key}"


def calls_before_autotuning(keys: int) -> int:
    """Says after how many calls an Instance with so many tuning keys begins to autotune."""
    return CALLS_PER_KEY * min(keys, _MAX_WAITED_KEYS)
