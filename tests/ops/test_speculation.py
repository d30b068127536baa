"""An If on computed data, which needs no graph break where both of its branches may run."""

import numpy as np
import pytest

import cuonnx
from tests.ops.test_unrolling import feeds, loop, runs_of_the_body
from tests.support import (
    assert_close,
    normal,
    open_session,
    oracle,
    parse,
    specializations,
    trace_count,
)

WEIGHTS = {
    "w": normal((8, 8)),
    "zero": np.float32(0),
    "three": np.array([3]),
    "odd": normal(5),
}


def model(then_nodes, else_nodes="e = Neg(x)", before=""):
    return parse(
        f"""g (float[N,8] x, int64[K] k) => (float[] y) {{
            {before}  least = ReduceMin<keepdims=0>(x)  c = Greater(least, zero)
            y = If(c) <then_branch = a () => (float[] t) {{ {then_nodes} }},
                       else_branch = b () => (float[] e) {{ {else_nodes} }}>
        }}""",
        **WEIGHTS,
    )


def call(sign, rows=2, k=1):
    return {"x": sign * (0.5 + abs(normal((rows, 8)))), "k": np.array([k])}


def assert_like_onnxruntime(session, proto, given):
    assert_close(session.run(None, given)[0], oracle(proto).run(None, given)[0], 1e-5)


def nested(most):
    """An If inside a branch, on the scalar that the nodes in `most` give."""
    return f"""{most}  d = Greater(most, least)
        t = If(d) <then_branch = p () => (float[] u) {{ u = Exp(x) }},
                   else_branch = q () => (float[] v) {{ v = Identity(x) }}>"""


NESTED = nested("most = ReduceMax<keepdims=0>(x)")
DIVIDES = "r = Div(three, k) f = Cast<to=1>(r) most = ReduceMax<keepdims=0>(f)"


@pytest.mark.parametrize("nodes", ["m = MatMul(x, w) t = Softmax(m)", "t = Log(x)", NESTED])
def test_small_branches_take_one_trace_and_no_break(nodes):
    """The logarithm is NaN where its branch is not taken."""
    session = open_session(proto := model(nodes))
    for given in (call(1), call(-1), call(-1, rows=5), call(1, rows=5)):
        assert_like_onnxruntime(session, proto, given)
    assert trace_count(session) == len(specializations(session)) == 1


@pytest.mark.parametrize(
    ("before", "nodes", "k", "message"),
    [
        ("", "g = Gather(x, k) t = Add(x, g)", 9, "out of range"),
        ("q = Div(three, k)", "f = Cast<to=1>(q) t = Add(x, f)", 0, "by zero"),
        ("", nested("g = Gather(x, k) most = ReduceMax<keepdims=0>(g)"), 9, "out of range"),
        ("", nested(DIVIDES), 0, "by zero"),
        ("", "t = Add(x, odd)", 1, "Add"),
        ("", "t = Reshape(x, k)", 7, "Reshape"),
    ],
)
def test_a_branch_fails_only_if_it_is_taken(before, nodes, k, message):
    session = open_session(model(nodes, before=before))
    for _ in range(2):
        assert_close(session.run(None, call(-1, k=k))[0], call(1)["x"])
        with pytest.raises(cuonnx.InvalidArgument, match=message):
            session.run(None, call(1, k=k))


@pytest.mark.parametrize(
    ("nodes", "rows"),
    [("t = Concat<axis=0>(x, x)", 2), ("t = ReduceSum(x)", 2), ("t = Exp(x)", 40_000)],
)
def test_the_host_chooses_between_other_shapes_and_large_branches(nodes, rows):
    session = open_session(proto := model(nodes))
    for given in (call(1), call(1, rows), call(-1, rows)):
        assert_like_onnxruntime(session, proto, given)
    assert trace_count(session) >= 2


def test_a_loop_with_such_an_if_is_unrolled():
    proto = loop(
        """total = ReduceSum<keepdims=0>(h)  low = Less(total, limit)  again = Identity(c)
        next = If(low) <then_branch = a () => (float[N,8] t) { t = Add(h, half) },
                        else_branch = b () => (float[N,8] e) { e = Mul(h, half) }>
        out = Neg(next)"""
    )
    assert runs_of_the_body(open_session(proto), proto, feeds(66, limit=40)) == 4
