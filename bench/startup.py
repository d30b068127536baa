"""How a model starts and settles: `python -m bench.startup MODEL.onnx FEEDS.npz [MEASURE ...]`.

Each measure runs in a process of its own. Its clock starts once the engine has been imported.
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from bench import engines

SECONDS = 60  # for which `steady` repeats its call


def first_result(engine: str, path: Path, feeds: engines.Feeds) -> str:
    __import__(engine)
    start = time.perf_counter()
    engines.open_session(engines.library(engine), path).run(None, feeds)
    return f"{time.perf_counter() - start:.2f} s to the first result"


def warmup(engine: str, path: Path, feeds: engines.Feeds) -> str:
    session, start = engines.open_session(engines.library(engine), path), time.perf_counter()
    session.warmup(feeds)
    return f"{time.perf_counter() - start:.1f} s"


def steady(engine: str, path: Path, feeds: engines.Feeds) -> str:
    """Repeats one call while the session autotunes by itself, and then warms it up."""
    session = engines.open_session(engines.library(engine), path)

    def milliseconds(seconds: float) -> list[float]:
        times, end = [], time.perf_counter() + seconds
        while (start := time.perf_counter()) < end:
            session.run(None, feeds)
            times.append(1e3 * (time.perf_counter() - start))
        return times

    times = milliseconds(SECONDS)[4:]
    session.warmup(feeds)
    first, last, warm = map(statistics.median, (times[:500], times[-500:], milliseconds(1)))
    slowest = ", ".join(f"{x:.0f}" for x in sorted(times)[:-4:-1])
    return f"{first:.3f} ms, then {last:.3f}, and {warm:.3f} after warmup; the slowest {slowest} ms"


# Each with its engine, and whether it finds the cache that the measures before it have left.
MEASURES = {
    "cold": (first_result, "cuonnx", False),
    "warm": (first_result, "cuonnx", True),
    "onnxruntime": (first_result, "onnxruntime", True),
    "warmup": (warmup, "cuonnx", False),
    "steady": (steady, "cuonnx", False),
}


def main(model: str, feeds: str, *names: str) -> None:
    if names[:1] == ("--here",):
        measure, engine, _ = MEASURES[names[1]]
        print(f"{Path(model).stem}, {names[1]}:", measure(engine, Path(model), {**np.load(feeds)}))
        return
    with tempfile.TemporaryDirectory() as folder:
        cache = folder
        for name in names or MEASURES:
            cache = cache if MEASURES[name][2] else tempfile.mkdtemp(dir=folder)
            command = [sys.executable, "-m", "bench.startup", model, feeds, "--here", name]
            subprocess.run(command, env=os.environ | {"CUONNX_CACHE_DIR": cache}, check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
