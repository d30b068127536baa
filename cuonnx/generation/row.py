"""One prompt and the tokens that have followed it so far."""

from __future__ import annotations

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np


@dataclass(frozen=True)
class Completion:
    """The text and the tokens that a model generated for one prompt, with their timing."""

    text: str | None  # None if the prompt was token ids, and was not streamed
    token_ids: list[int]  # the new ones, with the stop token if there was one
    prompt_token_ids: list[int]
    finish_reason: Literal["stop", "length"]
    time_to_first_token: float | None  # in seconds; None without a token
    tokens_per_second: float | None  # after the first token; None without a second


class Row:
    """A prompt that is being completed."""

    def __init__(
        self,
        prompt: Sequence[int],
        max_length: int,
        stop_tokens: Collection[int],
        random: np.random.Generator,
    ) -> None:
        self.prompt, self.tokens, self.random = [*prompt], [*prompt], random
        self.has_stopped = False  # True once a stop token has come
        self._max_length, self._stop_tokens = max_length, frozenset(stop_tokens)
        self._times: list[float] = []

    @property
    def is_finished(self) -> bool:
        return self.has_stopped or self.room <= 0

    @property
    def room(self) -> int:
        """The most tokens that it may still gain."""
        return self._max_length - len(self.tokens)

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self._times.append(time.perf_counter())
        self.has_stopped = token in self._stop_tokens

    @property
    def text_tokens(self) -> list[int]:
        """The new tokens, without the stop token."""
        return self.tokens[len(self.prompt) : len(self.tokens) - self.has_stopped]

    def completion(self, text: str | None, start_time: float) -> Completion:
        times = self._times
        return Completion(
            text,
            self.tokens[len(self.prompt) :],
            self.prompt,
            "stop" if self.has_stopped else "length",
            times[0] - start_time if times else None,
            (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else None,
        )
