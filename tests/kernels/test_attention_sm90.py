"""Hopper's persistent attention kernel against the same graph on NumPy."""

import numpy as np
import pytest

from tests.kernels.test_attention import MASKS, feeds, model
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
    pretend_sm_count,
    target_of,
)

KERNEL = "attention_sm90"


def open_on_few_sms(graph, count=3):
    """With few SMs, a small call fills the GPU, and each block takes several jobs."""
    session = open_session(graph)
    if target_of(session).mma != "wgmma":
        pytest.skip("needs wgmma")
    return pretend_sm_count(session, count)


def check(graph, calls, tolerance=4e-3):
    session, reference = open_on_few_sms(graph), open_session(graph, "numpy")
    for call in calls:
        assert_close(session.run(None, call)[0], reference.run(None, call)[0], tolerance)
        assert KERNEL in latest_kernels(session)
    return session


def attention(mask="", causal=0, heads=2, groups=2, width=16, more=""):
    q, kv = f"float16[B,{heads},Q,{width}]", f"float16[B,{groups},K,{width}]"
    return parse(
        f"""g ({q} q, {kv} k, {kv} v {mask and f", {mask} m"}) => (float16[] y)
            {{ y = Attention<is_causal={causal}{more}>(q, k, v{mask and ", m"}) }}""",
        opset=23,
    )


def operands(batch, queries, keys, heads=2, groups=2, width=16):
    shapes = {"q": (heads, queries)} | dict.fromkeys("kv", (groups, keys))
    return {
        name: normal((batch, *shape, width), "f2", n)
        for n, (name, shape) in enumerate(shapes.items())
    }


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("kind", ["float16", "bfloat16"])
def test_every_mask_at_any_lengths(kind, mask):
    calls = [feeds(kind, *pair, 16) for pair in [(161, 1), (256, 256), (170, 391)]]
    check(model(kind, mask, 16), calls, max(FLOAT_TYPES[kind][1], 4e-3))


@pytest.mark.parametrize(
    "widths",
    [
        (8, 8),
        (40, 40),
        (64, 64),
        (40, 72),
        (96, 32),
        (128, 128),
        (160, 160),
        (192, 128),
        (256, 256),
    ],
    ids=str,
)
def test_every_config_of_every_head_size(widths, monkeypatch):
    graph, call = model("float16", "causal", *widths), feeds("float16", 200, 210, *widths)
    call = {name: x if name == "bias" else x[:1] for name, x in call.items()}
    session, (expected,) = open_on_few_sms(graph), open_session(graph, "numpy").run(None, call)
    ran = set()
    for _ in each_candidate(session, call, monkeypatch):
        assert_close(session.run(None, call)[0], expected, 4e-3)
        ran.update(latest_kernels(session))
    assert {KERNEL, "attention"} <= ran


@pytest.mark.parametrize(
    ("widths", "mask"),
    [((512, 512), "none"), ((272, 64), "causal"), ((24, 336), "additive")],
    ids=str,
)
def test_the_widest_heads_store_no_scores(widths, mask):
    graph = model("float16", mask, *widths)
    session = check(graph, [feeds("float16", *n, *widths) for n in [(135, 135), (97, 150)]])
    assert "Linear" not in launches(session)


def test_the_widest_heads_may_share_their_keys():
    kinds = "float16[B,4,N,320] q, float16[B,2,N,320] k, float16[B,2,N,320] v"
    graph = parse(
        f"g ({kinds}) => (float16[] y) {{ y = Attention<is_causal=1>(q, k, v) }}", opset=23
    )
    check(graph, [operands(2, n, n, 4, 2, 320) for n in (70, 1)])


@pytest.mark.parametrize(
    ("queries", "keys", "width", "tile"),
    [
        (197, 197, 64, 128),
        (257, 257, 16, 96),
        (200, 257, 16, 144),
        (450, 77, 40, 96),
        (130, 168, 16, 96),
        (130, 50, 96, 64),
    ],
)
def test_a_fixed_length_gets_a_tile_that_fits(queries, keys, width, tile):
    q, kv = f"float16[1,2,{queries},{width}]", f"float16[1,2,{keys},{width}]"
    inputs = f"{q} q, {kv} k, {kv} v, float16[1,2,{queries},{keys}] m"
    graph = parse(f"g ({inputs}) => (float16[] y) {{ y = Attention(q, k, v, m) }}", opset=23)
    call = operands(1, queries, keys, width=width) | {"m": normal((1, 2, queries, keys), "f2")}
    (code,) = (x for x in latest_codes(check(graph, [call])) if x.name == KERNEL)
    assert f"<Half, {width}, {width}, {tile}," in code.text


def windows(length):
    """Masks as models compute them. Some rows of the last three see nothing."""
    row, column = np.indices((length, length))
    yield abs(row - column) <= 40
    yield (column <= row) & (row // 150 == column // 150)
    yield (column % 97 > 3) & (column < 300)
    yield (column >= 290) & (column <= row)
    yield (column < 20) & (row < 200)
    yield np.zeros((length, length), bool)


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("fill", [None, -np.inf, -65504, -3])
def test_a_mask_that_is_fed(fill, causal):
    graph = attention(f"{'float16' if fill else 'bool'}[B,1,Q,K]", causal, heads=1, groups=1)
    masks = np.stack([*windows(400)])[:, None]
    mask = np.where(masks, 0, fill).astype("f2") if fill else masks
    call = operands(len(masks), 400, 400, 1, 1) | {"m": mask}
    if fill == -65504:  # Beside that, float32 keeps too little of a score to compare fully.
        call["q"] = call["q"] * masks.any(3, keepdims=True) * (not causal)
    check(graph, [call])


def test_hidden_tiles_are_never_read():
    """Were they read, their NaN would pass through the weights of 0."""
    graph, call = attention("bool[1,1,Q,K]"), operands(1, 200, 700)
    call["m"] = np.broadcast_to((np.arange(700) >= 256) & (np.arange(700) < 500), (1, 1, 200, 700))
    (expected,) = open_session(graph, "numpy").run(None, call)
    call["v"][:, :, :256] = call["v"][:, :, 512:] = np.nan
    session = open_on_few_sms(graph)
    assert_close(session.run(None, call)[0], expected, 4e-3)


def test_layers_that_share_a_mask_share_its_spans():
    graph = parse(
        """g (float16[B,2,N,16] x, bool[B,1,N,N] m) => (float16[] y)
            { a = Attention(x, x, x, m)  b = Attention(a, a, a, m)  y = Attention(b, b, b, m) }""",
        opset=23,
    )
    session = check(
        graph,
        [
            {
                "x": normal((2, 2, 170, 16), "f2"),
                "m": np.tri(170, dtype=bool)[None, None].repeat(2, 0),
            }
        ],
    )
    assert launches(session)[:4] == ["Fusion", "Attention", "Attention", "Attention"]


@pytest.mark.parametrize(("batch", "queries"), [(1, 70), (11, 60)])
def test_heads_that_share_their_keys_keep_their_own_bias(batch, queries):
    call = operands(batch, queries, 150, 6, 2) | {"m": normal((batch, 6, queries, 150), "f2")}
    check(attention("float16[B,6,Q,K]", 1, heads=6, groups=2), [call])


@pytest.mark.parametrize("more", [", softcap=3.0", ", scale=900.0"])
def test_capped_and_huge_scores(more):
    call = operands(1, 170, 256)
    call |= {name: np.rint(call[name]) for name in "qk"}
    graph = attention(more=more)
    session, wide = open_on_few_sms(graph), {name: x.astype("f8") for name, x in call.items()}
    scores = wide["q"] @ wide["k"].swapaxes(2, 3)
    scores = 3 * np.tanh(scores / 12) if "softcap" in more else 900 * scores
    weights = np.exp(scores - scores.max(3, keepdims=True))
    expected = weights / weights.sum(3, keepdims=True) @ wide["v"]
    assert_close(session.run(None, call)[0], expected, 4e-3)
    assert KERNEL in latest_kernels(session)


def test_a_nan_stays_in_its_own_sequence():
    call = operands(3, 170, 130)
    call["v"][1] = call["k"][1, 0] = np.nan
    check(attention(), [call])


def test_short_sequences_and_small_calls_take_the_general_kernel():
    session = open_on_few_sms(attention(), 12)
    for batch, length, expected in [(1, 200, "attention"), (2, 200, KERNEL), (9, 30, "attention")]:
        session.run(None, operands(batch, length, length))
        assert latest_kernels(session)[0] == expected
