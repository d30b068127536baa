"""The provider options `precision` and `keep_fp32`."""

import pickle

import numpy as np
import pytest

import cuonnx
from cuonnx.api.ort.providers import CPU, CUDA
from tests.models import transformer, transformer_feeds
from tests.support import assert_close, launches, normal, open_session, oracle, parse, plans

W, X = normal((16, 16), seed=1, scale=0.25), normal((5, 16))
TWO_MATMULS = parse(
    """g (float[N,16] x) => (float[N,16] y) {
        [first] a = MatMul(x, w)
        [second] y = MatMul(a, w)
    }""",
    w=W,
)


def error(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(("precision", "typical"), [("fp16", 4e-4), ("bf16", 3e-3), ("fp32", 1e-7)])
def test_matmuls_round_as_the_type_does(tier, precision, typical):
    (y,) = open_session(TWO_MATMULS, tier, precision=precision).run(None, {"x": X})
    exact = (X.astype("f8") @ W @ W).astype("f")
    assert typical / 4 < error(y, exact) < typical * 4


@pytest.mark.parametrize("model", ["bert", "gpt2"])
@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
def test_a_transformer_gets_the_launches_of_its_fp16_export(model, exporter):
    single, feeds = transformer(f"{model}-fp32-{exporter}"), transformer_feeds(2, 9)
    session, export = open_session(single, precision="fp16"), transformer(f"{model}-fp16-dynamo")
    assert error(session.run(None, feeds)[0], oracle(single).run(None, feeds)[0]) < 3e-3
    (export := open_session(export)).run(None, feeds)
    assert launches(session) == launches(export)
    (plan,) = plans(session)
    singles = [x for step in plan.launches for x in step.writes if plan.storage[x] == "f4"]
    assert len(singles) <= 2  # the output, and GPT-2's embeddings


def test_a_convolutional_network_keeps_its_patterns():
    weights = {"w": normal((8, 3, 3, 3), scale=0.2), "each": normal((8, 1, 3, 3), scale=0.3)}
    model = parse(
        """g (float[N,3,H,W] x) => (float[] y) {
            a = Conv<pads=[1,1,1,1]>(x, w) b = BatchNormalization(a, k, k, k, k) c = Relu(b)
            d = Conv<group=8, pads=[1,1,1,1]>(c, each) e = Add(c, d)
            f = MaxPool<kernel_shape=[2,2]>(e) y = GlobalAveragePool(f) }""",
        k=abs(normal(8)),
        **weights,
    )
    feeds = {"x": normal((2, 3, 9, 7))}
    single, half = (open_session(model, tf32=True, precision=p) for p in ("fp32", "fp16"))
    assert error(half.run(None, feeds)[0], single.run(None, feeds)[0]) < 2e-3
    assert launches(half) == launches(single)
    (plan,) = plans(half)
    assert [plan.storage[step.root].name for step in plan.launches if step.anchor] == [
        "float16"
    ] * 3


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("fed", [False, True])
def test_a_row_under_a_mask_of_the_lowest_float_gives_no_nan(tier, precision, fed):
    mask = np.float32([[0], [np.finfo("f").min], [0], [0], [0]])
    model = parse(
        f"""g (float[5,16] x{", float[5,1] mask" * fed}) => (float[] y, float[] z) {{
            a = MatMul(x, w) s = Add(a, mask) y = Softmax(s) z = Softmax<axis=0>(s) }}""",
        **{"w": W} | ({} if fed else {"mask": mask}),
    )
    feeds = {"x": X} | ({"mask": mask} if fed else {})
    results = open_session(model, tier, precision=precision).run(None, feeds)
    for pair in zip(results, oracle(model).run(None, feeds), strict=True):
        assert error(*pair) < 1e-2


def test_sums_and_squares_may_pass_the_range(tier):
    model = parse(
        """g (float[N,16] x) => (float[] total, float[] y) {
            a = MatMul(x, w) square = Mul(a, a) total = ReduceSum(square)
            root = Sqrt(total) y = Div(a, root) }""",
        w=W,
    )
    total, y = open_session(model, tier, precision="fp16").run(None, {"x": X * 1000})
    a = X * 1000 @ W
    assert total.item() == pytest.approx((a * a).sum(), rel=2e-3)
    assert error(y, a / np.linalg.norm(a)) < 2e-3


def test_work_that_follows_no_matmul_is_exact(tier):
    model = parse(
        """g (float[N,16] x) => (float[] y, float[] z, float[] cache) {
            y = MatMul(x, w) z = Add(x, x) cache = Concat<axis=0>(x, y) }""",
        w=W,
    )
    _, z, cache = open_session(model, tier, precision="fp16").run(None, {"x": X})
    assert_close(z, X + X, 0)
    assert_close(cache[:5], X, 0)


def test_a_matmul_whose_weights_are_out_of_range_stays_float32(tier):
    model = parse("g (float[N,16] x) => (float[] y) { y = MatMul(x, w) }", w=W * 1e6)
    (y,) = open_session(model, tier, precision="fp16").run(None, {"x": X})
    assert error(y, X @ (W * 1e6)) < 1e-6


def test_exempt_nodes_are_exact_and_do_not_overflow(tier):
    def run(exempt):
        session = open_session(TWO_MATMULS, tier, precision="fp16", keep_fp32=exempt)
        return session.run(None, {"x": X * 1e5})[0]

    assert not np.isfinite(run(["second"])).all()
    assert error(run(["first", "second"]), X * 1e5 @ W @ W) < 1e-6


def test_exempting_a_node_exempts_its_body(tier):
    model = parse(
        """g (float[5,16] x, int64 n) => (float[] y) { [loop] y = Loop(n, "", x) <body =
            b (int64 i, bool c, float[5,16] h) => (bool d, float[5,16] g) {
                d = Identity(c) [inner] g = MatMul(h, w) }> }""",
        w=W,
    )
    for exempt, is_exact in ((["loop"], True), (["inner"], True), ([], False)):
        session = open_session(model, tier, precision="fp16", keep_fp32=exempt)
        assert (error(session.run(None, {"x": X, "n": 2})[0], X @ W @ W) < 1e-6) == is_exact


def test_the_options_survive_a_pickle_and_a_round_trip(gpu):
    session = open_session(TWO_MATMULS, precision="bf16", keep_fp32=("first",))
    expected, options = session.run(None, {"x": X}), session.get_provider_options()[CUDA]
    assert (options["precision"], options["keep_fp32"]) == ("bf16", '["first"]')
    np.testing.assert_equal(pickle.loads(pickle.dumps(session)).run(None, {"x": X}), expected)
    session.set_providers([(CUDA, options)])
    np.testing.assert_equal(session.run(None, {"x": X}), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "half"}, "'fp32', 'fp16', 'bf16', 'fp8'"),
        ({"keep_fp32": "first"}, "must be a list"),
        ({"keep_fp32": [1]}, "must be a list"),
        ({"keep_fp32": ["frist"]}, "did you mean 'first'"),
    ],
)
def test_bad_options_are_errors(options, message):
    with pytest.raises(cuonnx.InvalidArgument, match=message):
        cuonnx.InferenceSession(TWO_MATMULS.SerializeToString(), providers=[(CPU, options)])
