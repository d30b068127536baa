"""`cuonnx doctor`: what is installed, what is wrong with it, and the command that fixes that."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import cuonnx
from cuonnx.api import providers
from cuonnx.tools.survey import CUPYS, DRIVER, LIBRARIES, PACKAGES, Part, survey
from cuonnx.views import Report
from cuonnx.views.parts import Alert, Cell, Listing, Table, View

_CUDAS = (12, 13)
# The wheel of each library. Those for CUDA 12, and all of cuDNN's, have a suffix.
_WHEELS = {
    "CUDA runtime": "nvidia-cuda-runtime",
    "NVRTC": "nvidia-cuda-nvrtc",
    "cuBLASLt": "nvidia-cublas",
    "cuDNN": "nvidia-cudnn",
    "cuFFT": "nvidia-cufft",
    "cuSOLVER": "nvidia-cusolver",
}
_OPTIONAL = {"cuDNN", "cuFFT", "cuSOLVER", "nvidia-cudnn-frontend", "nvidia-ml-py"}
_GET_DRIVER = "sudo ubuntu-drivers install  # or your system's way; in Docker, run with --gpus all"


class Problem(NamedTuple):
    what: str
    fix: str
    is_fatal: bool = True


class Diagnosis(Report):
    def __init__(self) -> None:
        count, error = providers.find_gpus()  # It loads the libraries that a session would.
        self._parts = survey()
        self._gpus = [*map(cuonnx.Device, range(count))]
        self._problems = [*problems(self._parts)]
        if error and not any(problem.is_fatal for problem in self._problems):
            self._problems.append(Problem(str(error), "nvidia-smi; echo $CUDA_VISIBLE_DEVICES"))
        self.is_healthy = not any(problem.is_fatal for problem in self._problems)

    def to_dict(self) -> dict[str, Any]:
        return {
            "healthy": self.is_healthy,
            "gpus": [gpu.info() for gpu in self._gpus],
            "parts": [part._asdict() for part in self._parts.values()],
            "problems": [problem._asdict() for problem in self._problems],
        }

    def _view(self) -> View:
        facts = {f"GPU {gpu.index}": gpu.name for gpu in self._gpus}
        facts["Verdict"] = "ready for the GPU" if self.is_healthy else Alert("not ready for a GPU")
        rows: list[dict[str, Cell]] = [
            {"Part": part.name, "Version": part.version, "Path": part.path}
            for part in self._parts.values()
        ]
        fixes = [
            Listing(f"{'Problem' if is_fatal else 'Note'}: {what}", fix, folded=False)
            for what, fix, is_fatal in self._problems
        ]
        return View(f"cuonnx {cuonnx.__version__}", facts, [Table("Found", rows), *fixes])


def problems(parts: Mapping[str, Part]) -> Iterator[Problem]:
    newest = (parts[DRIVER].cuda or 0) if DRIVER in parts else 0
    if newest < _CUDAS[0]:
        what = "the driver is older than CUDA 12" if newest else "there is no NVIDIA driver"
        yield Problem(what, _GET_DRIVER)
        newest = _CUDAS[-1]
    usable = [cuda for cuda in _CUDAS if cuda <= newest]
    cupys = [parts[name] for name in CUPYS if name in parts]
    # A CuPy from source or from conda does not have its CUDA in its name.
    present = [cupy.cuda or parts.get("CUDA runtime", cupy).cuda for cupy in cupys]
    cuda = next((cuda for cuda in usable if cuda in present), usable[0])

    if len(cupys) != 1 or present[0] not in (cuda, None):
        names = [cupy.name for cupy in cupys]
        wanted = [f"cupy-cuda{cuda}x[ctk]", *(_wanted(name, cuda) for name in (*PACKAGES, "cuDNN"))]
        what = f"{' and '.join(names)} {'conflict' if names[1:] else 'does not suit the driver'}"
        yield Problem(what if names else "CuPy is not installed", _command(names, wanted))
        return
    for name in (*PACKAGES, *LIBRARIES):
        wanted = [_wanted(name, cuda)]
        if name not in parts:
            yield Problem(f"{name} is missing", _command([], wanted), name not in _OPTIONAL)
        elif (other := parts[name].cuda or cuda) != cuda:
            what = f"{name} is for CUDA {other}, and CuPy for {cuda}"
            yield Problem(what, _command([_wheel(name, other)], wanted), other not in usable)


def _command(wrong: Sequence[str], wanted: Sequence[str]) -> str:
    install = shlex.join(["pip", "install", *wanted])
    return f"pip uninstall -y {' '.join(wrong)} && {install}" if wrong else install


def _wheel(name: str, cuda: int) -> str:
    has_suffix = name in _WHEELS and (cuda < 13 or name == "cuDNN")
    return _WHEELS.get(name, name) + f"-cu{cuda}" * has_suffix


def _wanted(name: str, cuda: int) -> str:
    if name in _WHEELS and name != "cuDNN":
        return f"cuda-toolkit[{LIBRARIES[name][0].removesuffix('Lt')}]=={cuda}.*"
    versions = {"cuda-bindings": f"=={cuda}.*", "nvidia-cudnn-frontend": "<1.29", "cuDNN": "==9.*"}
    return _wheel(name, cuda) + versions.get(name, "")
