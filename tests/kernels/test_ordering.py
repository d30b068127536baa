"""The kernels of scans, scatters and sorts: they compile, and select from long rows."""

import numpy as np
import pytest

from cuonnx.compiler.target import Target
from cuonnx.cuda import nvrtc
from cuonnx.runtime.memory import batched_copy
from tests.double import CpuBackend
from tests.support import assert_close, normal, open_session, parse

KINDS = {"float": "f4", "double": "f8", "float16": "f2", "int8": "i1", "int64": "i8"}


@pytest.fixture
def loaded(monkeypatch):
    """The hand-written kernels that the double is given."""
    codes, load = [], CpuBackend.load

    def noting(backend, new, *, index64):
        codes.extend(code for code in new if '.cu"' in code.text and code != batched_copy.CODE)
        return load(backend, new, index64=index64)

    monkeypatch.setattr(CpuBackend, "load", noting)
    return codes


def assert_compile(codes):
    for architecture, index64 in [(90, False), (75, True)]:
        cubins = nvrtc.compile_all(
            [code.source(index64=index64) for code in codes], Target.of(architecture)
        )
        assert all(cubin.startswith(b"\x7fELF") for cubin in cubins)


@pytest.mark.parametrize("kind", KINDS)
def test_scans_scatters_and_sorts_compile(kind, loaded):
    model = f"""g ({kind}[N] x, int64[N] i) => ({kind}[] y)
        <int64 zero = {{0}}, int64[1] k = {{2}}> {{
        a = ScatterElements<reduction="add">(x, i, x)  b = ScatterElements<reduction="mul">(a, i, x)
        c = ScatterElements<reduction="max">(b, i, x)  d = ScatterElements<reduction="min">(c, i, x)
        e = CumSum(d, zero)  y, at = TopK(e, k)
    }}"""
    open_session(model, double=True).run(None, {"x": np.ones(3, KINDS[kind]), "i": [0, 1, 1]})
    assert {"scatter", "across_tiles", "merge_runs"} <= {code.name for code in loaded}
    assert_compile(loaded)


@pytest.mark.parametrize("kind", ["float", "double", "float16"])
def test_roi_align_compiles(kind, loaded):
    inputs = f"{kind}[1,8,H,W] x, {kind}[1,4] r, int64[1] b"
    model = f"g ({inputs}) => ({kind}[] y) {{ y = RoiAlign(x, r, b) }}"
    feeds = {"x": normal((1, 8, 3, 3), KINDS[kind]), "r": np.ones((1, 4), KINDS[kind]), "b": [0]}
    open_session(model, double=True).run(None, feeds)
    assert [code.name for code in loaded] == ["roi_align"]
    assert_compile(loaded)


def test_nms_compiles_and_a_fixed_short_length_needs_no_merge_or_carry(loaded):
    model = """g (float[1,9,4] boxes, float[1,2,9] scores) => (int64[] y) <int64 most = {3}> {
        y = NonMaxSuppression(boxes, scores, most)
    }"""
    feeds = {"boxes": normal((1, 9, 4)), "scores": normal((1, 2, 9))}
    open_session(parse(model), double=True).run(None, feeds)
    assert {code.name for code in loaded} == {"sort_tiles", "nms", "within_tiles", "search"}
    assert_compile(loaded)


@pytest.mark.parametrize(
    ("shape", "k", "order"),
    [((2, 270_001), 7, "random"), ((270, 2100), 256, "ties"), ((1, 530_000), 1, "rising")],
)
def test_a_small_k_of_many_keys_is_selected_in_long_runs(shape, k, order):
    x = np.random.default_rng(0).standard_normal(shape, "f4")
    x = {"random": x, "ties": x.round(), "rising": np.sort(x)}[order]
    x[0, 4::99_999] = np.nan if order == "random" else x[0, 0]
    text = "g (float[R,N] x, int64[1] k) => (float[] y, int64[] at) { y, at = TopK(x, k) }"
    feeds = {"x": x, "k": np.array([k])}
    results = (open_session(text, tier).run(["at"], feeds)[0] for tier in ("compiled", "numpy"))
    assert_close(*results)
