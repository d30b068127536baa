"""Sorts rows into batches, and steps those until every row is finished."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from cuonnx.errors import Fail
from cuonnx.generation.batch import Batch
from cuonnx.generation.decoder import Decoder
from cuonnx.generation.layout import Layout, Padding
from cuonnx.generation.row import Row
from cuonnx.generation.sampler import NO_TOKEN
from cuonnx.generation.settings import Settings


def complete(decoder: Decoder, rows: Sequence[Row], settings: Settings) -> Iterator[Row]:
    """Adds tokens to the rows, and yields a row each time that it has gained one."""
    while unfinished := [row for row in rows if not row.is_finished]:
        for group in _groups(unfinished, decoder.layout):
            yield from _run(Batch(decoder, group, settings))


def _groups(rows: Sequence[Row], layout: Layout) -> list[list[Row]]:
    """Divides rows into those that may share a batch."""
    if not layout.takes_batches:
        return [[row] for row in rows]
    groups = defaultdict(list)
    for row in rows:
        length = len(row.tokens)
        is_long = layout.rope_switch is not None and length > layout.rope_switch
        groups[length if layout.padding is Padding.NONE else is_long].append(row)
    return [*groups.values()]


def _run(batch: Batch) -> Iterator[Row]:
    """Reads a batch's tokens. A finished row stays in it, so that the shapes do not change."""
    for column in batch.steps():
        for row, (token,) in zip(batch.rows, column.tolist(), strict=True):
            if row.is_finished:
                continue
            if token == NO_TOKEN:
                raise Fail(
                    f"the model's logits are NaN or infinite after {len(row.tokens):,} tokens; "
                    "if it is in float16, try it in float32 or bfloat16"
                )
            row.append(token)
            yield row
        if all(row.is_finished for row in batch.rows):
            return
