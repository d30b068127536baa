"""Each way of running a model, as a function from NumPy feeds to a call that can be timed.

A call returns only when its result is complete. The second function of each pair brings that
result to NumPy, outside the timing.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np

from bench.models import CLASSIFIERS, Variant, module

CUDA = "CUDAExecutionProvider"
Feeds = dict[str, np.ndarray]
Call = tuple[Callable[[], object], Callable[[object], np.ndarray]]


class Missing(Exception):
    """The engine is not installed, or has no GPU."""


def library(engine: str):
    """`cuonnx` or `onnxruntime`, with a GPU behind it."""
    try:
        imported = __import__(engine)
    except ImportError as error:
        raise Missing(str(error)) from None
    if engine == "onnxruntime":
        if CUDA not in imported.get_available_providers():
            raise Missing("onnxruntime-gpu is not installed")
        imported.preload_dlls()
        imported.set_default_logger_severity(3)
    return imported


def open_session(imported, path: Path, **options):
    session = imported.InferenceSession(str(path), providers=[(CUDA, options)])
    if CUDA not in session.get_providers():
        raise Missing(f"{imported.__name__} found no GPU")
    return session


def on_cpu(path: Path):
    import onnxruntime

    return onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])


def tiers(path: Path, **options) -> dict:
    """A session of cuonnx in each tier that this machine has."""
    import cuonnx

    sessions = {"NumPy": cuonnx.InferenceSession(path, providers=["CPUExecutionProvider"])}
    if cuonnx.get_device() == "GPU":
        unoptimised = cuonnx.SessionOptions()
        unoptimised.graph_optimization_level = cuonnx.GraphOptimizationLevel.ORT_DISABLE_ALL
        sessions["CuPy"] = cuonnx.InferenceSession(path, unoptimised, [(CUDA, options)])
        sessions["compiled"] = open_session(cuonnx, path, **options)
    return sessions


def plain_run(session, feeds: Feeds) -> Call:
    return lambda: session.run(None, feeds)[0], np.asarray


def cuonnx_on_gpu(session, feeds: Feeds) -> Call:
    import cupy

    on_gpu = {name: cupy.asarray(array) for name, array in feeds.items()}
    return lambda: session.run(None, on_gpu)[0], cupy.asnumpy


def fuse_for_onnxruntime(path: Path) -> Path:
    """The model with onnxruntime's own attention and normalisation operators."""
    import onnx_ir
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    model, _ = optimize_for_ort(onnx_ir.load(path))
    onnx_ir.save(model, fused := path.with_suffix(".fused.onnx"))
    return fused


def onnxruntime_tuned(path: Path, feeds: Feeds, **options) -> Call:
    ort = library("onnxruntime")
    (example,) = open_session(ort, path, cudnn_conv_algo_search="HEURISTIC").run(None, feeds)
    session = open_session(ort, path, enable_cuda_graph=1, **options)
    binding = session.io_binding()
    values = {name: ort.OrtValue.ortvalue_from_numpy(x, "cuda", 0) for name, x in feeds.items()}
    result = ort.OrtValue.ortvalue_from_numpy(np.zeros_like(example), "cuda", 0)
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_ortvalue_output(session.get_outputs()[0].name, result)
    return lambda _bound=values: session.run_with_iobinding(binding), lambda _: result.numpy()


def torch_compiled(variant: Variant, feeds: Feeds) -> Call:
    try:
        import torch
        import torch._inductor.config
    except ImportError as error:
        raise Missing(str(error)) from None
    if not torch.cuda.is_available():
        raise Missing("torch found no GPU")
    torch.set_grad_enabled(False)
    torch.set_float32_matmul_precision("high")
    torch._inductor.config.freezing = True
    model = module(variant.model, variant.precision).cuda()
    inputs = [torch.from_numpy(array).cuda() for array in feeds.values()]
    if variant.model in CLASSIFIERS:
        model, *inputs = (x.to(memory_format=torch.channels_last) for x in (model, *inputs))
    compiled = torch.compile(model, mode="reduce-overhead", dynamic=False)

    def call():
        result = compiled(*inputs)
        torch.cuda.synchronize()
        return result

    return call, lambda result: result.cpu().numpy()
