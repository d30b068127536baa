"""Runs rows of tokens through a decoder together.

No padding ever passes through the model. Prompts of one length are read in one call, and the
states of all lengths are then joined. So a row gets what it would get alone, whether the model
has recurrent states, gives only its last logits, or makes NaN of a row that is wholly masked.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from cuonnx.api.io import arrays
from cuonnx.errors import Error
from cuonnx.generation.decoder import Decoder
from cuonnx.generation.layout import Padding, State
from cuonnx.generation.row import Row
from cuonnx.generation.sampler import Method
from cuonnx.generation.settings import Settings
from cuonnx.ir.dtypes import Array
from cuonnx.runtime.dispatch.states import NO_STATES

# A cache with empty slots grows by this many. Each size is a new shape and a new CUDA graph.
_BLOCK = 256


class Batch:
    """Rows that take their steps in the same calls, with their states."""

    def __init__(self, decoder: Decoder, rows: Sequence[Row], settings: Settings) -> None:
        self.rows = sorted(rows, key=lambda row: len(row.tokens))
        self._decoder, self._layout, self._settings = decoder, decoder.layout, settings
        self._length = len(self.rows[-1].tokens)  # of the longest row, as the model has read it
        self._max_length = self._longest_call()
        self._states: list[Array] = []
        self._in_place = NO_STATES
        self.failure: Error | None = None
        self._feeds: dict[str, Array] = {}  # the sampler's, which are also the model's

    def steps(self) -> Iterator[Array]:
        """Yields the next token of each row, as a column, for as long as the states are valid.

        No step needs a value from the GPU, so the next one runs while the caller reads the tokens.
        """
        decoder = self._decoder
        with decoder.turn(self):
            logits = self._prefill()
            self._in_place = decoder.in_place(self._states)
            sample = self._sampler(Method.of(self._settings, logits.shape[-1]))
            tokens = sample(logits)
        most = max(row.room for row in self.rows)
        for count in itertools.count(1):
            with decoder.turn(self):
                column = arrays.to_host(tokens)
                is_last = count == most or self._length == self._max_length
                if count > 1 and not is_last:
                    tokens = sample(self._step())
            yield column
            if is_last:
                return
            if count == 1:  # The first step may compile, which must not hold up the first token.
                with decoder.turn(self):
                    tokens = sample(self._step())

    def _step(self) -> Array:
        """Starts the model on the last tokens, and returns their logits."""
        self._length += 1
        logits, self._states = self._decoder.run(self._feeds, self._states, self._in_place)
        self._make_room()
        return logits

    def _sampler(self, method: Method) -> Callable[[Array], Array]:
        """Returns a function that starts to choose tokens from logits, and advances the feeds."""
        session, feeds, waits = self._decoder.sampler(method), self._feeds, self._decoder.waits
        feeds |= {name: self._decoder.upload(x) for name, x in self._first_feeds(method).items()}
        inputs = [x.name for x in session.get_inputs()]
        carried = [x.name.removeprefix("next_") for x in session.get_outputs()[1:]]

        def sample(logits: Array) -> Array:
            feeds["logits"] = logits
            if method.samples:
                feeds["uniform"] = np.array([[row.random.random()] for row in self.rows])
            given = {name: feeds[name] for name in inputs}
            tokens, *advanced = session._session_state.run(None, given, None, waits=waits)
            feeds.update(zip(carried, advanced, strict=True))
            return tokens

        return sample

    def _longest_call(self) -> int | None:
        """Returns the length after which the unfinished rows must be read again from the start."""
        if not self._layout.states:
            return self._length
        limits = (self._layout.rope_switch, self._decoder.context_length)
        return min((n for n in limits if n and n >= self._length), default=None)

    def _slots(self, length: int) -> int:
        """Returns the size of a cache and a mask for `length` tokens."""
        if self._layout.padding is not Padding.RIGHT:
            return length
        slots = (length // _BLOCK + 1) * _BLOCK
        return min(slots, self._max_length or slots)

    def _prefill(self) -> Array:
        """Reads the rows, keeps their states, and returns the logits of their last tokens."""
        groups = [[*same] for _, same in itertools.groupby((row.tokens for row in self.rows), len)]
        results = [self._read(np.array(group)) for group in groups]
        last = results[0][0]
        logits, start = self._decoder.zeros((len(self.rows), *last.shape[1:]), last.dtype), 0
        for part, _ in results:
            arrays.fill(logits[start : (start := start + len(part))], part)
        for state in self._layout.states:
            self._states.append(self._joined(state, [states.pop(0) for _, states in results]))
        return logits

    def _read(self, ids: Array) -> tuple[Array, list[Array]]:
        """Runs the model on rows of one length, with no past."""
        decoder, (rows, length) = self._decoder, ids.shape
        feeds = self._typed(ids, np.ones_like(ids), np.tile(np.arange(length), (rows, 1)))
        slots = self._slots(length) if self._layout.padding is Padding.RIGHT else 0
        empty = [decoder.zeros(x.shape(rows, slots), x.dtype) for x in self._layout.states]
        uploaded = {name: decoder.upload(x) for name, x in feeds.items()}
        logits, states = decoder.run(uploaded, empty)
        last = decoder.zeros((rows, 1, logits.shape[-1]), logits.dtype)
        arrays.fill(last, logits[:, -1:])  # A view would keep the logits of every token alive.
        return last, states

    def _first_feeds(self, method: Method) -> dict[str, Array]:
        """Returns the sampler's inputs as of each row's last token."""
        lengths = np.array([[len(row.tokens)] for row in self.rows])
        mask = np.arange(self._slots(self._length)) < lengths
        mask = mask[:, ::-1] if self._layout.padding is Padding.LEFT else mask
        last = np.array([row.tokens[-1:] for row in self.rows])
        feeds = self._typed(last, mask, lengths - 1) | method.parameters(self._settings)
        if method.penalises:
            feeds["seen"] = np.zeros((len(self.rows), method.vocabulary_size), bool)
            for seen, row in zip(feeds["seen"], self.rows, strict=True):
                seen[row.tokens] = True
        return feeds

    def _typed(self, ids: Array, mask: Array, positions: Array) -> dict[str, Array]:
        """Returns those of these inputs that the model has, in its types."""
        inputs = self._layout.inputs
        if "position_ids" in inputs and len(shape := inputs["position_ids"].shape or ()) == 3:
            # Qwen's rotary embedding has axes for time, height and width, which agree for text.
            positions = np.stack([positions] * (shape[0] if isinstance(shape[0], int) else 3))
        given = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
        return {name: x.astype(inputs[name].dtype) for name, x in given.items() if name in inputs}

    def _make_room(self) -> None:
        """Gives a cache with empty slots more of them, once the last is filled."""
        if self._layout.padding is not Padding.RIGHT:
            return
        rows, width = (mask := self._feeds["attention_mask"]).shape
        if (slots := self._slots(self._length)) > width:
            self._feeds["attention_mask"] = self._decoder.zeros((rows, slots), mask.dtype)
            arrays.fill(self._feeds["attention_mask"][:, :width], mask)
            for n, state in enumerate(self._layout.states):
                self._states[n] = self._joined(state, [self._states[n]])
            self._in_place = self._decoder.in_place(self._states)

    def _joined(self, state: State, parts: Sequence[Array]) -> Array:
        """Returns one state for all rows, in which the shorter parts are padded with zeros."""
        shape = state.shape(len(self.rows), self._slots(self._length))
        needs_slots = self._layout.padding is Padding.RIGHT and parts[0].shape != shape
        if len(parts) == 1 and not needs_slots:
            return parts[0]
        joined, start = self._decoder.zeros(shape, state.dtype), 0
        for part in parts:
            place = [slice(size) for size in part.shape]
            if (axis := state.batch_axis) is not None:
                place[axis] = slice(start, start := start + part.shape[axis])
            if (axis := state.length_axis) is not None and self._layout.padding is Padding.LEFT:
                place[axis] = slice(shape[axis] - part.shape[axis], None)
            arrays.fill(joined[tuple(place)], part)
        return joined
