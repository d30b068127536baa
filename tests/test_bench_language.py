"""The benchmark's decoders, at a tiny size, give onnxruntime's logits with caches in place."""

import onnxruntime
import pytest

import cuonnx
from bench import gains, jobs, language, llama
from tests.support import assert_close, latest_kernels, open_session, plans

TINY = llama.Size(2, 64, 4, 2, 16, 128, vocabulary=96)


@pytest.mark.parametrize("bits", [4, 16])
def test_a_prompt_and_steps_on_a_shared_cache(bits, gpu, tmp_path):
    llama.write(path := tmp_path / "model.onnx", TINY, bits)
    session, setting = open_session(path), language.Setting(batch=2, prompt=5, slots=10)
    peer = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    ours = language.decode(cuonnx, session, TINY, setting)
    theirs = language.decode(onnxruntime, peer, TINY, setting, "cpu")
    assert_close(ours.logits, theirs.logits, 1e-2)
    assert jobs.relative_error(ours.logits, theirs.logits) < gains.MAX_DIFFERENCE
    assert "write_rows" in latest_kernels(session)


@pytest.mark.parametrize(("bits", "count"), [(4, 7), (16, 9)])
def test_the_launches_of_a_layer(bits, count, gpu, tmp_path):
    found = []
    for layers in (2, 3):
        llama.write(path := tmp_path / f"{layers}.onnx", size := TINY._replace(layers=layers), bits)
        language.decode(cuonnx, session := open_session(path), size, language.Setting(1, 2, 8))
        found.append(len(plans(session)[-1].launches))
    assert found[1] - found[0] == count
