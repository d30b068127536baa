"""Quantised operators, against their definitions in NumPy or against onnxruntime."""

import itertools

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import cuonnx
from cuonnx.compiler.target import Target
from cuonnx.ops import gguf
from tests.support import (
    FLOAT_TYPES,
    TIERS,
    assert_close,
    attributes,
    backend_of,
    context_of,
    launches,
    normal,
    open_session,
    oracle,
    parse,
    plans,
    trace_count,
)

HEADER = '<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>'
NAMES = {"i1": "int8", "u1": "uint8"}


def codes(shape, dtype, seed=0):
    limits = ml_dtypes.iinfo(dtype)
    drawn = np.random.default_rng(seed).integers(limits.min, limits.max + 1, shape)
    return np.asarray(drawn).astype(dtype)


def scales(shape, dtype="f4", seed=0):
    return np.asarray(np.random.default_rng(seed).uniform(0.01, 0.03, shape), dtype)


def stored_bytes(session):
    return context_of(session).weights.size


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize(
    ("dtype", "shape", "settings"),
    [
        ("u1", (), "axis=1"),
        ("i2", (7,), "axis=-2"),
        (ml_dtypes.int4, (3, 3, 10), "axis=1, block_size=3"),
        ("i1", (3, 7, 5), "axis=2, block_size=2"),
    ],
)
def test_values_are_quantised_as_a_whole_by_axis_or_in_blocks(dtype, shape, settings, tier):
    nodes = f"q = QuantizeLinear<{settings}>(x, s, z) y = DequantizeLinear<{settings}>(q, s, z)"
    text = f"g (float[3,7,10] x) => (float[] y) {{ {nodes} }}"
    model = parse(text, 21, s=scales(shape), z=codes(shape, dtype))
    feeds = {"x": normal((3, 7, 10))}
    assert_close(*open_session(model, tier).run(None, feeds), *oracle(model).run(None, feeds), 0)


def test_scales_that_fit_no_axis_are_refused():
    model = parse("g (float[2,3] x) => (uint8[] y) { y = QuantizeLinear(x, s) }", s=scales(2))
    with pytest.raises(cuonnx.InvalidArgument, match=r"must be \[3\]"):
        open_session(model, "numpy").run(None, {"x": normal((2, 3))})


@pytest.mark.parametrize("tier", TIERS)
def test_dynamic_quantisation_finds_the_range_of_each_call(tier):
    text = "g (float[M,N] x) => (uint8[] y, float s, uint8 z) { y,s,z = DynamicQuantizeLinear(x) }"
    session = open_session(text, tier)
    for x in (normal((5, 70)), abs(normal((1, 3))), -abs(normal((9, 2))), np.zeros((2, 2), "f4")):
        expected = oracle(parse(text)).run(None, {"x": x})
        for pair in zip(session.run(None, {"x": x}), expected, strict=True):
            assert_close(*pair, 0)
    assert trace_count(session) == 1
    assert tier != "compiled" or len(launches(session)) == 3


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize(("left", "right"), [*itertools.product(NAMES, NAMES)])
def test_int8_matmuls_are_exact_at_any_size(left, right, tier):
    a, b = NAMES[left], NAMES[right]
    inputs = f"{a}[B,M,K] a, {b}[B,K,N] b, {a}[B,M,1] p, {b}[B,1,N] q"
    session = open_session(f"g ({inputs}) => (int32[] y) {{ y = MatMulInteger(a, b, p, q) }}", tier)
    for batch, m, k, n in [(2, 5, 7, 3), (1, 70, 900, 66), (1, 1, 16, 1), (9, 3, 130, 131)]:
        shapes = [(batch, m, k), (batch, k, n), (batch, m, 1), (batch, 1, n)]
        arrays = [*map(codes, shapes, [left, right] * 2, range(4))]
        (y,) = session.run(None, dict(zip("abpq", arrays, strict=True)))
        a, b, p, q = (array.astype("i8") for array in arrays)
        assert_close(y, (a - p) @ (b - q))
    assert trace_count(session) == 1


def test_an_int8_gemm_of_many_tiles_is_exact():
    b = codes((400, 256), "i1")
    text = "g (uint8[M,400] a, int8[400,256] b) => (int32[] y) { y = MatMulInteger(a, b) }"
    session = open_session(text)
    a = codes((backend_of(session).target.sm_count * 64 + 9, 400), "u1")
    assert_close(*session.run(None, {"a": a, "b": b}), a.astype("f8") @ b)
    assert "Int8Gemm" in launches(session)


@pytest.mark.parametrize("tier", TIERS)
def test_accumulators_beyond_the_precision_of_float32_are_exact(tier):
    a = np.full(1001, 255, "u1")
    session = open_session("g (uint8[K] a) => (int32 y) { y = MatMulInteger(a, a) }", tier)
    assert session.run(None, {"a": a})[0] == 1001 * 255 * 255


@pytest.mark.parametrize("architecture", [70, 75, 80])
def test_int8_matmuls_keep_8_bit_weights_on_any_gpu(architecture):
    nodes = "x = MatMulInteger(a, v, p) y = MatMulInteger(a, w, p, q)"
    v, w, q = codes((128, 64), "i1"), codes((128, 32), "i1", 1), codes(32, "i1")
    text = f"g (uint8[B,T,128] a, uint8 p) => (int32[] x, int32[] y) {{ {nodes} }}"
    session = open_session(parse(text, v=v, w=w, q=q), double=True)
    backend_of(session).target = Target.of(architecture, 16, tf32=False)
    a = codes((2, 3, 128), "u1")
    x, y = session.run(None, {"a": a, "p": np.array(9, "u1")})
    assert_close(x, (a.astype("i8") - 9) @ v)
    assert_close(y, (a.astype("i8") - 9) @ (w.astype("i8") - q))
    assert launches(session).count("TiledConv") == 2
    assert stored_bytes(session) < 1.2 * (v.size + w.size)


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((5, 6, 3, 3), {"pads": [1, 0, 2, 1], "strides": [2, 1]}),
        ((4, 3, 2, 3), {"group": 2, "dilations": [2, 1], "pads": [1, 1, 1, 1]}),
        ((12, 1, 3, 3), {"group": 6, "auto_pad": "SAME_UPPER"}),
        ((8, 6, 1, 1), {"group": 1}),
    ],
)
def test_integer_convolutions_are_exact(shape, settings, tier):
    w, q = codes(shape, "i1"), codes(shape[0], "i1", 1)
    node = f"{attributes(settings)}(x, w"
    text = f"g (uint8[N,6,H,W] x) => (int32[] y) {{ y = ConvInteger{node}, p, q) }}"
    session = open_session(parse(text, w=w, p=np.array(77, "u1"), q=q), tier)
    text = f"g (float[N,6,H,W] x) => (float[] y) {{ y = Conv{node}) }}"
    in_floats = oracle(parse(text, w=w.astype("f4") - q.reshape(-1, 1, 1, 1)))
    for size in [(2, 6, 7, 9), (1, 6, 12, 5)]:
        x = codes(size, "u1")
        (expected,) = in_floats.run(None, {"x": x.astype("f4") - 77})
        assert_close(*session.run(None, {"x": x}), expected)
    assert trace_count(session) == 1


def test_images_stay_channels_last_between_integer_convolutions():
    nodes = """a = ConvInteger<pads=[1,1,1,1]>(x, w) b = Cast<to=1>(a) c = Relu(b)
        d, s, z = DynamicQuantizeLinear(c) y = ConvInteger(d, w, z)"""
    text = f"g (uint8[1,16,5,7] x) => (int32[] y) {{ {nodes} }}"
    model, feeds = parse(text, w=codes((16, 16, 3, 3), "u1")), {"x": codes((1, 16, 5, 7), "u1")}
    session = open_session(model)
    assert_close(*session.run(None, feeds), *oracle(model).run(None, feeds))
    stored = {x.shape for launch in plans(session)[0].launches for x in launch.writes}
    assert any(shape[:2] == (1, 5) for shape in stored)
    assert not any(shape[:3] == (1, 16, 5) for shape in stored)


def matmul_nbits_model(bits, block, inner, width, kind="float", zeros=None):
    """Returns a model of one MatMulNBits with a bias, and its weights and bias as floats."""
    dtype, blocks, each = FLOAT_TYPES[kind][0], -(-inner // block), 8 // bits

    def fields(x):
        return (x[..., None] >> np.arange(each) * bits & 2**bits - 1).reshape(width, -1)

    b, s = codes((width, blocks, block // each), "u1"), scales((width, blocks), dtype)
    weights, points = {"b": b, "s": s.ravel(), "bias": normal(width, dtype)}, 2 ** (bits - 1)
    if zeros == "packed":
        weights["z"] = codes((width, -(-blocks // each)), "u1", 1)
        points = fields(weights["z"])[:, :blocks].repeat(block, 1)
    elif zeros:
        weights["z"] = normal(s.shape, dtype) + dtype.type(points)
        points = weights["z"].astype("f8").repeat(block, 1)
    settings = attributes({"K": inner, "N": width, "bits": bits, "block_size": block})
    z = "z" if zeros else '""'
    node = f'y = com.microsoft.MatMulNBits{settings}(a, b, s, {z}, "", bias)'
    model = parse(f"{HEADER} g ({kind}[B,T,{inner}] a) => ({kind}[] y) {{ {node} }}", **weights)
    dense = (fields(b) - points) * s.astype("f8").repeat(block, 1)
    return model, dense[:, :inner].T, weights["bias"].astype("f8")


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize(
    "settings",
    [
        (4, 32, 1120, 7, "float", "packed"),
        (4, 16, 56, 515, "float16", None),
        (8, 128, 200, 33, "float", "floats"),
        (8, 32, 64, 40, "float", "packed"),
        (2, 64, 192, 30, "float", "packed"),
    ],
)
def test_matmul_nbits_is_right_as_a_gemv_and_as_a_gemm(settings, tier):
    model, dense, bias = matmul_nbits_model(*settings)
    session, (dtype, tolerance) = open_session(model, tier), FLOAT_TYPES[settings[4]]
    for rows in [(1, 1), (2, 3), (3, 11), (1, 20)]:
        a = normal((*rows, len(dense)), dtype)
        expected = a.astype("f8") @ dense + bias
        atol = tolerance * np.abs(expected).max()
        assert_close(*session.run(None, {"a": a}), expected, tolerance, atol=atol)
    assert trace_count(session) == 2


def test_weights_in_blocks_are_kept_packed_and_once():
    session = open_session(matmul_nbits_model(4, 32, 512, 256, "float16", "packed")[0])
    session.run(None, {"a": normal((1, 1, 512), "f2")})
    assert launches(session) == ["WeightOnlyGemm"]
    session.run(None, {"a": normal((1, 30, 512), "f2")})
    blocks = 512 * 256 // 32
    assert stored_bytes(session) <= blocks * (16 + 2 + 0.5) + 1024


@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.int4])
@pytest.mark.parametrize(
    ("shape", "node", "feed"),
    [
        ((128, 99), "MatMul(x, w)", normal((3, 128))),
        ((99, 127), "Gemm<transB=1>(x, w)", normal((3, 127))),
        ((99, 128), "Gather(w, x)", np.array([[5, 98]])),
        ((32, 64, 3, 3), "Conv(x, w)", normal((1, 64, 4, 4))),
    ],
)
def test_dequantised_weights_are_kept_packed(shape, node, feed, dtype):
    kind = "float" if feed.dtype == "f4" else "int64"
    nodes = f"w = DequantizeLinear<axis=1, block_size=64>(q, s, z) y = {node}"
    blocks = (shape[0], -(-shape[1] // 64), *shape[2:])
    weights = {"q": codes(shape, dtype), "s": scales(blocks), "z": codes(blocks, dtype, 1)}
    model = parse(f"g ({kind}{list(feed.shape)} x) => (float[] y) {{ {nodes} }}", 21, **weights)
    session, feeds = open_session(model), {"x": feed}
    assert_close(*session.run(None, feeds), *oracle(model).run(None, feeds), atol=2e-4)
    packed = weights["q"].size * ml_dtypes.iinfo(dtype).bits / 8
    assert stored_bytes(session) <= packed + 2 * weights["s"].nbytes + 1024


def test_layers_reuse_the_memory_that_holds_their_dequantised_weights():
    layers = (f"w{n} = Cast<to=1>(q{n}) x{n + 1} = MatMul(x{n}, w{n})" for n in range(6))
    weights = {f"q{n}": normal((64, 64), ml_dtypes.float8_e4m3fn, n, 1 / 8) for n in range(6)}
    model = parse(f"g (float[2,64] x0) => (float[] x6) {{ {' '.join(layers)} }}", 21, **weights)
    session, x = open_session(model), normal((2, 64))
    expected = np.linalg.multi_dot([x, *(q.astype("f8") for q in weights.values())])
    assert_close(*session.run(None, {"x0": x}), expected)
    assert stored_bytes(session) <= 6 * 64 * 64 + 1024
    assert sum(any(x.size == 64 * 64 for x in slot) for slot in plans(session)[0].slots) <= 2


@pytest.mark.skipif(not onnx.defs.has("DequantizePacked"), reason="needs onnx 1.24")
@pytest.mark.parametrize("tier", ["numpy", "compiled"])
def test_every_gguf_format_decodes_random_bytes_as_the_standard_does(tier):
    feeds, nodes = {}, []
    for n, (name, (elements, size, _)) in enumerate(gguf._FORMATS.items()):
        feeds[f"x{n}"] = codes(120 * size, "u1", n)
        nodes.append(f'y{n} = DequantizePacked<format="{name}", shape=[60, {2 * elements}]>(x{n})')
    inputs = ", ".join(f"uint8[{x.size}] {name}" for name, x in feeds.items())
    outputs = ", ".join(f"float[] y{n}" for n in range(len(nodes)))
    model = parse(f"g ({inputs}) => ({outputs}) {{ {' '.join(nodes)} }}", 29)
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(model).run(None, feeds)
        results = open_session(model, tier).run(None, feeds)
        for name, *pair in zip(gguf._FORMATS, results, expected, strict=True):
            assert_close(*pair, 0, message=name)
