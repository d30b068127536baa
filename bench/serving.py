"""What a service sees: threads, many paths, loops and memory. Run `python -m bench.serving`."""

from __future__ import annotations

import contextlib
import functools
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import cuonnx
from bench import branching, engines, jobs, models, report
from bench.branching import links, normal, parse

CPU = "CPUExecutionProvider"
MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}


def open_session(model, provider: str = engines.CUDA):
    return cuonnx.InferenceSession(model.SerializeToString(), providers=[provider])


def calls_per_second(session, feeds, threads: int, seconds: float = 1) -> float:
    def work(_) -> int:
        calls = 0
        while time.perf_counter() < end:
            session.run(None, feeds)
            calls += 1
        return calls

    with ThreadPoolExecutor(threads) as pool:
        end = time.perf_counter() + seconds
        return sum(pool.map(work, range(threads))) / seconds


def threads(path: Path) -> Iterator[list[str]]:
    session, feeds = engines.open_session(cuonnx, path), models.text_feeds(1, 64)
    session.warmup(feeds)
    calls_per_second(session, feeds, 8)
    for count in (1, 2, 4, 8):
        rate = statistics.median(calls_per_second(session, feeds, count) for _ in range(3))
        yield [f"MiniLM at 1 x 64 tokens, threads: {count}", f"{rate:,.0f} calls a second"]


def many_paths(provider: str) -> Iterator[list[str]]:
    def milliseconds(calls) -> float:
        start = time.perf_counter()
        for call in calls:
            session.run(None, call)
        return 1e3 * (time.perf_counter() - start) / len(calls)

    for graph in (branching.experts, branching.flags, branching.ragged):
        (model, feeds), random = graph(), np.random.default_rng(0)
        session = open_session(model, provider)
        milliseconds([feeds(random) for _ in range(60)])
        calls = [feeds(random) for _ in range(20)]
        fresh, _, repeated = (milliseconds(calls) for _ in range(3))
        name = f"`{graph.__name__}` after 60 calls, on the {'CPU' if provider == CPU else 'GPU'}"
        yield [name, f"{fresh:.2f} ms for fresh feeds, {repeated:.2f} for repeated ones"]


def loop() -> Iterator[list[str]]:
    text = """g (int64 n, float[64,64] x) => (float[] y) {
        y = Loop(n, , x) <body = b (int64 i, bool c, float[64,64] h) => (bool d, float[64,64] t) {
            m = MatMul(h, w)  t = Tanh(m)  d = Identity(c) }> }"""
    model, feeds = parse(text, w=normal((64, 64), scale=0.1)), {"x": normal((64, 64))}
    feeds["n"] = np.array(1000)
    for name in ("cuonnx", "onnxruntime"):
        with contextlib.suppress(engines.Missing):
            new = engines.library(name).InferenceSession
            session = new(model.SerializeToString(), providers=[engines.CUDA])
            each = jobs.median_ms(functools.partial(session.run, None, feeds), warm_ups=3, least=7)
            yield [f"A `Loop` of 1,000 small MatMuls and Tanhs, {name}", f"{each:.1f} µs a turn"]


def weights() -> list[str]:
    heads = {f"w{n}": normal((1024, 1024), n) for n in range(8)}
    nodes, outputs = links("y# = MatMul(x, w#)", 8), links(", float[] y#", 8)[1:]
    session = open_session(parse(f"g (float[N,1024] x) => ({outputs}) {{ {nodes} }}", **heads))
    random = np.random.default_rng(0)
    for _ in range(60):
        names = [f"y{n}" for n in sorted(random.permutation(8)[: random.integers(1, 9)])]
        session.run(names, {"x": normal((4, 1024))})
    size = session._session_state.dispatcher.context.weights.size
    return ["32 MiB of weights, after 60 subsets of eight heads", f"{size / 2**20:.1f} MiB"]


def peak_memory() -> Iterator[list[str]]:
    chain = (
        f"g (float[N] x0) => (float[] x60) {branching.CONSTANTS} {{ {links(branching.IF, 60)} }}"
    )
    roi_align = """g (float[1,64,50,68] x, float[R,4] r, int64[R] b) => (float[] y) {
        y = RoiAlign<output_height=7, output_width=7>(x, r, b) }"""
    boxes = np.array([[0, 0, 67, 49]] + [[5, 5, 11, 11]] * 299, "f4")
    image = {"x": normal((1, 64, 50, 68)), "r": boxes, "b": np.zeros(300, "i8")}
    for name, text, feeds in [
        ("60 `If`s over 8 MB", chain, {"x0": normal(2_000_000)}),
        ("RoiAlign of 299 small boxes and a large one", roi_align, image),
    ]:
        session = open_session(parse(text), CPU)
        tracemalloc.start()
        session.run(None, feeds)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        yield [f"{name}, on the CPU", f"{peak / 1e6:.0f} MB at the peak"]


def main() -> None:
    rows = [*many_paths(CPU), *peak_memory()]
    if cuonnx.get_device() == "GPU":
        print(f"On one {cuonnx.Device().name}\n")
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "minilm.onnx")
            models.export(models.Variant("bert", "fp32", "torchscript"), path, **MINILM)
            rows += [*threads(path), *many_paths(engines.CUDA), *loop(), weights()]
    print(report.table("Measure|Result", rows))


if __name__ == "__main__":
    main()
