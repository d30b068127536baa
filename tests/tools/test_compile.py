"""`cuonnx compile` leaves a cache from which another session starts without compiling."""

import json
from unittest import mock

import onnx
import pytest

import cuonnx
from cuonnx.runtime import race
from cuonnx.runtime.stored import store
from cuonnx.tools.cli import main
from tests.models import transformer, transformer_feeds
from tests.support import assert_close, open_session, trace_count

MODEL = transformer("bert-fp32-dynamo")


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUONNX_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(store, "MIN_NODES", 0)
    onnx.save(MODEL, "model.onnx")


def test_a_later_session_neither_traces_nor_times_anything(gpu, capsys, tmp_path):
    with mock.patch.object(race, "_time", wraps=race._time) as timed:
        assert main(["compile", "model.onnx", "--shape", "input_ids=1x8,2x5", "--json"]) == 0
    assert timed.called
    report = json.loads(capsys.readouterr().out)
    assert [case["inputs"]["input_ids"] for case in report["cases"]] == [[1, 8], [2, 5]]
    assert report["entries"] == len([*(tmp_path / "cache").iterdir()])

    session, reference = cuonnx.InferenceSession("model.onnx"), open_session(MODEL, "numpy")
    with mock.patch.object(race, "_time", side_effect=AssertionError):
        for feeds in transformer_feeds(1, 8), transformer_feeds(2, 5):
            assert_close(session.run(None, feeds)[0], reference.run(None, feeds)[0], 1e-2)
            session.warmup(feeds)
    assert trace_count(session) == 0


def test_the_text_names_the_cache_and_the_shapes(gpu, capsys, tmp_path):
    assert main(["compile", "model.onnx", "--shape", "input_ids=1x4"]) == 0
    printed = capsys.readouterr().out
    assert str(tmp_path / "cache") in printed
    assert "input_ids [1, 4]" in printed


def test_it_needs_a_gpu(capsys):
    assert main(["compile", "model.onnx", "--cpu"]) == 1
    assert "only a GPU runs compiled code" in capsys.readouterr().err


def test_a_cache_that_cannot_be_written_is_an_error(gpu, capsys, monkeypatch):
    monkeypatch.setenv("CUONNX_CACHE_DIR", "model.onnx/cache")
    assert main(["compile", "model.onnx"]) == 1
    assert "cannot write the disk cache" in capsys.readouterr().err
