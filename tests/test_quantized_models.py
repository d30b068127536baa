"""Models that onnxruntime's own quantiser has made, against onnxruntime."""

import numpy as np
import onnx
import pytest

from tests.models import transformer, transformer_feeds
from tests.ops.test_quantization import HEADER, codes, scales, stored_bytes
from tests.support import (
    TIERS,
    assert_close,
    launches,
    normal,
    open_session,
    oracle,
    parse,
    stages,
    trace_count,
)

quantization = pytest.importorskip("onnxruntime.quantization")

NETWORK = """g (float[N,3,H,W] x) => (float[N,10] y, float[N,10] chances) {
    a = Conv<pads=[1,1,1,1]>(x, first, shift)  b = LeakyRelu<alpha=0.1>(a)
    c = Conv<group=16, pads=[1,1,1,1]>(b, each)  d = Sigmoid(c)  e = Mul(c, d)  f = Add(e, b)
    g = Concat<axis=1>(f, b)  h = AveragePool<kernel_shape=[3,3]>(g)
    i = Conv<strides=[2,2]>(h, second)  j = MaxPool<kernel_shape=[2,2]>(i)
    k = GlobalAveragePool(j)  l = Flatten(k)  m = MatMul(l, hidden)
    y = Gemm<transB=1>(m, last, bias)  chances = Softmax(y)
}"""
SHAPES = {
    "first": (16, 3, 3, 3),
    "shift": (16,),
    "each": (16, 1, 3, 3),
    "second": (64, 32, 3, 3),
    "hidden": (64, 128),
    "last": (10, 128),
    "bias": (10,),
}


class Images(quantization.CalibrationDataReader):
    def __init__(self):
        self._feeds = ({"x": normal((2, 3, 12, 12), seed=n)} for n in range(4))

    def get_next(self):
        return next(self._feeds, None)


def network():
    weights = {
        name: normal(shape, seed=n, scale=np.prod(shape[1:]) ** -0.5)
        for n, (name, shape) in enumerate(SHAPES.items())
    }
    return parse(NETWORK, 17, **weights)


def distance(session, model, feeds):
    actual, expected = session.run(None, feeds), oracle(model).run(None, feeds)
    pairs = zip(actual, expected, strict=True)
    return max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs)


def operators(path):
    return {node.op_type for node in onnx.load(path).graph.node}


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_a_quantised_convolutional_network_agrees_and_stays_small(form, tier, tmp_path):
    path, unsigned = tmp_path / "model.onnx", quantization.QuantType.QUInt8
    # Without VNNI, onnxruntime's sums of unsigned times signed bytes saturate.
    if form == "dynamic":
        quantization.quantize_dynamic(network(), path, weight_type=unsigned)
    else:
        settings = {"activation_type": unsigned, "weight_type": unsigned, "per_channel": True}
        settings["reduce_range"] = form == "QOperator"  # Its Conv weights are signed regardless.
        quantization.quantize_static(
            network(), path, Images(), quantization.QuantFormat[form], **settings
        )
    mark = {"QDQ": "DequantizeLinear", "QOperator": "QLinearConv", "dynamic": "ConvInteger"}
    assert mark[form] in operators(path)
    session = open_session(path, tier)
    for shape in [(2, 3, 12, 12), (3, 3, 9, 14)]:
        # A value that lies on the border of two steps may round to either one.
        assert distance(session, path, {"x": normal(shape, seed=9)}) < 5e-3
    assert trace_count(session) == len(stages(session)) == 1
    if tier == "compiled":
        assert stored_bytes(session) < 1.5 * sum(map(np.prod, SHAPES.values()))


@pytest.mark.parametrize("tier", TIERS)
def test_a_dynamically_quantised_transformer_agrees(tier, tmp_path):
    path, unsigned = tmp_path / "model.onnx", quantization.QuantType.QUInt8
    quantization.quantize_dynamic(transformer("bert-fp32-torchscript"), path, weight_type=unsigned)
    session = open_session(path, tier)
    for size in [(1, 5), (2, 9)]:
        assert distance(session, path, transformer_feeds(*size)) < 5e-3
    assert trace_count(session) == 1
    assert tier != "compiled" or "TiledConv" in launches(session)


@pytest.mark.parametrize("tier", ["numpy", "compiled"])
@pytest.mark.parametrize(("bits", "symmetric"), [(4, False), (8, True)])
def test_a_transformer_with_weights_in_blocks_agrees(bits, symmetric, tier):
    blocks = pytest.importorskip("onnxruntime.quantization.matmul_nbits_quantizer")
    kinds = ("MatMul", "Gather") if bits == 4 else ("MatMul",)
    settings = blocks.DefaultWeightOnlyQuantConfig(
        block_size=16, is_symmetric=symmetric, bits=bits, op_types_to_quantize=kinds
    )
    quantizer = blocks.MatMulNBitsQuantizer(transformer("bert-fp32-dynamo"), algo_config=settings)
    quantizer.process()
    model = quantizer.model.model
    assert "MatMulNBits" in {node.op_type for node in model.graph.node}
    session = open_session(model, tier)
    for size in [(1, 3), (2, 9)]:
        assert distance(session, model, transformer_feeds(*size)) < 1e-5


@pytest.mark.parametrize("tier", TIERS)
def test_the_operators_of_onnxruntimes_optimiser_agree(tier):
    text = """g (float[2,M,40] x, uint8[2,M,40] a, bool[40] c, int64[3] i)
            => (float[] dynamic, float[] scaled, uint8[] chosen, float[] rows, float[] plain) {
        dynamic = com.microsoft.DynamicQuantizeMatMul(x, w, each, points, bias)
        scaled = com.microsoft.MatMulIntegerToFloat(a, w, s, each, z, points, bias)
        chosen = com.microsoft.QLinearWhere(c, a, s, z, a, t, z, s, z)
        rows = com.microsoft.GatherBlockQuantized<block_size=16>(w, i, blocks, packed)
        plain = com.microsoft.GatherBlockQuantized<block_size=16>(w, i, blocks)
    }"""
    weights = {"w": codes((40, 32), "u1"), "each": scales(32), "points": codes(32, "u1")}
    weights |= {"s": scales(()), "t": scales((), seed=1), "z": codes((), "u1"), "bias": normal(32)}
    model = parse(HEADER + text, **weights, blocks=scales((40, 4)), packed=codes((40, 2), "u1"))
    feeds = {"x": normal((2, 3, 40)), "a": codes((2, 3, 40), "u1"), "c": normal(40) > 0}
    feeds["i"] = np.array([39, 0, -2])
    results = open_session(model, tier).run(None, feeds), oracle(model).run(None, feeds)
    for pair in zip(*results, strict=True):
        assert_close(*pair)
