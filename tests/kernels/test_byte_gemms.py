"""Convolutions and GEMMs of 8-bit integers and of float8, in each mainloop and loader."""

import numpy as np
import pytest

from cuonnx.ir.dtypes import FLOAT8
from cuonnx.kernels.conv import implicit_gemm, tiling
from cuonnx.kernels.conv.implicit_gemm import ImplicitGemm
from cuonnx.kernels.conv.tiling import Config, Tile
from tests.kernels.test_convolution import force, target
from tests.ops.test_quantization import NAMES, codes
from tests.support import (
    assert_close,
    each_candidate,
    latest_codes,
    latest_kernels,
    normal,
    open_session,
    parse,
    pretend_sm_count,
    target_of,
)


def check_integers(node, weights, shape, kinds=("u1", "i1"), zero=77):
    """Compares a ConvInteger with a Conv of doubles, and gives the source of its kernel."""
    x, w = codes(shape, kinds[0]), codes(weights, kinds[1], 1)
    text = f"g ({NAMES[kinds[0]]}[] x) => (int32[] y) {{ y = ConvInteger<{node}>(x, w, p) }}"
    session = open_session(parse(text, w=w, p=np.array(zero, kinds[0])))
    wide = parse(f"g (double[] x) => (double[] y) {{ y = Conv<{node}>(x, w) }}", w=w.astype("f8"))
    (expected,) = open_session(wide, "numpy").run(None, {"x": x.astype("f8") - zero})
    assert_close(session.run(None, {"x": x})[0], expected)
    (code,) = (code for code in latest_codes(session) if code.name.startswith("conv"))
    return code.text


@pytest.mark.parametrize(
    ("mainloop", "kinds", "tile", "split_k"),
    [
        ("WgmmaMainloop", ("u1", "i1"), Tile(128, 128), 1),
        ("WgmmaMainloop", ("i1", "i1"), Tile(64, 48), 3),
        ("WgmmaMainloop", ("u1", "u1"), Tile(192, 64), 2),
        ("WgmmaMainloop", ("i1", "u1"), Tile(64, 112), 1),
        ("MmaMainloop", ("u1", "i1"), Tile(128, 64), 2),
        ("MmaMainloop", ("i1", "u1"), Tile(64, 48), 1),
        ("SimtMainloop", ("u1", "i1"), Tile(64, 64), 1),
    ],
)
def test_integers_are_exact_in_every_mainloop(mainloop, kinds, tile, split_k, monkeypatch):
    if mainloop == "WgmmaMainloop" and target().mma != "wgmma":
        pytest.skip("needs wgmma")
    monkeypatch.setattr(implicit_gemm, "mainloop", lambda *_: mainloop)
    force(monkeypatch, ImplicitGemm, Config(tile, split_k))
    node = "pads=[1,0,2,1], strides=[1,2]"
    assert f" {mainloop}<" in check_integers(node, (136, 72, 3, 3), (2, 72, 9, 11), kinds)


@pytest.mark.parametrize(("channels", "zero"), [(96, 0), (256, 200)])
def test_a_patch_is_padded_with_the_zero_point(channels, zero, monkeypatch):
    if target().mma != "wgmma":
        pytest.skip("needs wgmma")
    tile = Tile(128, 32, (9, 13))
    force(monkeypatch, ImplicitGemm, Config(tile, 1))
    monkeypatch.setattr(tiling.Tiling, "_patches", lambda *_: [tile])
    sizes = (24, channels, 3, 3), (1, channels, 9, 14)
    assert "PatchLoader" in check_integers("pads=[1,0,2,1]", *sizes, zero=zero)


@pytest.mark.parametrize(
    ("node", "weights", "shape", "kernel"),
    [
        ("pads=[3,3,3,3], strides=[2,2]", (16, 3, 7, 7), (2, 3, 17, 14), "implicit_gemm"),
        ("pads=[1,1,1,1,1,1]", (5, 12, 2, 3, 2), (1, 12, 4, 3, 5), "implicit_gemm"),
        ("group=2, pads=[2,2]", (8, 24, 5), (3, 48, 9), "implicit_gemm"),
        ("group=24, pads=[1,1,1,1]", (24, 1, 3, 3), (2, 24, 6, 17), "depthwise"),
        ("group=5, pads=[1,1,1,1]", (10, 2, 3, 3), (1, 10, 4, 5), "depthwise"),
    ],
)
def test_few_channels_and_small_groups(node, weights, shape, kernel):
    assert f"conv_{kernel}(" in check_integers(node, weights, shape)


def on_four_sms(model):
    return pretend_sm_count(open_session(model, tf32=True), 4)


@pytest.mark.parametrize(("kinds", "to"), [(("u1", "i1"), 6), (("i1", "u1"), 3), (("i1", "i1"), 1)])
def test_every_candidate_for_a_large_matrix_of_integers(kinds, to, monkeypatch):
    a, w = codes((301, 528), kinds[0]), codes((528, 224), kinds[1], 1)
    nodes = f"m = MatMulInteger(a, w, p) y = Cast<to={to}>(m)"
    text = f"g ({NAMES[kinds[0]]}[M,528] a) => (y) {{ {nodes} }}"
    session, ran = on_four_sms(parse(text, w=w, p=np.array(9, kinds[0]))), set()
    expected = ((a.astype("i8") - 9) @ w).astype({6: "i4", 3: "i1", 1: "f4"}[to])
    assert_close(session.run(None, {"a": a})[0], expected, 0)
    has_wgmma = target_of(session).mma == "wgmma"
    assert latest_kernels(session) == ["gemm_pingpong_sm90" if has_wgmma else "conv_implicit_gemm"]
    for _ in each_candidate(session, {"a": a}, monkeypatch):
        assert_close(session.run(None, {"a": a})[0], expected, 0)
        ran.update(latest_codes(session))
    assert len(ran) > 1


def float8_model(node, weights, axis):
    text = f"""g (float[] x) => (float[] y) {{
        q = QuantizeLinear(x, s, z)  a = DequantizeLinear(q, s, z)
        b = DequantizeLinear<axis={axis}>(w, each, zeros)  y = {node}(a, b) }}"""
    count = weights[axis]
    arrays = {"w": normal(weights, FLOAT8, 1, 30), "zeros": np.zeros(count, FLOAT8)}
    arrays["each"] = np.linspace(1e-3, 2e-3, count, dtype="f4")
    return parse(text, 21, s=np.float32(0.01), z=np.zeros((), FLOAT8), **arrays)


@pytest.mark.parametrize(
    ("node", "weights", "axis", "shape"),
    [
        ("MatMul", (528, 224), 1, (301, 528)),
        ("Gemm<transB=1>", (70, 40), 0, (3, 40)),
        ("Conv<pads=[1,1,1,1]>", (72, 32, 3, 3), 0, (2, 32, 9, 14)),
        ("Conv<pads=[1,1,1,1]>", (16, 3, 5, 5), 0, (1, 3, 9, 8)),
    ],
)
def test_float8_in_every_candidate(node, weights, axis, shape, monkeypatch):
    model, feeds = float8_model(node, weights, axis), {"x": normal(shape)}
    feeds["x"].flat[-7] = np.nan
    session, (expected,) = on_four_sms(model), open_session(model, "numpy").run(None, feeds)
    for _ in each_candidate(session, feeds, monkeypatch):
        assert_close(session.run(None, feeds)[0], expected, atol=2e-3 * np.nanmax(expected))
        has_float8 = any("<Float8" in code.text for code in latest_codes(session))
        assert has_float8 == target_of(session).has_fp8
