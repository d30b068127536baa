"""Attention on a KV cache that is partly filled reads only the filled rows of each sequence."""

import numpy as np
import pytest

from tests.kernels.test_attention import check
from tests.kernels.test_nvrtc import assert_compiles, sources
from tests.support import FLOAT_TYPES, latest_codes, launches, normal, parse, target_of

HIDDEN = "masked = Where(filled, s, ninf) p = Softmax(masked)"
CLEARED = (
    "column = Transpose<perm=[0,1,3,2]>(key) has = Less(column, n) values = Where(has, v, zero)"
)


def model(kind="float16", scores=HIDDEN, values=CLEARED):
    dtype = FLOAT_TYPES[kind][0]
    return parse(
        f"""g ({kind}[B,2,Q,32] q, {kind}[B,2,K,32] k, {kind}[B,2,K,32] v, int64[B,1,1,1] n,
            int64[B,1,1,1] m) => ({kind}[] y)
            <int64 i0 = {{0}}, int64 i1 = {{1}}, int64 i2 = {{2}}, int64[3] axes = {{0,1,2}}> {{
            kt = Transpose<perm=[0,1,3,2]>(k)  s = MatMul(q, kt)
            shape = Shape(k)  keys = Gather(shape, i2)  places = Range(i0, keys, i1)
            key = Unsqueeze(places, axes)  filled = Less(key, n)
            {scores}  {values}  y = MatMul(p, values)
        }}""",
        **{name: np.array(x).astype(dtype) for name, x in {"zero": 0, "ninf": -np.inf}.items()},
    )


def feeds(kind, queries, keys, lengths, rest=np.nan):
    dtype, batch = FLOAT_TYPES[kind][0], len(lengths)
    k, v = (normal((batch, 2, keys, 32), dtype, seed) for seed in (1, 2))
    for item, length in enumerate(lengths):
        k[item, :, max(length, 0) :] = v[item, :, max(length, 0) :] = rest
    n = np.reshape(lengths, (batch, 1, 1, 1))
    return {
        "q": normal((batch, 2, queries, 32), dtype, 3, 0.2),
        "k": k,
        "v": v,
        "n": n,
        "m": n // 2,
    }


def reads_lengths(session):
    return any("const Index keys = clamp" in code.text for code in latest_codes(session))


@pytest.mark.parametrize("kind", ["float16", "bfloat16", "float"])
def test_the_rest_of_the_cache_may_hold_anything(kind):
    calls = [
        feeds(kind, 1, 1100, [1, 600]),  # A cluster splits these keys.
        feeds(kind, 3, 70, [64, 65, 70]),
        feeds(kind, 2, 70, [0, -5, 2**40]),
        feeds(kind, 130, 140, [17, 128] * 6),  # Each warp has queries of its own.
    ]
    session = check(model(kind), kind, calls)
    if target_of(session).allows_tensor_cores(FLOAT_TYPES[kind][0]):
        assert reads_lengths(session)
        assert launches(session) == ["Fusion", "Attention", "Fusion"]  # The values are not copied.


@pytest.mark.parametrize(
    ("scores", "values", "has_lengths"),
    [
        (HIDDEN.replace("ninf", "zero"), CLEARED, False),
        (HIDDEN.replace("s, ninf", "ninf, s"), "values = Identity(v)", False),
        (
            "h = Where(filled, s, ninf) w = Less(key, m) x = Where(w, h, zero) p = Softmax(x)",
            CLEARED,
            False,
        ),
        (HIDDEN, CLEARED.replace("column, n", "column, m"), True),
        (
            HIDDEN,
            f"{CLEARED.replace('values', 'c')} values = Slice(c, last, first, two, last)",
            True,
        ),
    ],
)
def test_a_mask_or_a_clearing_that_means_something_else_is_kept(scores, values, has_lengths):
    ends = "last = Constant<value_ints=[-1]>() first = Constant<value_ints=[-999]>()"
    graph = model(scores=scores, values=f"{ends} two = Constant<value_ints=[2]>() {values}")
    session = check(graph, "float16", [feeds("float16", 2, 90, [20, 70], rest=1)])
    assert reads_lengths(session) == has_lengths


@pytest.mark.parametrize("architecture", [80, 90])
def test_the_kernel_compiles(architecture, monkeypatch):
    texts = sources(model(), feeds("float16", 1, 9, [4]), architecture, monkeypatch)
    assert_compiles(texts, architecture)
