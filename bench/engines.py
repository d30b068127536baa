"""Runs a model on each engine, as a TimedCall on NumPy feeds.

A TimedCall is a pair of functions. The first runs the model, and returns only when its result is
complete. The second converts that result to NumPy, outside the timing.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np

from bench.models import Variant, module

CUDA = "CUDAExecutionProvider"
Feeds = dict[str, np.ndarray]
TimedCall = tuple[Callable[[], object], Callable[[object], np.ndarray]]
Decoder = tuple[Callable[[Feeds, dict], list], dict]  # a step and a cache for `decoders.greedy`


class Missing(Exception):
    """The engine is not installed, or has no GPU."""


def library(engine: str):
    """Imports cuonnx or onnxruntime. Raises Missing if that fails, or onnxruntime lacks CUDA."""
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


def open_session(imported, path: Path, settings=None, **options):
    session = imported.InferenceSession(str(path), settings, providers=[(CUDA, options)])
    if CUDA not in session.get_providers():
        raise Missing(f"{imported.__name__} found no GPU")
    return session


def on_cpu(path: Path):
    import onnxruntime

    return onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])


def on_cupy(model: Path | bytes, **options):
    """Opens a session of cuonnx that runs eagerly on CuPy."""
    import cuonnx

    unoptimised = cuonnx.SessionOptions()
    unoptimised.graph_optimization_level = cuonnx.GraphOptimizationLevel.ORT_DISABLE_ALL
    return cuonnx.InferenceSession(model, unoptimised, [(CUDA, options)])


def stages(session) -> list:
    """Returns the stages of a cuonnx session that has traced its graph once."""
    ((specialization,),) = session._session_state.dispatcher.program.values()
    return specialization.stages


def compile_candidates(session, feeds: Feeds) -> None:
    """Warms up without autotuning's timing, which must wait until no other job is running."""
    with mock.patch("cuonnx.runtime.stages.launches.Launches._race", return_value=()):
        session.warmup(feeds)


def tiers(path: Path, **options) -> dict:
    """Opens a session of cuonnx in each tier that is available."""
    import cuonnx

    sessions = {"NumPy": cuonnx.InferenceSession(path, providers=["CPUExecutionProvider"])}
    if cuonnx.get_device() == "GPU":
        sessions["CuPy"] = on_cupy(path, **options)
        sessions["compiled"] = open_session(cuonnx, path, **options)
    return sessions


def plain_run(session, feeds: Feeds) -> TimedCall:
    return lambda: session.run(None, feeds)[0], np.asarray


def cuonnx_on_gpu(session, feeds: Feeds) -> TimedCall:
    import cupy

    on_gpu = {name: cupy.asarray(array) for name, array in feeds.items()}
    return lambda: session.run(None, on_gpu)[0], cupy.asnumpy


def cuonnx_decoder(session, cache: Feeds) -> Decoder:
    import cupy

    def step(feeds: Feeds, past: dict) -> list:
        logits, *present = session.run(None, feeds | past)
        return [cupy.asnumpy(logits), *present]

    return step, {name: cupy.asarray(array) for name, array in cache.items()}


def onnxruntime_decoder(session, cache: Feeds, device: str = "cuda") -> Decoder:
    """Decodes through IOBinding. A growing cache rules out onnxruntime's CUDA graphs."""
    names = [output.name for output in session.get_outputs()]

    def step(feeds: Feeds, past: dict) -> list:
        binding = session.io_binding()
        for name, value in (feeds | past).items():
            on_host = isinstance(value, np.ndarray)
            (binding.bind_cpu_input if on_host else binding.bind_ortvalue_input)(name, value)
        for name in names:
            binding.bind_output(name, "cpu" if name == "logits" else device)
        session.run_with_iobinding(binding)
        logits, *present = binding.get_outputs()
        return [logits.numpy(), *present]

    return step, cache


def fuse_for_onnxruntime(path: Path) -> Path:
    """Writes the model with onnxruntime's own attention and normalisation operators."""
    import onnx_ir
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    model, _ = optimize_for_ort(onnx_ir.load(path))
    onnx_ir.save(model, fused := path.with_suffix(".fused.onnx"))
    return fused


def onnxruntime_tuned(
    path: Path, feeds: Feeds, example: np.ndarray, sizes: dict[str, int], **options
) -> TimedCall:
    """Runs through IOBinding with a CUDA graph. `example` has the result's shape and type.

    `sizes` fixes symbolic dimensions by their names.
    """
    ort = library("onnxruntime")
    settings = ort.SessionOptions()
    for name, size in sizes.items():
        settings.add_free_dimension_override_by_name(name, size)
    session = open_session(ort, path, settings, enable_cuda_graph=1, **options)
    binding = session.io_binding()
    values = {name: ort.OrtValue.ortvalue_from_numpy(x, "cuda", 0) for name, x in feeds.items()}
    result = ort.OrtValue.ortvalue_from_numpy(np.zeros_like(example), "cuda", 0)
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_ortvalue_output(session.get_outputs()[0].name, result)
    return lambda _bound=values: session.run_with_iobinding(binding), lambda _: result.numpy()


def torch_compiled(variant: Variant, feeds: Feeds) -> TimedCall:
    try:
        import torch
    except ImportError as error:
        raise Missing(str(error)) from None
    if not torch.cuda.is_available():
        raise Missing("torch found no GPU")
    model = module(variant.model, variant.precision).cuda()
    return compiled(model, [torch.from_numpy(array).cuda() for array in feeds.values()])


def compiled(model, inputs: list) -> TimedCall:
    """Runs a torch module through torch.compile, with frozen weights and channels-last images."""
    import torch
    import torch._inductor.config

    torch.set_grad_enabled(False)
    torch.set_float32_matmul_precision("high")
    torch._inductor.config.freezing = True
    if layout := {4: torch.channels_last, 5: torch.channels_last_3d}.get(inputs[0].dim()):
        model, inputs[0] = (x.to(memory_format=layout) for x in (model, inputs[0]))
    optimised = torch.compile(model, mode="reduce-overhead", dynamic=False)

    def call():
        result = optimised(*inputs)
        torch.cuda.synchronize()
        return result

    return call, lambda result: result.cpu().numpy()
