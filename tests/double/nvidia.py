"""Stands in for CuPy, the CUDA driver, cuBLASLt and cuDNN on a machine with two GPUs.

The real `CudaBackend` runs on top of it, with its kernels on the CPU. It keeps CUDA's rules:

- `cudaSetDevice` creates that GPU's context, makes it current, and is remembered by the thread.
- The current device is that of the current context, or else the remembered one, or else GPU 0.
- Any other call of the runtime, even one that frees, creates the current device's context.
- Work that a test puts on a stream is done only when something waits for that stream.
"""

import contextlib
import ctypes
import importlib
import math
import sys
import threading
from types import SimpleNamespace as Module
from unittest import mock

import cuda.bindings
import cuda.pathfinder
import numpy as np
from cuda.bindings import driver as real_driver

from cuonnx.api.io import arrays
from cuonnx.api.ort import providers
from cuonnx.compiler.target import Target
from cuonnx.cuda.properties import DeviceProperties
from tests import double

IMPORTERS = [
    f"cuda.{name}" for name in ("backend", "capture", "contexts", "interop", "cublaslt", "cudnn")
]


class Thread(threading.local):
    context = None
    remembered = 0

    def __init__(self):
        self.streams = {}  # CuPy's current one, by GPU


class Machine:
    def __init__(self):
        self.contexts = set()  # the GPUs that have one
        self.thread = Thread()
        self.gpus = {}  # by address
        self.streams = {}  # the pending work, by GPU and handle
        self.captured = None
        self.loaded = []  # libraries, in order
        self.plans = {}  # cuDNN's, with their numerical notes
        self.plans_run = set()
        self.heuristic_status = 0  # of cuBLASLt, which never finds an algorithm
        self.cupy = fake_cupy(self)

    def get_device(self):
        return self.thread.remembered if self.thread.context is None else self.thread.context

    def set_device(self, index):
        self.contexts.add(index)
        self.thread.context = self.thread.remembered = index

    def use(self, *_):
        """What any call of the runtime does first."""
        self.thread.context = self.get_device()
        self.contexts.add(self.thread.context)
        return self.thread.context

    def later(self, gpu, stream, work):
        self.streams.setdefault((gpu, stream), []).append(work)

    def synchronize(self, stream=None):
        gpu, stream = self.use(), 0 if stream == 1 else stream  # 1 is the default stream too.
        for key in [key for key in self.streams if key[0] == gpu and stream in (None, key[1])]:
            for work in self.streams.pop(key):
                work()

    def array(self, values, gpu):
        """An array that the program has made on a GPU, which therefore has a context."""
        self.contexts.add(gpu)
        array = np.array(values).view(self.cupy.ndarray)
        array.gpu = self.gpus[array.ctypes.data] = gpu
        return array


def fake_cupy(machine):
    class ndarray(np.ndarray):
        def __new__(cls, shape, dtype, pointer=None):
            if pointer is None:
                return machine.array(np.empty(shape, dtype), machine.use())
            size = math.prod(shape) * dtype.itemsize
            array = super().__new__(
                cls, shape, dtype, (ctypes.c_char * size).from_address(pointer.ptr)
            )
            array.gpu = pointer.gpu
            return array

        def __array_finalize__(self, source):
            self.gpu = getattr(source, "gpu", machine.get_device())

        data = property(lambda self: Module(ptr=self.ctypes.data, device_id=self.gpu))
        device = property(lambda self: Module(id=self.gpu))

        def __dlpack_device__(self):
            machine.use()
            return 2, self.gpu

        def copy(self, order="C"):
            """It is a kernel on the current stream, so it comes after the work there."""
            get_current_stream().synchronize()
            return super().copy(order)

        def get(self):
            with Device(self.gpu):
                return np.array(self)

    class Device:
        compute_capability = "80"

        def __init__(self, index):
            self.index = index

        def __enter__(self):
            self.previous = machine.get_device()
            machine.set_device(self.index)
            return self

        def __exit__(self, *_):
            machine.set_device(self.previous)

        def synchronize(self):
            with self:
                machine.synchronize()

    class Resource:
        """Making it and dropping it are both calls of the runtime."""

        def __init__(self, **attributes):
            machine.use()
            vars(self).update({"ptr": id(self), **attributes})

        def __del__(self):
            machine.use()

    class Memory(double.Memory, Resource):
        def __init__(self, size):
            machine.use()
            super().__init__(size)

    class Stream:
        ptr = 0

        def __enter__(self):
            self.outer = get_current_stream()
            machine.thread.streams[machine.get_device()] = self
            return self

        def __exit__(self, *_):
            machine.thread.streams[machine.get_device()] = self.outer

        def synchronize(self):
            machine.synchronize(self.ptr)

        def begin_capture(self, _mode):
            machine.captured = []

        def end_capture(self):
            launches, machine.captured = machine.captured, None
            return Resource(graphExec=launches)

    class NewStream(Resource, Stream):
        pass

    def get_current_stream():
        return machine.thread.streams.get(machine.get_device()) or Stream()

    def asarray(value):
        if interface := getattr(value, "__cuda_array_interface__", None):
            machine.synchronize(interface["stream"])
            address, dtype = interface["data"][0], np.dtype(interface["typestr"])
            return ndarray(
                interface["shape"], dtype, Module(ptr=address, gpu=machine.gpus[address])
            )
        is_here = isinstance(value, ndarray) and value.gpu == machine.get_device()
        return value if is_here else machine.array(value, machine.use())

    def from_dlpack(value):
        """A capsule is the array itself."""
        if isinstance(value, ndarray):
            return value
        with Device(value.__dlpack_device__()[1]):
            return value.__dlpack__(stream=get_current_stream().ptr or 1)

    def host_alloc(size, _flags):
        pinned.append(Memory(size))
        return pinned[-1].ptr

    def attributes(address):
        machine.use()
        return Module(type=2, device=machine.gpus[address])

    def memory_call(function):
        return lambda to, source, size, *_: (machine.use(), function(to, source, size))

    pinned = machine.pinned = []
    runtime = Module(
        getDevice=machine.get_device,
        setDevice=machine.set_device,
        getDeviceCount=lambda: 2,
        driverGetVersion=lambda: 12040,  # It has no green contexts.
        deviceGetAttribute=lambda *_: 16,
        streamSynchronize=machine.synchronize,
        deviceSynchronize=machine.synchronize,
        hostAlloc=host_alloc,
        freeHost=machine.use,
        memcpy=memory_call(ctypes.memmove),
        memcpyAsync=memory_call(ctypes.memmove),
        memsetAsync=memory_call(ctypes.memset),
        pointerGetAttributes=attributes,
        graphLaunch=lambda launches, stream: [launch(stream) for launch in launches],
        streamLegacy=1,
        memoryTypeDevice=2,
        memoryTypeUnregistered=0,
        memcpyDefault=4,
        hostAllocPortable=1,
        hostAllocMapped=2,
        streamCaptureModeRelaxed=2,
        cudaDevAttrMultiProcessorCount=16,
        CUDARuntimeError=type("CUDARuntimeError", (RuntimeError,), {}),
    )
    cupy = double.ArrayModule()
    cupy.ndarray, cupy.asarray, cupy.from_dlpack = ndarray, asarray, from_dlpack
    cupy.get_default_memory_pool = mock.Mock()
    cupy.cuda = Module(
        runtime=runtime,
        Device=Device,
        Memory=Memory,
        Stream=NewStream,
        get_current_stream=get_current_stream,
        UnownedMemory=lambda address, size, owner, gpu: Module(ptr=address, gpu=gpu),
        MemoryPointer=lambda memory, _offset: memory,
    )
    return cupy


def fake_driver(machine):
    """A context is the number of its GPU."""

    def set_current(context):
        machine.thread.context = context
        return (0,)

    def retain(index):
        machine.contexts.add(index)
        return 0, index

    return Module(
        CUpointer_attribute=real_driver.CUpointer_attribute,
        cuInit=lambda _: (0,),
        cuDeviceGet=lambda index: (0, index),
        cuCtxGetCurrent=lambda: (0, machine.thread.context),
        cuCtxSetCurrent=set_current,
        cuDevicePrimaryCtxRetain=retain,
        cuPointerGetAttribute=lambda _, address: (0, machine.gpus[address]),
    )


def fake_cublaslt(machine):
    class cuBLASLtError(Exception):
        __module__ = "nvmath.bindings.cublasLt"
        status = property(lambda self: self.args[0])

    def heuristic(*_):
        if machine.heuristic_status:
            raise cuBLASLtError(machine.heuristic_status)

    lt = mock.MagicMock(
        create=machine.use,
        destroy=machine.use,
        get_version=lambda: 130000,
        matmul_algo_get_heuristic=heuristic,
        cuBLASLtError=cuBLASLtError,
    )
    lt.Epilogue = dict.fromkeys(["DEFAULT", "BIAS", "GELU", "GELU_BIAS"], 1)
    lt.ReductionScheme.COMPUTE_TYPE = 2
    return lt


def fake_cudnn(machine):
    """A plan only notes that it has run, and makes its first result NaN, as the probe expects."""

    class Graph(mock.MagicMock):
        def _get_child_mock(self, **options):
            return mock.MagicMock(**options)

        def deselect_numeric_notes(self, notes):
            self.barred = set(notes)

        def get_execution_plan_count(self):
            return len(machine.plans)

        def get_plan_name_at_index(self, index):
            return [*machine.plans][index]

        def build_plan_at_index(self, index):
            if self.barred & machine.plans[self.get_plan_name_at_index(index)]:
                raise RuntimeError("Deselecting execution plan")

        def get_workspace_size_plan_at_index(self, _index):
            return 0

        def execute_plan_at_index(self, buffers, _workspace, index, _handle):
            machine.plans_run.add(self.get_plan_name_at_index(index))
            ctypes.memset([*buffers.values()][-1], 0xFF, 4)

    class Notes:
        def __getattr__(self, name):
            return name

    def create_handle():
        machine.loaded.append("the frontend")
        return machine.use()

    return mock.MagicMock(
        pygraph=lambda **_: Graph(),
        numerical_note=Notes(),
        create_handle=create_handle,
        destroy_handle=machine.use,
        backend_version=lambda: 91900,
        cudnnGraphNotSupportedError=NotImplementedError,
    )


@contextlib.contextmanager
def two_gpus(monkeypatch):
    """Inside it, cuonnx finds a Machine on which nothing has used CUDA yet."""
    monkeypatch.delenv("CUONNX_TARGET", raising=False)  # The fake GPUs are what they are.
    machine = Machine()
    driver, lt = fake_driver(machine), fake_cublaslt(machine)
    fakes = {"cupy": machine.cupy, "cupy.cuda": machine.cupy.cuda, "cudnn": fake_cudnn(machine)}
    fakes |= {"nvmath": Module(), "nvmath.bindings": Module(cublasLt=lt)}
    for name, module in fakes.items():
        monkeypatch.setitem(sys.modules, name, module)
    for name in IMPORTERS:  # Each is imported again, and put back as it was afterwards.
        package, _, module = f"cuonnx.{name}".rpartition(".")
        for names, key in [(sys.modules, f"cuonnx.{name}"), (vars(sys.modules[package]), module)]:
            monkeypatch.setitem(names, key, None)
            del names[key]
    monkeypatch.setattr(cuda.bindings, "driver", driver)
    monkeypatch.setattr(cuda.pathfinder, "load_nvidia_dynamic_lib", machine.loaded.append)
    monkeypatch.setattr(providers, "find_gpus", lambda: (2, None))
    monkeypatch.setattr(
        DeviceProperties, "of", lambda _: double.CpuBackend.properties._replace(architecture=80)
    )
    monkeypatch.setattr(DeviceProperties, "target", lambda *_, tf32: Target.of(80, 16, tf32=tf32))

    def bind(self, *arguments):
        launch = double.CpuBackend.bind(self, *arguments)
        return lambda s: launch(s) if machine.captured is None else machine.captured.append(launch)

    device = importlib.import_module("cuonnx.cuda.backend").CudaBackend
    machine.nvrtc_methods = {x: getattr(device, x) for x in ("load", "compile_in_background")}
    device.load, device.launcher, device.bind = (
        double.CpuBackend.load,
        double.CpuBackend.launcher,
        bind,
    )
    device.compile_in_background = double.CpuBackend.compile_in_background
    arrays._backend.cache_clear()
    try:
        yield machine
    finally:
        arrays._backend.cache_clear()
