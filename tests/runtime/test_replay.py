"""Buckets, the arena, capture, tuning and transfers."""

import gc
from unittest import mock

import numpy as np
import pytest

import cuonnx
from cuonnx import cache
from cuonnx.runtime import autotune
from cuonnx.runtime.memory import transfers
from cuonnx.runtime.stages import compiled
from tests.support import (
    assert_close,
    backend_of,
    context_of,
    instance_count,
    latest_capacity,
    normal,
    open_session,
    parse,
    stages,
)

TABLE, W = normal((50, 16)), normal((16, 8), seed=1)
MODEL = parse(
    "g (int64[B,L] i) => (float[B,L,8] y) { e = Gather(t, i) p = MatMul(e, w) y = Tanh(p) }",
    t=TABLE,
    w=W,
)
NEGATE = "g (float[N] x) => (float[N] y) { y = Neg(x) }"


def check(session, batch, length):
    i = np.random.default_rng(length).integers(0, 50, (batch, length))
    assert_close(session.run(None, {"i": i})[0], np.tanh(TABLE[i] @ W))


def spy(session, method):
    backend = backend_of(session)
    setattr(backend, method, watched := mock.Mock(wraps=getattr(backend, method)))
    return watched


def test_a_bucket_is_captured_when_it_returns_and_serves_other_sizes():
    session = open_session(MODEL)
    capture = spy(session, "capture")
    check(session, 1, 100)
    load = spy(session, "load")
    assert capture.call_count == 0
    for batch, length in [(1, 128), (2, 50), (1, 97), (11, 11)]:
        check(session, batch, length)
    assert (capture.call_count, load.call_count) == (1, 0)


@pytest.mark.parametrize("deterministic", [False, True])
def test_varied_sizes_share_coarse_buckets_until_one_keeps_returning(deterministic):
    options = cuonnx.SessionOptions(use_deterministic_compute=deterministic)
    session = open_session(MODEL, options=options)
    for length in (16384, 1, 2, 4, 8):
        check(session, 1, length)
    before = instance_count(session)
    for length in range(520, 1024, 64):
        check(session, 1, length)
    assert instance_count(session) - before == (8 if deterministic else 1)
    for _ in range(64):
        check(session, 1, 520)
    assert instance_count(session) - before == (8 if deterministic else 2)


def test_a_larger_bucket_serves_until_a_coarse_one_and_then_a_fine_one_would_pay():
    session = open_session(MODEL)
    backend = backend_of(session)
    backend.properties = backend.properties._replace(hertz=1e9)
    for length in (2048, 1, 2, 4, 8):
        check(session, 1, length)
    rows = []
    for _ in range(128):
        check(session, 1, 520)
        rows.append(latest_capacity(session))
    assert [*dict.fromkeys(rows)] == [2048, 1024, 576]


def test_a_coarse_bucket_does_not_make_the_arena_grow():
    session = open_session(MODEL)
    for length in (600, 1, 2, 4, 8):
        check(session, 1, length)
    size = (arena := context_of(session).arena).size
    check(session, 1, 520)
    assert arena.size == size


def test_capture_can_be_turned_off():
    session = open_session(MODEL, enable_cuda_graph=0)
    capture = spy(session, "capture")
    for _ in range(3):
        check(session, 1, 9)
    assert capture.call_count == 0


def test_graphs_survive_a_growing_arena_and_are_bounded_in_number(monkeypatch):
    monkeypatch.setattr(compiled, "_MAX_INSTANCES", 3)
    session = open_session(MODEL)
    for length in (3, 3, 3, 40, 3, 3, 900, 3, 3, 40, 40, 70, 200, 3, 900):
        check(session, 1, length)
    assert instance_count(session) == 3


def test_a_bad_index_in_a_replay_names_its_node_and_spoils_nothing(tier):
    session = open_session(MODEL, tier)
    for bad in (50, -51, 2**40):
        check(session, 1, 4)
        with pytest.raises(
            cuonnx.InvalidArgument, match="Gather node 'e': an index is out of range"
        ):
            session.run(None, {"i": [[0, 1, bad, 2]]})
    check(session, 1, 4)


def test_warmup_tunes_once_and_keeps_the_choice_on_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("CUONNX_CACHE_DIR", str(tmp_path))
    captures = []
    for _ in range(2):
        session = open_session(MODEL)
        capture = spy(session, "capture")
        session.warmup({"i": np.zeros((2, 9), np.int64)})
        captures.append(capture.call_count)
        check(session, 2, 9)
        assert capture.call_count == captures[-1]
    assert captures[0] > captures[1] == 1


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_shape_earns_its_tuning_unless_results_must_not_change(
    deterministic, tmp_path, monkeypatch
):
    monkeypatch.setenv("CUONNX_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(autotune, "CALLS_PER_KEY", 4)
    monkeypatch.setattr(autotune, "_SLICE", 100)
    session = open_session(
        MODEL, options=cuonnx.SessionOptions(use_deterministic_compute=deterministic)
    )
    for _ in range(3):
        check(session, 1, 5)
    with mock.patch.object(cache, "store") as store:
        for _ in range(3):
            check(session, 1, 5)
    assert store.call_count == (not deterministic)


def test_programs_share_their_weights():
    model = parse("g (float[] x) => (float[] y) { y = MatMul(x, w) }", w=normal((64, 64)))
    session = open_session(model)
    for shape in [(3, 64), (2, 3, 64)]:
        session.run(None, {"x": normal(shape)})
    assert len(stages(session)) == 2
    assert context_of(session).weights.size == 64 * 64 * 4


def test_large_transfers_go_in_pieces_and_each_output_stays_the_callers(monkeypatch):
    for name, size in [
        ("_MIN_SHARED", 4000),
        ("_MAX_BATCHED", 1000),
        ("_MIN_STAGING", 1024),
        ("_MAX_STAGING", 8192),
        ("_MIN_LEASED", 512),
        ("_MIN_PINNED", 1 << 14),
        ("_MAX_LEASED", 1 << 17),
    ]:
        monkeypatch.setattr(transfers, name, size)
    session = open_session(NEGATE)
    feeds = [
        normal(2 * length, seed=length)[::2]
        for length in (100, 700, 5000, 7001, 200, *range(6000, 6009))
    ]
    results = [session.run(None, {"x": x})[0] for x in feeds]
    del session
    gc.collect()
    for x, y in zip(feeds, results, strict=True):
        assert y.flags.writeable
        assert_close(y, -x, 0)


def test_a_pinned_block_is_used_again_only_after_its_last_view_is_gone():
    session, x = open_session(NEGATE), normal(1 << 17)
    (first,) = session.run(None, {"x": x})
    address, view = first.ctypes.data, first[5:]
    del first
    (second,) = session.run(None, {"x": -x})
    assert_close(view, -x[5:], 0)
    del view
    assert session.run(None, {"x": x})[0].ctypes.data == address != second.ctypes.data


def test_small_outputs_share_a_pinned_piece_which_counts_while_any_of_them_lives(monkeypatch):
    monkeypatch.setattr(transfers, "_MAX_LEASED", 2 * transfers._MIN_PINNED)
    session, x = open_session(NEGATE), normal(transfers._MIN_PINNED // 16)
    session.run(None, {"x": x[:9]})
    backend = backend_of(session)
    with mock.patch.object(backend, "allocate_pinned", wraps=backend.allocate_pinned) as pin:
        kept = [session.run(None, {"x": x + n})[0] for n in range(8)][::4]
        (large,) = session.run(None, {"x": np.tile(x, 2)})
    assert [call.args for call in pin.call_args_list].count((transfers._MIN_PINNED,)) <= 3
    assert large.base.base is None  # ordinary memory
    for n, y in enumerate(kept):
        assert_close(y, -(x + 4 * n), 0)
