"""Calls a function in a new Python process, and sees how much GPU memory that then holds.

`multiprocessing` would run the caller's script again in the child, or fork its CUDA context.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from cuonnx.api.device import Device
from cuonnx.errors import Error, Fail

_Result = TypeVar("_Result")
_PACKAGE = Path(__file__).parent.parent
_COMMAND = ("-P", "-c", f"from {__name__} import serve; serve()")
_ANSWER = b"cuonnx answers\n"  # Whatever Python's start-up prints comes before this.


class Finished(NamedTuple, Generic[_Result]):
    """The result of a function, and what its process took."""

    result: _Result
    gpu_bytes: int | None  # None without a GPU or NVML, or if another process freed as much
    seconds: float


def in_a_process(
    work: Callable[[], AbstractContextManager[_Result]],
    gpu: int | None = None,
    timeout: float = threading.TIMEOUT_MAX,
) -> Finished[_Result]:
    """Returns the value of `with work()`, and the memory that its process holds inside that block.

    Raises the cuonnx error that `work` raises, or Fail if the process dies or takes too long.
    """
    # The one entry inside cuonnx is that of `patch_onnxruntime`, and hides the real onnxruntime.
    folders = [x for x in map(os.path.abspath, sys.path) if _PACKAGE not in Path(x).parents]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(folders)}
    before, start = _memory_used(gpu), time.perf_counter()
    pipe, command = subprocess.PIPE, [sys.executable, *_COMMAND]
    with tempfile.TemporaryFile() as log:
        child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=environment)
        alarm = threading.Timer(timeout, child.kill)
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError), child:
            try:
                alarm.start()
                result, after = _ask(child, work), _memory_used(gpu)
                held = after - before if before is not None and after and after > before else None
                return Finished(result, held, time.perf_counter() - start)
            finally:
                alarm.cancel()
                child.kill()
        if time.perf_counter() - start >= timeout:
            raise Fail(f"its process was stopped after {timeout:.0f} s")
        log.seek(0)
        last_words = log.read().decode(errors="replace").strip().splitlines()[-1:]
        raise Fail(": ".join(["its process has died", *last_words]))


def serve() -> None:
    """Does the child's part. It then waits with its memory, until it is ended or orphaned."""
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Libraries print.
    with contextlib.ExitStack() as stack:
        try:
            result = stack.enter_context(pickle.load(sys.stdin.buffer)())
        except Error as error:
            result = error
        answers.write(_ANSWER + pickle.dumps(result))
        answers.flush()
        sys.stdin.buffer.read()


def _ask(child: subprocess.Popen[bytes], work: object) -> Any:
    assert child.stdin
    assert child.stdout
    pickle.dump(work, child.stdin)
    child.stdin.flush()
    next((line for line in child.stdout if line.endswith(_ANSWER)), None)
    if isinstance(result := pickle.load(child.stdout), Error):
        raise result
    return result


def _memory_used(gpu: int | None) -> int | None:
    """Reads the whole GPU's use. In a container, NVML does not know a process by its number."""
    with contextlib.suppress(Error):
        return None if gpu is None else Device(gpu).status().memory_used
    return None
