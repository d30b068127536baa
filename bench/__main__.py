"""Builds the models, checks each engine against onnxruntime, and times them all on one GPU."""

from __future__ import annotations

import argparse
import datetime
import importlib.metadata
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bench import chart, decoders, jobs, language, large, minilm, page, speech, vision
from bench.models import FIXED, NAMES, STARTED
from bench.workers import Worker, measure_all

ROOT = Path(__file__).parent.parent
STORE, PAGE = ROOT / "bench/results.json", ROOT / "docs/performance.md"
PACKAGES = ("cupy-cuda12x", "cupy-cuda13x", "onnxruntime-gpu", "torch", "transformers")
GROUPS = ("torch", "fixed", "start", "minilm", "vision", "speech", "decoding", "large", "language")
LARGE_AT_ONCE = 8
STREAM_JOBS = {"speech": jobs.listening, "sentences": jobs.speaking}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "--work", type=Path, default=ROOT / "bench/work", help="where the models are kept"
    )
    parser.add_argument("--skip", nargs="+", default=[], choices=GROUPS)
    parser.add_argument("--only", nargs="+", default=GROUPS, choices=GROUPS)
    parser.add_argument("--models", nargs="+", default=list(NAMES), choices=NAMES)
    arguments = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    arguments.work.mkdir(parents=True, exist_ok=True)
    installed = {d.name.replace("_", "-"): d.version for d in importlib.metadata.distributions()}
    setting = {
        "date": datetime.date.today().isoformat(),
        "gpu": jobs.gpu(),
        "versions": {name: installed[name] for name in PACKAGES if name in installed},
    }
    skip = [group for group in GROUPS if group in arguments.skip or group not in arguments.only]
    with tempfile.TemporaryDirectory() as caches:
        os.environ["CUONNX_CACHE_DIR"] = caches
        for workers in rounds(arguments.work, Path(caches), skip, arguments.models):
            for name, figures in measure_all(workers):
                page.record(setting, name, figures, STORE, PAGE)
    chart.draw(json.loads(STORE.read_text()), PAGE.with_suffix(".png"))


def rounds(
    work: Path, caches: Path, skip: list[str], models: list[str]
) -> Iterator[dict[str, Worker]]:
    """Yields groups of jobs. Each ends before the next begins, so that it fits on the GPU."""
    fixed = [] if "fixed" in skip else [v for v in FIXED if v.model in models]
    started = [] if "start" in skip else [v for v in STARTED if v.model in models]
    workers = {"gpu before": Worker(jobs.gpu_rate)} if fixed else {}
    for variant in [] if "torch" in skip else fixed:
        workers[f"torch {variant}"] = Worker(jobs.torch_fixed, variant, work)
    builders = {f"build {v}": Worker(jobs.build, v, work) for v in dict.fromkeys(fixed + started)}
    list(measure_all(builders))
    yield workers

    workers = {}
    for variant in fixed:
        workers[f"cuonnx {variant}"] = Worker(jobs.cuonnx_fixed, variant, work)
        workers[f"onnxruntime {variant}"] = Worker(jobs.onnxruntime_fixed, variant, work)
    if fixed:
        workers["gpu after"] = Worker(jobs.gpu_rate)
    for variant in started:
        for name, engine in (
            ("cold", "cuonnx"),
            ("warm", "cuonnx"),
            ("onnxruntime start", "onnxruntime"),
        ):
            workers[f"{name} {variant}"] = Worker(
                jobs.first_result, engine, variant, work, caches / str(variant)
            )
    folders = {}
    if "minilm" not in skip:
        folder = minilm.fetch(work / "minilm")
        folders |= dict.fromkeys(minilm.STREAMS, folder)
        workers["agreement"] = Worker(jobs.agreement, folder)
        workers |= {f"{e} cpu": Worker(jobs.on_cpu, e, folder) for e in ("cuonnx", "onnxruntime")}
    if "vision" not in skip:
        folder = vision.fetch(work / "vision")
        folders |= dict.fromkeys(vision.STREAMS, folder)
        workers |= {
            f"published {name}": Worker(jobs.published, name, folder) for name in vision.NAMES
        }
    if "speech" not in skip:
        folder = speech.fetch(work / "speech", speech.STREAMS.values())
        folders |= dict.fromkeys(speech.STREAMS, folder)
    for (name, label), (engine, options) in jobs.STREAMS.items():
        if name in folders:
            job = STREAM_JOBS.get(name, jobs.stream)
            workers[f"{label} {name}"] = Worker(job, engine, name, folders[name], options)
    if "decoding" not in skip:
        folder = decoders.fetch(work / "decoders", decoders.NAMES)
        for name in decoders.NAMES:
            for engine in ("cuonnx", "onnxruntime"):
                workers[f"{engine} {name}"] = Worker(jobs.decoding, engine, name, folder)
    yield workers

    # These write their files anew in each run, so those are not kept.
    if "large" not in skip:
        from bench import zoo

        for first in range(0, len(zoo.MODELS), LARGE_AT_ONCE):
            names = [*zoo.MODELS][first : first + LARGE_AT_ONCE]
            yield {f"large {name}": Worker(large.race, name, caches) for name in names}
    if "language" not in skip:
        yield {f"language {name}": Worker(language.race, name, caches) for name in language.MODELS}


if __name__ == "__main__":
    main()
