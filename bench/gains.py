"""Finds in the results how many times as fast as its peers cuonnx is."""

from __future__ import annotations

from typing import NamedTuple

from bench.jobs import BATCHES
from bench.large import ENGINES
from bench.models import FIXED, NAMES, Variant
from bench.report import figure, gain

MAX_DIFFERENCE = 2e-2  # between the last logits of two engines


class Kind(NamedTuple):
    models: str
    peer: str


BEST = "the faster of tuned onnxruntime and torch.compile"
PLAIN = {
    n: Kind(f"Five small models at batch {n}, through `run`", "onnxruntime's `run`")
    for n in BATCHES
}
ON_GPU = {n: Kind(f"Five small models at batch {n}, data on the GPU", BEST) for n in BATCHES}
LARGE = Kind("Large models, with no `warmup`", BEST)
TOKENS = Kind("A token of 1B and 8B language models", "onnxruntime with CUDA graphs")
PROMPTS = Kind("A prompt of those", "onnxruntime")


class Times(NamedTuple):
    """Milliseconds for one model and batch size, or the word for why there are none."""

    run: float | str
    their_run: float | str
    gpu: float | str
    tuned: float | str
    compiled: float | str

    @property
    def gain(self) -> float | None:
        return gain(_best(self.tuned, self.compiled), self.gpu)


def fixed_times(results: dict, variant: Variant, batch: int) -> Times:
    def of(engine: str, *mode: str) -> float | str:
        return figure(results["jobs"].get(f"{engine} {variant}", {}), batch, *mode, "ms")

    both = (of(engine, mode) for mode in ("run", "gpu") for engine in ("cuonnx", "onnxruntime"))
    return Times(*both, of("torch"))


def group(results: dict, name: str) -> dict[str, dict]:
    """Gives the figures of the jobs of one group, by the rest of their names."""
    jobs, prefix = results["jobs"].items(), f"{name} "
    return {job.removeprefix(prefix): figures for job, figures in jobs if job.startswith(prefix)}


def of_large(figures: dict) -> float | None:
    ours, *peers = (figure(figures, engine) for engine in ENGINES)
    return gain(_best(*peers), ours)


def of_language(row: dict, part: str) -> float | None:
    return gain(*row[part]) if row["difference"] < MAX_DIFFERENCE else None


def by_kind(results: dict) -> dict[Kind, dict[str, float | None]]:
    """Gives the gain of each row. It is None where an engine is missing, failed or was wrong."""
    found: dict[Kind, dict[str, float | None]] = {
        x: {} for x in (*PLAIN.values(), *ON_GPU.values())
    }
    for variant in FIXED:
        label = f"{NAMES[variant.model]} {variant.precision}"
        for batch in BATCHES:
            times = fixed_times(results, variant, batch)
            found[PLAIN[batch]][label] = gain(times.their_run, times.run)
            found[ON_GPU[batch]][label] = times.gain
    found[LARGE] = {
        x.get("title", name): of_large(x) for name, x in group(results, "large").items()
    }
    for kind, part in ((TOKENS, "token ms"), (PROMPTS, "prompt ms")):
        found[kind] = {}
        for name, figures in group(results, "language").items():
            by_row = {
                f"{name}, {row['batch']} x {row['prompt']}": of_language(row, part)
                for row in figures.get("rows", ())
            }
            found[kind] |= by_row or {name: None}
    return found


def _best(*times: float | str) -> float | str:
    return min((time for time in times if not isinstance(time, str)), default="missing")
