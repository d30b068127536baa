"""Loops, scans, sequences and optionals."""

from unittest import mock

import numpy as np
import pytest

import cuonnx
from tests.support import (
    assert_close,
    backend_of,
    context_of,
    normal,
    open_session,
    oracle,
    parse,
    specializations,
    trace_count,
)

COUNTED = parse(
    """g (float[T,8] x, int64 limit) => (float[8] last, float[N,8] all, int64 iterations)
    <int64 zero = {0}, int64 one = {1}, float[8] start = {0, 0, 0, 0, 0, 0, 0, 0}> {
        e = Sin(x)  any = Less(zero, limit)
        iterations, last, all = Loop("", any, zero, start) <body = b (
            int64 iteration, bool going, int64 n, float[8] h
        ) => (bool again, int64 next, float[8] new, float[8] seen) {
            row = Gather(e, n)  mixed = MatMul(h, w)  sum = Add(mixed, row)  new = Tanh(sum)
            seen = Neg(new)  next = Add(n, one)  again = Less(next, limit)
        }>
    }""",
    w=normal((8, 8), scale=0.3),
)


def agree(session, model, feeds):
    for actual, expected in zip(
        session.run(None, feeds), oracle(model).run(None, feeds), strict=True
    ):
        assert isinstance(actual, list) == isinstance(expected, list)
        pairs = zip(actual, expected, strict=True) if type(actual) is list else [(actual, expected)]
        for ours, theirs in pairs:
            assert_close(ours, theirs)


def test_a_loop_has_one_program_for_all_its_iterations_and_lengths(tier):
    session = open_session(COUNTED, tier)
    for length, limit in [(9, 9), (30, 2), (70, 70)]:
        agree(session, COUNTED, {"x": normal((length, 8)), "limit": np.array(limit)})
    assert trace_count(session) == 2 + (tier == "compiled")  # That one also unrolls it.
    last, every, iterations = session.run(None, {"x": normal((3, 8)), "limit": 0})
    assert (last.tolist(), every.shape, iterations) == ([0] * 8, (0, 8), 0)


def test_a_loop_on_a_counter_waits_no_more_often_for_more_iterations():
    session = open_session(COUNTED)
    backend, waits = backend_of(session), []
    for limit in (40, 40, 4, 40):
        with (
            mock.patch.object(backend, "synchronize", wraps=backend.synchronize) as synchronize,
            mock.patch.object(backend, "to_host", wraps=backend.to_host) as to_host,
        ):
            session.run(None, {"x": normal((40, 8)), "limit": limit})
        waits.append(synchronize.call_count + to_host.call_count)
    assert waits[2] == waits[3] <= 2
    assert context_of(session).weights.size < 1024  # The body shares the outer weights.


def test_a_bad_index_in_a_loop_names_its_node_and_spoils_no_later_call(tier):
    session = open_session(COUNTED, tier)
    with pytest.raises(cuonnx.InvalidArgument, match="Gather node 'row'"):
        session.run(None, {"x": normal((3, 8)), "limit": 5})
    agree(session, COUNTED, {"x": normal((3, 8)), "limit": np.array(3)})


def test_nested_loops_follow_data_and_carry_a_growing_tensor(tier):
    model = parse("""g (float[N] x, float goal) => (float[M] y) <int64 two = {2}, bool yes = {1}> {
        y = Loop("", yes, x) <body = outer (int64 i, bool c, float[A] a)
            => (bool more, float[B] b) {
            doubled = Loop(two, yes, a) <body = inner (int64 j, bool d, float[C] u)
                => (bool same, float[D] v) { same = Identity(d)  v = Concat<axis=0>(u, x) }>
            b = Abs(doubled)  total = ReduceSum<keepdims=0>(b)  more = Less(total, goal)
        }>
    }""")
    session = open_session(model, tier)
    for length, goal in [(3, 40), (5, 1), (2, 90)]:
        agree(session, model, {"x": normal(length), "goal": np.array(goal, "f")})
    assert trace_count(session) == 3


def test_scan_takes_axes_directions_and_outer_values(tier):
    model = parse("""g (float[3] h, float[3,T] a, float[T,3] b, float k)
        => (float[3] s, float[] y) {
        s, y = Scan<num_scan_inputs=2, scan_input_axes=[-1, 0], scan_input_directions=[1, 0],
            scan_output_axes=[1], scan_output_directions=[1],
            body = f (float[3] p, float[3] u, float[3] v) => (float[3] q, float[3] r) {
                m = Mul(p, k)  n = Sub(u, v)  q = Add(m, n)  r = Relu(q)
            }>(h, a, b)
    }""")
    session = open_session(model, tier)
    for n in (4, 7):
        feeds = {"h": normal(3), "a": normal((3, n)), "b": normal((n, 3), seed=1), "k": normal(())}
        agree(session, model, feeds)
    assert trace_count(session) == 2


def test_the_batched_scan_of_opset_8_stops_each_row_at_its_length(tier):
    text = """g (int64[2] n, float[2,3] h, float[2,4,3] x) => (float[2,3] s, float[2,4,3] y) {
        s, y = Scan<num_scan_inputs=1, directions=[1], body = f (float[3] p, float[3] u)
            => (float[3] q, float[3] r) { q = Add(p, u)  r = Neg(q) }>(n, h, x)
    }"""
    model = parse(text, opset=8)
    feeds = {"n": np.array([2, 4]), "h": normal((2, 3)), "x": normal((2, 4, 3))}
    agree(open_session(model, tier), model, feeds)


def test_a_sequence_built_in_a_loop_costs_no_trace_for_each_length(tier):
    model = parse("""g (float[N,2] x, int64 n) => (float[] y, seq(float[]) s, int64 count) {
        rows = SplitToSequence<axis=1, keepdims=0>(x)  yes = Constant<value=bool {1}>()
        s = Loop(n, yes, rows) <body = b (int64 i, bool c, seq(float[]) old)
            => (bool d, seq(float[]) new) {
            d = Identity(c)  picked = SequenceAt(old, i)  next = Cos(picked)
            new = SequenceInsert(old, next)
        }>
        y = ConcatFromSequence<axis=-1, new_axis=1>(s)  count = SequenceLength(s)
    }""")
    session = open_session(model, tier)
    for rows, iterations in [(3, 5), (6, 80), (2, 0)]:
        agree(session, model, {"x": normal((rows, 2)), "n": np.array(iterations)})
    assert trace_count(session) == 2


def test_a_sequence_built_during_tracing_needs_no_graph_break():
    model = parse("""g (float[N,6] x) => (float[] y) <int64 four = {4}, int64 last = {-1}> {
        parts = SplitToSequence<axis=1>(x, four)  tail = SequenceAt(parts, last)
        fewer = SequenceErase(parts)  more = SequenceInsert(fewer, tail, last)
        y = ConcatFromSequence<axis=1>(more)
    }""")
    session = open_session(model)
    agree(session, model, {"x": normal((3, 6))})
    (specialization,) = specializations(session)
    assert specialization.segment.final


def test_fed_sequences_and_optionals_come_back_as_new_arrays(tier):
    model = """g (seq(float[]) s, optional(float[]) o)
        => (seq(float[]) t, bool has, optional(float[]) p) {
        t = Identity(s)  has = OptionalHasElement(o)  p = Identity(o)
    }"""
    session, given = open_session(model, tier), [normal(2), normal((1, 3))]
    assert [x.type for x in session.get_inputs()] == [
        "seq(tensor(float))",
        "optional(tensor(float))",
    ]
    (first, second), has, nothing = session.run(None, {"s": given})
    assert (has, nothing) == (False, None)
    assert_close(second, given[1])
    assert not np.shares_memory(first, given[0])
    empty, has, something = session.run(None, {"s": [], "o": given[0]})
    assert (empty, has, something.tolist()) == ([], True, given[0].tolist())
    with pytest.raises(cuonnx.InvalidArgument, match="must be a list"):
        session.run(None, {"s": given[0]})


def test_a_position_outside_a_sequence_is_an_error(tier):
    session = open_session(
        "g (seq(float[]) s, int64 i) => (float[] y) { y = SequenceAt(s, i) }", tier
    )
    with pytest.raises(cuonnx.InvalidArgument, match=r"SequenceAt node .* of 1 has no position -2"):
        session.run(None, {"s": [normal(2)], "i": -2})


def test_an_operator_without_a_definition_runs_as_its_function_body(tier):
    model = parse("""g (float[N,5] x, int64[N] c) => (float y) {
        y = SoftmaxCrossEntropyLoss<ignore_index=1>(x, c)
    }""")
    session = open_session(model, tier)
    for rows in (4, 9):
        agree(session, model, {"x": normal((rows, 5)), "c": np.arange(rows) % 5})
    assert trace_count(session) == 1


def test_a_body_that_declares_its_counter_as_a_vector_gets_one(tier):
    model = parse("""g (int64 n, bool go) => (int64[N,1] y) {
        y = Loop(n, go) <body = b (int64[1] i, bool c) => (bool d, int64[1] j) {
            d = Identity(c)  j = Neg(i)
        }>
    }""")
    agree(open_session(model, tier), model, {"n": np.array(3), "go": np.array(True)})


@pytest.mark.parametrize("split", ["", ", one", ", ones"])
def test_splitting_into_single_rows_drops_the_axis_as_in_onnxruntime(split):
    model = parse(f"""g (float[2,3] x) => (seq(float[]) s)
        <int64 one = {{1}}, int64[2] ones = {{1, 1}}>
        {{ s = SplitToSequence<keepdims=0>(x{split}) }}
    """)
    agree(open_session(model, "numpy"), model, {"x": normal((2, 3))})


SCAN_OUTPUTS = {
    "outer": ("v = Abs(x)", (2, 3), "f4"),
    "carried": ("v = Transpose(s)", (3, 2), "f4"),
    "other type": ("v = ArgMax<axis=1>(s)", (2, 1), "i8"),
    "outer shape": ("v = Reshape(s, target)", (6, 1), "f4"),
    "by the counter": ("v = Gather(x, i)", (3,), "f4"),
    "behind an If": (
        """m = ReduceMax<keepdims=0>(s)  p = Cast<to=9>(m)
        v = If(p) <then_branch = a () => (r) { r = Neg(s) },
                   else_branch = b () => (r) { r = Abs(s) }>""",
        (2, 3),
        "f4",
    ),
}


@pytest.mark.parametrize("kind", SCAN_OUTPUTS)
def test_a_loop_of_no_iterations_gives_scan_outputs_of_the_right_shape(kind, tier):
    nodes, shape, dtype = SCAN_OUTPUTS[kind]
    text = f"""g (int64 n, float[A,3] x, int64[2] target) => (float[] y, z) {{
        y, z = Loop(n, "", x) <body = b (int64 i, bool c, float[] s) => (bool d, float[] u, v) {{
            d = Identity(c)  u = Neg(s)  {nodes}
        }}>
    }}"""
    session = open_session(text, tier)
    for iterations in (0, 2, 0):
        feeds = {"n": np.array(iterations), "x": normal((2, 3)), "target": np.array([6, 1])}
        _, z = session.run(None, feeds)
        assert (z.shape, z.dtype) == ((iterations, *shape), dtype)


def test_a_shape_that_depends_on_data_is_the_declared_one_after_no_iterations(tier):
    text = """g (int64 n, float[2,3] x) => (int64[] z) {
        z = Loop(n, "") <body = b (int64 i, bool c) => (bool d, int64[2,K] v) {
            d = Identity(c)  v = NonZero(x)
        }>
    }"""
    feeds = {"n": np.array(0), "x": normal((2, 3))}
    agree(open_session(text, tier), parse(text), feeds)


@pytest.mark.parametrize(
    ("opset", "rows", "expected"),
    [(20, (0, 3), (0, 6)), (8, (2, 0, 3), (2, 0, 6)), (8, (0, 4, 3), (0, 4, 6))],
)
def test_a_scan_over_nothing_gives_outputs_of_the_right_shape(opset, rows, expected, tier):
    text = f"""g (float[] x, float[] r) => (float[] y, float[] z) {{
        y, z = Scan({'"", ' * (opset == 8)}x, r) <num_scan_inputs=1, body = b (s, e) => (u, v) {{
            u = Add(s, e)  v = Concat<axis=0>(s, e)
        }}>
    }}"""
    x = normal((*rows[:-2], 3))
    y, z = open_session(parse(text, opset), tier).run(None, {"x": x, "r": normal(rows)})
    assert_close(y, x)
    assert z.shape == expected
