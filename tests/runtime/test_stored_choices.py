"""A stored choice names its winner, so it never comes to mean another candidate."""

import itertools
import math
import os
import subprocess
import sys
from unittest import mock

import pytest

from cuonnx import cache
from cuonnx.kernels import sequence
from cuonnx.kernels.conv.implicit_gemm import ImplicitGemm
from cuonnx.runtime import autotune, race
from cuonnx.runtime.dispatch import overlap
from cuonnx.runtime.stages.launches import Launches
from tests import double
from tests.support import latest_codes, latest_libraries, normal, open_session, parse

CONVOLUTION = parse(
    "g (float16[1,64,1,1] x) => (float16[] y) { y = Conv(x, w) }", w=normal((64, 64, 1, 1), "f2")
)
FEEDS = {"x": normal((1, 64, 1, 1), "f2")}


@pytest.fixture(autouse=True)
def _later_candidates_are_faster(tmp_path, monkeypatch):
    monkeypatch.setenv("CUONNX_CACHE_DIR", str(tmp_path))
    seconds = itertools.count(10**6, -1)
    monkeypatch.setattr(race, "_time", lambda *_: next(seconds))
    monkeypatch.setattr(race, "_MIN_GAIN", 0)
    monkeypatch.setattr(race, "_JOINT_FROM", math.inf)


@pytest.fixture
def plans(monkeypatch):
    """The names of cuDNN's plans, and as `bound` those that sessions have taken."""
    plans, bind = mock.Mock(names=["first", "second"], bound=[]), double.Plans.bind
    monkeypatch.setattr(double.Plans, "names", lambda _: plans.names)
    monkeypatch.setattr(double.Plans, "bind", lambda *x: plans.bound.append(x[2]) or bind(*x))
    return plans


def warm_up(model=CONVOLUTION, feeds=FEEDS, *, may_tune=True):
    """A new session, and the choices that it has stored."""
    session = open_session(model, double=True)
    with (
        mock.patch.object(autotune, "cache", wraps=cache) as disk,
        mock.patch.object(Launches, "_race", Launches._race if may_tune else lambda *_, **__: ()),
    ):
        session.warmup(feeds)
    return session, dict(call.args for call in disk.store.call_args_list)


def test_a_winner_is_found_again_at_another_place_in_the_list(plans):
    assert [*warm_up()[1].values()] == [b"second"]
    plans.names, plans.bound = ["new", "newer", "second", "first"], []
    assert warm_up()[1] == {}
    assert plans.bound == ["second"]


def test_without_its_winner_a_problem_takes_the_default_and_is_tuned_anew(monkeypatch):
    default = latest_codes(warm_up(may_tune=False)[0])
    assert latest_libraries(warm_up()[0]) == ["cuDNN"]
    monkeypatch.setattr(double.CpuBackend, "convolution", lambda *_: None)
    session, _ = warm_up(may_tune=False)
    assert (latest_libraries(session), latest_codes(session)) == ([""], default)
    assert [*warm_up()[1].values()] == [b"cuBLASLt rank 1"]


def test_a_winner_of_our_own_asks_no_library(monkeypatch):
    with mock.patch.object(ImplicitGemm, "library_candidates", return_value=[]):
        first, stored = warm_up()
    assert [name.split()[0] for name in stored.values()] == [b"conv_implicit_gemm"]
    with mock.patch.multiple(double.CpuBackend, convolution=None, matmul=None):
        second, stored = warm_up()
    assert (latest_codes(second), stored) == (latest_codes(first), {})


def test_a_busy_session_loads_no_library_and_leaves_that_to_warmup(monkeypatch):
    monkeypatch.setattr(autotune, "CALLS_PER_KEY", 2)
    monkeypatch.setattr(autotune, "_SLICE", 100)
    session = open_session(CONVOLUTION, double=True)
    with (
        mock.patch.multiple(double.CpuBackend, convolution=None, matmul=None),
        mock.patch.object(autotune, "cache", wraps=cache) as disk,
    ):
        for _ in range(5):
            session.run(None, FEEDS)
    assert [x.args[1].split()[0] for x in disk.store.call_args_list] == [b"conv_implicit_gemm"]
    assert latest_codes(warm_up(may_tune=False)[0]) == latest_codes(session)
    assert latest_libraries(warm_up()[0]) == ["cuDNN"]
    assert warm_up()[1] == {}


def test_an_unknown_schedule_for_a_large_batch_is_tuned_anew(monkeypatch):
    monkeypatch.setattr(overlap, "MIN_HALVED", 0)
    model, feeds = parse("g (float[N] x) => (float[] y) { y = Neg(x) }"), {"x": normal(8)}
    ((key, name),) = warm_up(model, feeds)[1].items()
    assert name == b"HALVES"
    cache.store(key, b"THIRDS")
    assert warm_up(model, feeds)[1] == {key: name}


def print_the_choices_for_every_kind_of_work():
    nodes = """
        c = Conv(x, w) r = Relu(c) p = MaxPool<kernel_shape=[1,2]>(r) s = Softmax(p)
        t = Transpose<perm=[0,1,3,2]>(s) m = MatMul(t, v) y = Tanh(m)"""
    weights = {"w": normal((8, 8, 2, 2)), "v": normal((4, 8))}
    model = parse(f"g (float[N,8,5,W] x) => (float[] y) {{ {nodes} }}", **weights)
    sequence.MIN_TUNED = overlap.MIN_HALVED = race._MIN_GAIN = 0
    seconds = itertools.count(10**6, -1)
    race._time, race._JOINT_FROM = lambda *_: next(seconds), math.inf
    for name in warm_up(model, {"x": normal((2, 8, 5, 6))})[1].values():
        print(name.decode())


def test_another_process_finds_every_choice():
    def tuned(seed):
        call = f"import {__name__} as m; m.print_the_choices_for_every_kind_of_work()"
        environment = os.environ | {"PYTHONHASHSEED": seed}
        text = subprocess.check_output([sys.executable, "-c", call], env=environment, text=True)
        return {line.split()[0] for line in text.splitlines()}

    assert tuned("1") >= {"cuDNN", "cuBLASLt", "conv_depthwise", "reduction", "HALVES"}
    assert tuned("2") == set()
