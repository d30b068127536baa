"""Quantised LSTMs, attention and embeddings, as onnxruntime's quantiser writes them."""

import numpy as np
import onnx
import pytest

import cuonnx
from tests.ops.microsoft.nodes import agree, node, present
from tests.ops.microsoft.test_fused import drawn
from tests.ops.microsoft.test_layouts import saved
from tests.ops.microsoft.test_transformer_tool import bert_feeds, fused_bert
from tests.support import assert_close, launches, normal, open_session, oracle, parse, trace_count
from tests.test_quantized_models import Images, distance, network, operators

quantization = pytest.importorskip("onnxruntime.quantization")

LSTM = """g (float[S,N,6] x, int32[N] n, float[2,N,8] h) => (float[S,2,N,8] y, float[2,N,8] c) {
    y, "", c = LSTM<hidden_size=8, direction="bidirectional", clip=3.0>(x, w, r, b, n, h, h, p)
}"""


def quantized_lstm(folder, recurrent_scale=0.3, **settings):
    weights = {key: x * 0.3 for key, x in drawn(w=(2, 32, 6), b=(2, 64), p=(2, 24)).items()}
    model = parse(LSTM, 17, r=normal((2, 32, 8), seed=5, scale=recurrent_scale), **weights)
    # Without VNNI, onnxruntime's sums of unsigned times signed bytes saturate at the full range.
    quantization.quantize_dynamic(model, folder / "model.onnx", reduce_range=True, **settings)
    assert operators(folder / "model.onnx") == {"DynamicQuantizeLSTM"}
    return folder / "model.onnx"


def lstm_feeds(steps, batch):
    lengths = np.int32([steps, 2, 1][:batch])
    return {"x": normal((steps, batch, 6)), "n": lengths, "h": normal((2, batch, 8)) * 0.3}


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_quantised_lstm_agrees_to_the_rounding_of_its_state(per_channel, tier, tmp_path):
    path = quantized_lstm(tmp_path, per_channel=per_channel)
    session = open_session(path, tier)
    for size in [(5, 3), (7, 2)]:
        assert distance(session, path, lstm_feeds(*size)) < 1e-2
    assert trace_count(session) == 1


def test_a_quantised_lstm_rounds_its_input_as_onnxruntime_does(tmp_path):
    path = quantized_lstm(tmp_path, recurrent_scale=0)
    assert distance(open_session(path, "numpy"), path, lstm_feeds(5, 1)) < 1e-5


def test_an_optimised_and_quantised_bert_agrees(tier, tmp_path):
    path, unsigned = tmp_path / "model.onnx", quantization.QuantType.QUInt8
    types = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(fused_bert(), path, weight_type=unsigned, extra_options=types)
    assert {"QAttention", "QEmbedLayerNormalization"} <= operators(path)
    session = open_session(path, tier)
    for lengths in [(5,), (9, 3)]:
        assert distance(session, path, bert_feeds(*lengths)) < 5e-3
    assert trace_count(session) == 1
    assert tier != "compiled" or "TiledConv" in launches(session)


@pytest.mark.parametrize("columns", [(), (24,)], ids=str)
def test_quantised_attention_extends_its_past(columns):
    def call(batch, length, past):
        random = np.random.default_rng(length)
        feeds = {"x": random.integers(0, 256, (batch, length, 8), "u1")}
        feeds |= {"w": random.integers(0, 256, (8, 24), "u1"), "bias": normal(24)}
        feeds |= {"xs": np.array(0.01, "f4"), "ws": np.array(random.random(columns) / 99, "f4")}
        feeds |= {"mask": np.full(batch, length + past - 1, "i4"), "xz": np.array(130, "u1")}
        feeds["wz"] = np.array(random.integers(120, 136, columns), "u1")
        return feeds | {"past": normal((2, batch, 2, past, 4))}

    calls = [call(3, 5, 7), call(1, 6, 2)]
    model = node("QAttention", calls[0], "y, present", (3, 5, 7), num_heads=2, unidirectional=1)
    agree(model, calls)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_quantised_network_agrees_when_saved_at_full_optimisation(form, tmp_path):
    path, settings = tmp_path / "model.onnx", {"activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(
        network(), path, Images(), quantization.QuantFormat[form], reduce_range=True, **settings
    )
    model = saved(onnx.load(path), tmp_path)
    assert ("com.microsoft", "QLinearConv") in {(x.domain, x.op_type) for x in model.graph.node}
    assert distance(open_session(model, "numpy"), model, drawn(x=(2, 3, 12, 12))) < 5e-3


@pytest.mark.parametrize("keepdims", [0, 1])
def test_a_quantised_mean_is_its_unfused_graph(keepdims):
    feeds = {"x": np.random.default_rng(0).integers(0, 256, (3, 4, 5), "u1")}
    feeds |= {"s": np.array(0.1, "f4"), "z": np.array(9, "u1"), "t": np.array(0.13, "f4")}
    text = f"""g (uint8[3,4,5] x, float s, uint8 z, float t) => (uint8[] y) {{
        a = DequantizeLinear(x, s, z)  b = ReduceMean<axes=[0,-1], keepdims={keepdims}>(a)
        y = QuantizeLinear(b, t) }}"""
    model = node("QLinearReduceMean", feeds, axes=[0, -1], keepdims=keepdims)
    (y,) = open_session(model, "numpy").run(None, feeds)
    assert_close(y, oracle(parse(text, 17)).run(None, feeds)[0])


def test_a_scale_of_the_wrong_shape_is_named():
    feeds = {"x": normal((2, 1, 3)), "w": np.ones((1, 3, 8), "i1"), "r": np.ones((1, 2, 8), "i1")}
    feeds |= dict.fromkeys("blhcp") | {"ws": normal(8), "wz": np.zeros(1, "i1")}
    model = node("DynamicQuantizeLSTM", feeds, hidden_size=2)
    with pytest.raises(cuonnx.InvalidArgument, match="each direction or column"):
        open_session(model, "numpy").run(None, present(feeds))


@pytest.mark.parametrize("dtype", ["u1", "i1"])
@pytest.mark.parametrize("name", ["QLinearAdd", "QLinearMul"])
def test_a_tie_rounds_after_an_odd_zero_point_is_added(name, dtype, tier):
    codes, zero = np.arange(0, 256, 5).astype(dtype), np.array(3, dtype)
    feeds = {"a": codes[:, None], "sa": np.array(0.5, "f4"), "za": zero}
    feeds |= {"b": codes, "sb": np.array(0.25, "f4"), "zb": zero}
    feeds |= {"sy": np.array(2, "f4"), "zy": np.array(101, dtype)}
    agree(node(name, feeds), [feeds], tier)


@pytest.mark.parametrize(
    ("name", "y_scale", "settings"),
    [
        ("QLinearAveragePool", 2**-5, {"kernel_shape": [2]}),
        ("QLinearSoftmax", 0.013, {"opset": 13}),
    ],
)
def test_a_pool_and_a_softmax_round_as_onnxruntime_does(name, y_scale, settings, tier):
    feeds = {"x": np.random.default_rng(0).integers(0, 256, (2, 5, 6), "u1")}
    feeds |= {"s": np.array(2**-5, "f4"), "z": np.array(4, "u1")}
    feeds |= {"sy": np.array(y_scale, "f4"), "zy": np.array(7, "u1")}
    agree(node(name, feeds, **settings), [feeds], tier)
