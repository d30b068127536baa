"""The measurements. Each is a generator that runs in a process of its own.

What comes before its `yield` is preparation, which jobs do side by side. What comes after has the
machine to itself, and returns the figures.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from bench import engines, minilm, vision
from bench.models import Variant, export

BATCHES = (1, 32)
MOST_ERROR = 1e-2  # relative to onnxruntime on the CPU; fp16 and TF32 give about 1e-3
STREAMS = {  # by the name of the stream and of its row: the engine, and its options
    (name, engine): (engine, {})
    for name in (*minilm.STREAMS, *vision.STREAMS)
    for engine in ("cuonnx", "onnxruntime")
} | {("pages", "onnxruntime, HEURISTIC"): ("onnxruntime", {"cudnn_conv_algo_search": "HEURISTIC"})}
_WARM = """import cuonnx, pickle, sys
cuonnx.InferenceSession(sys.argv[1]).run(None, pickle.load(sys.stdin.buffer))"""


def build(variant: Variant, work: Path):
    """Export a model, and compute what onnxruntime makes of it."""
    if not variant.path(work).exists():
        export(variant, variant.path(work))
    session = engines.on_cpu(variant.path(work))
    for batch in BATCHES:
        np.save(work / f"{variant}-{batch}.npy", session.run(None, variant.feeds(batch))[0])
    yield
    return {}


def cuonnx_fixed(variant: Variant, work: Path):
    session = engines.open_session(engines.library("cuonnx"), variant.path(work))
    session.run(None, variant.feeds(1))
    yield
    figures = {}
    for batch in BATCHES:
        feeds = variant.feeds(batch)
        session.warmup(feeds)
        figures[batch] = {
            "run": _measure(engines.plain_run(session, feeds), variant, batch, work),
            "gpu": _measure(engines.cuonnx_on_gpu(session, feeds), variant, batch, work),
        }
    return figures


def onnxruntime_fixed(variant: Variant, work: Path):
    """Tuned is the faster of the file as exported, and either channels-last or the file fused."""
    path = variant.path(work)
    session = engines.open_session(engines.library("onnxruntime"), path)
    tuned = {batch: [engines.onnxruntime_tuned(path, variant.feeds(batch))] for batch in BATCHES}
    try:
        options = {"prefer_nhwc": 1} if variant.is_convolutional else {}
        other = path if options else engines.fuse_for_onnxruntime(path)
        for batch in BATCHES:
            tuned[batch].append(engines.onnxruntime_tuned(other, variant.feeds(batch), **options))
    except Exception as error:
        print(f"{variant} is timed only as exported: {error!r:.200}")
    yield
    figures = {}
    for batch in BATCHES:
        run = _measure(engines.plain_run(session, variant.feeds(batch)), variant, batch, work)
        options = [_measure(call, variant, batch, work) for call in tuned[batch]]
        figures[batch] = {"run": run, "gpu": min(options, key=lambda f: f.get("ms", np.inf))}
    return figures


def torch_fixed(variant: Variant, batch: int, work: Path):
    call = engines.torch_compiled(variant, variant.feeds(batch))
    for _ in range(3):
        call[0]()
    yield
    return _measure(call, variant, batch, work)


def first_result(engine: str, variant: Variant, work: Path, cache: Path):
    """From the path to a result, in a process that has not touched the GPU; and then its memory."""
    if engine == "cuonnx":  # NVRTC has a cache of its own.
        os.environ.update(CUONNX_CACHE_DIR=str(cache), CUDA_CACHE_PATH=str(cache / "cuda"))
    imported = engines.library(engine)
    yield
    before = _gpu_mebibytes()
    start = time.perf_counter()
    session = engines.open_session(imported, variant.path(work))
    session.run(None, variant.feeds(1))
    figures = {"seconds": time.perf_counter() - start, "MiB": {}}
    for batch in BATCHES:
        for _ in range(3):
            session.run(None, variant.feeds(batch))
        figures["MiB"][batch] = _gpu_mebibytes() - before
    if engine == "cuonnx":
        ((branch,),) = session._engine.programs.values()
        figures["launches"] = sum(len(runner.plan.launches) for runner in branch.runners)
    return figures


def stream(engine: str, name: str, folder: Path, options: dict):
    imported = engines.library(engine)
    if name in vision.STREAMS:
        path, calls = folder / f"{vision.STREAMS[name]}.onnx", vision.stream(name, folder)
    else:
        path, calls = folder / "model.onnx", minilm.stream(name)
    reference = engines.on_cpu(path)
    expected = {n: reference.run(None, calls[n])[0] for n in range(0, len(calls), len(calls) // 10)}
    if engine == "cuonnx":  # This warms the disk cache, from another process.
        subprocess.run(
            [sys.executable, "-c", _WARM, path], input=pickle.dumps(calls[0]), check=True
        )
    yield
    session = engines.open_session(imported, path, **options)
    times, errors = [], []
    for n, feeds in enumerate(calls):
        start = time.perf_counter()
        (result,) = session.run(None, feeds)
        times.append(time.perf_counter() - start)
        if n in expected:
            errors.append(_error(result, expected[n]))
    if not max(errors) < MOST_ERROR:
        return {"wrong": max(errors)}
    ms = 1e3 * np.array(times[1:])
    figures = {
        "seconds": ms.sum() / 1e3,
        "median ms": np.median(ms),
        "p99 ms": np.percentile(ms, 99),
    }
    figures |= {"first s": times[0], "slowest ms": sorted(ms)[-5:], "error": max(errors)}
    return figures | ({"walks": session._engine.walks} if engine == "cuonnx" else {})


def agreement(folder: Path):
    """The least cosine with onnxruntime, over the tokens of real sentences, in each tier."""
    path, feeds = folder / "model.onnx", minilm.sentences(folder)
    (expected,) = engines.on_cpu(path).run(None, feeds)
    cosines = {}
    for tier, session in engines.tiers(path).items():
        a, b = session.run(None, feeds)[0].astype("f8"), expected.astype("f8")
        cosines[tier] = (
            (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)
        ).min()
    yield
    return cosines


def published(name: str, folder: Path):
    """The error against onnxruntime in each tier with TF32 off, and whether the classes agree."""
    path, feeds = folder / f"{name}.onnx", vision.real_feeds(name, folder)
    (expected,) = engines.on_cpu(path).run(None, feeds)

    def classes(y: np.ndarray) -> np.ndarray:
        return y > 0.5 if name == "detector" else y.argmax(-1)

    results = {tier: s.run(None, feeds)[0] for tier, s in engines.tiers(path, use_tf32=0).items()}
    yield
    same = all(np.array_equal(classes(y), classes(expected)) for y in results.values())
    return {tier: _error(y, expected) for tier, y in results.items()} | {"same classes": same}


def on_cpu(engine: str, folder: Path):
    session = __import__(engine).InferenceSession(
        str(folder / "model.onnx"), providers=["CPUExecutionProvider"]
    )
    call, _ = engines.plain_run(session, minilm.random_feeds(8, 128, seed=0))
    call()
    yield
    return {"ms": _median_ms(call, warm_ups=2, least=10), "cores": os.cpu_count()}


def _measure(call: engines.Call, variant: Variant, batch: int, work: Path) -> dict:
    """A wrong result is not timed."""
    run, to_numpy = call
    for _ in range(3):
        run()
    error = _error(to_numpy(run()), np.load(work / f"{variant}-{batch}.npy"))
    return {"ms": _median_ms(run), "error": error} if error < MOST_ERROR else {"wrong": error}


def _median_ms(run, warm_ups: int = 10, least: int = 50) -> float:
    times = []
    while len(times) < warm_ups + least or sum(times) < 0.3:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[warm_ups:])


def _error(actual: np.ndarray, expected: np.ndarray) -> float:
    expected = expected.astype("f8")
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def card() -> str:
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        return _nvidia_smi("name")
    return "no GPU"


def _gpu_mebibytes() -> int:
    return int(_nvidia_smi("memory.used")) if card() != "no GPU" else 0


def _nvidia_smi(field: str) -> str:
    command = ["nvidia-smi", "--id=0", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    return subprocess.check_output(command, text=True).strip()
