"""SessionOptions, RunOptions and their enumerations."""

from __future__ import annotations

import copy
import enum
import os
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cuonnx.api.caller import warn
from cuonnx.api.ort.devices import OrtEpDevice, OrtExecutionProviderDevicePolicy
from cuonnx.api.ort.ortvalue import OrtValue
from cuonnx.api.ort.providers import CPU, Options, Providers
from cuonnx.errors import InvalidArgument, MissingEntry
from cuonnx.frontend.supplied import Supplied
from cuonnx.ir.dtypes import Array

DATA_FOLDER = "session.model_external_initializers_file_folder_path"
DATA_MIN_SIZE = "session.optimized_model_external_initializers_min_size_in_bytes"
DATA_NAME = "session.optimized_model_external_initializers_file_name"
SAVE_FORMAT = "session.save_model_format"
NO_CPU_FALLBACK = "session.disable_cpu_ep_fallback"
SHRINKAGE = "memory.enable_memory_arena_shrinkage"

# The entries that are spelled out here are accepted as hints, and have no effect.
_SESSION_ENTRIES = (
    *(DATA_FOLDER, DATA_MIN_SIZE, DATA_NAME, NO_CPU_FALLBACK, SAVE_FORMAT),
    "session.disable_prepacking",
    "session.dynamic_block_base",
    "session.inter_op.allow_spinning",
    "session.intra_op.allow_spinning",
    "session.intra_op_thread_affinities",
    "session.load_model_format",
    "session.use_env_allocators",
    "session.use_ort_model_bytes_directly",
    "session.use_ort_model_bytes_for_initializers",
)
_RUN_ENTRIES = (SHRINKAGE, "disable_synchronize_execution_providers", "gpu_graph_id")


class GraphOptimizationLevel(enum.IntEnum):
    """`ORT_DISABLE_ALL` runs eagerly on CuPy. Every other level compiles."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    """A hint for onnxruntime's scheduler, which has no effect in cuonnx."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    """A hint for the order of nodes, which has no effect in cuonnx."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(kw_only=True)
class _Options:
    """The logging hints and configuration entries that SessionOptions and RunOptions share."""

    # Hints: they are kept, and change nothing.
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""

    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def __setattr__(self, name: str, value: object) -> None:
        if name not in self.__dataclass_fields__:
            warn(f"cuonnx ignores {type(self).__name__}.{name}")
        super().__setattr__(name, value)

    def _add(self, key: str, value: str, known: Container[str]) -> None:
        if key not in known:
            warn(f"cuonnx ignores the configuration entry {key!r}")
        self._entries[key] = str(value)

    def _get(self, key: str) -> str:
        if key not in self._entries:
            raise MissingEntry(f"the {type(self).__name__} have no entry {key!r}")
        return self._entries[key]


@dataclass(kw_only=True)
class SessionOptions(_Options):
    """The options of a session. Some are only hints, which are kept and change nothing."""

    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    use_deterministic_compute: bool = False
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""

    # Hints
    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_per_session_threads: bool = True

    _fixed_sizes: dict[str, int] = field(default_factory=dict, repr=False)
    _denoted_sizes: dict[str, int] = field(default_factory=dict, repr=False)
    _providers: dict[str, Options] = field(default_factory=dict, repr=False)
    _policy: int | None = field(default=None, repr=False)
    _libraries: list[str] = field(default_factory=list, repr=False)
    _files: dict[str, bytes] = field(default_factory=dict, repr=False)
    _initializers: dict[str, Array] = field(default_factory=dict, repr=False, compare=False)
    _external: dict[str, Array] = field(default_factory=dict, repr=False, compare=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Sets a configuration entry. A key that cuonnx does not know gives a warning."""
        self._add(key, value, _SESSION_ENTRIES)

    def get_session_config_entry(self, key: str) -> str:
        """Returns a configuration entry, or raises `InvalidArgument` if it was never set."""
        return self._get(key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Fixes the size of every input dimension that has this name."""
        self._fixed_sizes[name] = _checked_size(name, size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Fixes the size of every input dimension with this denotation, ignoring case."""
        self._denoted_sizes[denotation.lower()] = _checked_size(denotation, size)

    def add_initializer(self, name: str, ortvalue: OrtValue) -> None:
        """Replaces the initializer of this name, if the model has one.

        Sessions share the value's memory on the host, which must not change while they are open.
        """
        _add_new(self._initializers, [name], [_read_only(ortvalue)])

    def add_external_initializers(
        self, names: Sequence[str], ortvalues: Sequence[OrtValue]
    ) -> None:
        """Gives the values of initializers whose data lies outside the model."""
        _add_new(self._external, names, [*map(_read_only, ortvalues)])

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        """Gives the contents of external data files, by their locations in the model."""
        contents = [x if isinstance(x, bytes) else memoryview(x).tobytes() for x in buffers]
        pairs = [*zip(contents, lengths, strict=False)]
        if len(contents) != len(lengths) or not all(0 <= n <= len(data) for data, n in pairs):
            raise InvalidArgument(f"the lengths {list(lengths)} do not fit the buffers")
        _add_new(self._files, names, [data[:length] for data, length in pairs])

    def register_custom_ops_library(self, path: str | os.PathLike[str]) -> None:
        """Notes a library for a fallback to onnxruntime. cuonnx itself does not load it."""
        self._libraries.append(os.path.abspath(path) if os.path.exists(path) else os.fspath(path))

    def add_provider(self, name: str, options: Options) -> None:
        """Adds a provider for sessions that are opened without `providers`."""
        self._providers[name] = dict(options)

    def add_provider_for_devices(self, devices: Sequence[OrtEpDevice], options: Options) -> None:
        """Adds the provider of some of `get_ep_devices`. A session uses the first of them."""
        if len({device.ep_name for device in devices}) != 1:
            raise InvalidArgument("the devices must be one or more of a single provider")
        self.add_provider(devices[0].ep_name, {**devices[0].ep_options, **options})

    def set_provider_selection_policy(self, policy: OrtExecutionProviderDevicePolicy) -> None:
        """Chooses between the CPU and the GPU for sessions that name no provider."""
        self._policy = int(policy)

    def has_providers(self) -> bool:
        """True if a provider or a selection policy has been set."""
        return bool(self._providers) or self._policy is not None

    def _snapshot(self) -> SessionOptions:
        """Returns a session's own copy, which means the same in any current folder."""
        own = copy.copy(self)
        vars(own).update({name: copy.copy(value) for name, value in vars(self).items()})
        # As with onnxruntime, the program may reuse these buffers once the session is open.
        own._external = {name: _read_only(OrtValue(x.copy())) for name, x in own._external.items()}
        if folder := own._entries.get(DATA_FOLDER):
            own._entries[DATA_FOLDER] = os.path.join(os.getcwd(), folder)
        return own

    @property
    def _supplied(self) -> Supplied:
        folder = self._entries.get(DATA_FOLDER, "")
        return Supplied(self._initializers, self._external, self._files, folder)

    @property
    def _default_providers(self) -> Providers:
        prefers_cpu = self._policy == OrtExecutionProviderDevicePolicy.PREFER_CPU
        return [*self._providers.items()] or [CPU] * prefers_cpu

    @property
    def _allows_cpu(self) -> bool:
        return self._entries.get(NO_CPU_FALLBACK) != "1"


@dataclass(kw_only=True)
class RunOptions(_Options):
    """The options of a call. Setting `terminate`, in any thread, stops calls that use them."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False  # a hint: cuonnx always does this

    _adapters: list[Any] = field(default_factory=list, repr=False)
    # The real onnxruntime's options in the calls that have fallen back to it, and are under way.
    _followers: list[Any] = field(default_factory=list, repr=False, compare=False)

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "terminate":
            for follower in [*vars(self).get("_followers", ())]:
                follower.terminate = bool(value)

    @property
    def _shrinks(self) -> bool:
        return "gpu" in self._entries.get(SHRINKAGE, "")

    @property
    def _is_plain(self) -> bool:
        """True if a call with these options may take the fast path."""
        return not (self.terminate or self._adapters or self._shrinks)

    def add_active_adapter(self, adapter: Any) -> None:
        """Notes a LoRA adapter for a fallback to onnxruntime. cuonnx itself refuses such calls."""
        self._adapters.append(adapter)

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Sets a configuration entry. A key that cuonnx does not know gives a warning."""
        self._add(key, value, _RUN_ENTRIES)

    def get_run_config_entry(self, key: str) -> str:
        """Returns a configuration entry, or raises `InvalidArgument` if it was never set."""
        return self._get(key)


def _checked_size(name: str, size: int) -> int:
    if size < 0:
        raise InvalidArgument(f"dimension {name!r} cannot have the size {size}")
    return int(size)


def _read_only(value: OrtValue) -> Array:
    if not (isinstance(value, OrtValue) and value.is_tensor()):
        raise InvalidArgument(f"an OrtValue with a tensor is needed, not {type(value).__name__}")
    array = np.asarray(value).view()
    array.flags.writeable = False
    return array


def _add_new(known: dict[str, Any], names: Sequence[str], values: Sequence[Any]) -> None:
    if len(names) != len(values):
        raise InvalidArgument(f"there are {len(names)} names for {len(values)} values")
    if repeated := [name for name, count in Counter([*known, *names]).items() if count > 1]:
        raise InvalidArgument(f"{repeated[0]!r} is added more than once")
    known.update(zip(names, values, strict=True))
