"""The measurements. Each is a generator that runs in a process of its own.

The code before a job's `yield` is preparation, which jobs do in parallel. The code after it runs
while no other job does, and returns the figures.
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

from bench import decoders, engines, minilm, speech, vision
from bench.models import LENGTH, OUTSIDE, Variant, export

BATCHES = (1, 32)
MAX_ERROR = 1e-2  # relative to onnxruntime on the CPU; fp16 and TF32 give about 1e-3
STREAMS = {  # by the name of the stream and of its row: the engine, and its options
    (name, engine): (engine, {})
    for name in (*minilm.STREAMS, *vision.STREAMS, *speech.STREAMS)
    for engine in ("cuonnx", "onnxruntime")
} | {
    (name, "onnxruntime, HEURISTIC"): ("onnxruntime", {"cudnn_conv_algo_search": "HEURISTIC"})
    for name in ("pages", "sentences")
}
_WARM = """import cuonnx, pickle, sys
session = cuonnx.InferenceSession(sys.argv[1])
for feeds in pickle.load(sys.stdin.buffer):
    session.run(None, feeds)"""


def build(variant: Variant, work: Path):
    """Exports a model, and saves onnxruntime's results on the CPU as the reference."""
    if not variant.path(work).exists():
        export(variant, variant.path(work))
    session = engines.on_cpu(variant.path(work))
    for batch in BATCHES:
        np.save(work / f"{variant}-{batch}.npy", session.run(None, variant.feeds(batch))[0])
    yield
    return {}


def gpu_rate():
    """Measures the TFLOP/s of large fp16 GEMMs, which shows whether the GPU is throttled."""
    if gpu() == "no GPU":
        raise engines.Missing("no GPU")
    import cupy

    side = 8192
    a, b, c = cupy.random.default_rng(0).standard_normal((3, side, side), dtype="f4").astype("f2")

    def multiply() -> None:
        cupy.dot(a, b, out=c)
        cupy.cuda.Device().synchronize()

    multiply()
    yield
    return {"TFLOP/s": round(2 * side**3 / median_ms(multiply, least=1000) / 1e9)}


def cuonnx_fixed(variant: Variant, work: Path):
    session = engines.open_session(engines.library("cuonnx"), variant.path(work))
    for batch in reversed(BATCHES):
        engines.compile_candidates(session, variant.feeds(batch))
    yield
    figures = {}
    for batch in BATCHES:
        feeds = variant.feeds(batch)
        session.warmup(feeds)
        figures[batch] = {
            "run": measure(engines.plain_run(session, feeds), variant, batch, work),
            "gpu": measure(engines.cuonnx_on_gpu(session, feeds), variant, batch, work),
        }
    return figures


def onnxruntime_fixed(variant: Variant, work: Path):
    """Times plain `run`, and the fastest of the aids that onnxruntime accepts for this model."""
    path = variant.path(work)
    session = engines.open_session(engines.library("onnxruntime"), path)
    examples = {batch: _expected(variant, batch, work) for batch in BATCHES}
    aids = [{}, {"prefer_nhwc": 1} if variant.is_convolutional else {"fused": True}]
    tuned = {batch: [] for batch in BATCHES}
    for aid in aids:
        try:
            file = engines.fuse_for_onnxruntime(path) if aid.pop("fused", False) else path
            for batch, example in examples.items():
                feeds = variant.feeds(batch)
                # The exporter of these leaves arithmetic on sizes to the CPU.
                sizes = {"batch": batch, "length": LENGTH} if variant.model in OUTSIDE else {}
                tuned[batch].append(engines.onnxruntime_tuned(file, feeds, example, sizes, **aid))
        except Exception as error:
            print(f"{variant} is timed with one aid fewer: {error!r:.200}")
    yield
    figures = {}
    for batch in BATCHES:
        run = measure(engines.plain_run(session, variant.feeds(batch)), variant, batch, work)
        options = [measure(call, variant, batch, work) for call in tuned[batch]]
        best = min(options, key=lambda f: f.get("ms", np.inf), default={"failed": "no CUDA graph"})
        figures[batch] = {"run": run, "gpu": best}
    return figures


def torch_fixed(variant: Variant, work: Path):
    calls = {batch: engines.torch_compiled(variant, variant.feeds(batch)) for batch in BATCHES}
    for run, _ in [*calls.values()] * 3:
        run()
    yield
    return {batch: measure(call, variant, batch, work) for batch, call in calls.items()}


def first_result(engine: str, variant: Variant, work: Path, cache: Path):
    """Times loading and a first call, in a process new to the GPU, and then measures memory."""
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
        figures["launches"] = sum(
            len(stage.executable.plan.launches) for stage in engines.stages(session)
        )
    return figures


def stream(engine: str, name: str, folder: Path, options: dict):
    imported = engines.library(engine)
    if name in vision.STREAMS:
        path, calls = folder / f"{vision.STREAMS[name]}.onnx", vision.stream(name, folder)
    else:
        path, calls = folder / "model.onnx", minilm.stream(name)
    reference = engines.on_cpu(path)
    expected = {n: reference.run(None, calls[n])[0] for n in range(0, len(calls), len(calls) // 10)}
    _warm_disk_cache(engine, path, calls[:1])
    yield
    session = engines.open_session(imported, path, **options)
    times, errors = [], []
    for n, feeds in enumerate(calls):
        (result,) = _timed(times, session.run, None, feeds)
        if n in expected:
            errors.append(relative_error(result, expected[n]))
    return _stream_figures(times) | _verdict(np.max(errors), session)


def listening(engine: str, name: str, folder: Path, options: dict):
    """Times Silero. Each call is checked from the state that the engine itself has reached."""
    imported, path = engines.library(engine), folder / f"{speech.STREAMS[name]}.onnx"
    calls, state = speech.chunks(speech.CALLS, batch=2), speech.first_state(batch=2)
    reference = engines.on_cpu(path)
    _warm_disk_cache(engine, path, [calls[0] | {"state": state}])
    yield
    session = engines.open_session(imported, path, **options)
    times, results = [], []
    for feeds in calls:
        feeds["state"] = state
        chance, state = _timed(times, session.run, None, feeds)
        results.append((chance, state))
    expected = [reference.run(None, feeds) for feeds in calls[::10]]
    errors = [
        relative_error(*(np.array([y[n] for y in ys]) for ys in (results[::10], expected)))
        for n in (0, 1)
    ]
    return _stream_figures(times) | _verdict(np.max(errors), session)


def speaking(engine: str, name: str, folder: Path, options: dict):
    """Times Piper. It rounds each sound's length up, so TF32 can shift a waveform by a frame."""
    imported, path = engines.library(engine), folder / f"{speech.STREAMS[name]}.onnx"
    calls, reference = speech.sentences(folder), engines.on_cpu(path)
    expected = [reference.run(None, feeds)[0] for feeds in calls]
    _warm_disk_cache(engine, path, calls[:1])
    yield
    session = engines.open_session(imported, path, **options)
    times = []
    results = [_timed(times, session.run, None, feeds)[0] for feeds in calls]
    errors = [
        relative_error(*map(speech.spectrum, pair)) for pair in zip(results, expected, strict=True)
    ]
    return _stream_figures(times) | _verdict(np.median(errors), session)


def decoding(engine: str, name: str, folder: Path):
    """Times decoding. Logits are checked along the engine's own tokens, as TF32 can flip a tie."""
    imported, path = engines.library(engine), folder / f"{name}.onnx"
    prompt, reference = decoders.PROMPTS[name], engines.on_cpu(path)

    def feeds(tokens: list[int], past: int) -> engines.Feeds:
        return decoders.text_feeds(np.array([tokens]), past) | decoders.blank_cache(
            reference, 1, past
        )

    _warm_disk_cache(engine, path, [feeds(prompt, 0), feeds(prompt[:1], len(prompt))])
    yield
    start = time.perf_counter()
    session = engines.open_session(imported, path)
    opening = time.perf_counter() - start
    decoder = engines.cuonnx_decoder if engine == "cuonnx" else engines.onnxruntime_decoder
    step, cache = decoder(session, decoders.blank_cache(reference))
    times = []
    for _ in range(3):
        steps = decoders.greedy(step, cache, prompt)
        tokens, logits = zip(
            *(_timed(times, next, steps) for _ in range(decoders.STEPS)), strict=True
        )
    (expected,) = reference.run(["logits"], feeds([*prompt, *tokens[:-1]], 0))
    first, second, third = np.reshape(times, (3, -1))
    error = relative_error(np.array(logits), expected[0, -decoders.STEPS :])
    figures = {"first call s": first[0], "rest s": first[1:].sum(), "opening s": opening}
    figures |= {"second ms": 1e3 * second.mean(), "third ms": 1e3 * third.mean()}
    return figures | _verdict(error, session)


def agreement(folder: Path):
    """Returns each tier's least cosine with onnxruntime, over the tokens of real sentences."""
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
    """Returns each tier's error against onnxruntime without TF32, and whether classes agree."""
    path, feeds = folder / f"{name}.onnx", vision.real_feeds(name, folder)
    (expected,) = engines.on_cpu(path).run(None, feeds)

    def classes(y: np.ndarray) -> np.ndarray:
        return y > 0.5 if name == "detector" else y.argmax(-1)

    results = {tier: s.run(None, feeds)[0] for tier, s in engines.tiers(path, use_tf32=0).items()}
    yield
    same = all(np.array_equal(classes(y), classes(expected)) for y in results.values())
    errors = {tier: relative_error(y, expected) for tier, y in results.items()}
    return errors | {"same classes": same}


def on_cpu(engine: str, folder: Path):
    session = __import__(engine).InferenceSession(
        str(folder / "model.onnx"), providers=["CPUExecutionProvider"]
    )
    call, _ = engines.plain_run(session, minilm.random_feeds(8, 128, seed=0))
    call()
    yield
    return {"ms": median_ms(call, warm_ups=2, least=10), "cores": os.cpu_count()}


def _warm_disk_cache(engine: str, path: Path, calls: list[engines.Feeds]) -> None:
    if engine == "cuonnx":
        subprocess.run([sys.executable, "-c", _WARM, path], input=pickle.dumps(calls), check=True)


def _timed(times: list[float], function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    times.append(time.perf_counter() - start)
    return result


def _stream_figures(times: list[float]) -> dict:
    ms = 1e3 * np.array(times[1:])
    return {
        "seconds": ms.sum() / 1e3,
        "median ms": np.median(ms),
        "p99 ms": np.percentile(ms, 99),
        "first s": times[0],
        "slowest ms": sorted(ms)[-5:],
    }


def _verdict(error: float, session) -> dict:
    """Records the error and cuonnx's trace count. The tables hide all figures beside "wrong"."""
    figures = {"error" if error < MAX_ERROR else "wrong": error}
    if hasattr(session, "_session_state"):
        figures["traces"] = session._session_state.dispatcher.trace_count
    return figures


def measure(call: engines.TimedCall, variant: Variant, batch: int, work: Path) -> dict:
    """Checks a call's result, and times the call only if that is right."""
    run, to_numpy = call
    for _ in range(3):
        run()
    error = relative_error(to_numpy(run()), _expected(variant, batch, work))
    return {"ms": median_ms(run), "error": error} if error < MAX_ERROR else {"wrong": error}


def median_ms(run, warm_ups: int = 10, least: int = 50) -> float:
    times, end = [], time.perf_counter() + 0.3
    while len(times) < warm_ups + least or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[warm_ups:])


def _expected(variant: Variant, batch: int, work: Path) -> np.ndarray:
    return np.load(work / f"{variant}-{batch}.npy")


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    expected = expected.astype("f8")
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def gpu() -> str:
    """Returns the name of GPU 0, or "no GPU"."""
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        return _nvidia_smi("name")
    return "no GPU"


def _gpu_mebibytes() -> int:
    return int(_nvidia_smi("memory.used")) if gpu() != "no GPU" else 0


def _nvidia_smi(field: str) -> str:
    command = ["nvidia-smi", "--id=0", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    return subprocess.check_output(command, text=True).strip()
