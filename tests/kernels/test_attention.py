"""The flash attention kernel against the same graph on NumPy."""

import numpy as np
import pytest

from cuonnx.compiler.lowered_ops import Attention
from cuonnx.kernels.attention import flash
from tests.kernels.test_nvrtc import assert_compiles, sources
from tests.support import (
    FLOAT_TYPES,
    assert_close,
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

KINDS = ["float16", "bfloat16", "float"]
GUARD = "raw = Softmax(masked) bad = IsNaN(raw) p = Where(bad, zero, raw)"
POSITIONS = """
    shape = Shape(s)  queries = Gather(shape, i2)  keys = Gather(shape, i3)
    past = Sub(keys, queries)
    row = Range(past, keys, i1)  column = Range(i0, keys, i1)  rows = Unsqueeze(row, axis1)
    causal = LessOrEqual(column, rows)  future = Greater(column, rows)
"""
MASKS = {
    "none": "p = Softmax(s)",
    "additive": "masked = Add(s, bias) p = Softmax(masked)",
    "boolean": "masked = Where(keep, s, ninf) p = Softmax(masked)",
    "boolean, guarded": "m = Where(keep, zero, ninf) masked = Add(m, s) " + GUARD,
    "lowest": "m = Where(keep, zero, lowest) masked = Add(s, m) p = Softmax(masked)",
    "causal": POSITIONS + "masked = Where(future, ninf, s) p = Softmax(masked)",
    "causal, padded, lowest": POSITIONS
    + "both = And(causal, keep) m = Where(both, zero, lowest) masked = Add(s, m) "
    + GUARD,
    "causal, outweighed": POSITIONS
    + "m = Where(causal, zero, low) c = Add(s, m) up = Where(causal, zero, high) "
    + "masked = Add(c, up) p = Softmax(masked)",
    "causal, then a weak fill": POSITIONS
    + "c = Where(causal, s, ninf) masked = Where(keep, c, zero) p = Softmax(masked)",
}


def model(kind, mask, width=32, value_width=None):
    dtype = FLOAT_TYPES[kind][0]
    lowest = {"float16": -65504, "bfloat16": -3.3895e38, "float": np.finfo("f").min}[kind]
    scalars = {"zero": 0, "ninf": -np.inf, "lowest": lowest, "root": width**0.5}
    scalars |= {"low": -65504, "high": 65504}
    return parse(
        f"""g ({kind}[B,2,Q,{width}] q, {kind}[B,2,K,{width}] k,
            {kind}[B,2,K,{value_width or width}] v,
               {kind}[2,Q,K] bias, bool[B,1,1,K] keep) => ({kind}[] y)
            <int64 i0 = {{0}}, int64 i1 = {{1}}, int64 i2 = {{2}}, int64 i3 = {{3}},
                int64[1] axis1 = {{1}}> {{
            kt = Transpose<perm=[0,1,3,2]>(k)
            scores = MatMul(q, kt)
            s = Div(scores, root)
            {MASKS[mask]}
            y = MatMul(p, v)
        }}""",
        **{name: np.array(value).astype(dtype) for name, value in scalars.items()},
    )


def feeds(kind, queries, keys, width=32, value_width=None):
    """The first sequence is padded on the left, and the second is masked entirely."""
    dtype = FLOAT_TYPES[kind][0]
    keep = np.zeros((2, 1, 1, keys), bool)
    keep[0, ..., keys // 8 :] = True
    return {
        "q": normal((2, 2, queries, width), dtype, 1),
        "k": normal((2, 2, keys, width), dtype, 2),
        "v": normal((2, 2, keys, value_width or width), dtype, 3),
        "bias": normal((2, queries, keys), dtype, 4),
        "keep": keep,
    }


def attention_in(plan):
    (x,) = (step.root for step in plan.launches if isinstance(step.root.op, Attention))
    return x


def check(graph, kind, calls):
    session, reference = open_session(graph, tf32=True), open_session(graph, "numpy")
    for call in calls:
        tolerance = max(FLOAT_TYPES[kind][1], 4e-3)
        assert_close(session.run(None, call)[0], reference.run(None, call)[0], tolerance)
    is_fused = target_of(session).allows_tensor_cores(FLOAT_TYPES[kind][0])
    assert sum(name.startswith("attention") for name in latest_kernels(session)) == is_fused
    assert ("Linear" in launches(session)) != is_fused
    assert trace_count(session) == 1
    return session


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_mask_at_any_lengths(kind, mask):
    lengths = [(1, 1), (3, 70), (64, 64), (130, 135)]
    check(model(kind, mask), kind, [feeds(kind, *pair) for pair in lengths])


@pytest.mark.parametrize(
    "widths", [(8, 8), (40, 72), (64, 64), (80, 80), (96, 32), (128, 128)], ids=str
)
@pytest.mark.parametrize("kind", KINDS)
def test_every_head_size(kind, widths):
    check(model(kind, "additive", *widths), kind, [feeds(kind, 19, 131, *widths)])


@pytest.mark.parametrize("widths", [(160, 160), (256, 256)], ids=str)
def test_hopper_takes_wider_heads(widths):
    graph, call = model("float16", "additive", *widths), feeds("float16", 19, 131, *widths)
    session = open_session(graph)
    assert_close(session.run(None, call)[0], open_session(graph, "numpy").run(None, call)[0], 4e-3)
    assert ("attention" in latest_kernels(session)) == (target_of(session).mma == "wgmma")


@pytest.mark.parametrize("mask", ["additive", "causal", "causal, padded, lowest"])
@pytest.mark.parametrize(("kind", "width"), [("float16", 24), ("float", 24), ("float", 72)])
def test_a_call_large_enough_to_give_each_warp_its_own_queries(kind, width, mask):
    call = feeds(kind, 67, 131, width)
    call = {name: x if name == "bias" else np.concatenate([x] * 9) for name, x in call.items()}
    check(model(kind, mask, width), kind, [call])


def test_a_row_masked_by_the_lowest_float_gives_the_mean_of_v():
    call = feeds("float", 70, 140)
    (y,) = open_session(model("float", "causal, padded, lowest"), tf32=True).run(None, call)
    assert_close(y[1], np.broadcast_to(call["v"][1].mean(1, keepdims=True), y[1].shape), 1e-3)


@pytest.mark.parametrize(("mask", "expected"), [("boolean", np.nan), ("boolean, guarded", 0)])
def test_a_row_masked_by_infinity_follows_the_guard(mask, expected):
    (y,) = open_session(model("float16", mask)).run(None, feeds("float16", 5, 9))
    assert_close(y[1], np.full_like(y[1], expected))
    assert np.isfinite(y[0]).all()


def test_without_tf32_float32_keeps_all_its_bits():
    graph, call = model("float", "additive"), feeds("float", 19, 33)
    session = open_session(graph, tf32=False)
    assert_close(session.run(None, call)[0], open_session(graph, "numpy").run(None, call)[0], 1e-5)
    assert "Attention" not in launches(session)


@pytest.mark.parametrize("shape", ["[Q,32]", "[3,Q,32]"])
def test_lower_ranks_are_fused_too(shape):
    order = "[1,0]" if shape.count(",") == 1 else "[0,2,1]"
    nodes = f"t = Transpose<perm={order}>(x) s = MatMul(x, t) p = Softmax(s) y = MatMul(p, x)"
    graph = f"g (float16{shape} x) => (float16[] y) {{ {nodes} }}"
    x = normal((3, 21, 32), np.float16, scale=0.4)
    check(graph, "float16", [{"x": x[0] if order == "[1,0]" else x}])


@pytest.mark.parametrize(
    "middle",
    [
        "s4 = Reshape(s, apart) m = Add(s4, bias) m3 = Reshape(m, joined) p = Softmax(m3)",
        """a = Add(s, slope) s4 = Reshape(a, apart) m = Where(keep, s4, ninf) p4 = Softmax(m)
            p = Reshape(p4, joined)""",
    ],
    ids=["as in BART", "as in BLOOM"],
)
def test_batch_and_heads_may_share_an_axis_for_some_of_the_steps(middle):
    graph = parse(
        f"""g (float16[B,3,Q,16] q, float16[B,3,K,16] k, float16[B,3,K,16] v,
                float16[B,1,Q,K] bias, float16[B,3,1,K] slopes, bool[B,1,1,K] keep) => (float16[] y)
            <int64[1] rest = {{-1}}> {{
            qs = Shape<start=2>(q)  q_flat = Concat<axis=0>(rest, qs)  q3 = Reshape(q, q_flat)
            ks = Shape<start=2>(k)  k_flat = Concat<axis=0>(rest, ks)  k3 = Reshape(k, k_flat)
            v3 = Reshape(v, k_flat)  kt = Transpose<perm=[0,2,1]>(k3)  s = MatMul(q3, kt)
            ss = Shape<start=2>(slopes)  flat = Concat<axis=0>(rest, ss)
            slope = Reshape(slopes, flat)
            joined = Shape(s)  front = Shape<end=2>(q)  back = Shape<start=1>(s)
            apart = Concat<axis=0>(front, back)  {middle}  y = MatMul(p, v3)
        }}""",
        ninf=np.float16(-np.inf),
    )
    shapes = {"q": (2, 3, 5, 16), "bias": (2, 1, 5, 70), "slopes": (2, 3, 1, 70)}
    shapes |= dict.fromkeys("kv", (2, 3, 70, 16))
    call = {name: normal(shape, "f2", n, 0.5) for n, (name, shape) in enumerate(shapes.items())}
    session = check(graph, "float16", [call | {"keep": normal((2, 1, 1, 70)) > 0}])
    (plan,) = plans(session)
    assert all(y.base in plan.inputs.values() for y in attention_in(plan).args[:4])  # No copies.


@pytest.mark.parametrize(("kind", "inside"), [("float16", "Half"), ("bfloat16", "float")])
def test_a_mask_that_widens_the_scores_and_the_values(kind, inside):
    """As TorchScript exports scaled_dot_product_attention in half precision."""
    operands = ", ".join(f"{kind}[B,2,N,16] {name}" for name in "qkv")
    graph = parse(
        f"""g ({operands}, bool[B,1,1,N] keep) => (float[] y) {{
            kt = Transpose<perm=[0,1,3,2]>(k)  s = MatMul(q, kt)  wide = Cast<to=1>(s)
            m = Where(keep, zero, ninf)  masked = Add(wide, m)  {GUARD}
            values = Cast<to=1>(v)  y = MatMul(p, values)
        }}""",
        zero=np.float32(0),
        ninf=np.float32(-np.inf),
    )
    dtype = FLOAT_TYPES[kind][0]
    call = {name: normal((2, 2, 70, 16), dtype, n, 0.5) for n, name in enumerate("qkv")}
    session = check(graph, "float", [call | {"keep": normal((2, 1, 1, 70)) > 0}])
    is_fused = any(f"AttentionBlock<{inside}," in code.text for code in latest_codes(session))
    assert is_fused == target_of(session).tf32


def test_the_attention_operator_with_groups_and_a_cache_is_fused():
    graph = parse(
        """g (float16[B,S,128] q, float16[B,S,64] k, float16[B,S,64] v, float16[B,2,P,32] pk,
            float16[B,2,P,32] pv)
            => (float16[] y) { y = Attention<q_num_heads=4, kv_num_heads=2, is_causal=1>(q, k, v,
                "", pk, pv) }""",
        opset=23,
    )
    calls = []
    for new, past in [(70, 3), (1, 73)]:
        shapes = {"q": (2, new, 128), "k": (2, new, 64), "v": (2, new, 64)}
        shapes |= dict.fromkeys(["pk", "pv"], (2, 2, past, 32))
        calls.append(
            {name: normal(shape, np.float16, n) for n, (name, shape) in enumerate(shapes.items())}
        )
    check(graph, "float16", calls)


@pytest.fixture
def clusters(monkeypatch):
    """The size of the cluster in each choice that the kernel makes, as if the GPU had room."""
    chosen, real = [], flash._kv_splits

    def kv_splits(tiles, room):
        chosen.append(real(tiles, 100))
        return chosen[-1]

    monkeypatch.setattr(flash, "_kv_splits", kv_splits)
    return chosen


@pytest.mark.parametrize("mask", ["additive", "boolean, guarded", "causal, padded, lowest"])
@pytest.mark.parametrize(("kind", "width"), [("float16", 64), ("float", 24), ("float", 128)])
def test_the_blocks_of_a_cluster_share_a_long_cache(kind, width, mask, clusters):
    lengths = [(17, 1030), (18, 385), (37, 520), (17, 100)]
    session = check(model(kind, mask, width), kind, [feeds(kind, *n, width) for n in lengths])
    if target_of(session).has_clusters:
        assert {1, 8} <= set(clusters)


@pytest.mark.parametrize("groups", [1, 2, 3])
def test_repeated_heads_are_read_where_they_lie(groups):
    """As torch exports transformers' repeat_kv, with a scale and a detour through rank 3."""
    graph = parse(
        f"""g (float16[B,6,Q,16] q, float16[B,{groups},K,16] k, float16[B,{groups},K,16] v)
            => (float16[] y)
            <int64[1] two = {{2}}, int64[5] more = {{1,1,{6 // groups},1,1}},
                int64[1] rest = {{-1}}, int64[4] joined = {{0,6,-1,16}}> {{
            k5 = Unsqueeze(k, two)  ke = Expand(k5, more)  kr = Reshape(ke, joined)
            v5 = Unsqueeze(v, two)  ve = Expand(v5, more)  vr = Reshape(ve, joined)
            matrix = Shape<start=2>(kr)  flat = Concat<axis=0>(rest, matrix)  k3 = Reshape(kr, flat)
            t3 = Transpose<perm=[0,2,1]>(k3)  front = Shape<end=2>(kr)  back = Shape<start=1>(t3)
            whole = Concat<axis=0>(front, back)  t = Reshape(t3, whole)  scaled = Mul(t, quarter)
            s = MatMul(q, scaled)  p = Softmax(s)  y = MatMul(p, vr)
        }}""",
        quarter=np.float16(0.25),
    )
    shapes = {"q": (2, 6, 5, 16), "k": (2, groups, 70, 16), "v": (2, groups, 70, 16)}
    call = {name: normal(shape, "f2", n) for n, (name, shape) in enumerate(shapes.items())}
    session = check(graph, "float16", [call])
    assert launches(session)[0] == "Attention"


@pytest.mark.parametrize(
    ("groups", "batch", "queries", "keys"),
    [(2, 2, 1, 700), (1, 1, 7, 300), (2, 34, 2, 70), (3, 8, 75, 75), (1, 2, 50, 150)],
)
def test_heads_that_share_their_keys_keep_their_own_bias(groups, batch, queries, keys, clusters):
    kv = f"float16[B,{groups},K,16]"
    graph = parse(
        f"""g (float16[B,6,Q,16] q, {kv} k, {kv} v, float16[B,6,Q,K] bias) => (float16[] y)
            {{ y = Attention<is_causal={int(queries > 7)}>(q, k, v, bias) }}""",
        opset=23,
    )
    shapes = {"q": (6, queries, 16), "bias": (6, queries, keys)}
    shapes |= dict.fromkeys("kv", (groups, keys, 16))
    call = {name: normal((batch, *x), "f2", n) for n, (name, x) in enumerate(shapes.items())}
    session = check(graph, "float16", [call])
    assert any(f"Half, {6 // groups}> q" in code.text for code in latest_codes(session))


def test_heads_too_wide_for_the_kernel_are_not_repeated():
    graph = parse(
        """g (float16[B,4,Q,264] q, float16[B,2,K,264] k, float16[B,2,K,264] v) => (float16[] y)
            { y = Attention(q, k, v) }""",
        opset=23,
    )
    shapes = {"q": (2, 4, 3, 264), "k": (2, 2, 9, 264), "v": (2, 2, 9, 264)}
    call = {name: normal(shape, "f2", n) for n, (name, shape) in enumerate(shapes.items())}
    session = open_session(graph)
    assert_close(session.run(None, call)[0], open_session(graph, "numpy").run(None, call)[0], 4e-3)
    assert launches(session) == ["Linear", "Fusion", "Linear"]


@pytest.mark.parametrize("architecture", [80, 90])
def test_the_kernel_compiles_with_a_cache(architecture, monkeypatch):
    texts = sources(model("float16", "causal"), feeds("float16", 1, 9), architecture, monkeypatch)
    assert_compiles(texts, architecture)
