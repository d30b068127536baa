"""Large models with no warmup, beside both peers."""

from __future__ import annotations

from pathlib import Path

from bench import engines, jobs

ENGINES = ("cuonnx", "onnxruntime", "torch.compile")
MAX_ERROR = 3e-2  # against eager torch, which rounds to fp16 after every operator


def race(name: str, folder: Path):
    """Times each engine in one process. One that fails, or is wrong, gets that word instead."""
    import torch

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
    torch.cuda.empty_cache()  # Other models are on the GPU too.
    yield
    return figures | {engine: jobs.median_ms(run, 3, 15) for engine, run in calls.items()}
