"""Compiles CUDA source to machine code. It needs neither a driver nor a GPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from typing import Any

from cuonnx.errors import Fail
from cuonnx.kernels import cache

# Without contraction, `x * c` has one value wherever it is used. A softmax depends on that.
_OPTIONS = ("--std=c++17", "--device-as-default-execution-space", "--fmad=false")


@functools.cache
def headers() -> dict[str, str]:
    files = resources.files(__package__).iterdir()
    sources = {
        file.name: file.read_text("utf-8") for file in files if file.name.endswith((".cu", ".cuh"))
    }
    return dict(sorted(sources.items()))


def compile_all(sources: Sequence[str], architecture: int) -> list[bytes]:
    """A cubin for each source: from the disk cache, or else compiled, side by side."""
    from cuda.bindings import nvrtc

    options: tuple[str, ...] = (
        *_OPTIONS,
        f"--gpu-architecture=sm_{architecture}{'a' * (architecture == 90)}",
    )
    version = tuple(_checked(nvrtc.nvrtcVersion()))
    if version >= (12, 4):  # Less to parse, and parsing is the part that threads cannot share.
        options += ("--minimal",)
    setting = repr((version, options, headers()))

    def cubin(source: str) -> bytes:
        code = cache.load(setting + source)
        if code is None:
            cache.store(setting + source, code := _compile(source, options))
        return code

    with ThreadPoolExecutor() as pool:
        return list(pool.map(cubin, sources))


def _compile(source: str, options: Sequence[str]) -> bytes:
    from cuda.bindings import nvrtc

    names, texts = (
        [name.encode() for name in headers()],
        [text.encode() for text in headers().values()],
    )
    (program,) = _checked(
        nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", len(names), texts, names)
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(*_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise Fail(f"NVRTC could not compile a kernel:\n{log.decode()}\n{source}")
        code = bytearray(*_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, code))
        return bytes(code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(answer: Sequence[Any]) -> Sequence[Any]:
    status, *values = answer
    if status:
        raise Fail(f"NVRTC failed: {status.name}")
    return values
