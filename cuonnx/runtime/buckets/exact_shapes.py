"""Picks out hot shapes, for the kernels that can only be autotuned to exact sizes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from cuonnx.runtime import autotune

_MAX_COUNTED = 4096  # sets of sizes
_MAX_HOT = 128  # With more, their Instances would keep evicting each other.


class ExactShapePolicy:
    """Gives a set of sizes a bucket of its own after a warm-up or many calls, if that gains."""

    def __init__(self) -> None:
        self._calls: Counter[tuple[int, ...]] = Counter()
        self._hot: set[tuple[int, ...]] = set()

    def admit(
        self, sizes: tuple[int, ...], warm_up: bool, would_gain: Callable[[tuple[int, ...]], bool]
    ) -> bool:
        """Counts a call, and says whether its sizes have a bucket of their own."""
        if sizes in self._hot:
            return True
        if len(self._calls) > _MAX_COUNTED:
            self._calls = Counter(dict(self._calls.most_common(_MAX_COUNTED // 2)))
        calls = autotune.CALLS_PER_KEY if warm_up else self._calls[sizes] + 1
        has_room = warm_up or len(self._hot) < _MAX_HOT
        if calls == autotune.CALLS_PER_KEY and has_room and would_gain(sizes):
            self._hot.add(sizes)
        self._calls[sizes] = calls
        return sizes in self._hot

    def is_hot(self, sizes: tuple[int, ...]) -> bool:
        return sizes in self._hot

    def repeat(self, sizes: tuple[int, ...]) -> bool:
        """Counts a call without a lock, and returns False if `admit` must decide about it."""
        calls = self._calls
        if (count := calls.get(sizes, 0) + 1) == autotune.CALLS_PER_KEY or count == 1:
            return sizes in self._hot
        calls[sizes] = count
        return True
