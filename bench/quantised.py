"""Quantised models beside cuonnx's own floats, with no warmup: `python -m bench.quantised`."""

from __future__ import annotations

import tempfile
from pathlib import Path

from bench import engines, jobs, report
from bench.models import Variant, export
from bench.workers import Worker, measure_all

BATCH = 32


def compared(feeds: list[engines.Feeds], sessions: list):
    """Times a float session and then a quantised one, and gives the latter's error."""
    calls = [engines.cuonnx_on_gpu(*pair) for pair in zip(sessions, feeds, strict=True)]
    for _ in range(3):
        floats, quantised = (to_numpy(run()) for run, to_numpy in calls)
    yield
    slow, fast = (jobs.median_ms(run) for run, _ in calls)
    error = jobs.relative_error(quantised, floats)
    return {"row": [slow, fast, report.ratio(slow, fast), f"{error:.1e}"]}


def opened(path: Path, **options):
    return engines.open_session(engines.library("cuonnx"), path, **options)


def static(folder: Path):
    from onnxruntime import quantization

    half, single = (Variant("resnet", name, "torchscript") for name in ("fp16", "fp32"))
    for variant in (half, single):
        export(variant, variant.path(folder), 17)
    batches = iter([single.feeds(4)])

    class Calibration(quantization.CalibrationDataReader):
        def get_next(self):
            return next(batches, None)

    options = {"per_channel": True, "extra_options": {"ActivationSymmetric": True}}
    path = folder / "static.onnx"
    quantization.quantize_static(single.path(folder), path, Calibration(), **options)
    sessions = [opened(half.path(folder)), opened(path)]
    return (yield from compared([half.feeds(BATCH), single.feeds(BATCH)], sessions))


def dynamic(folder: Path):
    from onnxruntime import quantization

    variant, path = Variant("bert", "fp32", "torchscript"), folder / "dynamic.onnx"
    export(variant, variant.path(folder), 17)
    quantization.quantize_dynamic(variant.path(folder), path)
    sessions = [opened(variant.path(folder)), opened(path)]
    return (yield from compared([variant.feeds(BATCH)] * 2, sessions))


def float8(folder: Path):
    from bench import zoo

    model, path = zoo.MODELS["bert-large"], folder / "large.onnx"
    module, examples = model.built("cuda")
    feeds = model.export(module, examples, path)
    return (yield from compared([feeds] * 2, [opened(path), opened(path, precision="fp8")]))


ROWS = {
    "ResNet-50, batch 32: fp16 and int8 QDQ": static,
    "BERT-base, 32 x 128: fp32 and dynamic int8": dynamic,
    'BERT-large, 16 x 512: fp16 and `precision="fp8"`': float8,
}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        workers = {title: Worker(job, Path(folder)) for title, job in ROWS.items()}
        rows = [[title, *figures.get("row", ["failed"])] for title, figures in measure_all(workers)]
    print(f"\nOn one {jobs.gpu()}, in milliseconds\n")
    print(report.table("Model|Float|Quantised|Gain|Difference", rows))


if __name__ == "__main__":
    main()
