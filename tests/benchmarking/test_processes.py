"""The processes in which `benchmark` times its rows."""

import os
import subprocess
import sys
import time
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import onnx
import psutil
import pytest

import cuonnx
from cuonnx.api.ort.providers import CPU, CUDA
from cuonnx.benchmarking import process
from cuonnx.benchmarking.process import in_a_process
from tests.benchmarking.test_benchmark import CONV, MODEL, bench
from tests.support import needs_gpu, parse

# Python runs this as it starts. It prints, and makes onnxruntime's bound calls end the process.
CRASHING = """
import os, sys, onnxruntime
print("hello", end="", flush=True)
def crash(*_):
    print("illegal address", file=sys.stderr, flush=True)
    os._exit(9)
onnxruntime.InferenceSession.run_with_iobinding = crash
"""


def test_a_script_needs_no_guard_and_may_have_patched_onnxruntime(tmp_path):
    onnx.save(MODEL, tmp_path / "model.onnx")
    (tmp_path / "script.py").write_text(
        f"import sys; sys.path.insert(0, {os.path.dirname(cuonnx.__path__[0])!r})\n"
        "import cuonnx\n"
        "print('started')\n"
        "cuonnx.patch_onnxruntime()\n"
        f"providers = [({CPU!r}, dict(precision='fp16'))]\n"
        "report = cuonnx.benchmark('model.onnx', seconds=0, providers=providers)\n"
        "print(report.agrees, report.cases[0]['same_precision'], len(report.rows))"
    )
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("started\nTrue True 4\n", "")


def test_a_crash_is_a_row(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(CRASHING)
    monkeypatch.syspath_prepend(tmp_path)
    report = bench()
    failures = [row["failure"] for row in report.rows]
    assert failures == ["", "", "", "its process has died: illegal address"]
    assert (report.agrees, report.cases[0]["tuned_speedup"]) == (True, None)


def test_a_process_that_hangs_is_stopped():
    before = psutil.Process().children()
    with pytest.raises(cuonnx.Fail, match="was stopped after"):
        in_a_process(partial(time.sleep, 600), timeout=0.2)
    assert psutil.Process().children() == before


def test_gpu_memory_is_read_while_the_process_lives(monkeypatch):
    def status():
        return SimpleNamespace(memory_used=1000 + 70 * len(psutil.Process().children()))

    monkeypatch.setattr(process, "Device", lambda index: SimpleNamespace(status=status))
    assert in_a_process(partial(nullcontext, "result"), gpu=0)[:2] == ("result", 70)


def test_a_registered_operator_is_timed_in_this_process():
    cuonnx.register_op("Twice", lambda op, x: x + x, domain="benchmarked")
    model = parse(
        """<ir_version: 10, opset_import: ["" : 20, "benchmarked" : 1]>
        g (float[2] x) => (float[2] y) { y = benchmarked.Twice(x) }"""
    )
    (case,) = bench(model).cases
    assert [row["calls"] for row in case["rows"]] == [5, 5, None]
    assert "cannot run this" in case["peer_failure"]


@needs_gpu
def test_each_row_runs_on_a_real_gpu():
    report = bench(CONV, {"N": 64}, CUDA, precisions=["fp32", "fp16"])
    assert report.agrees
    for row in report.rows:
        assert (row["failure"], row["fault"]) == ("", "")
        assert row["provider"] == CUDA or row["engine"] == "onnxruntime"
        assert row["gpu_bytes"] is None or row["gpu_bytes"] > 0
    assert any(row["gpu_bytes"] for row in report.rows)  # Other tests free memory meanwhile.
