"""Every config of the convolution kernels, with ragged edges, against the NumPy tier."""

import numpy as np
import pytest

from cuonnx.compiler.analysis import index_width
from cuonnx.kernels.conv import implicit_gemm, tiling
from cuonnx.kernels.conv.depthwise import DepthwiseKernel
from cuonnx.kernels.conv.implicit_gemm import ImplicitGemm
from cuonnx.kernels.conv.tiling import Config, Tile
from tests.support import (
    FLOAT_TYPES,
    assert_close,
    latest_codes,
    latest_kernels,
    launches,
    normal,
    open_session,
    parse,
    target_of,
)

TILES = tiling.DEFAULT_TILES + tiling.TUNED_TILES + tiling.WGMMA_TILES
DEEP = (128, 64, (4, 4, 8))  # Only one of its patches fits at a time.
BOX = (128, 32, (4, 4, 8))


def layer(kind, node, weights, channels):
    """A layer whose epilogue has a bias, a residual and an activation."""
    dtype, _ = FLOAT_TYPES[kind]
    w = normal(weights, dtype, 1, np.prod(weights[1:]) ** -0.5)
    axes = ",".join("DHW"[: len(weights) - 2])
    return parse(
        f"""g ({kind}[N,{channels},{axes}] x, {kind}[] r) => ({kind}[] y) {{
            c = {node}(x, w, b) s = Add(c, r) a = LeakyRelu(s)
            y = Transpose<perm={[0, *range(2, len(weights)), 1]}>(a) }}""",
        w=w,
        b=normal(weights[0], dtype, 2),
    )


def compare(model, kind, shape, outputs, *, tf32=True):
    dtype, tolerance = FLOAT_TYPES[kind]
    session = open_session(model, tf32=tf32)
    feeds = {"x": normal(shape, dtype), "r": normal(outputs, dtype, 3)}
    expected = open_session(model, "numpy").run(None, feeds)[0]
    is_tf32 = kind == "float" and tf32
    assert_close(session.run(None, feeds)[0], expected, 3e-3 if is_tf32 else tolerance)
    return session


def force(monkeypatch, kind, config):
    monkeypatch.setattr(kind, "default_config", lambda self, capacity: config)
    monkeypatch.setattr(kind, "precompiled", lambda self: [])


def target():
    return target_of(open_session("g (float[] x) => (float[] y) { y = Neg(x) }"))


@pytest.mark.parametrize(
    ("kind", "tile", "split_k"),
    [
        *(
            ("float16", tile, split_k)
            for tile, split_k in zip(TILES, [1, 2, 3, 8, 4, 1, 1, 2], strict=True)
        ),
        ("float", Tile(128, 128), 1),
        ("float", Tile(64, 112), 6),
        ("bfloat16", Tile(128, 80), 2),
    ],
)
def test_every_tile_and_split(kind, tile, split_k, monkeypatch):
    if target().mma != "wgmma":
        pytest.skip("needs wgmma")
    force(monkeypatch, ImplicitGemm, Config(tile, split_k))
    model = layer(kind, "Conv<pads=[1,0,2,1], strides=[1,2]>", (136, 104, 3, 3), 104)
    session = compare(model, kind, (2, 104, 13, 15), (2, 136, 14, 7))
    assert launches(session) == ["Fusion", "TiledConv"]
    assert "WgmmaMainloop" in latest_codes(session)[-1].text


@pytest.mark.parametrize(
    ("kind", "node", "weights", "shape", "outputs", "tile", "split_k"),
    [
        ("float16", "pads=[1,1,1,1]", (136, 192, 3, 3), (1, 19, 9), (19, 9), (128, 80, (16, 8)), 2),
        ("float16", "pads=[1,0,2,1]", (24, 48, 3, 3), (2, 9, 14), (10, 13), (128, 32, (9, 13)), 1),
        ("bfloat16", "group=2", (96, 16, 2, 3), (1, 20, 19), (19, 17), (256, 48, (16, 16)), 1),
        ("float", "pads=[5,7], dilations=[3]", (96, 96, 5), (2, 150), (150,), (128, 96, (128,)), 3),
        ("float", "strides=[2]", (16, 8, 9), (3, 80), (36,), (192, 16, (30,)), 1),
        ("float16", "pads=[1,1,1,1,1,0]", (32, 32, 3, 3, 3), (2, 5, 3, 10), (5, 3, 9), BOX, 1),
        ("float16", "pads=[1,1,1,1,1,1]", (64, 256, 3, 3, 3), (1, 3, 3, 7), (3, 3, 7), DEEP, 2),
        ("float16", "pads=[4,3,4,3]", (16, 64, 8, 7), (1, 9, 9), (10, 9), (128, 16, (12, 9)), 1),
    ],
)
def test_patches(kind, node, weights, shape, outputs, tile, split_k, monkeypatch):
    if target().mma != "wgmma":
        pytest.skip("needs wgmma")
    force(monkeypatch, ImplicitGemm, Config(Tile(*tile), split_k))
    monkeypatch.setattr(tiling.Tiling, "_patches", lambda *_: [Tile(*tile)])
    channels = weights[1] * (2 if "group" in node else 1)
    model, shape = layer(kind, f"Conv<{node}>", weights, channels), (shape[0], channels, *shape[1:])
    session = compare(model, kind, shape, (shape[0], weights[0], *outputs))
    assert "PatchLoader" in latest_codes(session)[-1].text


@pytest.mark.parametrize(
    ("channels", "outputs", "sides"), [(1040, 16, (45,)), (1008, 16, (45,)), (128, 320, (8, 8))]
)
def test_the_default_that_is_fitted_to_a_large_first_call(channels, outputs, sides, monkeypatch):
    monkeypatch.setattr(tiling, "_MUCH_WORK", 0)
    monkeypatch.setattr(tiling.Tiling, "microseconds", lambda _, config, __: not config.tile.box)
    weights = (outputs, channels, *[3] * len(sides))
    model = layer("float16", f"Conv<pads={[1, 1] * len(sides)}>", weights, channels)
    session = compare(model, "float16", (1, channels, *sides), (1, outputs, *sides))
    has_patch = "PatchLoader" in latest_codes(session)[-1].text
    assert has_patch == (channels < 1024 and target().mma == "wgmma")


@pytest.mark.parametrize("seed", range(6))
def test_a_random_layer_with_a_random_patch(seed, monkeypatch):
    if target().mma != "wgmma":
        pytest.skip("needs wgmma")
    random = np.random.default_rng(seed)
    rank, kind = random.integers(1, 4), random.choice(["float16", "float"])
    channels, outputs = int(random.choice([16, 48, 64, 128, 192])), int(random.integers(1, 170))
    taps, strides = random.integers(2, (9, 6, 4)[rank - 1], rank), random.choice([1, 1, 2], rank)
    pads, sides = random.integers(0, 2, (2, rank)), random.integers(1, (150, 17, 7)[rank - 1], rank)
    shape = 2, channels, *map(int, (sides - 1) * strides + taps + 2 - pads.sum(0))
    sides = sides + 2 // strides

    def any_patch(self):
        tiles = self._patches(tiling.PATCH_TILES + tiling.TALL_TILES, tiling.hint)
        return [tiles[seed * 5 % len(tiles)]] if tiles else []

    def microseconds(_, config, __):
        return not config.tile.box, abs(config.split_k - seed % 3 - 1)

    monkeypatch.setattr(tiling, "_MIN_FILL", 0)
    monkeypatch.setattr(tiling, "_MIN_REUSE", 0)
    monkeypatch.setattr(tiling.Tiling, "_large_default", any_patch)
    monkeypatch.setattr(tiling.Tiling, "microseconds", microseconds)
    monkeypatch.setattr(ImplicitGemm, "precompiled", lambda self: [])
    node = f"Conv<pads={pads.ravel().tolist()}, strides={strides.tolist()}>"
    model = layer(kind, node, (outputs, channels, *taps), channels)
    compare(model, kind, shape, (2, outputs, *map(int, sides)))


def test_a_patch_serves_later_sizes_and_spreads_no_nan(monkeypatch):
    if target().mma != "wgmma":
        pytest.skip("needs wgmma")
    monkeypatch.setattr(tiling.Tiling, "microseconds", lambda _, config, __: not config.tile.box)
    text = "g (float16[N,16,H,W] x) => (float16[] y) { y = Conv<pads=[1,1,1,1]>(x, w) }"
    model = parse(text, w=normal((16, 16, 3, 3), "f2", scale=0.1))
    session, reference = open_session(model), open_session(model, "numpy")
    for shape in [(1, 16, 16, 16), (3, 16, 1, 1), (2, 16, 17, 5), (1, 16, 3, 41)]:
        (x := normal(shape, "f2"))[0, 0, -1, 0] = np.nan
        assert_close(session.run(None, {"x": x})[0], reference.run(None, {"x": x})[0], 2e-3)
        assert any("PatchLoader" in code.text for code in latest_codes(session))


@pytest.mark.parametrize(
    ("mainloop", "kind", "tile"),
    [
        ("MmaMainloop", "float", Tile(128, 128)),
        ("MmaMainloop", "float16", Tile(64, 48)),
        ("MmaMainloop", "bfloat16", Tile(192, 64)),
        ("SimtMainloop", "float", Tile(64, 64)),
        ("SimtMainloop", "float16", Tile(64, 16)),
        ("SimtMainloop", "double", Tile(64, 64)),
    ],
)
def test_the_mainloops_of_other_gpus_and_types(mainloop, kind, tile, monkeypatch):
    if mainloop == "MmaMainloop" and not target().has_ampere_mma and kind != "float16":
        pytest.skip("needs Ampere's mma")
    monkeypatch.setattr(implicit_gemm, "mainloop", lambda *_: mainloop)
    force(monkeypatch, ImplicitGemm, Config(tile, 1))
    model = layer(kind, "Conv<pads=[1,1,1,1], group=2>", (140, 64, 3, 3), 128)
    session = compare(model, kind, (1, 128, 9, 8), (1, 140, 9, 8), tf32=mainloop == "MmaMainloop")
    assert f" {mainloop}<" in latest_codes(session)[-1].text


@pytest.mark.parametrize("kind", ["float", "float16"])
@pytest.mark.parametrize(
    ("node", "weights", "shape", "outputs"),
    [
        ("Conv<pads=[3,3,3,3], strides=[2,2]>", (16, 3, 7, 7), (2, 3, 17, 14), (9, 7)),
        ("Conv<strides=[4,4]>", (24, 3, 4, 4), (1, 3, 9, 12), (2, 3)),
        ("Conv<strides=[5]>", (8, 1, 10), (2, 1, 333), (65,)),
        ("Conv<pads=[40,0]>", (3, 1, 63), (1, 1, 100), (78,)),
        (
            "Conv<dilations=[2,1,2], pads=[0,1,2,1,1,0]>",
            (5, 12, 2, 3, 2),
            (2, 12, 4, 3, 5),
            (3, 3, 5),
        ),
        ("Conv<strides=[2,2]>", (32, 64, 1, 1), (3, 64, 5, 6), (3, 3)),
        ("Conv<group=4>", (8, 6, 1, 1), (1, 24, 5, 6), (5, 6)),
    ],
)
def test_few_and_odd_channels_on_the_tensor_cores(node, weights, shape, outputs, kind):
    model = layer(kind, node, weights, shape[1])
    session = compare(model, kind, shape, (shape[0], weights[0], *outputs))
    assert "conv_implicit_gemm" in latest_kernels(session)


@pytest.mark.parametrize(
    ("strip", "kind", "node", "taps", "outputs"),
    [
        (2, "float", "pads=[1,1,1,1]", (3, 3), (6, 17)),
        (4, "float16", "strides=[2,2]", (3, 3), (2, 8)),
        (4, "bfloat16", "pads=[2,2,2,0], dilations=[1,3]", (5, 2), (6, 16)),
        (7, "float16", "pads=[0,4,0,4]", (1, 9), (6, 17)),
        (7, "double", "strides=[1,2]", (2, 7), (5, 6)),
    ],
)
def test_every_strip(strip, kind, node, taps, outputs, monkeypatch):
    force(monkeypatch, DepthwiseKernel, strip)
    model = layer(kind, f"Conv<group=24, {node}>", (24, 1, *taps), 24)
    session = compare(model, kind, (2, 24, 6, 17), (2, 24, *outputs))
    assert latest_kernels(session)[1:] == ["conv_depthwise"]


@pytest.mark.parametrize(
    ("kind", "each", "strip"), [("float16", 4, 4), ("float", 4, 1), ("double", 2, 2)]
)
def test_small_groups(kind, each, strip, monkeypatch):
    force(monkeypatch, DepthwiseKernel, strip)
    model = layer(kind, "Conv<group=6, pads=[1,1,1,1]>", (6 * each, each, 3, 3), 6 * each)
    shape = (2, 6 * each, 4, 9)
    assert latest_kernels(compare(model, kind, shape, shape))[1:] == ["conv_depthwise"]


def test_floats_are_rounded_to_tf32_and_not_cut_off():
    almost_two = np.nextafter(np.float32(2), np.float32(0))
    w = np.full((16, 32, 2), almost_two)
    session = open_session(parse("g (float[] x) => (float[] y) { y = Conv(x, w) }", w=w), tf32=True)
    assert_close(session.run(None, {"x": w})[0], np.full((16, 16, 1), 256), 1e-6)
    assert "conv_implicit_gemm" in latest_kernels(session)


@pytest.mark.parametrize("node", ["Conv<pads=[1,1,1,1], group=16>", "Conv<pads=[1,1,1,1]>"])
def test_indices_of_64_bits(node, monkeypatch):
    monkeypatch.setattr(index_width, "_MAX_INDEX32", 0)
    model = layer("float16", node, (16, 1 if "group" in node else 16, 3, 3), 16)
    session = compare(model, "float16", (2, 16, 5, 7), (2, 16, 5, 7))
    assert (
        latest_kernels(session)[-1] == f"conv_{'depthwise' if 'group' in node else 'implicit_gemm'}"
    )
