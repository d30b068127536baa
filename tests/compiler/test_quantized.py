"""QDQ models run on their integers, and `precision="fp8"` quantises large GEMMs."""

import ml_dtypes
import numpy as np
import pytest

import cuonnx
from cuonnx.compiler.target import Target
from tests.ops.test_quantization import codes, scales
from tests.support import (
    TIERS,
    assert_close,
    backend_of,
    latest_codes,
    launches,
    normal,
    open_session,
    parse,
    plans,
    target_of,
    trace_count,
)

BLOCK = """g (float[N,16,H,W] x) => (y) {
    q0 = QuantizeLinear(x, s, z)  a0 = DequantizeLinear(q0, s, z)
    w = DequantizeLinear<axis=0>(codes, each, points)
    c1 = Conv<pads=[1,1,1,1]>(a0, w, bias)  r1 = Relu(c1)
    q1 = QuantizeLinear(r1, s, z)  a1 = DequantizeLinear(q1, s, z)
    p = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(a1)
    qp = QuantizeLinear(p, s, z)  ap = DequantizeLinear(qp, s, z)
    c2 = Conv<pads=[1,1,1,1]>(ap, w)  q2 = QuantizeLinear(c2, t, z)  a2 = DequantizeLinear(q2, t, z)
    c3 = Conv<pads=[1,1,1,1]>(a1, w)  q3 = QuantizeLinear(c3, t, z)  a3 = DequantizeLinear(q3, t, z)
    sum = Add(a2, a3)  y = QuantizeLinear(sum, u, z) }"""


def block(activations, zero, weights, symmetric):
    points = np.zeros(16, weights) if symmetric else codes(16, weights, 2) // 4
    points += 96 * (weights == "u1")
    arrays = {"codes": codes((16, 16, 3, 3), weights, 1), "each": scales(16) / 30, "points": points}
    steps = {"s": np.float32(0.03), "t": np.float32(0.05), "u": np.float32(0.11)}
    return parse(BLOCK, 21, z=np.array(zero, activations), bias=normal(16), **arrays, **steps)


def assert_within_one_step(actual, expected):
    distance = np.abs(actual.astype("i4") - expected)
    assert distance.max() <= 1
    assert distance.mean() < 0.02
    assert len(np.unique(expected)) > 20


@pytest.mark.parametrize(
    "kinds", [("i1", 0, "i1", True), ("u1", 117, "i1", True), ("i1", -31, "u1", False)], ids=str
)
def test_a_residual_block_keeps_its_activations_in_bytes(kinds):
    model = block(*kinds)
    session, unfused = open_session(model), open_session(model, "numpy")
    for shape in [(2, 16, 7, 9), (1, 16, 12, 5)]:
        feeds = {"x": normal(shape)}
        assert_within_one_step(session.run(None, feeds)[0], unfused.run(None, feeds)[0])
    assert trace_count(session) == 1
    (plan,) = plans(session)
    images = [x for step in plan.launches for x in step.writes if 16 in x.shape]
    assert {plan.storage[x].itemsize for x in images} == {1}
    if kinds[3]:
        assert sorted(launches(session)) == ["Fusion"] * 2 + ["Pool"] + ["TiledConv"] * 3


def linear(quantize, dequantize, node="MatMul", **arrays):
    text = f"""g (float[5,48] x) => (float[] y) {{
        q = QuantizeLinear{quantize}  a = DequantizeLinear{quantize.replace("(x", "(q")}
        b = DequantizeLinear{dequantize}  y = {node}(a, b) }}"""
    return parse(text, 21, w=codes((48, 48), "i1"), s=np.float32(0.03), z=np.uint8(120), **arrays)


@pytest.mark.parametrize(
    ("quantize", "dequantize", "node", "kernel"),
    [
        ("(x, s, z)", "(w, s)", "MatMul", "TiledConv"),
        ("(x, s, z)", "<axis=1>(w, each, points)", "MatMul", "TiledConv"),
        ("(x, s, z)", "<axis=0>(w, each)", "Gemm<transB=1>", "TiledConv"),
        ("<axis=0>(x, rows, zeros)", "<axis=1>(w, each, points)", "MatMul", "TiledConv"),
        ("(x, s, z)", "<axis=0>(w, each)", "MatMul", "Linear"),
        ("<axis=1>(x, each, points)", "(w, s)", "MatMul", "Linear"),
    ],
)
def test_scales_move_past_a_gemm_unless_they_vary_along_k(quantize, dequantize, node, kernel):
    arrays = {"each": scales(48), "points": codes(48, "i1") // 4, "rows": scales(5)}
    model = linear(quantize, dequantize, node, zeros=codes(5, "i1") // 4, **arrays)
    session, feeds = open_session(model), {"x": normal((5, 48))}
    assert_close(
        session.run(None, feeds)[0], open_session(model, "numpy").run(None, feeds)[0], 1e-4
    )
    assert kernel in launches(session)
    assert "gemm" in {step["kind"] for step in session.explain(feeds).launches}


def test_a_sum_that_could_overflow_int32_stays_in_floats():
    nodes = "a = DequantizeLinear(x, s) b = DequantizeLinear(w, s) y = MatMul(a, b)"
    w = np.full((40_000, 1), 255, "u1")
    model = parse(f"g (uint8[1,40000] x) => (float[] y) {{ {nodes} }}", w=w, s=np.float32(0.5))
    assert_close(open_session(model).run(None, {"x": w.T})[0], [[40_000 * 127.5**2]], 1e-3)


@pytest.mark.parametrize(
    ("scale", "window"), [(-0.5, "pads=[1,1]"), (0.5, "pads=[3,3], dilations=[5]")]
)
def test_a_pool_keeps_its_floats_if_the_largest_code_is_not_the_answer(scale, window):
    nodes = f"a = DequantizeLinear(x, s) y = MaxPool<kernel_shape=[2], {window}>(a)"
    model = parse(f"g (int8[1,8,2] x) => (float[] y) {{ {nodes} }}", s=np.float32(scale))
    feeds = {"x": codes((1, 8, 2), "i1")}
    assert_close(*(open_session(model, tier).run(None, feeds)[0] for tier in ("compiled", "numpy")))


def test_half_precision_leaves_integer_convolutions_exact():
    text = "g (uint8[1,8,3,3] x) => (int32[] y) { y = ConvInteger<group=8>(x, w) }"
    model, x = parse(text, w=np.full((8, 1, 3, 3), 255, "u1")), np.full((1, 8, 3, 3), 255, "u1")
    (y,) = open_session(model, precision="fp16").run(None, {"x": x})
    assert_close(y, np.full((1, 8, 1, 1), 9 * 255**2))


@pytest.mark.parametrize("tier", TIERS)
def test_every_half_becomes_the_nearest_float8_and_every_code_its_value(tier):
    text = "g (float16[N] x) => (float[] y) { q = Cast<to=17>(x) y = Cast<to=1>(q) }"
    x = np.arange(2**16, dtype="u2").view("f2")
    with np.errstate(invalid="ignore"):
        expected = np.clip(x.astype("f4"), -448, 448).astype(ml_dtypes.float8_e4m3fn).astype("f4")
    (y,) = open_session(text, tier).run(None, {"x": x})
    assert_close(y, expected, 0)
    assert_close(np.signbit(y[y == 0]), np.signbit(expected[y == 0]))


def feed_forward(kind="float", dtype="f4"):
    text = f"""g ({kind}[B,T,512] x) => ({kind}[] y) {{
        n = LayerNormalization(x, ones)  h = MatMul(n, up)  g = Gelu(h)
        d = MatMul(g, down)  r = Add(d, n)  y = MatMul(r, head) }}"""
    shapes = {"up": (512, 640), "down": (640, 512), "head": (512, 8)}
    weights = {name: normal(shape, dtype, len(name), 0.04) for name, shape in shapes.items()}
    model = parse(text, ones=np.ones(512, dtype), **weights)
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def error(actual, expected):
    return np.linalg.norm(actual.astype("f8") - expected) / np.linalg.norm(expected.astype("f8"))


def float8_gemms(session):
    return sum("<Float8" in code.text for code in latest_codes(session))


@pytest.mark.parametrize(("kind", "dtype"), [("float", "f4"), ("float16", "f2")])
def test_fp8_takes_the_large_gemms_and_numpy_shows_its_error(kind, dtype):
    model, feeds = feed_forward(kind, dtype), {"x": normal((2, 9, 512), dtype)}
    feeds["x"][0, 0] = 0
    session = open_session(model, precision="fp8")
    if not target_of(session).has_fp8:
        pytest.skip("needs tensor cores for float8")
    (exact,), (y,) = open_session(model, "numpy").run(None, feeds), session.run(None, feeds)
    (imitated,) = open_session(model, "numpy", precision="fp8").run(None, feeds)
    assert 0.005 < error(y, exact) < 0.05
    assert error(y, exact) == pytest.approx(error(imitated, exact), rel=0.25)
    assert float8_gemms(session) == 2
    assert launches(session)[:4] == ["Fusion", "TiledConv", "Fusion", "TiledConv"]
    assert not y[0, 0].any()


def test_fp8_scales_each_row_by_itself():
    model = parse(
        "g (float[M,512] x) => (float[] y) { y = MatMul(x, w) }", w=normal((512, 512), scale=0.03)
    )
    x = normal((3, 512)) * np.array([[1e-3], [1], [3e3]], "f4")
    (y,), (exact,) = (open_session(model, precision=p).run(None, {"x": x}) for p in ("fp8", "fp32"))
    assert max(map(error, y, exact)) < 0.06


@pytest.mark.parametrize(("kind", "dtype"), [("float", "f4"), ("float16", "f2")])
def test_fp8_honours_keep_fp32(kind, dtype):
    session = open_session(feed_forward(kind, dtype), precision="fp8", keep_fp32=["d"])
    session.run(None, {"x": normal((1, 3, 512), dtype)})
    assert float8_gemms(session) == target_of(session).has_fp8


def test_fp8_is_fp16_on_a_gpu_without_it():
    feeds, results = {"x": normal((1, 3, 512))}, []
    for precision in ("fp8", "fp16"):
        session = open_session(feed_forward(), double=True, precision=precision)
        backend_of(session).target = Target.of(80, 16)
        results += session.run(None, feeds)
    assert_close(*results, 0)


def test_compare_shows_what_fp8_costs():
    providers = [("CPUExecutionProvider", {"precision": "fp8"})]
    session = cuonnx.InferenceSession(feed_forward().SerializeToString(), providers=providers)
    report = session.compare({"x": normal((1, 3, 512))})
    assert 0.005 < report.outputs[0]["error"] < 0.05
