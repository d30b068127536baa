"""Graphs of many segments, and sizes that keep growing."""

import numpy as np
import pytest

from bench.chains import FEEDS, chain
from cuonnx.frontend import speculation
from cuonnx.ir import primitives as p
from tests.support import assert_close, open_session, oracle, specializations, trace_count


def test_a_late_segment_gets_only_the_sizes_that_it_uses(tier, monkeypatch):
    monkeypatch.setattr(speculation, "_MAX_NODES", 0)  # Each If is then a graph break.
    link = """m# = ReduceMax<keepdims=0>(x#) c# = Less(m#, half) x@ = If(c#) <
        then_branch = a () => (float[] t#) { t# = Add(x#, half) },
        else_branch = b () => (float[] e#) { e# = Sub(x#, half) }>"""
    model = chain(link, 300)
    session, reference = open_session(model, tier), oracle(model)
    for batch in (2, 1):
        feeds = FEEDS | {"x0": FEEDS["x0"][:batch]}
        assert_close(session.run(None, feeds)[0], reference.run(None, feeds)[0])
    assert trace_count(session) == 1
    assert [part.symbols for part in specializations(session)[-1].parts] == [[0]]


def test_a_size_may_be_divided_again_and_again():
    link = "s# = Shape<end=1>(x0) m# = Add(n#, s#) k# = Mul(m#, five) n@ = Div(k#, seven)"
    links = " ".join(link.replace("#", str(n)).replace("@", str(n + 1)) for n in range(120))
    model = f"""g (float[N] x0) => (int64[] n120)
        <int64[1] n0 = {{0}}, int64[1] five = {{5}}, int64[1] seven = {{7}}> {{ {links} }}"""
    session = open_session(model)
    for length in (100, 33):
        expected = 0
        for _ in range(120):
            expected = (expected + length) * 5 // 7
        assert session.run(None, {"x0": np.zeros(length, "f")})[0].tolist() == [expected]


@pytest.mark.parametrize("step", [10**9, 5 * 10**9])
def test_a_small_size_may_be_a_quotient_of_large_numbers(step, tier):
    model = (
        f"g (int64 a, int64 b) => (int64[] y) <int64 step = {{{step}}}> {{ y = Range(a, b, step) }}"
    )
    (y,) = open_session(model, tier).run(None, {"a": np.array(7), "b": np.array(3 * 10**10)})
    assert y.tolist() == [*range(7, 3 * 10**10, step)]


def test_work_that_many_weights_share_is_done_once(monkeypatch):
    done, evaluate = [], p.Pointwise.evaluate
    monkeypatch.setattr(
        p.Pointwise, "evaluate", lambda op, *args: done.append(op) or evaluate(op, *args)
    )
    model = chain("w@ = Tanh(w#) a# = Neg(w@) x@ = Add(x#, a#)", 90)
    open_session(model, "numpy").run(None, FEEDS)
    assert len(done) == 90
