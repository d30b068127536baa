"""Execution providers: which there are, their options, and the device that a choice leads to."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from cuonnx.errors import InvalidArgument
from cuonnx.runtime.device import Device

CUDA = "CUDAExecutionProvider"
CPU = "CPUExecutionProvider"

Options: TypeAlias = Mapping[str, Any]
Providers: TypeAlias = Sequence[str | tuple[str, Options]]

_DEFAULTS = {CUDA: {"device_id": "0", "use_tf32": "1", "enable_cuda_graph": "1"}, CPU: {}}
_SWITCHES = {"0": "0", "false": "0", "1": "1", "true": "1"}
_HINTS = {
    "arena_extend_strategy",
    "cudnn_conv_algo_search",
    "cudnn_conv_use_max_workspace",
    "do_copy_in_default_stream",
    "prefer_nhwc",
}


def get_all_providers() -> list[str]:
    return [CUDA, CPU]


def get_available_providers() -> list[str]:
    return [CUDA, CPU] if find_gpus()[0] else [CPU]


def get_device() -> str:
    return "GPU" if find_gpus()[0] else "CPU"


@functools.cache
def find_gpus() -> tuple[int, str]:
    """How many GPUs can be used. If none, also the cause and the cure."""
    try:
        from cuonnx.runtime import cuda
    except ImportError as error:
        cause = str(error).strip().partition("\n")[0]
        return 0, f"{cause}; install cuonnx with its cuda12 or cuda13 extra"
    try:
        return cuda.device_count(), ""
    except RuntimeError as error:
        return (
            0,
            f"{error}; check that `nvidia-smi` shows a GPU, and a CUDA version that suits CuPy's",
        )


def open_device(options: Mapping[str, str]) -> Device:
    from cuonnx.runtime.cuda import CudaDevice

    return CudaDevice(int(options["device_id"]), tf32=options["use_tf32"] == "1")


def choose(
    providers: Providers | None, options: Sequence[Options] | None
) -> dict[str, dict[str, str]]:
    """The providers that a session will have, best first, with all their options as strings."""
    wanted = _pair_up(providers or get_available_providers(), options)
    for name in wanted.keys() - _DEFAULTS.keys():
        warnings.warn(f"cuonnx has no {name}, and passes over it", stacklevel=3)
    chosen = {name: _complete(name, given) for name, given in wanted.items() if name in _DEFAULTS}
    # Every node can run on the CPU, so a provider that follows it is moot.
    if next(iter(chosen), CPU) == CUDA:
        count, problem = find_gpus()
        if not count:
            warnings.warn(
                f"{CUDA} is not available, so the model runs on the CPU: {problem}", stacklevel=3
            )
        elif chosen[CUDA]["device_id"] not in map(str, range(count)):
            raise InvalidArgument(
                f"device_id is {chosen[CUDA]['device_id']}, but there are {count} GPUs"
            )
        else:
            return {CUDA: chosen[CUDA], CPU: chosen.get(CPU, {})}
    return {CPU: chosen.get(CPU, {})}


def _pair_up(providers: Providers, options: Sequence[Options] | None) -> dict[str, Options]:
    if isinstance(providers, str):
        raise InvalidArgument(f"providers must be a list, such as [{providers!r}]")
    if options and (isinstance(options, Mapping) or len(options) != len(providers)):
        raise InvalidArgument("provider_options must be a list with one dict for each provider")
    paired: dict[str, Options] = {}
    for n, provider in enumerate(providers):
        name, own = (provider, {}) if isinstance(provider, str) else provider
        paired.setdefault(name, {**own, **(options[n] if options else {})})
    return paired


def _complete(provider: str, given: Options) -> dict[str, str]:
    options = dict(_DEFAULTS[provider])
    for key, value in given.items():
        if value is None:
            continue
        if key in ("use_tf32", "enable_cuda_graph"):
            if str(value).lower() not in _SWITCHES:
                raise InvalidArgument(f"{key} must be 0 or 1, not {value!r}")
            options[key] = _SWITCHES[str(value).lower()]
        elif key in options or key in _HINTS:
            options[key] = str(value)
        else:
            warnings.warn(f"cuonnx ignores the {provider} option {key!r}", stacklevel=5)
    return options
