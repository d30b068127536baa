"""GPUs before Hopper split K and long KV caches through global memory, and fuse their epilogues."""

from unittest import mock

import pytest

from cuonnx.kernels.conv.implicit_gemm import ImplicitGemm
from cuonnx.kernels.conv.tiling import Config, Tile
from tests.kernels import test_attention, test_convolution, test_pingpong
from tests.ops.test_quantization import matmul_nbits_model
from tests.support import (
    assert_close,
    backend_of,
    each_candidate,
    latest_kernels,
    normal,
    open_session,
    pretend_sm_count,
)


@pytest.fixture(params=["sm_75", "sm_89"], autouse=True)
def older_gpu(request, monkeypatch):
    monkeypatch.setenv("CUONNX_TARGET", request.param)


def splits(model, feeds, tolerance=4e-3):
    """Checks a few calls, each of which needs the counters back at 0, and names the kernels."""
    session, (expected,) = open_session(model), open_session(model, "numpy").run(None, feeds)
    backend = backend_of(pretend_sm_count(session, 64))
    with mock.patch.object(backend, "scratch", wraps=backend.scratch) as scratch:
        for _ in range(3):
            assert_close(session.run(None, feeds)[0], expected, tolerance)
    assert scratch.called
    return latest_kernels(session)


@pytest.mark.parametrize(("tile", "split_k"), [(Tile(64, 48), 8), (Tile(128, 64), 3)])
def test_a_convolution_splits_k(tile, split_k, monkeypatch):
    test_convolution.force(monkeypatch, ImplicitGemm, Config(tile, split_k))
    model = test_convolution.layer("float16", "Conv<pads=[1,1,1,1]>", (72, 136, 3, 3), 136)
    feeds = {"x": normal((1, 136, 13, 11), "f2"), "r": normal((1, 72, 13, 11), "f2")}
    assert "conv_implicit_gemm" in splits(model, feeds)


def test_quantised_weights_split_k():
    model, *_ = matmul_nbits_model(4, 32, 1024, 144, "float16")
    assert splits(model, {"a": normal((1, 41, 1024), "f2", scale=0.2)}) == ["gemm_dequantizing"]


@pytest.mark.parametrize(("queries", "kernel"), [(2, "attention_decode"), (19, "attention")])
def test_attention_splits_a_long_cache(queries, kernel):
    model = test_attention.model("float16", "additive", 16)
    assert kernel in splits(model, test_attention.feeds("float16", queries, 1100, 16))


@pytest.mark.parametrize("epilogue", ["none", "gate"])
def test_a_gemm_has_candidates_that_fuse_its_epilogue(epilogue, monkeypatch):
    model = test_pingpong.model(test_pingpong.EPILOGUES[epilogue], "float16", 328, 104)
    feeds, ran = test_pingpong.feeds_of("float16", 141, 328, 104), []
    session, (expected,) = open_session(model), open_session(model, "numpy").run(None, feeds)
    for _ in each_candidate(session, feeds, monkeypatch):
        assert_close(session.run(None, feeds)[0], expected, 4e-3)
        ran.append(latest_kernels(session))
    assert ["conv_implicit_gemm"] in ran
