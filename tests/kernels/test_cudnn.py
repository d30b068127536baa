"""Which of cuDNN's plans may serve a convolution, and how the library is loaded."""

import gc

import numpy as np
import pytest

import cuonnx
from tests.double import nvidia
from tests.support import (
    FLOAT_TYPES,
    assert_close,
    each_candidate,
    latest_libraries,
    needs_gpu,
    normal,
    open_session,
    parse,
)

SHAPE = (2, 64, 14, 14)
PLANS = {
    "through float16": {"TENSOR_CORE", "DOWN_CONVERT_INPUTS"},
    "tensor cores": {"TENSOR_CORE"},
    "plain": set(),
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setenv("CUONNX_CACHE_DIR", str(tmp_path))
    with nvidia.two_gpus(monkeypatch) as machine:
        machine.plans = PLANS
        yield machine


def tune(kind="float", **options):
    dtype, _ = FLOAT_TYPES[kind]
    text = f"g ({kind}[1,16,3,3] x) => ({kind}[] y) {{ y = Conv(x, w) }}"
    source = parse(text, w=normal((8, 16, 2, 2), dtype)).SerializeToString()
    session = cuonnx.InferenceSession(source, None, [("CUDAExecutionProvider", options)])
    session.warmup({"x": normal((1, 16, 3, 3), dtype)})


@pytest.mark.parametrize(
    ("kind", "tf32", "tried"),
    [
        ("float", 1, {"tensor cores", "plain"}),
        ("float", 0, {"plain"}),
        ("bfloat16", 1, {"tensor cores", "plain"}),
    ],
)
def test_no_plan_that_converts_inputs_down_is_tried(machine, kind, tf32, tried):
    tune(kind, use_tf32=tf32)
    assert machine.plans_run == tried


@pytest.mark.parametrize("taps", [1, 3])
def test_a_bias_of_one_channel_has_no_address_to_give_a_library(taps, monkeypatch):
    text = "g (float[N,16,H,W] x) => (float[] y) { y = Conv(x, w, b) }"
    model = parse(text, w=normal((1, 16, taps, taps), scale=0.05), b=np.float32([3]))
    session, feeds = open_session(model, tf32=True), {"x": normal((2, 16, 5, 6))}
    (expected,) = open_session(model, "numpy").run(None, feeds)
    for _ in each_candidate(session, feeds, monkeypatch):
        assert_close(session.run(None, feeds)[0], expected, 2e-3)


def test_pathfinder_loads_cudnn_before_the_frontend_uses_it(machine):
    tune()
    assert machine.loaded == ["cudnn", "the frontend"]


def test_the_libraries_handles_are_destroyed_on_their_own_gpu(machine):
    tune(device_id=1)
    gc.collect()
    assert machine.plans_run
    assert machine.contexts == {1}


@needs_gpu
@pytest.mark.parametrize("scale", [2.0**30, 2.0**-40])
@pytest.mark.parametrize(("taps", "library"), [(3, "cuDNN"), (1, "cuBLASLt")])
def test_every_candidate_keeps_the_range_of_float32_with_tf32(taps, library, scale, monkeypatch):
    text = f"g (float{list(SHAPE)} x) => (float[] y) {{ y = Conv(x, w) }}"
    model = parse(text, w=normal((64, 64, taps, taps), seed=1, scale=1 / (8 * taps * scale)))
    session, feeds, used = open_session(model, tf32=True), {"x": normal(SHAPE, scale=scale)}, set()
    (expected,) = open_session(model, "numpy").run(None, feeds)
    assert np.abs(expected).max() > 1
    for _ in each_candidate(session, feeds, monkeypatch):
        assert_close(session.run(None, feeds)[0], expected, 6e-3)
        used.update(latest_libraries(session))
    assert library in used
