"""Decoders with a shared KV cache, beside onnxruntime."""

from __future__ import annotations

import statistics
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench import engines, jobs, llama

MODELS = {"1B, 4 bits": ("1B", 4), "1B, fp16": ("1B", 16), "8B, 4 bits": ("8B", 4)}
STEPS = 40


class Setting(NamedTuple):
    batch: int
    prompt: int
    slots: int


SETTINGS = (
    *(Setting(1, *x) for x in [(128, 192), (129, 8192), (4096, 4160)]),
    Setting(16, 512, 576),
)


class Timed(NamedTuple):
    prompt_ms: float
    token_ms: float
    logits: np.ndarray  # after the last step


def decode(
    ort, session, size: llama.Size, setting: Setting, device: str = "cuda", steps: int = STEPS
) -> Timed:
    """Reads a prompt and takes steps on fixed tokens, with each `present` bound to its `past`."""
    batch, prompt, slots = setting
    tokens = np.random.default_rng(0).integers(size.vocabulary, size=(batch, slots))

    def value(array: np.ndarray):
        return ort.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(array), device, 0)

    def mask(length: int) -> np.ndarray:
        return np.tile(np.arange(slots) < length, (batch, 1)).astype(np.int64)

    def timer(feeds: dict, graph_id: int):
        binding, options = session.io_binding(), ort.RunOptions()
        options.add_run_config_entry("gpu_graph_id", str(graph_id))
        for name, x in (feeds | {f"past_{name}": x for name, x in caches.items()}).items():
            binding.bind_ortvalue_input(name, x)
        for name, x in (
            {"logits": logits} | {f"present_{n}": x for n, x in caches.items()}
        ).items():
            binding.bind_ortvalue_output(name, x)

        def milliseconds(_bound: dict = feeds) -> float:
            binding.synchronize_inputs()
            start = time.perf_counter()
            session.run_with_iobinding(binding, options)
            binding.synchronize_outputs()
            return 1e3 * (time.perf_counter() - start)

        return milliseconds

    shape = (batch, size.kv_heads, slots, size.head_size)
    caches = {name: value(np.zeros(shape, "f2")) for name in size.caches}
    logits = value(np.zeros((batch, 1, size.vocabulary), "f2"))
    whole = {"input_ids": tokens[:, :prompt], "attention_mask": mask(prompt)[:, :prompt]}
    read = timer({name: value(x) for name, x in whole.items()}, graph_id=-1)  # -1 is no CUDA graph.
    prompt_ms, times = min(read() for _ in range(4)), []
    ids, seen = value(tokens[:, :1].copy()), value(mask(prompt))
    step = timer(
        {"input_ids": ids, "attention_mask": seen}, graph_id=batch * llama.CONTEXT + prompt
    )
    for n in range(prompt, min(prompt + steps, slots)):
        ids.update_inplace(tokens[:, n : n + 1].copy())
        seen.update_inplace(mask(n + 1))
        times.append(step())
    return Timed(
        prompt_ms, statistics.median(times[len(times) // 2 :]), logits.numpy().astype("f8")
    )


def race(name: str, folder: Path):
    """Times both engines in one process. Each pair of times has onnxruntime's first."""
    size_name, bits = MODELS[name]
    path = folder / f"llama-{size_name}-{bits}.onnx"
    libraries = [*map(engines.library, ("onnxruntime", "cuonnx"))]
    llama.write(path, size := llama.SIZES[size_name], bits)
    sessions = {ort: engines.open_session(ort, path, enable_cuda_graph=1) for ort in libraries}
    for setting in SETTINGS:  # This compiles the kernels.
        decode(libraries[1], sessions[libraries[1]], size, setting, steps=2)
    yield
    rows = []
    for setting in SETTINGS:
        theirs, ours = (decode(*each, size, setting) for each in sessions.items())
        times = {
            "token ms": [theirs.token_ms, ours.token_ms],
            "prompt ms": [theirs.prompt_ms, ours.prompt_ms],
            "difference": jobs.relative_error(ours.logits, theirs.logits),
        }
        rows.append(setting._asdict() | times)
    return {"rows": rows}
