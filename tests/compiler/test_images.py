"""Plans of convolutional graphs: the layout, what is folded, and what becomes an epilogue."""

import numpy as np
import pytest

from tests.support import assert_close, launches, normal, open_session, parse, plans, trace_count

CONSTANTS = {
    "w": normal((8, 8, 3, 3), seed=1, scale=0.1),
    "w1": normal((8, 8, 1, 1), seed=2, scale=0.3),
    "w16": normal((8, 16, 1, 1), seed=3, scale=0.3),
    "each": normal((8, 1, 3, 3), seed=4, scale=0.3),
    "a": normal(8, seed=5) + 3,
    "b": normal(8, seed=6),
    "zeros": np.zeros(8, "f4"),
    "twice": np.array([1, 1, 2, 2], "f4"),
    "border": np.array([0, 0, 1, 2, 0, 0, 1, 0]),
    "groups": np.array([0, 2, -1]),
    "two": np.array([2, 3], "f4"),
    "halves": np.array([4, 4]),
}
SAME = "<pads=[1,1,1,1]>"
LETTERS = {"Fusion": "f", "TiledConv": "C", "Depthwise": "D", "Pool": "P", "NormFactors": "N"}


def planned(middle, outputs="float[] y"):
    """Returns the launches between two convolutions and the Plan, after checking the results."""
    nodes = f"c = Conv{SAME}(x, w) {middle} e = Conv(z, w1) y = Transpose<perm=[0,2,3,1]>(e)"
    model = parse(f"g (float[N,8,H,W] x) => ({outputs}) {{ {nodes} }}", 24, **CONSTANTS)
    session, reference = open_session(model), open_session(model, "numpy")
    for shape in [(1, 8, 6, 4), (2, 8, 10, 14)]:
        feeds = {"x": normal(shape)}
        for pair in zip(session.run(None, feeds), reference.run(None, feeds), strict=True):
            assert_close(*pair, 2e-5)
    assert trace_count(session) == 1
    letters = "".join(LETTERS[name] for name in launches(session))
    assert letters.startswith("fC")
    return letters[2:-1], plans(session)[0]


@pytest.mark.parametrize(
    ("middle", "between"),
    [
        ("g = Gelu(c) z = HardSwish(g)", ""),
        ("d = Conv(c, w1, b) s = Add(d, c) z = Relu(s)", "C"),
        ("d = Conv(c, w1) k = Conv(c, w1, b) s = Add(d, k) z = Relu(s)", "CC"),
        ("d = Conv<group=8>(c, each) z = PRelu(d, d)", "D"),
        ("m = MaxPool<kernel_shape=[3,3], strides=[2,2]>(c) z = Sigmoid(m)", "P"),
        ("z = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(c)", "P"),
        ("p = Pad(c, border) z = Conv(p, w)", "C"),
        ('p = Pad<mode="reflect">(c, border) z = Conv(p, w)', "fC"),
        ("n = Neg(c) j = Concat<axis=1>(c, n) z = Conv(j, w16)", "C"),
        ("l, r = Split<axis=1>(c, halves) z = Concat<axis=1>(r, l)", "f"),
        ("z = GroupNormalization<num_groups=2>(c, a, b)", "N"),
        (
            "r = Reshape(c, groups) n = InstanceNormalization(r, two, two) "
            "s = Shape(c) u = Reshape(n, s) z = Swish(u)",
            "Nf",
        ),
        (
            "u = ConvTranspose<strides=[2,2]>(c, w) r = Relu(u) d = Conv(r, w1) z = Add(d, r)",
            "CCCCfC",
        ),
        (
            "j = Concat<axis=1>(c, c, c, c) u = DepthToSpace<blocksize=2>(j) "
            "r = Relu(u) d = Conv(r, w1) z = Add(d, r)",
            "fC",
        ),
        ('z = Resize(c, "", twice)', "f"),
        ("m = GlobalAveragePool(c) d = Conv(m, w1) g = Sigmoid(d) z = Mul(c, g)", "ffC"),
        (
            'm = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c) u = Resize(m, "", twice) '
            "d = Conv(c, w1) z = Add(d, u)",
            "PC",
        ),
    ],
)
def test_images_stay_channels_last_and_elementwise_work_costs_no_launch(middle, between):
    letters, plan = planned(middle)
    assert letters == between
    assert all(isinstance(x.shape[-1], int) for launch in plan.launches for x in launch.writes)


def test_batch_norm_goes_into_the_weights():
    _, plan = planned("n = BatchNormalization(c, a, b, b, a) z = Relu(n)")
    assert not plan.launches[1].loads


def test_a_factor_that_would_spoil_the_weights_stays_in_the_epilogue():
    _, plan = planned("z = BatchNormalization(c, zeros, b, b, a)")
    assert plan.launches[1].loads


@pytest.mark.parametrize(("factor", "size"), [(1e-4, 1e3), (1e4, 1e-3)])
def test_half_weights_are_not_scaled_out_of_their_range(factor, size, tier):
    w, k = np.full((8, 8, 1), 0.01 / size, "f2"), np.full((8, 1), factor, "f2")
    model = parse("g (float16[] x) => (float16[] y) { c = Conv(x, w) y = Mul(c, k) }", w=w, k=k)
    x = np.full((1, 8, 2), size, "f2")
    expected = 8 * float(w.flat[0]) * float(x.flat[0]) * float(k.flat[0])
    assert_close(
        open_session(model, tier).run(None, {"x": x})[0], np.full(x.shape, expected), 5e-3, atol=0
    )


OUT_OF_RANGE = {  # the weights of two input channels, their inputs, the bias, and the factor
    "weights overflow": ((1000, 1000), (1e-3, 1e-3), 0, 200),
    "weights underflow": ((1e-4, 1e-4), (1e4, 1e4), 0, 0.005),
    "one input channel underflows": ((1, 1e-4), (0, 1e4), 0, 0.005),
    "the bias overflows": ((1, 1), (-500, -499), 1000, 100),
}


@pytest.mark.parametrize("function", ["Mul", "Div"])
@pytest.mark.parametrize("kind", OUT_OF_RANGE)
def test_a_moderate_factor_is_not_folded_into_extreme_weights(kind, function, tier):
    w, x, b, k = (np.array(values, "f2") for values in OUT_OF_RANGE[kind])
    k = k if function == "Mul" else 1 / k
    text = f"g (float16[] x) => (float16[] y) {{ c = Conv(x, w, b)  y = {function}(c, k) }}"
    model = parse(text, w=np.tile(w[:, None], (80, 1, 1)), b=np.full(80, b), k=k)
    (y,) = open_session(model, tier).run(None, {"x": x.reshape(1, 2, 1)})
    total = w.astype("f8") @ x + b
    expected = total * float(k) if function == "Mul" else total / float(k)
    assert_close(y, np.full((1, 80, 1), expected), 1e-3, atol=0)


@pytest.mark.parametrize(("scale", "variance", "size"), [(300, 0, 1e-3), (1e-4, 6e4, 6e4)])
def test_the_factor_of_a_half_batch_norm_may_lie_outside_its_type(scale, variance, size, tier):
    values = {"scale": scale, "zero": 0, "variance": variance}
    weights = {name: np.full(80, value, "f2") for name, value in values.items()}
    text = """g (float16[] x) => (float16[] y) {
        y = BatchNormalization(x, scale, zero, zero, variance)
    }"""
    x = np.full((2, 80, 3), size, "f2")
    factor = float(weights["scale"][0]) / np.sqrt(float(weights["variance"][0]) + 1e-5)
    (y,) = open_session(parse(text, **weights), tier).run(None, {"x": x})
    assert_close(y, x.astype("f8") * factor, 1e-3, atol=0)


def test_factors_after_a_gemm_are_not_merged_past_the_range_of_float32(tier):
    steps = " ".join(f"y{n + 1} = Mul(y{n}, k)" for n in range(4))
    text = f"g (float[N,8] x) => (float[] y4) {{ y0 = MatMul(x, w) {steps} }}"
    model, x = parse(text, w=np.eye(8, dtype="f4"), k=np.array(1e11, "f4")), normal((2, 8)) * 1e-30
    assert_close(open_session(model, tier).run(None, {"x": x})[0], x.astype("f8") * 1e44)


def test_a_result_that_is_also_an_output_is_not_changed_by_folding():
    planned("z = BatchNormalization(c, a, b, b, a)", "float[] y, float[] c")
