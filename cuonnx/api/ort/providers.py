"""Execution providers: finds the GPUs, parses provider options, and opens a Backend."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from cuonnx import forks
from cuonnx.api.caller import warn
from cuonnx.cuda import toolkit
from cuonnx.cuda.budget import NO_LIMIT
from cuonnx.cuda.errors import translate
from cuonnx.cuda.protocol import Backend
from cuonnx.errors import CudaError, Error, InvalidArgument
from cuonnx.ir.dtypes import BFLOAT16, FLOAT16

CUDA = "CUDAExecutionProvider"
CPU = "CPUExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"

Options: TypeAlias = Mapping[str, Any]
Providers: TypeAlias = Sequence[str | tuple[str, Options]]
Choice: TypeAlias = dict[str, dict[str, str]]  # providers, best first, with their options

DEFAULTS = {CUDA: {"device_id": "0", "use_tf32": "1", "enable_cuda_graph": "1"}, CPU: {}}
_BOOLEANS = {"0": "0", "false": "0", "1": "1", "true": "1"}
HALF_TYPES = {"fp16": FLOAT16, "bf16": BFLOAT16}
PRECISIONS = ("fp32", *HALF_TYPES, "fp8")
_NUMBERS = {"device_id", "gpu_mem_limit", "user_compute_stream"}
_HINTS = {
    "arena_extend_strategy",
    "cudnn_conv1d_pad_to_nc1d",
    "cudnn_conv_algo_search",
    "cudnn_conv_use_max_workspace",
    "do_copy_in_default_stream",
    "has_user_compute_stream",
    "prefer_nhwc",
}


def get_all_providers() -> list[str]:
    """Returns the providers that cuonnx has, whether or not they work on this machine."""
    return [CUDA, CPU]


def get_available_providers() -> list[str]:
    """Returns the providers that work on this machine, best first. This starts CUDA."""
    return [CUDA, CPU] if find_gpus()[0] else [CPU]


def get_device() -> str:
    """Returns `"GPU"` if cuonnx can use one, and otherwise `"CPU"`."""
    return "GPU" if find_gpus()[0] else "CPU"


@functools.cache
def find_gpus() -> tuple[int, Error | None]:
    """Returns the number of usable GPUs and, if there are none, the error that says why."""
    toolkit.preload()
    try:
        with forks.starting_cuda():
            from cuonnx.cuda import backend

            return backend.device_count(), None
    except ImportError as error:
        return 0, translate(ImportError(str(error).strip().partition("\n")[0]))
    except Error as error:
        return 0, error


def check_gpu(index: int) -> None:
    """Raises the reason if the GPU with this index cannot be used."""
    count, problem = find_gpus()
    if problem:
        raise type(problem)(*problem.args)
    if index not in range(count):
        raise InvalidArgument(f"device_id is {index}, but there are {count} GPUs")


def allows_tf32(options: Mapping[str, str]) -> bool:
    """True if TF32 is on. NVIDIA's libraries obey NVIDIA_TF32_OVERRIDE, so our kernels do too."""
    return options["use_tf32"] == "1" and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"


def open_backend(options: Mapping[str, str]) -> Backend:
    from cuonnx.cuda.backend import CudaBackend

    return CudaBackend(
        int(options["device_id"]),
        tf32=allows_tf32(options),
        limit=int(options.get("gpu_mem_limit", NO_LIMIT)),
        stream=int(options.get("user_compute_stream", 0)),
    )


def parse(providers: Providers | None, options: Sequence[Options] | None) -> Choice:
    """Returns the requested providers that cuonnx has, with all their options as strings."""
    asked = pair_up(providers or (), options)
    wanted: Choice = {}
    for name, given in asked.items():
        if name in DEFAULTS:
            wanted[name] = _normalized(name, given)
        elif name == TENSORRT and CUDA not in asked:
            warn(f"cuonnx has no {name}, and uses {CUDA} instead")
            wanted[CUDA] = _normalized(CUDA, {key: given[key] for key in given.keys() & _NUMBERS})
        else:
            warn(f"cuonnx has no {name}, and ignores it")
    return wanted


def choose(wanted: Choice, *, may_fall_back: bool) -> Choice:
    """Returns the providers that a session will use. If none is wanted, the best available."""
    wanted = wanted or {name: dict(DEFAULTS[name]) for name in get_available_providers()}
    cpu = {CPU: wanted.get(CPU, {})}
    if next(iter(wanted)) == CPU:  # Every node can run there, so a provider that follows is moot.
        return cpu
    try:
        check_gpu(int(wanted[CUDA]["device_id"]))
    except CudaError as problem:
        if not may_fall_back:
            raise
        message = f"{CUDA} is not available, so the model runs on the CPU: {problem}"
        warn(message)
        return cpu
    return {CUDA: wanted[CUDA], **cpu}


def pair_up(providers: Providers, options: Sequence[Options] | None) -> dict[str, Options]:
    """Returns each requested provider with its options, as the program gave them."""
    if isinstance(providers, str):
        raise InvalidArgument(f"providers must be a list, such as [{providers!r}]")
    if providers and options and (isinstance(options, Mapping) or len(options) != len(providers)):
        raise InvalidArgument("provider_options must be a list with one dict for each provider")
    paired: dict[str, Options] = {}
    for n, provider in enumerate(providers):
        try:
            name, own = (provider, {}) if isinstance(provider, str) else provider
            paired.setdefault(name, {**own, **(options[n] if options else {})})
        except (TypeError, ValueError):
            raise InvalidArgument(f"{provider!r} must be a name, with a dict of options") from None
    return paired


def _normalized(provider: str, given: Options) -> dict[str, str]:
    """Validates a provider's options, and returns them as strings, with the defaults added."""
    options = dict(DEFAULTS[provider])
    for key, value in given.items():
        if value is None:
            continue
        if key in ("use_tf32", "enable_cuda_graph"):
            if str(value).lower() not in _BOOLEANS:
                raise InvalidArgument(f"{key} must be 0 or 1, not {value!r}")
            options[key] = _BOOLEANS[str(value).lower()]
        elif key in _NUMBERS:
            if not str(value).isdecimal():
                raise InvalidArgument(f"{key} must be a whole number, not {value!r}")
            options[key] = str(value)
        elif key == "precision":
            if value not in PRECISIONS:
                raise InvalidArgument(f"precision must be among {list(PRECISIONS)}, not {value!r}")
            options[key] = value
        elif key == "keep_fp32":
            options[key] = json.dumps(_node_names(value))
        elif key in _HINTS:
            options[key] = str(value)
        else:
            warn(f"cuonnx ignores the {provider} option {key!r}")
    return options


def _node_names(value: Any) -> list[str]:
    """Parses `keep_fp32`: a list, or a list in JSON as `get_provider_options` returns it."""
    with contextlib.suppress(TypeError, ValueError):
        names = json.loads(value) if isinstance(value, str) else list(value)
        if isinstance(names, list) and all(isinstance(name, str) for name in names):
            return names
    raise InvalidArgument(f"keep_fp32 must be a list of the names of nodes, not {value!r}")
