"""For a single row, the weight-only GEMM computes the norm before it in its prologue."""

import numpy as np
import pytest

from tests.kernels.test_weight_only import KERNEL, SWIGLU, assert_like_numpy, has_mma
from tests.ops.test_quantization import HEADER, codes, scales
from tests.support import (
    FLOAT_TYPES,
    each_candidate,
    latest_kernels,
    normal,
    open_session,
    parse,
    spoil_arena,
)

SKIP_RMS = 'n, "", "", total = com.microsoft.SkipSimplifiedLayerNormalization(x, skip, gain)'
LAYER = "total = Add(x, skip)  n = LayerNormalization(total, gain, gain)"


def block(norm, kind, inner, after="y = Neg(up)", outputs="y total", widths=(48, 48)):
    """A norm, and the quantised projections `gate` and `up` of its result."""
    dtype = FLOAT_TYPES[kind][0]
    weights, nodes = {"gain": 1 + normal(inner, dtype, 7, 0.2)}, [norm]
    for seed, (name, n) in enumerate(zip(("gate", "up"), widths, strict=True)):
        weights[f"{name}_w"] = codes((n, inner // 32, 16), "u1", seed)
        weights[f"{name}_s"] = (scales(n * inner // 32, "f4", seed) / inner**0.5).astype(dtype)
        sizes = f"K={inner}, N={n}, block_size=32"
        nodes.append(f"{name} = com.microsoft.MatMulNBits<{sizes}>(n, {name}_w, {name}_s)")
    inputs = f"{kind}[B,T,{inner}] x, {kind}[B,T,{inner}] skip"
    declared = ", ".join(f"{kind}[] {name}" for name in outputs.split())
    return parse(
        f"{HEADER} g ({inputs}) => ({declared}) {{ {' '.join(nodes)} {after} }}", **weights
    )


def feeds(rows, inner, kind="float16"):
    shape, dtype = (1, rows, inner), FLOAT_TYPES[kind][0]
    return {"x": normal(shape, dtype, rows, 300), "skip": normal(shape, dtype, 9, 100)}


@pytest.mark.parametrize("kind", ["float16", "float"])
@pytest.mark.parametrize(("norm", "inner"), [(SKIP_RMS, 96), (SKIP_RMS, 2592), (LAYER, 1056)])
def test_one_row_takes_one_kernel_and_more_take_two(norm, inner, kind):
    session = open_session(model := block(norm, kind, inner, SWIGLU))
    for rows in (3, 1, 2, 1):
        assert_like_numpy(model, session, feeds(rows, inner, kind), kind)
        assert latest_kernels(session) == ["reduction"] * (rows > 1) + [KERNEL]
        spoil_arena(session)


def test_every_candidate_stores_the_norm_for_its_other_readers(monkeypatch):
    model = block(SKIP_RMS, "float16", 1024, outputs="y total n", widths=(16, 150))
    session, given, found = open_session(model), feeds(1, 1024), set()
    for _ in each_candidate(session, given, monkeypatch):
        assert_like_numpy(model, session, given)
        found.add(tuple(latest_kernels(session)))
    assert found == {(KERNEL,), ("reduction", KERNEL)}


def test_a_norm_stays_apart_if_the_epilogue_reads_what_it_stores():
    model = block(SKIP_RMS, "float16", 64, "y = Add(up, total)", widths=(16, 64))
    assert_like_numpy(model, session := open_session(model), feeds(1, 64))
    assert latest_kernels(session) == ["reduction", KERNEL]


def test_many_weights_of_16_bits_take_it_too():
    w, gain = normal((2048, 2048), "f2", scale=0.02), 1 + normal(2048, "f2", 3, 0.2)
    text = (
        "g (float16[M,2048] x) => (float16[] y) { n = RMSNormalization(x, gain) y = MatMul(n, w) }"
    )
    session = open_session(model := parse(text, 23, w=w, gain=gain))
    assert_like_numpy(model, session, {"x": normal((1, 2048), "f2")})
    assert latest_kernels(session) == [KERNEL] or not has_mma(session)
    assert session.run(None, {"x": np.zeros((0, 2048), "f2")})[0].shape == (0, 2048)
