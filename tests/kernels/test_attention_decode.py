"""The attention kernel for a few queries and a KV cache, against the same graph on NumPy."""

from dataclasses import replace

import numpy as np
import pytest

from tests.kernels.test_attention import MASKS, feeds, model
from tests.kernels.test_attention_sm90 import attention, operands
from tests.support import (
    FLOAT_TYPES,
    assert_close,
    backend_of,
    latest_kernels,
    normal,
    open_session,
    target_of,
)

KERNEL = "attention_decode"


def open_with_room(graph, kind="float16"):
    """With many SMs, there is room for the largest clusters."""
    session = open_session(graph)
    if not target_of(session).allows_mma_in_half(FLOAT_TYPES[kind][0]):
        pytest.skip("needs tensor cores for this type")
    backend_of(session).target = replace(target_of(session), sm_count=128)
    return session


def check(graph, calls, kind="float16"):
    session, reference = open_with_room(graph, kind), open_session(graph, "numpy")
    for call in calls:
        tolerance = max(FLOAT_TYPES[kind][1], 4e-3)
        assert_close(session.run(None, call)[0], reference.run(None, call)[0], tolerance)
        assert KERNEL in latest_kernels(session)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("kind", ["float16", "bfloat16"])
def test_every_mask_at_any_lengths(kind, mask):
    lengths = [(1, 2), (3, 257), (16, 600), (1, 2100)]
    check(model(kind, mask, 16), [feeds(kind, *pair, 16) for pair in lengths], kind)


@pytest.mark.parametrize(
    "widths", [(8, 8), (40, 72), (64, 64), (96, 32), (128, 128), (192, 136), (256, 256)], ids=str
)
def test_every_head_size(widths):
    if max(widths) > 128 and target_of(open_session(attention())).mma != "wgmma":
        pytest.skip("only Hopper fuses such wide heads")
    check(model("float16", "additive", *widths), [feeds("float16", 5, 300, *widths)])


@pytest.mark.parametrize(("groups", "queries"), [(1, 1), (1, 2), (2, 5), (6, 9)])
def test_heads_that_share_their_keys_keep_their_own_bias(groups, queries):
    call = operands(3, queries, 290, 6, groups) | {"m": normal((3, 6, queries, 290), "f2")}
    check(attention("float16[B,6,Q,K]", heads=6, groups=groups), [call])


@pytest.mark.parametrize(("begin", "end"), [(0, 40), (700, 900), (333, 1200)])
def test_only_the_window_of_a_long_cache_is_read(begin, end):
    graph, call = attention("bool[1,1,1,K]"), operands(1, 1, 1200)
    call["m"] = ((np.arange(1200) >= begin) & (np.arange(1200) < end)).reshape(1, 1, 1, -1)
    (expected,) = open_session(graph, "numpy").run(None, call)
    call["v"][:, :, ~call["m"].ravel()] = np.nan
    assert_close(open_with_room(graph).run(None, call)[0], expected, 4e-3)
