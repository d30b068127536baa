"""Large models with no warmup, beside both peers: `python -m bench.large [NAME ...]`."""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

from bench import engines, jobs, report
from bench.workers import Worker, measure_all

ENGINES = ("cuonnx", "onnxruntime", "torch.compile")
MAX_ERROR = 3e-2  # against eager torch, which rounds to fp16 after every operator


def race(name: str, folder: Path):
    """Times each engine in one process. One that fails, or is wrong, gets that word instead."""
    from bench import zoo

    model, path = zoo.MODELS[name], folder / f"{name}.onnx"
    module, examples = model.built("cuda")
    expected = module(*examples).cpu().numpy()
    feeds = model.export(module, examples, path)
    aids = {"sizes": model.sizes, "prefer_nhwc": int(examples[0].dim() == 4)}
    makers = (
        lambda: engines.cuonnx_on_gpu(engines.open_session(engines.library("cuonnx"), path), feeds),
        lambda: engines.onnxruntime_tuned(path, feeds, expected, **aids),
        lambda: engines.compiled(module, examples),
    )
    figures, calls = {"title": model.title, "type": str(model.dtype).removeprefix("torch.")}, {}
    figures["shape"] = " x ".join(map(str, examples[0].shape))
    for engine, make in zip(ENGINES, makers, strict=True):
        try:
            run, to_numpy = make()
            for _ in range(4):
                result = run()
            if jobs.relative_error(to_numpy(result), expected) < MAX_ERROR:
                calls[engine] = run
            figures[engine] = "wrong"
        except Exception as error:
            print(f"{name} on {engine}: {error!r:.300}")
            figures[engine] = "failed"
    yield
    return figures | {engine: jobs.median_ms(run, 3, 15) for engine, run in calls.items()}


def gain(figures: dict) -> float | None:
    ours, *peers = (figures.get(engine) for engine in ENGINES)
    peers = [ms for ms in peers if isinstance(ms, float)]
    return min(peers) / ours if peers and isinstance(ours, float) else None


def table(results: list[dict]) -> str:
    keys, gains = ("title", "type", "shape", *ENGINES), [*map(gain, results)]
    rows = [
        [*(figures.get(key, "failed") for key in keys), report.ratio(each or "", 1)]
        for figures, each in zip(results, gains, strict=True)
    ]
    mean = report.ratio(geometric_mean(gains), 1) if all(gains) else ""
    header = "Model|Type|First input|cuonnx|onnxruntime tuned|torch.compile|Gain on the best"
    return report.table(header, [*rows, ["Geometric mean", *[""] * 5, mean]])


def main() -> None:
    from bench import zoo

    with tempfile.TemporaryDirectory() as folder:
        workers = {name: Worker(race, name, Path(folder)) for name in sys.argv[1:] or zoo.MODELS}
        results = [figures for _, figures in measure_all(workers)]
    print(f"\nOn one {jobs.gpu()}, in milliseconds\n\n{table(results)}")


if __name__ == "__main__":
    main()
