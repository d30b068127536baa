"""Operands that a kernel computes as it reads them, and enlargements that a convolution absorbs."""

import numpy as np
import pytest

import cuonnx
from tests.kernels.test_attention_sm90 import open_on_few_sms
from tests.support import (
    FLOAT_TYPES,
    assert_close,
    each_candidate,
    latest_kernels,
    launches,
    normal,
    open_session,
    oracle,
    parse,
    plans,
    spoil_arena,
    target_of,
    trace_count,
)


def check(model, session, feeds, tolerance):
    expected = open_session(model, "numpy").run(None, feeds)
    for pair in zip(session.run(None, feeds), expected, strict=True):
        assert_close(*pair, tolerance)
    spoil_arena(session)


def prologues(session):
    return sum(bool(step.prologue) for plan in plans(session) for step in plan.launches)


def preactivated(kind, activation="r = Relu(n)"):
    dtype = FLOAT_TYPES[kind][0]
    text = f"""g ({kind}[N,8,H,W] x) => ({kind}[] y) {{
        a = Conv(x, first)  b = Conv(x, second)  j = Concat<axis=1>(a, b)
        n = BatchNormalization(j, gain, shift, shift, gain)  {activation}
        y = Conv(r, last) }}"""
    shapes = {"first": (40, 8), "second": (112, 8), "last": (24, 152)}
    weights = {k: normal((*s, 1, 1), dtype, s[0], s[1] ** -0.5) for k, s in shapes.items()}
    gain = np.linspace(0.5, 2, 152).astype(dtype)
    return parse(text, gain=gain, shift=normal(152, dtype, 4), **weights)


@pytest.mark.parametrize("kind", ["float16", "float"])
def test_a_convolution_of_one_tap_applies_the_norm_and_relu_before_it(kind, monkeypatch):
    model, (dtype, tolerance) = preactivated(kind), FLOAT_TYPES[kind]
    session, feeds = open_session(model), {"x": normal((2, 8, 9, 11), dtype)}
    check(model, session, {"x": normal((1, 8, 1, 3), dtype)}, 3 * tolerance)
    for _ in each_candidate(session, feeds, monkeypatch):
        check(model, session, feeds, 3 * tolerance)
    assert prologues(session) == 1


def test_a_prologue_may_read_a_gate_for_each_image():
    gate = "m = GlobalMaxPool(j)  r = Mul(j, m)"
    session = open_session(model := preactivated("float", gate))
    check(model, session, {"x": normal((3, 8, 5, 7))}, 1e-4)
    assert prologues(session) == 1


def test_slow_work_is_not_repeated_for_each_tile():
    session = open_session(model := preactivated("float", "r = Tanh(n)"))
    check(model, session, {"x": normal((1, 8, 2, 3))}, 1e-4)
    assert prologues(session) == 0


def relative_attention(side, kind="float16"):
    """Each query has a bias for each line of the keys and one for each column, as in SAM."""
    count = side * side
    text = f"""g ({kind}[B,2,{count},16] q, {kind}[B,2,{count},16] v,
            {kind}[B,2,{count},{side},1] lines, {kind}[B,2,{count},1,{side}] columns)
            => ({kind}[] y) {{
        both = Add(lines, columns)  bias = Reshape(both, shape)  y = Attention(q, v, v, bias) }}"""
    shapes = {"q": (16,), "v": (16,), "lines": (side, 1), "columns": (1, side)}
    dtype = FLOAT_TYPES[kind][0]
    feeds = {k: normal((2, 2, count, *s), dtype, n) for n, (k, s) in enumerate(shapes.items())}
    return parse(text, 23, shape=np.array([0, 0, 0, count])), feeds


@pytest.mark.parametrize("side", [11, 14, 16])
def test_long_attention_computes_its_bias_from_smaller_tensors(side):
    model, feeds = relative_attention(side)
    check(model, session := open_on_few_sms(model), feeds, 4e-3)
    assert latest_kernels(session)[0] == "attention_sm90"


@pytest.mark.parametrize("kind", ["float16", "float"])
def test_short_attention_does_too(kind):
    model, feeds = relative_attention(5, kind)
    check(model, session := open_session(model, tf32=True), feeds, 4e-3)
    if target_of(session).allows_tensor_cores(FLOAT_TYPES[kind][0]):
        assert launches(session)[0] == "Attention"


def test_a_bias_checks_its_indices():
    text = """g (float16[1,2,9,16] q, int64[9,9] i) => (float16[] y) {
        bias = Gather<axis=1>(table, i)  y = Attention(q, q, q, bias) }"""
    model = parse(text, 23, table=normal((2, 40), "f2"))
    feeds = {"q": normal((1, 2, 9, 16), "f2"), "i": np.arange(81).reshape(9, 9) % 40}
    check(model, session := open_session(model), feeds, 4e-3)
    assert launches(session)[0] == "Attention"
    with pytest.raises(cuonnx.InvalidArgument, match="Gather"):
        session.run(None, feeds | {"i": feeds["i"] + 1})


def test_a_bias_that_is_gathered_from_activations_is_stored():
    text = """g (float16[2,9,16] x, float16[1,2,9,4] scores, int64[9,9] i) => (float16[] y) {
        q = Unsqueeze(x, first)  all = Expand(i, shape)
        bias = GatherElements<axis=3>(scores, all)  y = Attention(q, q, q, bias) }"""
    model = parse(text, 23, first=np.array([0]), shape=np.array([1, 2, 9, 9]))
    feeds = {"x": normal((2, 9, 16), "f2"), "scores": normal((1, 2, 9, 4), "f2")}
    feeds["i"] = np.arange(81).reshape(9, 9) % 4
    check(model, session := open_session(model), feeds, 4e-3)
    assert prologues(session) == 0


@pytest.mark.parametrize(("width", "reduction"), [(12, "add"), (7, "add"), (8, "max")])
def test_a_graph_network_gathers_and_scatters_its_messages_in_one_kernel(width, reduction):
    text = f"""g (float[N,{width}] x, int64[E] source, int64[E,1] sink) => (float[] y) {{
        sent = Gather(x, source)  shape = Shape(sent)  places = Expand(sink, shape)
        y = ScatterElements<reduction="{reduction}">(x, places, sent) }}"""
    session, reference = open_session(text), oracle(parse(text))
    for nodes, edges in [(9, 40), (300, 1001)]:
        ends = np.random.default_rng(0).integers(-nodes, nodes, (2, edges))
        feeds = {"x": normal((nodes, width)), "source": ends[0], "sink": ends[1, :, None]}
        assert_close(*session.run(None, feeds), *reference.run(None, feeds))
    assert launches(session) == ["Scatter", "Fusion"]
    for name in ("source", "sink"):
        with pytest.raises(cuonnx.InvalidArgument, match="out of range"):
            session.run(None, feeds | {name: feeds[name] + nodes})


def enlarged(resize, conv, factors, weights, kind="float"):
    axes = ",".join("DHW"[: len(factors)])
    text = f"""g ({kind}[N,16,{axes}] x) => ({kind}[] y) {{
        r = Resize<{resize}>(x, , scales)  c = Conv<{conv}>(r, w, b)  y = Relu(c) }}"""
    scales = np.array([1, 1, *factors], "f4")
    return parse(text, scales=scales, w=weights, b=normal(len(weights), weights.dtype))


TORCH = 'coordinate_transformation_mode="asymmetric", nearest_mode="floor"'


@pytest.mark.parametrize(
    ("resize", "conv", "factors", "taps", "left"),
    [
        (TORCH, "pads=[1,1,1,1]", (2, 2), (3, 3), (2, 2)),
        ('mode="nearest"', "pads=[2,0,1,3]", (2, 2), (5, 3), (3, 2)),
        (TORCH, "pads=[1,1,1,1]", (3, 4), (3, 3), (3, 2)),
        (TORCH, "pads=[1,1,1,1], strides=[2,1]", (2, 2), (3, 2), (3, 2)),
        (TORCH, "pads=[3,3]", (2,), (7,), (4,)),
        (TORCH, "pads=[1,1,1,1,1,1]", (1, 2, 2), (3, 3, 3), (3, 2, 2)),
        ('coordinate_transformation_mode="align_corners"', "pads=[1,1]", (2,), (3,), (3,)),
    ],
)
def test_a_convolution_of_repeated_pixels_has_fewer_taps(resize, conv, factors, taps, left):
    model = enlarged(resize, conv, factors, normal((24, 16, *taps), seed=1, scale=0.1))
    session, reference = open_session(model), oracle(model)
    for sizes in [(3, 4, 5), (6, 2, 3)]:
        feeds = {"x": normal((2, 16, *sizes[: len(taps)]))}
        assert_close(*session.run(None, feeds), *reference.run(None, feeds), 2e-5)
    assert trace_count(session) == 1
    (anchor,) = (step.anchor for step in plans(session)[0].launches if step.anchor)
    assert tuple(window.taps for window in anchor.op.windows) == left


def test_taps_whose_sum_would_overflow_stay_apart():
    model = enlarged(TORCH, "pads=[1,1]", (2,), np.full((16, 16, 3), 5e4, "f2"), "float16")
    check(model, open_session(model), {"x": np.full((1, 16, 4), 1e-3, "f2")}, 2e-3)


@pytest.mark.parametrize("nearest", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize(
    "transform",
    ["asymmetric", "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"],
)
def test_whole_factors_pick_onnxruntimes_pixels(transform, nearest):
    how = f'coordinate_transformation_mode="{transform}", nearest_mode="{nearest}"'
    text = f"g (float[1,1,H,W] x) => (float[] y) {{ y = Resize<{how}>(x, , scales) }}"
    model, feeds = parse(text, scales=np.array([1, 1, 3, 2], "f4")), {"x": normal((1, 1, 37, 5))}
    assert_close(*open_session(model, "numpy").run(None, feeds), *oracle(model).run(None, feeds), 0)
