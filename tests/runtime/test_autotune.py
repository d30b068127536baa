"""How a convolutional model comes to be tuned, and that every candidate gives the same result."""

import itertools
from unittest import mock

import numpy as np
import pytest

from cuonnx import cache
from cuonnx.runtime import autotune, race
from tests.support import (
    FLOAT_TYPES,
    assert_close,
    backend_of,
    each_candidate,
    normal,
    open_session,
    parse,
    trace_count,
)


def block(kind="float16", channels=64):
    dtype, _ = FLOAT_TYPES[kind]
    nodes = """
        c = Conv(x, w1, b) r = Relu(c)
        d = Conv<pads=[1,0,1,1], strides=[1,2]>(r, w3, b) m = Relu(d)
        e = Conv(m, w1, b) f = Conv(e, w1, b) s = Add(f, m) t = Relu(s)
        y = MaxPool<kernel_shape=[1,2]>(t)"""
    return parse(
        f"g ({kind}[N,{channels},H,W] x) => ({kind}[] y) {{ {nodes} }}",
        w1=normal((channels, channels, 1, 1), dtype, 1, 0.1),
        w3=normal((channels, channels, 3, 3), dtype, 2, 0.04),
        b=normal(channels, dtype, 3),
    )


def check(session, shape, kind="float16", spoil=False):
    x = normal(shape, FLOAT_TYPES[kind][0])
    x[0, 0, 0, 0] = np.nan if spoil else 1
    (expected,) = open_session(block(kind), "numpy").run(None, {"x": x})
    assert_close(session.run(None, {"x": x})[0], expected, 6e-3)


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CUONNX_CACHE_DIR", str(tmp_path))


def test_a_new_size_needs_no_trace_no_compiler_and_no_library():
    session = open_session(block())
    check(session, (1, 64, 4, 6))
    with mock.patch.multiple(backend_of(session), load=None, convolution=None, matmul=None):
        for shape in [(1, 64, 9, 7), (3, 64, 30, 25), (2, 64, 1, 5)]:
            check(session, shape)
    assert trace_count(session) == 1


@pytest.mark.parametrize("kind", ["float16", "float"])
def test_every_candidate_agrees_and_keeps_nan(kind, monkeypatch):
    session, shape = open_session(block(kind), tf32=True), (2, 64, 6, 9)
    for _ in each_candidate(session, {"x": normal(shape, FLOAT_TYPES[kind][0])}, monkeypatch):
        check(session, shape, kind)
        check(session, shape, kind, spoil=True)


@pytest.mark.parametrize(
    ("nodes", "shape", "weights"),
    [
        ("y = Conv<pads=[4,1], strides=[3], dilations=[2]>(x, w, b)", (2, 32, 21), (8, 32, 3)),
        ("y = Conv<pads=[1,0,1,0,1,1]>(x, w, b)", (1, 32, 3, 4, 5), (8, 32, 2, 2, 3)),
        ("y = Conv<group=2, pads=[0,0,1,1], strides=[2,2]>(x, w, b)", (2, 16, 6, 7), (8, 8, 3, 3)),
        ("y = ConvTranspose<strides=[2,1], pads=[4,0,3,2]>(x, w, b)", (1, 32, 6, 5), (32, 8, 4, 2)),
        (
            "m = MaxPool<kernel_shape=[1,2]>(x) l, r = Split<axis=1, num_outputs=2>(m) "
            "y = Conv(r, w, b)",
            (2, 64, 3, 4),
            (8, 32, 1, 1),
        ),
        (
            "m = GlobalMaxPool(x) s = Shape(x) e = Expand(m, s) y = Conv(e, w, b)",
            (2, 32, 3, 4),
            (8, 32, 2, 2),
        ),
    ],
)
def test_the_libraries_keep_float32_exact_and_follow_odd_layers(nodes, shape, weights, monkeypatch):
    w, b = normal(weights, seed=1, scale=0.1), normal(8, seed=2)
    model = parse(f"g (float{list(shape)} x) => (float[] y) {{ {nodes} }}", w=w, b=b)
    feeds = {"x": normal(shape)}
    session, (expected,) = open_session(model), open_session(model, "numpy").run(None, feeds)
    for _ in each_candidate(session, feeds, monkeypatch):
        assert_close(session.run(None, feeds)[0], expected)


def test_the_libraries_are_offered_the_whole_epilogue():
    session = open_session(block())
    backend = backend_of(session)
    with mock.patch.multiple(
        backend, convolution=mock.Mock(return_value=None), matmul=mock.Mock(wraps=backend.matmul)
    ):
        session.warmup({"x": normal((1, 64, 4, 6), "f2")})
        offered = {call.args[0] for call in backend.convolution.call_args_list}
        problems = {call.args[0] for call in backend.matmul.call_args_list}
    parts = sorted((len(p.windows), p.bias, p.residual, p.relu) for p in offered)
    assert parts == [(0, 1, 0, 0), (0, 1, 0, 1), (0, 1, 1, 1), (2, 1, 0, 1)]
    assert [(p.m, p.n, p.bias) for p in problems] == [(12, 64, True)]
    check(session, (1, 64, 4, 6))


def test_a_choice_serves_its_own_sizes_only_and_is_kept_on_disk(monkeypatch):
    shape, stores = (1, 64, 8, 9), []
    seconds = itertools.count(10**6, -1)  # Each candidate is faster than the one before it.
    monkeypatch.setattr(race, "_time", lambda *_: next(seconds))
    monkeypatch.setattr(race, "_JOINT_FROM", np.inf)
    for _ in range(2):
        session = open_session(block())
        with mock.patch.object(autotune, "cache", wraps=cache) as disk:
            session.warmup({"x": normal(shape, "f2")})
        stores.append(disk.store.call_count)
        for other in [shape, (1, 64, 9, 8), shape]:
            check(session, other)
    assert stores == [5, 0]
