"""The weight-only GEMM, for each form of weights, each config and each way of fusing it."""

import ml_dtypes
import numpy as np
import pytest

from tests.ops.test_quantization import HEADER, codes, matmul_nbits_model, scales, stored_bytes
from tests.support import (
    FLOAT_TYPES,
    assert_close,
    each_candidate,
    latest_codes,
    latest_kernels,
    launches,
    normal,
    open_session,
    parse,
    plans,
    target_of,
    trace_count,
)

KERNEL, FOR_MORE_ROWS = "gemm_weight_only", "gemm_dequantizing"


def assert_near(actual, expected, kind):
    tolerance = FLOAT_TYPES[kind][1]
    assert_close(actual, expected, tolerance, atol=tolerance * np.abs(expected).max())


def assert_like_numpy(model, session, feeds, kind="float16"):
    expected = open_session(model, "numpy").run(None, feeds)
    for actual, wanted in zip(session.run(None, feeds), expected, strict=True):
        assert_near(actual, wanted.astype("f8"), kind)


def has_mma(session, kind="float16"):
    return target_of(session).allows_mma_in_half(FLOAT_TYPES[kind][0])


@pytest.mark.parametrize("kind", ["float16", "bfloat16", "float"])
@pytest.mark.parametrize(
    ("bits", "block", "zeros"),
    [
        (4, 32, None),
        (4, 16, "packed"),
        (4, 64, "floats"),
        (8, 16, "packed"),
        (8, 32, None),
        (2, 16, "packed"),
        (2, 64, None),
    ],
)
@pytest.mark.parametrize("rows", [2, 8, 64])
def test_every_weight_is_dequantised_exactly(bits, block, zeros, kind, rows):
    model, dense, _ = matmul_nbits_model(bits, block, 64, 19, kind, zeros)
    (node,) = model.graph.node
    del node.input[5]
    session, dtype = open_session(model), FLOAT_TYPES[kind][0]
    if rows > 8 and not has_mma(session, kind):
        pytest.skip("needs tensor cores")
    picks = np.eye(64, dtype=dtype).reshape(-1, 1, rows, 64)
    found = np.concatenate([session.run(None, {"a": a})[0][0] for a in picks])
    assert latest_kernels(session) == [KERNEL if rows <= 8 else FOR_MORE_ROWS]
    assert_close(found, dense.astype(dtype), 1e-6 if kind == "float" else 0)


@pytest.mark.parametrize(
    ("rows", "bits", "inner", "width", "kind"),
    [
        (1, 4, 4384, 21, "float16"),
        (7, 8, 1120, 70, "bfloat16"),
        (13, 4, 2080, 70, "float16"),
        (2, 2, 2112, 40, "bfloat16"),
        (30, 4, 1056, 33, "float16"),
        (3, 4, 2080, 70, "float"),
    ],
)
def test_every_config_is_right_at_ragged_sizes(rows, bits, inner, width, kind, monkeypatch):
    model, dense, bias = matmul_nbits_model(bits, 32, inner, width, kind, "packed")
    session, a = open_session(model), normal((1, rows, inner), FLOAT_TYPES[kind][0])
    if rows > 8 and not has_mma(session):
        pytest.skip("needs tensor cores")
    sources = set()
    for _ in each_candidate(session, {"a": a}, monkeypatch):
        assert_near(*session.run(None, {"a": a}), a.astype("f8") @ dense + bias, kind)
        sources.update(code.text for code in latest_codes(session) if code.name == KERNEL)
    assert len(sources) >= 4


@pytest.mark.parametrize(
    ("rows", "bits", "inner", "width", "kind"),
    [(35, 4, 2080, 21, "float16"), (130, 8, 1120, 150, "bfloat16"), (256, 2, 576, 48, "float16")],
)
def test_more_rows_are_right_with_every_split_of_k(rows, bits, inner, width, kind, monkeypatch):
    model, dense, bias = matmul_nbits_model(bits, 32, inner, width, kind, "packed")
    session, a = open_session(model), normal((1, rows, inner), FLOAT_TYPES[kind][0])
    if not has_mma(session, kind):
        pytest.skip("needs tensor cores")
    for _ in each_candidate(session, {"a": a}, monkeypatch):
        assert_near(*session.run(None, {"a": a}), a.astype("f8") @ dense + bias, kind)
        assert latest_kernels(session) == [FOR_MORE_ROWS]
    assert all(y.size != dense.size for slot in plans(session)[0].slots for y in slot)


def test_any_number_of_rows_takes_three_traces_and_one_copy_of_the_weights():
    model, dense, bias = matmul_nbits_model(4, 32, 256, 64, "float16")
    session = open_session(model)
    for rows in (1, 8, 9, 16, 17, 33, 64, 65, 256, 257, 2):
        a = normal((1, rows, 256), "f2")
        assert_near(*session.run(None, {"a": a}), a.astype("f8") @ dense + bias, "float16")
    assert trace_count(session) == 3
    assert stored_bytes(session) <= dense.size * (1 / 2 + 2 / 32) + 1024


def test_rows_of_codes_that_are_not_whole_vectors_are_dequantised_first():
    model, dense, bias = matmul_nbits_model(4, 16, 40, 9, "float16")
    session, a = open_session(model), normal((1, 2, 40), "f2")
    assert_near(*session.run(None, {"a": a}), a.astype("f8") @ dense + bias, "float16")
    assert KERNEL not in latest_kernels(session)


@pytest.mark.parametrize("rows", [2, 3, 40])
def test_an_infinity_stays_in_its_row(rows):
    model, dense, bias = matmul_nbits_model(4, 32, 160, 16, "float16")
    a = normal((1, rows, 160), "f2")
    a[0, 1, -1] = np.inf
    (y,) = open_session(model).run(None, {"a": a})
    assert_near(y[:, ::2], a[:, ::2].astype("f8") @ dense + bias, "float16")
    assert not np.isfinite(y[0, 1]).any()


def projections(nodes, outputs="y", inner=128, **widths):
    """A model in which each of `widths` names a MatMulNBits of `x`, and `nodes` follow."""
    weights, text = {}, []
    for seed, (name, n) in enumerate(widths.items()):
        weights[f"{name}_w"] = codes((n, inner // 32, 16), "u1", seed)
        weights[f"{name}_s"] = scales(n * inner // 32, "f2", seed)
        sizes = f"K={inner}, N={n}, block_size=32"
        text.append(f"{name} = com.microsoft.MatMulNBits<{sizes}>(x, {name}_w, {name}_s)")
    declared = ", ".join(f"float16[] {name}" for name in outputs.split())
    graph = f"g (float16[B,T,{inner}] x) => ({declared}) {{ {' '.join(text)} {nodes} }}"
    return parse(f"{HEADER} {graph}", **weights)


SWIGLU = "s = Sigmoid(gate) g = Mul(gate, s) y = Mul(g, up)"
HALVES = "gate, up = Split<axis=-1, num_outputs=2>(both) "


@pytest.mark.parametrize("rows", [(1, 1), (2, 3), (2, 9), (3, 50)])
@pytest.mark.parametrize(
    ("nodes", "widths", "count"),
    [
        (SWIGLU, {"gate": 48, "up": 48}, 1),
        (HALVES + SWIGLU, {"both": 160}, 1),
        (HALVES + "y = Neg(up)", {"both": 32}, 1),
        ("r = Relu(down) y = Add(r, x)", {"down": 128}, 1),
        (HALVES + SWIGLU, {"both": 40}, 2),  # A half is not whole tiles.
        (SWIGLU, {"gate": 24, "up": 24}, 2),
    ],
)
def test_what_follows_is_its_epilogue(nodes, widths, count, rows):
    session = open_session(model := projections(nodes, **widths))
    assert_like_numpy(model, session, {"x": normal((*rows, 128), "f2")})
    assert len(launches(session)) == count or not has_mma(session)


def test_every_config_pairs_the_gate_with_its_own_column(monkeypatch):
    model = projections(SWIGLU, inner=1024, gate=48, up=48)
    session, feeds = open_session(model), {"x": normal((1, 2, 1024), "f2", scale=0.3)}
    for _ in each_candidate(session, feeds, monkeypatch):
        assert_like_numpy(model, session, feeds)


def test_siblings_share_a_launch_and_are_not_stored_again():
    model = projections("", "q k v", q=64, k=32, v=48)
    session = open_session(model)
    assert_like_numpy(model, session, {"x": normal((1, 2, 128), "f2")})
    assert latest_kernels(session).count(KERNEL) == 1
    before = stored_bytes(session)
    assert_like_numpy(model, session, {"x": normal((1, 300, 128), "f2")})
    assert stored_bytes(session) <= before + 256


@pytest.mark.parametrize("kind", ["float16", "float"])
@pytest.mark.parametrize("node", ["MatMul(x, w)", "Gemm<transB=1>(x, w)"])
@pytest.mark.parametrize(
    ("dtype", "form", "has_zeros"),
    [
        (ml_dtypes.int4, "blocks", False),
        (ml_dtypes.int4, "blocks", True),
        (ml_dtypes.uint4, "blocks", False),
        (ml_dtypes.uint4, "columns", True),
        (np.int8, "columns", False),
        (np.int8, "whole", True),
        (np.uint8, "blocks", True),
    ],
)
def test_dequantize_linear_takes_the_same_kernel(dtype, form, has_zeros, node, kind):
    k, n, floats = 96, 40, FLOAT_TYPES[kind][0]
    along = int("transB" in node)  # the axis of K
    shape, blocks = (((length, n), (n, length))[along] for length in (k, k // 32))
    attributes, shared = {
        "blocks": (f"<axis={along}, block_size=32>", blocks),
        "columns": (f"<axis={1 - along}>", (n,)),
        "whole": ("", ()),
    }[form]
    weights = {"q": codes(shape, dtype), "s": scales(shared, floats), "z": codes(shared, dtype, 1)}
    nodes = f"w = DequantizeLinear{attributes}(q, s{', z' * has_zeros}) y = {node}"
    model = parse(f"g ({kind}[M,{k}] x) => ({kind}[] y) {{ {nodes} }}", 21, **weights)
    session = open_session(model)

    def spread(x):
        x = x.astype("f8")
        return x.repeat(32, along) if form == "blocks" else np.expand_dims(x, along * x.ndim)

    dense = (weights["q"].astype("f8") - spread(weights["z"]) * has_zeros) * spread(weights["s"])
    for rows in (2, 70, 260):
        x = normal((rows, k), floats)
        expected = x.astype("f8") @ (dense.T if along else dense)
        assert_near(*session.run(None, {"x": x}), expected, kind)
        if rows == 2:
            assert latest_kernels(session) == [KERNEL]
            assert all(y.size != k * n for slot in plans(session)[0].slots for y in slot)
    assert stored_bytes(session) < 2 * k * n * ml_dtypes.iinfo(dtype).bits / 8


def test_scales_that_vary_along_k_are_applied_before_the_gemm():
    weights = {"q": codes((64, 40), "i1"), "s": scales(64)}
    text = (
        "g (float[M,64] x) => (float[] y) { w = DequantizeLinear<axis=0>(q, s) y = MatMul(x, w) }"
    )
    session, x = open_session(parse(text, 21, **weights)), normal((2, 64))
    expected = x @ (weights["q"] * weights["s"][:, None].astype("f8"))
    assert_near(*session.run(None, {"x": x}), expected, "float")
    assert KERNEL not in latest_kernels(session)


@pytest.mark.parametrize(("kind", "rows"), [("float16", 1), ("bfloat16", 11), ("float16", 30)])
def test_it_is_a_candidate_for_weights_of_16_bits(kind, rows, monkeypatch):
    dtype = FLOAT_TYPES[kind][0]
    w, b, x = normal((552, 24), dtype, scale=0.05), normal(24, dtype), normal((rows, 552), dtype)
    nodes = "m = Gemm<alpha=0.5>(x, w, b) y = Tanh(m)"
    session = open_session(parse(f"g ({kind}[M,552] x) => ({kind}[] y) {{ {nodes} }}", w=w, b=b))
    expected, found = np.tanh(x.astype("f8") @ w.astype("f8") / 2 + b.astype("f8")), []
    for _ in each_candidate(session, {"x": x}, monkeypatch):
        assert_near(*session.run(None, {"x": x}), expected, kind)
        found.append(latest_kernels(session))
    assert ([KERNEL] in found) == has_mma(session, kind)
