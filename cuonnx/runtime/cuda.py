"""A real GPU, through CuPy and NVIDIA's bindings. Importing this module needs the CUDA extra."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import logging
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import cupy
import numpy as np
from cuda.bindings import driver
from cupy.cuda import runtime

from cuonnx.compiler import Target
from cuonnx.errors import Fail
from cuonnx.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, DType
from cuonnx.kernels import cublaslt, nvrtc, recipe
from cuonnx.kernels.few_rows import Boxes
from cuonnx.kernels.matmul import Problem
from cuonnx.kernels.source import Code, Geometry, pack_arguments
from cuonnx.runtime.device import Launch, Memory, Plans

_MOST_PROBLEMS = 4096
_functions: dict[tuple[int, str], Any] = {}  # by device and source; loaded once in a process


def device_count() -> int:
    return int(runtime.getDeviceCount())


class CudaDevice:
    xp: ModuleType = cupy

    def __init__(self, index: int, *, tf32: bool) -> None:
        self._index = index
        with cupy.cuda.Device(index) as device:
            processors = runtime.deviceGetAttribute(runtime.cudaDevAttrMultiProcessorCount, index)
            self.target = Target(int(device.compute_capability), processors, tf32)
            self._own_stream = cupy.cuda.Stream(non_blocking=True)
        self.stream: int = self._own_stream.ptr
        self._matmuls: dict[Problem, cublaslt.Matmul] = {}

    @functools.cached_property
    def identity(self) -> str:
        name = runtime.getDeviceProperties(self._index)["name"].decode()
        return f"{name}, cuBLASLt {self._library.version}, {self.target}"

    @contextlib.contextmanager
    def activate(self, *, follow_caller: bool) -> Iterator[None]:
        previous = runtime.getDevice()
        runtime.setDevice(self._index)  # In a new thread, this also makes the context current.
        try:
            with cupy.cuda.get_current_stream() if follow_caller else self._own_stream as stream:
                self.stream = stream.ptr
                yield
        finally:
            if previous != self._index:
                runtime.setDevice(previous)

    def synchronize(self) -> None:
        runtime.streamSynchronize(self.stream)

    # Memory. Weights and the arena bypass CuPy's pool, which would hold on to what they give back.

    def allocate(self, size: int) -> Memory:
        memory: Memory = cupy.cuda.Memory(size)
        return memory

    def allocate_pinned(self, size: int) -> Array:
        address = runtime.hostAlloc(size, runtime.hostAllocPortable | runtime.hostAllocMapped)
        owner = (ctypes.c_char * size).from_address(address)
        weakref.finalize(owner, runtime.freeHost, address).atexit = False
        return np.frombuffer(memoryview(owner), np.uint8)

    def copy(self, to: int, source: int, size: int) -> None:
        runtime.memcpyAsync(to, source, size, runtime.memcpyDefault, self.stream)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return cupy.ndarray(shape, dtype)

    def owns(self, array: object) -> bool:
        return isinstance(array, cupy.ndarray)

    def is_dense_here(self, array: Array) -> bool:
        return bool(array.flags.c_contiguous and array.data.device_id == self._index)

    def address(self, array: Array) -> int:
        address: int = array.data.ptr
        return address

    def to_host(self, array: Array) -> Array:
        return array.get()

    # Launches

    def load(self, codes: Sequence[Code], *, wide: bool) -> list[Any]:
        sources = [code.source(wide=wide) for code in codes]
        pairs = zip(sources, codes, strict=True)
        new = {source: code for source, code in pairs if (self._index, source) not in _functions}
        cubins = nvrtc.compile_all(list(new), self.target.architecture)
        for (source, code), cubin in zip(new.items(), cubins, strict=True):
            (module,) = _checked(driver.cuModuleLoadData(cubin))
            (function,) = _checked(driver.cuModuleGetFunction(module, code.name.encode()))
            if code.shared_bytes:
                limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                _checked(driver.cuFuncSetAttribute(function, limit, code.shared_bytes))
            _functions[self._index, source] = function
        return [_functions[self._index, source] for source in sources]

    def bind(
        self, function: Any, geometry: Geometry, shared: int, arguments: Sequence[int | bytes]
    ) -> Launch:
        # A RawKernel cannot be launched with attributes, so this goes to the driver.
        config = driver.CUlaunchConfig()
        config.gridDimX, config.blockDimX, config.blockDimY = geometry[:3]
        config.gridDimY = config.gridDimZ = config.blockDimZ = 1
        config.sharedMemBytes = shared
        if self.target.architecture >= 90:
            config.attrs = attributes = _attributes(geometry.cluster)
            config.numAttrs = len(attributes)
        buffer, table = pack_arguments(arguments)

        def launch(stream: int, _pointed_at: object = buffer) -> None:
            config.hStream = stream
            _checked(driver.cuLaunchKernelEx(config, function, table, 0))

        return launch

    def launcher(self, function: Any, threads: int) -> Callable[[int, bytes], None]:
        table = (ctypes.c_char_p * 1)()
        address = ctypes.addressof(table)

        def launch(blocks: int, argument: bytes) -> None:
            table[0] = argument
            grid = (blocks, 1, 1, threads, 1, 1)
            _checked(driver.cuLaunchKernel(function, *grid, 0, self.stream, address, 0))

        return launch

    def tensor_map(self, boxes: Boxes) -> bytes:
        return _tensor_map(boxes)

    def matmul(self, problem: Problem) -> cublaslt.Matmul:
        if problem not in self._matmuls:
            if len(self._matmuls) >= _MOST_PROBLEMS:
                self._matmuls.clear()
            self._matmuls[problem] = cublaslt.Matmul(self._library, problem)
        return self._matmuls[problem]

    def convolution(self, problem: recipe.Problem) -> Plans | None:
        return self._cudnn(problem) if self._cudnn else None

    def capture(self, launches: Sequence[Launch]) -> Launch:
        stream = self._own_stream
        stream.begin_capture(runtime.streamCaptureModeRelaxed)
        try:
            for launch in launches:
                launch(stream.ptr)
        finally:
            graph = stream.end_capture()
        return lambda stream: runtime.graphLaunch(graph.graphExec, stream)

    @functools.cached_property
    def _library(self) -> cublaslt.Library:
        self._workspace = self.allocate(cublaslt.WORKSPACE_BYTES)
        return cublaslt.Library(self._workspace.ptr, tf32=self.target.tf32)

    @functools.cached_property
    def _cudnn(self) -> Callable[[recipe.Problem], Plans] | None:
        try:
            from cuonnx.kernels import cudnn

            library = cudnn.Library(self._library.workspace, tf32=self.target.tf32)
        except (ImportError, OSError, RuntimeError) as error:
            logging.getLogger("cuonnx").info("convolutions are tuned without cuDNN: %s", error)
            return None
        return functools.lru_cache(_MOST_PROBLEMS)(functools.partial(cudnn.Plans, library))


@functools.cache
def _attributes(cluster: int) -> list[Any]:
    """The first lets a kernel begin before the previous one ends; see wait_for_previous_kernel."""
    names = driver.CUlaunchAttributeID
    early, grouped = driver.CUlaunchAttribute(), driver.CUlaunchAttribute()
    early.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    grouped.id = names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    size = grouped.value.clusterDim
    size.x, size.y, size.z = cluster, 1, 1
    return [early, grouped] if cluster > 1 else [early]


@functools.lru_cache(maxsize=4096)
def _tensor_map(boxes: Boxes) -> bytes:
    kind = {FLOAT16: "FLOAT16", BFLOAT16: "BFLOAT16", FLOAT32: "TFLOAT32"}[boxes.dtype]
    size, long, short = boxes.dtype.itemsize, driver.cuuint64_t, driver.cuuint32_t
    answer = driver.cuTensorMapEncodeTiled(
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}"),
        2,
        boxes.address,
        [long(boxes.columns), long(boxes.rows)],
        [long(boxes.pitch * size)],
        [short(128 // size), short(boxes.height)],
        [short(1), short(1)],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(_checked(answer)[0].getPtr(), 128)


def _checked(answer: Sequence[Any]) -> Sequence[Any]:
    if answer[0]:
        raise Fail(f"the CUDA driver failed: {answer[0].name}")
    return answer[1:]
