"""The calls of NVRTC itself. This file also runs as a script, so it imports nothing of cuonnx."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any


def version() -> tuple[int, ...]:
    from cuda.bindings import nvrtc

    return tuple(_checked(nvrtc.nvrtcVersion()))


def compile_in_threads(
    sources: Sequence[str], headers: Mapping[str, str], options: Sequence[str]
) -> Iterator[bytes]:
    with ThreadPoolExecutor() as pool:
        yield from pool.map(lambda source: _compile(source, headers, options), sources)


def _compile(source: str, headers: Mapping[str, str], options: Sequence[str]) -> bytes:
    from cuda.bindings import nvrtc

    names, texts = ([text.encode() for text in part] for part in (headers, headers.values()))
    (program,) = _checked(
        nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", len(names), texts, names)
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(*_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"NVRTC could not compile a kernel:\n{log.decode()}\n{source}")
        code = bytearray(*_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, code))
        return bytes(code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(answer: Sequence[Any]) -> Sequence[Any]:
    status, *values = answer
    if status:
        raise RuntimeError(f"NVRTC failed: {status.name}")
    return values


if __name__ == "__main__":
    sys.path[:], wanted, *job = pickle.load(sys.stdin.buffer)
    if version() != wanted:
        sys.exit("another NVRTC has been loaded")
    pickle.dump([*compile_in_threads(*job)], sys.stdout.buffer)
