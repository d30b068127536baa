"""A GEMM with weights and its epilogue, in every candidate that autotuning could choose."""

import numpy as np
import pytest

import cuonnx
from cuonnx.compiler.target import Target
from cuonnx.cuda import nvrtc
from cuonnx.kernels.gemm import splitk_sm90
from tests.support import (
    FLOAT_TYPES,
    assert_close,
    backend_of,
    each_candidate,
    latest_codes,
    latest_kernels,
    launches,
    normal,
    open_session,
    parse,
)

EPILOGUES = {
    "none": "y = Gemm<alpha=0.5>(x, w, b)",
    "gelu": "p = Gemm(x, w, b) y = Gelu(p)",
    "gate": 'p = Gemm<alpha=0.5>(x, w, b) g = Gelu<approximate="tanh">(p) y = Mul(g, z)',
    "residual": "p = MatMul(x, w) r = Relu(p) y = Add(r, z)",
}


def model(nodes, kind, inner, columns, more=""):
    dtype, _ = FLOAT_TYPES[kind]
    return parse(
        f"g ({kind}[N,{inner}] x, {kind}[N,{columns}] z{more}) => ({kind}[] y) {{ {nodes} }}",
        w=normal((inner, columns), dtype, 1, inner**-0.5),
        b=normal(columns, dtype, 2),
    )


def feeds_of(kind, rows, inner, columns):
    dtype, _ = FLOAT_TYPES[kind]
    return {"x": normal((rows, inner), dtype), "z": normal((rows, columns), dtype, 3)}


def on_four_sms(source):
    """There, a small GEMM is several tiles for each block."""
    session = open_session(source, tf32=True)
    backend = backend_of(session)
    if not splitk_sm90.supports(np.dtype("f2"), backend.target):
        pytest.skip("needs wgmma")
    backend.target = Target.of(90, 4, tf32=True)
    return session


def check_every_candidate(source, feeds, tolerance, monkeypatch):
    """Gives the sources of the ping-pong kernel."""
    (expected,) = open_session(source, "numpy").run(None, feeds)
    session, ours = on_four_sms(source), set()
    for _ in each_candidate(session, feeds, monkeypatch):
        assert_close(session.run(None, feeds)[0], expected, tolerance)
        ours.update(code for code in latest_codes(session) if code.name == "gemm_pingpong_sm90")
    return sorted(code.source(index64=False) for code in ours)


@pytest.mark.parametrize(
    ("epilogue", "kind"),
    [("none", "bfloat16"), ("gelu", "float16"), ("gate", "float16"), ("residual", "float")],
)
def test_every_candidate_with_ragged_edges(epilogue, kind, monkeypatch):
    dtype, tolerance = FLOAT_TYPES[kind]
    sizes = 336 // dtype.itemsize, 416
    source, feeds = model(EPILOGUES[epilogue], kind, *sizes), feeds_of(kind, 601, *sizes)
    feeds["x"][300, 3] = np.nan
    sources = check_every_candidate(source, feeds, max(tolerance, 4e-3), monkeypatch)
    assert len(sources) == 4
    assert nvrtc.compile_all(sources[-1:], Target.of(90))[0].startswith(b"\x7fELF")


def test_a_convolution_of_one_tap_has_those_candidates_too(monkeypatch):
    nodes = "r = Relu(x) c = Conv(r, w, b) s = Sigmoid(c) m = Mul(c, s) y = GlobalMaxPool(m)"
    weights = {"w": normal((96, 24, 1, 1), "f2", 1, 0.2), "b": normal(96, "f2", 2)}
    source = parse(f"g (float16[N,24,H,W] x) => (float16[] y) {{ {nodes} }}", **weights)
    assert (
        len(check_every_candidate(source, {"x": normal((3, 24, 9, 11), "f2")}, 4e-3, monkeypatch))
        == 4
    )


@pytest.mark.parametrize(("rows", "columns", "cluster"), [(384, 512, 1), (512, 384, 2)])
def test_a_large_first_call_gets_the_config_with_the_fewest_waves(rows, columns, cluster):
    source = model(EPILOGUES["none"], "float16", 512, columns)
    session, reference = on_four_sms(source), open_session(source, "numpy")
    for count in (rows, 200):
        feeds = feeds_of("float16", count, 512, columns)
        assert_close(session.run(None, feeds)[0], reference.run(None, feeds)[0], 4e-3)
        texts = [code.text for code in latest_codes(session) if "pingpong" in code.name]
        assert [f", {cluster}>(a, weights" in text for text in texts] == [True] * (count == rows)


def test_untuned_only_a_large_m_fuses_its_epilogue_and_no_size_compiles_anything():
    source = model(EPILOGUES["gelu"], "float16", 64, 128)
    session, reference = on_four_sms(source), open_session(source, "numpy")
    for rows, expected in [(9, ["gemm_splitk_sm90", "pointwise"]), (300, ["gemm_pingpong_sm90"])]:
        feeds = feeds_of("float16", rows, 64, 128)
        assert_close(session.run(None, feeds)[0], reference.run(None, feeds)[0], 4e-3)
        assert latest_kernels(session) == expected
        backend_of(session).load = None


@pytest.mark.parametrize("rows", [41, 290])
def test_an_epilogue_checks_its_indices_but_not_those_of_spare_rows(rows, monkeypatch):
    nodes = "p = MatMul(x, w) e = Gather(w, i) y = Add(p, e)"
    source, feeds = (
        model(nodes, "float16", 64, 128, ", int64[N] i"),
        feeds_of("float16", rows, 64, 128),
    )
    feeds["i"] = np.arange(rows) % 64
    session, (expected,) = (
        on_four_sms(source),
        open_session(source, "numpy").run(None, feeds),
    )
    bad = {name: np.concatenate([x, x[:1]]) for name, x in feeds.items()}
    bad["i"][-1] = 64
    for _ in each_candidate(session, feeds, monkeypatch):
        with pytest.raises(cuonnx.InvalidArgument, match="Gather"):
            session.run(None, bad)
        assert_close(session.run(None, feeds)[0], expected, 4e-3)


@pytest.mark.parametrize(
    "nodes",
    [
        "p = MatMul(x, w) y = Softmax(p)",
        "p = MatMul(x, w) t = Transpose(p) y = Relu(t)",
        "p = MatMul(x, w) r = Relu(p) y = MatMul(r, w)  q = MatMul(p, w)",
        "p = MatMul(x, w) y = Cast<to=1>(p)",
    ],
    ids=["reduced", "reordered", "needed elsewhere", "of another type"],
)
def test_what_cannot_work_in_place_on_the_gemm_has_a_launch_of_its_own(nodes):
    source, feeds = model(nodes, "float16", 64, 64), feeds_of("float16", 5, 64, 64)
    source.graph.output[0].ClearField("type")
    names = ["y", "q"] if "q =" in nodes else ["y"]
    session = open_session(source)
    assert_close(
        session.run(names, feeds)[0], open_session(source, "numpy").run(names, feeds)[0], 4e-3
    )
    assert launches(session)[:2] == ["Linear", "Fusion"]


GATED = {
    "siblings": "g = MatMul(x, w) u = MatMul(x, v) s = Sigmoid(g) m = Mul(g, s) y = Mul(m, u)",
    "halves": "p = Gemm(x, both, b) u, g = Split<axis=1,num_outputs=2>(p) a=Gelu(g) y = Mul(u, a)",
}


@pytest.mark.parametrize(
    ("form", "kind", "rows", "kernel"),
    [
        ("siblings", "float16", 301, "gemm_pingpong_sm90"),
        ("halves", "float", 301, "gemm_pingpong_sm90"),
        ("halves", "bfloat16", 3, "gemm_weight_only"),
    ],
)
def test_a_gate_and_its_up_projection_share_an_epilogue(form, kind, rows, kernel, monkeypatch):
    dtype, tolerance = FLOAT_TYPES[kind]
    shapes = {"w": (72, 160), "v": (72, 160), "both": (72, 320), "b": (320,)}
    weights = {name: normal(shape, dtype, n, 0.1) for n, (name, shape) in enumerate(shapes.items())}
    source = parse(f"g ({kind}[N,72] x) => ({kind}[] y) {{ {GATED[form]} }}", **weights)
    session, feeds, ran = on_four_sms(source), {"x": normal((rows, 72), dtype)}, []
    (expected,) = open_session(source, "numpy").run(None, feeds)
    for _ in each_candidate(session, feeds, monkeypatch):
        assert_close(session.run(None, feeds)[0], expected, max(tolerance, 4e-3))
        ran.append(latest_kernels(session))
    assert [kernel] in ran
    assert ["pointwise"] in ran  # after cuBLASLt
