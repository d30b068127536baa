"""Keeps the results, and writes them as the tables of docs/performance.md."""

from __future__ import annotations

import json
import re
from pathlib import Path
from statistics import geometric_mean

from bench import decoders, gains, vision
from bench.jobs import BATCHES, STREAMS
from bench.large import ENGINES
from bench.models import FIXED, NAMES, STARTED
from bench.report import bold, figure, ratio, table

_LARGE = ("type", "shape", *ENGINES)
_LANGUAGE = ("token ms", "prompt ms")
_DECODING = {
    "opening the file, s": "opening s",
    "the first call, s": "first call s",
    "the rest of the first generation, s": "rest s",
    "the second generation, ms a token": "second ms",
    "the third generation, ms a token": "third ms",
}


def record(setting: dict, job: str, figures: dict, store: Path, page: Path) -> None:
    """Adds one job's figures to those of the same day, GPU and versions."""
    earlier = json.loads(store.read_text())
    kept = earlier.pop("jobs")
    jobs = (kept if earlier == setting else {}) | {job: figures}
    store.write_text(json.dumps(setting | {"jobs": jobs}, indent=1) + "\n")
    results = json.loads(store.read_text())  # Its keys are now text.
    between = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end of results -->)", re.DOTALL)
    page.write_text(between.sub(lambda _: tables(results), page.read_text("utf-8")), "utf-8")


def summary(results: dict) -> str:
    """Gives the geometric mean and the range of each kind of gain, if all its rows have one."""
    rows = []
    for kind, by_row in gains.by_kind(results).items():
        found, cells = [*by_row.values()], ["", ""]
        if found and all(found):
            cells = [bold(geometric_mean(found)), f"{min(found):.2f} to {max(found):.2f}"]
        rows.append([*kind, len(found), *cells])
    return table("Models|Beside|Rows|Mean gain|Range", rows)


def tables(results: dict) -> str:
    def at(job: str, *path: object) -> float | str:
        return figure(results["jobs"].get(job, {}), *path)

    fixed = []
    for variant in FIXED:
        for batch in BATCHES:
            times = gains.fixed_times(results, variant, batch)
            run = [times.run, times.their_run, ratio(times.their_run, times.run)]
            gpu = [times.gpu, times.tuned, times.compiled, bold(times.gain)]
            fixed.append([NAMES[variant.model], variant.precision, batch, *run, *gpu])
    large = [
        [x.get("title", name), *(figure(x, key) for key in _LARGE), bold(gains.of_large(x))]
        for name, x in gains.group(results, "large").items()
    ]
    language = [
        [name, row["batch"], row["prompt"], row["slots"]]
        + [cell for part in _LANGUAGE for cell in (*row[part], bold(gains.of_language(row, part)))]
        for name, figures in gains.group(results, "language").items()
        for row in figures.get("rows", ())
    ]
    streams = [
        [name, engine, *(at(f"{engine} {name}", key) for key in ("seconds", "median ms", "p99 ms"))]
        for name, engine in sorted(STREAMS)
    ]
    decoding = []
    for name, title in decoders.NAMES.items():
        for label, key in _DECODING.items():
            ours, theirs = (at(f"{engine} {name}", key) for engine in ("cuonnx", "onnxruntime"))
            decoding.append([title, label, ours, theirs, ratio(theirs, ours)])
    starts = [
        [f"{NAMES[variant.model]}, {variant.precision}, {variant.exporter}"]
        + [at(f"warm {variant}", "launches")]
        + [at(f"{who} {variant}", "seconds") for who in ("cold", "warm", "onnxruntime start")]
        + [
            at(f"{who} {variant}", "MiB", n)
            for n in BATCHES
            for who in ("warm", "onnxruntime start")
        ]
        for variant in STARTED
    ]
    tiers = ("compiled", "CuPy", "NumPy")
    cosines = [c if isinstance(c := at("agreement", tier), str) else f"{c:.7f}" for tier in tiers]
    published = [
        [title]
        + [
            e if isinstance(e := at(f"published {name}", tier), str) else f"{e:.1e}"
            for tier in tiers
        ]
        + [{True: "yes", False: "no"}.get(at(f"published {name}", "same classes"), "missing")]
        for name, title in vision.NAMES.items()
    ]
    cpu = [at("cuonnx cpu", "cores"), at("cuonnx cpu", "ms"), at("onnxruntime cpu", "ms")]
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    before, after = (at(f"gpu {when}", "TFLOP/s") for when in ("before", "after"))
    sections = [
        f"Measured on {results['date']}, on one {results['gpu']}, with {versions}.",
        "A gain is a peer's time over cuonnx's, and a mean is geometric.",
        summary(results),
        "### Fixed shapes\n\nMedian milliseconds. The last four columns keep the data on the GPU.\n"
        f"The GPU's own rate in TFLOP/s was {before} before these rows and {after} after them.",
        table(
            "Model|Type|Batch|cuonnx `run`|onnxruntime `run`|Gain|"
            "cuonnx|onnxruntime tuned|torch.compile|Gain on the best",
            fixed,
        ),
        "### Large models\n\nMedian milliseconds, with the data on the GPU and no `warmup`.",
        table(
            "Model|Type|First input|cuonnx|onnxruntime tuned|torch.compile|Gain on the best", large
        ),
        "### Language models with fused operators\n\nMilliseconds.",
        table(
            "Model|Batch|Prompt|Cache slots|Token: onnxruntime|cuonnx|Gain|"
            "Prompt: onnxruntime|cuonnx|Gain",
            language,
        ),
        "### Streams of changing shapes",
        table("Stream|Engine|Total s|Median ms|99th percentile ms", streams),
        f"### Decoding\n\nGenerations of {decoders.STEPS} tokens in one session.",
        table("Model|Part|cuonnx|onnxruntime|Gain", decoding),
        "### Launches, first result and GPU memory",
        table(
            "File|Launches|Cold s|Warm s|onnxruntime s|"
            "MiB, batch 1|onnxruntime|MiB, batch 32|onnxruntime",
            starts,
        ),
        "### Published weights: relative error against onnxruntime",
        table("|".join(["Model", *tiers, "Same classes"]), published),
        "### MiniLM: least cosine with onnxruntime",
        table("|".join(tiers), [cosines]),
        "### MiniLM on the CPU, batch 8 by 128",
        table("Cores|NumPy tier ms|onnxruntime ms", [cpu]),
    ]
    return "\n" + "\n\n".join(sections) + "\n\n"
