"""Compiles CUDA source to machine code. It needs neither a driver nor a GPU."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import pickle
import re
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

from cuonnx import cache
from cuonnx.compiler.target import Target
from cuonnx.cuda import nvrtc_worker as worker
from cuonnx.cuda import toolkit
from cuonnx.errors import CompilationError, MissingLibrary
from cuonnx.views.progress import progress

# Without contraction, `x * c` has one value wherever it is used. A softmax depends on that.
_OPTIONS = ("--std=c++17", "--device-as-default-execution-space", "--fmad=false")
MANY_SOURCES = 10  # Fewer are not worth the start of a second process.
_MAX_PROCESSES = 12


@functools.cache
def headers() -> dict[str, str]:
    """Reads the hand-written CUDA of `cuonnx/kernels`, by the names that `#include` uses."""
    folder = Path(__file__).parent.parent / "kernels"
    return {
        file.relative_to(folder).as_posix().removeprefix("include/"): file.read_text("utf-8")
        for file in sorted([*folder.rglob("*.cu"), *folder.rglob("*.cuh")])
    }


def version() -> tuple[int, int]:
    """Gives the version of NVRTC. It raises if the driver could not run its code."""
    found, driver = worker.load(toolkit.load("nvrtc")).version, toolkit.driver_version()
    if driver and driver[0] < found[0]:
        raise MissingLibrary(
            f"the driver is for CUDA {driver[0]}, and cannot run the code of NVRTC {found[0]};"
            " `cuonnx doctor` gives the command that fixes this"
        )
    return found


def compile_all(sources: Sequence[str], target: Target) -> list[bytes]:
    """Gives a cubin, or PTX, for each source, from the disk cache or else compiled in parallel."""
    options, setting = _options(target)
    cubins = {source: cache.load(setting + source) or b"" for source in sources}
    missing = [source for source, cubin in cubins.items() if not cubin]
    if any(map(_needs_cuda_headers, missing)):
        options += _include_path()
    try:
        for source, cubin in _compiled(missing, options):
            cache.store(setting + source, cubin)
            cubins[source] = cubin
    except RuntimeError as error:
        raise CompilationError(str(error)) from None
    return [cubins[source] for source in sources]


def compile_in_background(
    sources: Sequence[str], target: Target, cubins: dict[str, bytes]
) -> list[threading.Thread]:
    """Starts threads that fill `cubins` and the disk cache. They leave out a source that fails.

    They only wait for other processes, so they hold neither the GIL nor NVRTC's lock, and Python
    may exit without them.
    """
    (options, setting), path = _options(target), toolkit.load("nvrtc")

    def compile_share(share: Sequence[str]) -> None:
        cubins.update({x: cubin for x in share if (cubin := cache.load(setting + x))})
        if missing := [source for source in share if source not in cubins]:
            compiled = _in_a_process(missing, options, path) or ()
            for source, cubin in zip(missing, compiled, strict=False):
                cache.store(setting + source, cubin)
                cubins[source] = cubin

    threads = [
        threading.Thread(target=compile_share, args=[share], name="cuonnx-nvrtc", daemon=True)
        for share in filter(None, _shares(sources))
    ]
    for thread in threads:
        thread.start()
    return threads


def shared_bytes(cubin: bytes) -> int:
    """Reads how much dynamic shared memory a kernel needs; see `dynamic_shared_memory`."""
    return max(map(int, re.findall(rb"needs_shared_bytesILi(\d+)E", cubin)), default=0)


def _options(target: Target) -> tuple[list[str], str]:
    """Gives NVRTC's options, and all else that a cubin depends on besides its source."""
    options = [*_OPTIONS, f"--gpu-architecture={_architecture(target)}"]
    options += (f"-D{k.upper()}={int(v)}" for k, v in vars(target).items() if k.startswith("has_"))
    if version() >= (12, 4):
        options.append("--minimal")  # There is less to parse.
    return options, repr((version(), options, _digest_of_headers()))


def _architecture(target: Target) -> str:
    """Names the GPU. One that is newer than NVRTC gets PTX, which the driver compiles further."""
    known = [n for n in worker.load(toolkit.load("nvrtc")).architectures() if n <= target.sm]
    if known and target.sm not in known:
        return f"compute_{max(known)}"
    return f"sm_{target.sm}{'a' * (target.mma == 'wgmma')}"


def _shares(sources: Sequence[str]) -> list[Sequence[str]]:
    most = min(len(sources) // 2, (os.cpu_count() or 1) * 3 // 4, _MAX_PROCESSES)
    count = max(most, 1) if len(sources) >= MANY_SOURCES else 1
    return [sources[n::count] for n in range(count)]


def _compiled(sources: Sequence[str], options: Sequence[str]) -> Iterator[tuple[str, bytes]]:
    """Compiles in several processes, since one can parse only one source at a time."""
    shares = _shares(sources)
    path, pool = toolkit.load("nvrtc"), ThreadPoolExecutor(len(shares))
    others = pool.map(lambda share: _in_a_process(share, options, path), shares[1:])
    pool.shutdown(wait=False)  # Ctrl-C must not have to wait for them.
    for share, cubins in zip(shares, chain([None], others), strict=True):
        # This process also takes the share of one that failed, and so reports any error in it.
        own = worker.compile_in_threads(share, headers(), options, path)
        done = cubins or progress(own, len(share), f"compiling {len(sources)} kernels")
        yield from zip(share, done, strict=True)


def _in_a_process(sources: Sequence[str], options: Sequence[str], path: str) -> list[bytes] | None:
    job = pickle.dumps((sources, headers(), options, path))
    with contextlib.suppress(OSError, subprocess.CalledProcessError, pickle.UnpicklingError):
        if sys.executable and not hasattr(sys, "frozen"):
            command = [sys.executable, "-P", worker.__file__]
            done = subprocess.run(command, input=job, capture_output=True, check=True)
            return list(pickle.loads(done.stdout))
    return None


def _needs_cuda_headers(source: str) -> bool:
    """True if the source includes a header of CUDA's, which only a user's kernel does."""
    return not headers().keys() >= set(re.findall(r'#\s*include\s*[<"]([^>"]*)', source))


def _include_path() -> list[str]:
    from cuda.pathfinder import find_nvidia_header_directory

    folders = map(find_nvidia_header_directory, ("cudart", "cccl"))
    return [f"--include-path={folder}" for folder in folders if folder]


@functools.cache
def _digest_of_headers() -> str:
    return hashlib.sha256(repr(headers()).encode()).hexdigest()
