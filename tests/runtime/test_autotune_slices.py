"""Autotuning that starts by itself works in short slices, and stalls no call."""

import gc
import math
import time
import weakref
from unittest import mock

import pytest

import cuonnx
from cuonnx import cache
from cuonnx.runtime import autotune, race
from tests.runtime.test_autotune import block
from tests.support import assert_close, backend_of, normal, open_session, stages

FEEDS = {"x": normal((1, 64, 2, 5), "f2")}
KEYS = 5


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    """Each call from the eleventh on takes one step. Gives the winners that have been stored."""
    monkeypatch.setenv("CUONNX_CACHE_DIR", str(tmp_path))
    settings = {"CALLS_PER_KEY": 2, "CALLS_PER_SLICE": 1, "_SLICE": 0, "_MAX_SHARE": 1}
    with (
        mock.patch.multiple(autotune, **settings),
        mock.patch.multiple(race, _ROUNDS=2, _JOINT_ROUNDS=1, _JOINT_FROM=math.inf),
        mock.patch.object(autotune, "cache", wraps=cache) as disk,
    ):
        yield disk.store.call_args_list


def calls(session):
    """Makes one checked call for each turn, and fails if they never seem to end."""
    (expected,) = open_session(block(), "numpy").run(None, FEEDS)
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        assert_close(session.run(None, FEEDS)[0], expected, 6e-3)
        yield
    pytest.fail("autotuning has not ended")


def until_tuned(session, stored):
    for _ in calls(session):
        if len(stored) == KEYS:
            return
        yield


@pytest.mark.parametrize("joint_from", [0, math.inf])
def test_no_call_takes_more_than_one_step_and_none_compiles(stored, joint_from, monkeypatch):
    monkeypatch.setattr(race, "_JOINT_FROM", joint_from)
    session = open_session(block(), double=True)
    session.run(None, FEEDS)
    backend, asked, loaded = backend_of(session), set(), set()
    real = backend.load

    def compile_in_background(codes, index64):
        asked.update(codes)
        return mock.Mock(side_effect=[False, False, True])

    def load(codes, index64):
        loaded.update(codes)
        return real(codes, index64=index64)

    with (
        mock.patch.multiple(backend, compile_in_background=compile_in_background, load=load),
        mock.patch.object(backend, "capture", wraps=backend.capture) as capture,
        mock.patch.object(race, "_time", wraps=race._time) as timing,
    ):
        for _ in until_tuned(session, stored):
            assert timing.call_count <= 1 + (joint_from == 0)
            assert capture.call_count <= 2  # a candidate's, and its own with the last winner
            timing.reset_mock(), capture.reset_mock()
    assert loaded
    assert loaded <= asked


def test_nothing_is_timed_while_the_candidates_compile(stored):
    session = open_session(block(), double=True)
    is_compiled, running = mock.Mock(return_value=False), calls(session)
    next(running)  # The first call waits for its own kernels.
    with (
        mock.patch.object(backend_of(session), "compile_in_background", return_value=is_compiled),
        mock.patch.object(race, "_time", None),
        mock.patch.object(autotune, "_SLICE", 100),
    ):
        for _ in zip(range(14), running, strict=False):
            pass
    assert is_compiled.call_count == 5


def test_a_deterministic_session_never_autotunes(stored):
    options = cuonnx.SessionOptions(use_deterministic_compute=True)
    with mock.patch.object(race, "_time", None), mock.patch.object(autotune, "_SLICE", 100):
        for _ in zip(range(13), calls(open_session(block(), options=options)), strict=False):
            pass
    assert not stored


def test_warmup_finishes_what_the_slices_have_begun(stored):
    session = open_session(block())
    for _ in calls(session):
        if stored:
            break
    stored.clear()  # It has not tried the libraries.
    session.warmup(FEEDS)
    assert len(stored) == KEYS
    with mock.patch.object(race, "_time", None):
        next(calls(session))


def test_ctrl_c_in_a_slice_leaves_the_default_and_a_session_that_works(stored):
    session = open_session(block())
    with mock.patch.object(race, "_time", side_effect=KeyboardInterrupt):
        with pytest.raises(KeyboardInterrupt):
            [*calls(session)]
        next(calls(session))
    session.warmup(FEEDS)
    assert len(stored) == KEYS


def test_an_instance_that_is_dropped_half_way_needs_no_garbage_collector(stored):
    session = open_session(block())
    for _ in calls(session):
        if stored:
            break
    launches = weakref.ref(stages(session)[0].latest_instance.launches)
    gc.disable()
    try:
        session.close()
        assert launches() is None
    finally:
        gc.enable()


def test_slices_take_a_fifth_of_the_time_however_many_instances_ask(monkeypatch):
    now, taken = [0.0], []
    monkeypatch.setattr(autotune, "time", mock.Mock(perf_counter=lambda: now[0]))
    monkeypatch.setattr(autotune, "_SLICE", 0.02)
    monkeypatch.setattr(autotune, "_MAX_SHARE", 0.2)

    def steps():
        while True:
            now[0] += 0.003
            taken.append(0.003)
            yield autotune.Pause.STEP_DONE

    autotuner = autotune.Autotuner(None, enabled=True)
    while (start := now[0]) < 10:
        for _ in range(30):
            autotuner.run_slice(steps())
        assert now[0] - start < 0.025
        now[0] += 0.001
    assert sum(taken) == pytest.approx(2, rel=0.03)
