"""What the compiler fuses, merges and precomputes, as its Plans show."""

import numpy as np
import pytest

from tests.support import (
    assert_close,
    context_of,
    launches,
    normal,
    open_session,
    parse,
    plans,
    specializations,
)

DECOMPOSED_NORM = """
    mean = ReduceMean(h, last)  c = Sub(h, mean)  square = Pow(c, two)
    variance = ReduceMean(square, last)
    shifted = Add(variance, two)  deviation = Sqrt(shifted)  y = Div(c, deviation)
"""
CONSTANTS = "<int64[1] last = {-1}, int64[1] first = {0}, float two = {2.0}>"


def compiled(nodes, outputs="y", **weights):
    """Returns a session that has run `nodes` on x and z, and agreed with NumPy."""
    declared = ", ".join(f"float[] {name}" for name in outputs.split())
    model = parse(
        f"g (float[N,32] x, float[N,32] z) => ({declared}) {CONSTANTS} {{ {nodes} }}", **weights
    )
    feeds = {"x": normal((32, 32)), "z": normal((32, 32), seed=1)}
    session = open_session(model)
    expected = open_session(model, "numpy").run(None, feeds)
    for actual, wanted in zip(session.run(None, feeds), expected, strict=True):
        assert_close(actual, wanted, 1e-4)
    return session


def test_elementwise_work_and_views_are_one_kernel():
    nodes = (
        "t = Transpose(x) s = Sigmoid(t) u = Transpose(s) m = Mul(u, z) y = Concat<axis=1>(m, x)"
    )
    assert launches(compiled(nodes)) == ["Fusion"]


def test_a_norm_needs_no_pattern_and_also_stores_its_residual():
    assert launches(compiled("s = Tanh(x) h = Add(s, z)" + DECOMPOSED_NORM, "y h")) == ["Fusion"]


def test_reductions_along_different_axes_do_not_share_a_kernel():
    nodes = "r = ReduceSum(x, first) c = ReduceSum(x, last) d = Sub(x, r) y = Sub(d, c)"
    assert launches(compiled(nodes)) == ["Fusion"] * 2


def test_the_total_of_a_tensor_that_may_grow_is_shared_out_however_small_it_begins():
    assert launches(compiled("y = ReduceSum(x)")) == ["Fusion"] * 2


def test_equal_work_is_done_once():
    session = compiled("a = MatMul(x, w) b = MatMul(x, w) y = Add(a, b)", w=normal((32, 8)))
    assert launches(session) == ["Linear"]


def test_siblings_become_one_gemm_whether_or_not_each_has_a_bias():
    weights = {name: normal((32, 16), seed=n) for n, name in enumerate(["wq", "wk", "wv"])}
    nodes = "q = Gemm(x, wq, b) k = MatMul(x, wk) v = Gemm(x, wv, b) y = Sum(q, k, v)"
    assert launches(compiled(nodes, b=normal(16), **weights)) == ["Linear", "Fusion"]


def test_a_gemm_that_is_also_an_output_keeps_its_bias_outside():
    session = compiled("p = MatMul(x, w) y = Add(p, b)", "y p", w=normal((32, 8)), b=normal(8))
    assert launches(session) == ["Linear", "Fusion"]


def test_work_on_weights_alone_is_done_before_the_first_call():
    session = compiled(
        "e = Tanh(w) f = MatMul(e, w) y = MatMul(x, f)", w=normal((32, 32), scale=0.2)
    )
    assert launches(session) == ["Linear"]


def test_a_constant_that_would_balloon_is_not_stored():
    model = """g (float[N] x) => (float[] y) <int64[2] shape = {2000, 2000}> {
        ones = ConstantOfShape<value = float[1] {1.0}>(shape)  scaled = Mul(ones, x)
        y = ReduceSum<keepdims=0>(scaled)
    }"""
    session = open_session(model)
    assert session.run(None, {"x": np.float32([0.5])})[0] == 2e6
    assert context_of(session).weights.size + context_of(session).arena.size < 100_000


def test_a_long_chain_needs_no_recursion_and_little_memory(tier):
    nodes = " ".join(f"x{n + 1} = {'Neg' if n % 2 else 'Transpose'}(x{n})" for n in range(3000))
    session = open_session(f"g (float[A,B] x0) => (float[] x3000) {{ {nodes} }}", tier)
    x = normal((3, 5))
    assert_close(session.run(None, {"x0": x})[0], x, 0)
    assert all(len(plan.slots) <= 4 for plan in plans(session))


def test_work_that_is_read_at_two_indices_does_not_grow_exponentially():
    nodes = " ".join(f"t{n} = Transpose(x{n}) x{n + 1} = Max(x{n}, t{n})" for n in range(60))
    session = open_session(f"g (float[4,4] x0) => (float[] x60) {{ {nodes} }}")
    x = normal((4, 4))
    assert_close(session.run(None, {"x0": x})[0], np.maximum(x, x.T), 0)


@pytest.mark.parametrize("count", [2, 17, 300])
def test_any_number_of_pieces_can_be_joined(count):
    nodes = " ".join(f"p{n} = Add(x, c{n})" for n in range(count))
    joined = f"y = Concat<axis=0>({', '.join(f'p{n}' for n in range(count))})"
    constants = {f"c{n}": np.float32(n) for n in range(count)}
    (y,) = open_session(
        parse(f"g (float[N] x) => (float[] y) {{ {nodes} {joined} }}", **constants)
    ).run(None, {"x": np.float32([0, 0.5])})
    assert y.tolist() == [n / 2 for n in range(2 * count)]


def test_a_plan_and_a_segment_print_with_their_nodes():
    session = compiled("y = Relu(x) p = MatMul(y, w)", "y p", w=normal((32, 8)))
    (specialization,) = specializations(session)
    assert "Relu node 'y'" in str(specialization.segment)
    kernel, gemm = str(plans(session)[0]).splitlines()
    assert gemm.startswith("Linear")
    assert kernel == "Kernel -> [float32[s0, 32]]  # Relu node 'y'"


@pytest.mark.parametrize("way", ["broadcast", "tiled"])
def test_a_matrix_for_each_head_is_not_copied_for_each_item_of_the_batch(way):
    repeat = """b = Shape<end=1>(x)  times = Concat<axis=0>(b, ones)  all = Tile(w, times)
        rows = Shape<start=2>(heads)  shape = Concat<axis=0>(last, rows)
        flat = Reshape(heads, shape)  y = MatMul(flat, all)"""
    model = parse(
        f"""g (float[B,N,3,8] x) => (float[] y)
            <int64[2] ones = {{1, 1}}, int64[1] last = {{-1}}> {{
            heads = Transpose<perm=[0,2,1,3]>(x)
            {repeat if way == "tiled" else "y = MatMul(heads, w)"}
        }}""",
        w=normal((3, 8, 20)),
    )
    session, reference = open_session(model), open_session(model, "numpy")
    for shape in [(4, 5), (2, 17), (3, 2)]:
        feeds = {"x": normal((*shape, 3, 8))}
        assert_close(session.run(None, feeds)[0], reference.run(None, feeds)[0])
    assert launches(session) == ["Linear", "Fusion"]  # The second puts the result in order.
