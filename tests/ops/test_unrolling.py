"""Loops and Scans that run many iterations as one, against onnxruntime."""

import threading
from unittest import mock

import numpy as np
import pytest

import cuonnx
from cuonnx.runtime.dispatch import dispatcher
from tests.support import assert_close, context_of, normal, open_session, oracle, parse

W = normal((8, 8), scale=0.4)
SCALARS = "<int64 one = {1}, float half = {0.5}>"


def loop(nodes, outputs=", float[] ys", inner=", float[N,8] out"):
    return parse(
        f"""g (int64 n, bool go, float[N,8] x, float[R,N,8] rows, float limit)
            => (float[] y{outputs}) {SCALARS} {{
            y{outputs and ", ys"} = Loop(n, go, x) <body = b (int64 i, bool c, float[N,8] h)
                => (bool again, float[N,8] next{inner}) {{ {nodes} }}>
        }}""",
        w=W,
    )


def feeds(trips, rows=1, limit=0, batch=3):
    scalars = {"n": np.array(trips), "go": np.array(True), "limit": np.array(limit, "f4")}
    return scalars | {"x": normal((batch, 8)), "rows": np.ones((rows, batch, 8), "f4")}


def runs_of_the_body(session, model, call):
    """Checks a call, and counts how often the host started the body."""
    real = dispatcher._HostContext.run
    with mock.patch.object(dispatcher._HostContext, "run", autospec=True, side_effect=real) as run:
        found = session.run(None, call)
    for actual, expected in zip(found, oracle(model).run(None, call), strict=True):
        assert_close(actual, expected, 1e-4)
    return run.call_count


RECURRENT = "m = MatMul(h, w)  next = Tanh(m)  again = Identity(c)"


def test_a_counted_loop_of_any_length():
    model = loop(RECURRENT + " at = Cast<to=1>(i)  out = Add(next, at)")
    session = open_session(model)
    for trips, runs in [(1, 1), (33, 33), (34, 3), (35, 4), (200, 14)]:
        assert runs_of_the_body(session, model, feeds(trips)) == runs
    assert runs_of_the_body(session, model, feeds(66, batch=5)) == 4
    assert context_of(session).weights.size <= 2 * W.nbytes


@pytest.mark.parametrize("last", [5, 33, 34, 50, 65, 66, 140])
def test_a_loop_that_data_stops_never_goes_past_its_end(last):
    """Its Gather would fail in a further iteration."""
    model = loop(
        """row = Gather(rows, i)  next = Add(h, row)  out = Mul(next, half)
        least = ReduceMin<keepdims=0>(next)  again = Less(least, limit)"""
    )
    call = feeds(2**62, rows=last, limit=last - 0.5) | {"x": np.zeros((3, 8), "f4")}
    assert runs_of_the_body(open_session(model), model, call) <= min(last, 37)


def test_a_condition_on_the_counter():
    nodes = "at = Cast<to=1>(i)  again = Less(at, limit)  next = Add(h, at)  out = Neg(h)"
    model = loop(nodes)
    assert runs_of_the_body(open_session(model), model, feeds(1000, limit=99)) < 40


@pytest.mark.parametrize(
    "nodes",
    [
        "next = Concat<axis=0>(h, x)  again = Identity(c)",
        """total = ReduceSum<keepdims=0>(h)  big = Greater(total, limit)  again = Identity(c)
        next = If(big) <then_branch = t () => (float[] a) { a = CumSum(h, one) },
                        else_branch = e () => (float[] d) { d = Sin(h) }>""",
    ],
    ids=["growing", "branching"],
)
def test_other_loops_run_one_iteration_at_a_time(nodes):
    model = loop(nodes, "", "")
    for declared in (
        *model.graph.node[0].attribute[0].g.input[2:],
        *model.graph.node[0].attribute[0].g.output[1:],
    ):
        declared.type.tensor_type.ClearField("shape")
    assert runs_of_the_body(open_session(model), model, feeds(40)) == 40


def test_a_deterministic_session_does_not_unroll():
    options, model = cuonnx.SessionOptions(), loop(RECURRENT, "", "")
    options.use_deterministic_compute = True
    assert runs_of_the_body(open_session(model, options=options), model, feeds(40)) == 40


@pytest.mark.parametrize("direction", [0, 1])
def test_a_scan(direction):
    model = parse(
        f"""g (float[N,8] x, float[R,N,8] rows) => (float[] y, float[] ys) {{
            y, ys = Scan(x, rows) <num_scan_inputs=1, scan_input_directions=[{direction}],
                body = b (float[N,8] h, float[N,8] row) => (float[N,8] next, float[N,8] out) {{
                m = MatMul(h, w)  s = Add(m, row)  next = Tanh(s)  out = Neg(next) }}>
        }}""",
        w=W,
    )
    call = {"x": normal((3, 8)), "rows": normal((100, 3, 8))}
    assert runs_of_the_body(open_session(model), model, call) == 7


def test_terminate_stops_an_endless_loop():
    session, options = open_session(loop(RECURRENT, "", "")), cuonnx.RunOptions()
    session.run(None, feeds(40), options)
    threading.Timer(0.2, setattr, [options, "terminate", True]).start()
    with pytest.raises(cuonnx.Fail, match="terminate"):
        session.run(None, feeds(2**62), options)
    assert session.run(None, feeds(40))[0].shape == (3, 8)
