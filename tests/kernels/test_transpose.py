"""The tiled transpose, with the work that is fused into it."""

import itertools

import numpy as np
import pytest

from cuonnx.errors import InvalidArgument
from cuonnx.kernels import sequence
from tests.support import (
    assert_close,
    each_candidate,
    latest_codes,
    latest_kernels,
    normal,
    open_session,
)


@pytest.mark.parametrize("order", [*itertools.permutations(range(3))][1:])
@pytest.mark.parametrize("declared", ["A,B,C", "17,33,70"])
def test_every_order_of_three_axes(order, declared):
    session = open_session(
        f"g (float[{declared}] x) => (float[] y) {{ y = Transpose<perm={list(order)}>(x) }}"
    )
    others = [(1, 1, 1), (64, 2, 128), (3, 129, 65), (2, 0, 5)] if "A" in declared else []
    for shape in [(17, 33, 70), *others]:
        x = normal(shape)
        assert_close(session.run(None, {"x": x})[0], x.transpose(order), 0)
        if shape[0] == 17:
            assert latest_kernels(session) == ["pointwise" if order[-1] == 2 else "transpose"]


@pytest.mark.parametrize(("kind", "dtype"), [("float16", "f2"), ("int8", "i1"), ("double", "f8")])
@pytest.mark.parametrize("order", [[0, 2, 3, 1], [0, 3, 1, 2]])
def test_short_neighbouring_axes_share_a_side(kind, dtype, order):
    session = open_session(
        f"g ({kind}[N,A,B,C] x) => ({kind}[] y) {{ y = Transpose<perm={order}>(x) }}"
    )
    x = normal((2, 40, 7, 7) if order[1] == 2 else (2, 7, 7, 40), dtype, scale=30)
    assert_close(session.run(None, {"x": x})[0], x.transpose(order), 0)
    assert latest_kernels(session) == ["transpose"]


def test_more_operands_than_shared_memory_holds_and_some_that_are_not_transposed():
    inputs = ", ".join(f"float[M,N] {name}" for name in "abcd")
    session = open_session(f"""g ({inputs}, float[N,M] r, float[M] bias)
        => (float[] y, float[] z) {{
        s = Sum(a, b, c, d)  t = Transpose(s)  u = Add(t, r)  y = Add(u, bias)  z = Relu(y)
    }}""")
    feeds = {name: normal((70, 90), seed=n) for n, name in enumerate("abcd")}
    feeds |= {"r": normal((90, 70)), "bias": normal(70)}
    y, z = session.run(None, feeds)
    assert_close(y, sum(feeds[name] for name in "abcd").T + feeds["r"] + feeds["bias"])
    assert_close(z, np.maximum(y, 0), 0)
    assert latest_kernels(session) == ["transpose"]


@pytest.mark.parametrize(("kind", "dtype"), [("float16", "f2"), ("int8", "i1")])
@pytest.mark.parametrize(
    ("first", "last", "width", "lanes"),
    [(0, 72, 72, 4), (2, 72, 72, 2), (0, 71, 72, 1), (0, 70, 71, 1), (1, 71, 72, 1)],
)
def test_narrow_elements_load_in_words_where_every_row_allows_it(
    kind, dtype, first, last, width, lanes
):
    session = open_session(f"""g ({kind}[N,{width}] x) => ({kind}[] y)
        <int64[1] first = {{{first}}}, int64[1] last = {{{last}}}, int64[1] one = {{1}}> {{
        part = Slice(x, first, last, one)  y = Transpose(part)
    }}""")
    x = normal((131, width), dtype, scale=30)
    assert_close(session.run(None, {"x": x})[0], x[:, first:last].T, 0)
    assert f", {min(lanes, 4 // x.itemsize)}>::load" in latest_codes(session)[0].text


def test_a_transpose_of_gathered_rows():
    session = open_session(
        "g (float[M,N] x, int64[K] i) => (float[] y) { rows = Gather(x, i)  y = Transpose(rows) }"
    )
    x, i = normal((50, 40)), np.arange(-20, 20)
    assert_close(session.run(None, {"x": x, "i": i})[0], x[i].T, 0)


@pytest.mark.parametrize(
    ("declared", "order"),
    [("A,B,C", [0, 2, 1]), ("A,300,72", [0, 2, 1]), ("A,B,C", [1, 0, 2]), ("A,B,C", [0, 1, 2])],
)
def test_every_variant_agrees_and_serves_only_the_sizes_it_knows(declared, order, monkeypatch):
    monkeypatch.setattr(sequence, "MIN_TUNED", 0)
    nodes = f"t = Transpose<perm={order}>(x) y = Neg(t)"
    session = open_session(f"g (float16[{declared}] x) => (float16[] y) {{ {nodes} }}")
    shapes, sources = [(2, 300, 72), (3, 300, 72 - ("C" in declared))], set()
    for _ in each_candidate(session, {"x": normal(shapes[0], "f2")}, monkeypatch):
        sources.update(latest_codes(session))
        for x in (normal(shape, "f2") for shape in shapes):
            assert_close(session.run(None, {"x": x})[0], -x.transpose(order), 0)
    assert len(sources) > 1


@pytest.mark.parametrize("shape", [(1100, 2), (1100, 8), (3, 1100), (1, 1)])
def test_every_variant_serves_a_side_that_has_become_short(shape, monkeypatch):
    monkeypatch.setattr(sequence, "MIN_TUNED", 0)
    session = open_session("g (float16[A,B] x) => (float16[] y) { y = Transpose(x) }")
    session.run(None, {"x": normal((40, 40), "f2")})
    x = normal(shape, "f2")
    for _ in each_candidate(session, {"x": x}, monkeypatch):
        assert_close(session.run(None, {"x": x})[0], x.T, 0)
    assert latest_kernels(session) == ["transpose"]


@pytest.mark.parametrize(("kind", "dtype"), [("float", "f4"), ("float16", "f2"), ("int8", "i1")])
def test_a_gather_of_elements_is_read_in_its_own_order(kind, dtype):
    session = open_session(f"""g ({kind}[B,M,50] x, int64[B,M,N] i) => ({kind}[] y) {{
        g = GatherElements<axis=2>(x, i)  y = Transpose<perm=[0,2,1]>(g)
    }}""")
    x, i = normal((3, 131, 50), dtype, scale=30), np.arange(3 * 131 * 37) * 7 % 100 - 50
    i = i.reshape(3, 131, 37)
    assert_close(
        session.run(None, {"x": x, "i": i})[0], np.take_along_axis(x, i, 2).swapaxes(1, 2), 0
    )
    assert latest_kernels(session) == ["transpose"]
    i[2, 130, 36] = 50
    with pytest.raises(InvalidArgument, match="GatherElements"):
        session.run(None, {"x": x, "i": i})
