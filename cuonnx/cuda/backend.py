"""A real GPU, through CuPy and NVIDIA's bindings. Importing this module needs the CUDA extra."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any, NamedTuple

import cupy
import numpy as np
from cuda.bindings import driver
from cuda.pathfinder import load_nvidia_dynamic_lib
from cupy.cuda import runtime

from cuonnx.compiler.target import Target
from cuonnx.cuda import capture, cublaslt, nvrtc
from cuonnx.cuda.budget import NO_LIMIT, Budget
from cuonnx.cuda.contexts import Owned, finalize, on_gpu
from cuonnx.cuda.errors import checked, translate_errors
from cuonnx.cuda.launch import Code, LaunchDims, TmaDescriptor, pack_arguments
from cuonnx.cuda.problems import ConvProblem, GemmProblem
from cuonnx.cuda.properties import DeviceProperties
from cuonnx.cuda.protocol import ConvPlans, LaunchFn, Memory
from cuonnx.errors import CudaError, InvalidArgument, NoDriver
from cuonnx.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, DType

_MAX_PROBLEMS = 4096
# By GPU and Target, and then by source. Each is loaded once in a process.
_functions: dict[tuple[int, Target], dict[str, _Function]] = defaultdict(dict)
_log = logging.getLogger("cuonnx")


class _Function(NamedTuple):
    handle: Any
    shared_bytes: int  # the least dynamic shared memory that it needs


def device_count() -> int:
    """Counts the GPUs. It raises if no kernel could run."""
    if not runtime.driverGetVersion():
        raise NoDriver("no NVIDIA driver is installed, or this container was started without it")
    with translate_errors:
        count = int(runtime.getDeviceCount())
        nvrtc.version()
    return count


class CudaBackend:
    """Implements the Backend protocol on one GPU."""

    xp: ModuleType = cupy

    def __init__(self, index: int, *, tf32: bool, limit: int, stream: int) -> None:
        """Unless `stream` is 0, all work goes there."""
        self._index = index
        self._budget = Budget(limit)
        with translate_errors, on_gpu(index):
            self.target = self.properties.target(index, tf32=tf32).as_requested()
            self.has_peers: bool = runtime.getDeviceCount() > 1
            self._own_stream = Owned(cupy.cuda.Stream(non_blocking=True))
        self._given_stream = capture.external_stream(stream) if stream else None
        self.stream: int = self._own_stream.ptr
        self._matmuls: dict[GemmProblem, cublaslt.Matmul] = {}
        self._scratch: dict[int, Memory] = {}
        self._compiled: dict[str, bytes] = {}  # the cubins from the background, until they load

    @functools.cached_property
    def identity(self) -> str:
        return f"{self.properties.name}, cuBLASLt {cublaslt.version()}, {self.target}"

    @functools.cached_property
    def properties(self) -> DeviceProperties:
        return DeviceProperties.of(self._index)

    @contextlib.contextmanager
    def activate(self, *, follow_caller: bool) -> Iterator[None]:
        with translate_errors, on_gpu(self._index), self._stream(follow_caller) as stream:
            self.stream = stream.ptr
            if self._budget.limit == NO_LIMIT:
                yield
            else:
                with self._counting():
                    yield

    def synchronize(self) -> None:
        runtime.streamSynchronize(self.stream)

    def sibling(self, *, own_stream: bool = False) -> CudaBackend:
        stream = self._given_stream.ptr if self._given_stream and not own_stream else 0
        other = CudaBackend(self._index, tf32=self.target.tf32, limit=NO_LIMIT, stream=stream)
        other.target, other._budget = self.target, self._budget
        return other

    def wait_for_all_streams(self) -> None:
        with translate_errors, capture.lock, on_gpu(self._index):
            runtime.deviceSynchronize()

    def _stream(self, follow_caller: bool) -> Any:
        if not follow_caller:
            return self._given_stream or self._own_stream.resource
        callers = cupy.cuda.get_current_stream()
        if self._given_stream and self._given_stream != callers:
            self._given_stream.wait_event(callers.record())
        return self._given_stream or callers

    # Memory. Weights and the arena bypass CuPy's pool, which would hold on to what they give back.

    def allocate(self, size: int) -> Memory:
        with translate_errors:
            return self._budget.take(size, lambda size: Owned(cupy.cuda.Memory(size)))

    def scratch(self, size: int) -> int:
        if size not in self._scratch:
            memory = self.allocate(size)
            runtime.memsetAsync(memory.ptr, 0, size, self.stream)
            self.synchronize()  # A later call may follow another stream.
            self._scratch[size] = memory
        return self._scratch[size].ptr

    def shrink(self) -> None:
        cupy.get_default_memory_pool().free_all_blocks()

    def reset(self) -> None:
        self._matmuls.clear()
        self._scratch.clear()
        for name in ("_cudnn", "_library", "_workspace"):
            vars(self).pop(name, None)

    def _counting(self) -> contextlib.AbstractContextManager[None]:
        """Under a limit, CuPy's arrays count too, for as long as they live."""
        usual = cupy.cuda.get_allocator()

        def allocate(size: int) -> Any:
            memory = self._budget.take(size, usual)
            return self._pointer(memory.ptr, size, memory)

        counting: contextlib.AbstractContextManager[None] = cupy.cuda.using_allocator(allocate)
        return counting

    def _pointer(self, address: int, size: int, owner: object) -> Any:
        """Wraps memory of the current GPU, which is another one only inside `fetch`."""
        memory = cupy.cuda.UnownedMemory(address, size, owner, runtime.getDevice())
        return cupy.cuda.MemoryPointer(memory, 0)

    def allocate_pinned(self, size: int) -> Array:
        address = runtime.hostAlloc(size, runtime.hostAllocPortable | runtime.hostAllocMapped)
        owner = (ctypes.c_char * size).from_address(address)
        finalize(owner, functools.partial(runtime.freeHost, address))
        return np.frombuffer(memoryview(owner), np.uint8)

    def copy(self, to: int, source: int, size: int) -> None:
        runtime.memcpyAsync(to, source, size, runtime.memcpyDefault, self.stream)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return cupy.ndarray(shape, dtype)

    def borrow(self, address: int, shape: tuple[int, ...], dtype: DType) -> Array:
        size = math.prod(shape) * dtype.itemsize
        with translate_errors, on_gpu(self._index):
            if size:
                found = runtime.pointerGetAttributes(address)
                if found.type == runtime.memoryTypeUnregistered:
                    raise InvalidArgument(f"the address {address:#x} is not on a GPU")
                if found.type == runtime.memoryTypeDevice and found.device != self._index:
                    where = f"on GPU {found.device}, but device_id is {self._index}"
                    raise InvalidArgument(f"the address {address:#x} is {where}")
            return cupy.ndarray(shape, dtype, self._pointer(address, size, None))

    def owns(self, array: object) -> bool:
        return isinstance(array, cupy.ndarray)

    def is_dense_here(self, array: Array) -> bool:
        return bool(array.flags.c_contiguous and array.data.device_id == self._index)

    def local(self, array: Array) -> Array:
        return array if array.data.device_id == self._index else self.fetch(array)

    def fetch(self, array: Array) -> Array:
        """Copies an array of any GPU to this one, after the work on CuPy's stream there."""
        with on_gpu(array.data.device_id):
            dense = _dense(array)
            cupy.cuda.get_current_stream().synchronize()
        copy = self.empty(array.shape, array.dtype)
        self._read(copy.data.ptr, dense)
        return copy

    def address(self, array: Array) -> int:
        address: int = array.data.ptr
        return address

    def to_host(self, array: Array) -> Array:
        copy = np.empty(array.shape, array.dtype)
        self._read(copy.ctypes.data, _dense(array))  # CuPy's `get` would call cudaSetDevice.
        return copy

    def _read(self, to: int, dense: Array) -> None:
        """Copies an array and waits, so that its memory may be used again."""
        if dense.nbytes:
            self.copy(to, dense.data.ptr, dense.nbytes)
            self.synchronize()

    # Launches

    def load(self, codes: Sequence[Code], *, index64: bool) -> list[Any]:
        sources = [code.source(index64=index64) for code in codes]
        loaded = _functions[self._index, replace(self.target, tf32=False)]
        new = {s: code for s, code in zip(sources, codes, strict=True) if s not in loaded}
        missing = [source for source in new if source not in self._compiled]
        self._compiled.update(zip(missing, nvrtc.compile_all(missing, self.target), strict=True))
        for source, code in new.items():
            loaded[source] = self._function(code, self._compiled.pop(source))
        return [loaded[source] for source in sources]

    def compile_in_background(self, codes: Sequence[Code], *, index64: bool) -> Callable[[], bool]:
        loaded = _functions[self._index, replace(self.target, tf32=False)]
        sources = [s for code in codes if (s := code.source(index64=index64)) not in loaded]
        threads = nvrtc.compile_in_background(sources, self.target, self._compiled)
        return lambda: not any(thread.is_alive() for thread in threads)

    def _function(self, code: Code, cubin: bytes) -> _Function:
        (module,) = checked(driver.cuModuleLoadData(cubin))
        (handle,) = checked(driver.cuModuleGetFunction(module, code.name.encode()))
        function, names = _Function(handle, nvrtc.shared_bytes(cubin)), driver.CUfunction_attribute
        if most := max(function.shared_bytes, code.shared_bytes):
            # The driver knows only the real GPU's limit, not that of $CUONNX_TARGET.
            fixed = names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
            total = most + checked(driver.cuFuncGetAttribute(fixed, handle))[0]
            if total > (limit := self.target.max_shared_bytes):
                need = f"{total} bytes of shared memory"
                raise CudaError(f"{code.name} needs {need}; the GPU has {limit}")
            dynamic = names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(handle, dynamic, most))
        return function

    def bind(
        self, function: Any, launch_dims: LaunchDims, shared: int, arguments: Sequence[int | bytes]
    ) -> LaunchFn:
        # A RawKernel cannot be launched with attributes, so this goes to the driver.
        config = driver.CUlaunchConfig()
        config.gridDimX, config.blockDimX, config.blockDimY = launch_dims[:3]
        config.gridDimY = config.gridDimZ = config.blockDimZ = 1
        config.sharedMemBytes = max(function.shared_bytes, shared)
        if self.target.has_pdl:
            config.attrs = attributes = _attributes(launch_dims.cluster)
            config.numAttrs = len(attributes)
        buffer, table = pack_arguments(arguments)

        def launch(stream: int, _pointed_at: object = buffer) -> None:
            config.hStream = stream
            checked(driver.cuLaunchKernelEx(config, function.handle, table, 0))

        return launch

    def launcher(self, function: Any, threads: int) -> Callable[[int, bytes], None]:
        table = (ctypes.c_char_p * 1)()
        address = ctypes.addressof(table)

        def launch(blocks: int, argument: bytes) -> None:
            table[0] = argument
            grid = (blocks, 1, 1, threads, 1, 1)
            checked(driver.cuLaunchKernel(function.handle, *grid, 0, self.stream, address, 0))

        return launch

    def tensor_map(self, descriptor: TmaDescriptor) -> bytes:
        return _tensor_map(descriptor)

    def matmul(self, problem: GemmProblem) -> cublaslt.Matmul:
        if problem not in self._matmuls:
            if len(self._matmuls) >= _MAX_PROBLEMS:
                self._matmuls.clear()
            self._matmuls[problem] = cublaslt.Matmul(self._library, problem)
        return self._matmuls[problem]

    def convolution(self, problem: ConvProblem) -> ConvPlans | None:
        return self._cudnn(problem) if self._cudnn else None

    def capture(self, launches: Sequence[LaunchFn]) -> LaunchFn:
        return capture.capture(launches, self._index)

    def event(self) -> _Event:
        return _Event()

    @contextlib.contextmanager
    def named_range(self, name: str) -> Iterator[None]:
        cupy.cuda.nvtx.RangePush(name)
        try:
            yield
        finally:
            cupy.cuda.nvtx.RangePop()

    @functools.cached_property
    def _library(self) -> cublaslt.Library:
        self._workspace = self.allocate(cublaslt.WORKSPACE_BYTES)
        library = cublaslt.Library(self._workspace.ptr, tf32=self.target.tf32)
        finalize(library, library.destroy)
        return library

    @functools.cached_property
    def _cudnn(self) -> Callable[[ConvProblem], ConvPlans] | None:
        try:
            # The frontend loads only cuDNN's main library, which on Windows then finds no other.
            load_nvidia_dynamic_lib("cudnn")
            from cuonnx.cuda import cudnn

            library = cudnn.Library(self._library.workspace, tf32=self.target.tf32)
        except (ImportError, OSError, RuntimeError) as error:
            _log.info("convolutions are tuned without cuDNN: %s", error)
            return None
        finalize(library, library.destroy)
        return functools.lru_cache(_MAX_PROBLEMS)(functools.partial(cudnn.Plans, library))


class _Event:
    def __init__(self) -> None:
        self._event = Owned(cupy.cuda.Event())

    def __call__(self, stream: int) -> None:
        in_the_graph = driver.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL
        checked(driver.cuEventRecordWithFlags(self._event.ptr, stream, int(in_the_graph)))

    def seconds_since(self, earlier: _Event) -> float:
        return float(runtime.eventElapsedTime(earlier._event.ptr, self._event.ptr)) / 1e3


def _dense(array: Array) -> Array:
    return array if array.flags.c_contiguous else array.copy(order="C")


@functools.cache
def _attributes(cluster: int) -> list[Any]:
    """Gives the launch attributes for programmatic dependent launch, and for a cluster."""
    names = driver.CUlaunchAttributeID
    early, grouped = driver.CUlaunchAttribute(), driver.CUlaunchAttribute()
    early.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    grouped.id = names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    size = grouped.value.clusterDim
    size.x, size.y, size.z = cluster, 1, 1
    return [early, grouped] if cluster > 1 else [early]


@functools.lru_cache(maxsize=4096)
def _tensor_map(descriptor: TmaDescriptor) -> bytes:
    floats = {FLOAT16: "FLOAT16", BFLOAT16: "BFLOAT16", FLOAT32: "TFLOAT32"}
    kind = "UINT8" if descriptor.dtype.itemsize == 1 else floats[descriptor.dtype]
    size, long, short = descriptor.dtype.itemsize, driver.cuuint64_t, driver.cuuint32_t
    counts, steps, heights = zip(*descriptor.axes, strict=True)
    answer = driver.cuTensorMapEncodeTiled(
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}"),
        1 + len(counts),
        descriptor.address,
        [*map(long, (descriptor.columns, *counts))],
        [long(step * descriptor.pitch * size) for step in steps],
        [*map(short, (128 // size, *heights))],
        [short(1)] * (1 + len(counts)),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(checked(answer)[0].getPtr(), 128)
