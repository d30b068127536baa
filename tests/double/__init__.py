"""A Backend that is really the CPU. It runs the real Plans, arena and CUDA source."""

import contextlib
import ctypes
import math
import struct
import threading
import time
import weakref
from types import SimpleNamespace

import numpy as np

from cuonnx.compiler.target import Target
from cuonnx.cuda.budget import NO_LIMIT, Budget
from cuonnx.cuda.launch import pack_arguments
from cuonnx.cuda.properties import DeviceProperties
from cuonnx.cuda.protocol import sequence
from cuonnx.ir.dtypes import computed
from cuonnx.ir.extern.conv_pool import Conv, Window
from tests.double import build

GUARD = 4096  # bytes on both sides of an allocation that must stay as they are
_functions = {}
_arrays = weakref.WeakValueDictionary()  # by address; a library may read a State among them
_one_kernel_at_a_time, _one_allocation_at_a_time = threading.Lock(), threading.Lock()


class DeviceArray(np.ndarray):
    """What stands for a CuPy array."""

    device = SimpleNamespace(id=0)

    def __dlpack_device__(self):
        return 2, 0  # CUDA, and the first GPU


class ArrayModule:
    """What stands for CuPy."""

    def __getattr__(self, name):
        return getattr(np, name)

    def asarray(self, array):
        return np.asarray(array).view(DeviceArray)

    def ElementwiseKernel(self, inputs, outputs, operation, name):
        from cuonnx.ir.scalar.numpy_impl import erf

        assert operation == "y = erf(x)"
        return lambda x: erf(np, np.asarray(x))


class Memory:
    """It starts as NaN, so a read of what nothing wrote spoils the result."""

    def __init__(self, size):
        self.block = np.full(size + 3 * GUARD, 0xFF, np.uint8)
        self.start = GUARD + -self.block.ctypes.data % 256
        self.size = size
        self.ptr = self.block.ctypes.data + self.start

    def check_guards(self):
        assert (self.block[: self.start] == 0xFF).all()
        assert (self.block[self.start + self.size :] == 0xFF).all()


class Matmul:
    def __init__(self, backend, problem):
        self.backend, self.problem = backend, problem

    def names(self, most):
        return ["cuBLASLt rank 0", "cuBLASLt rank 1"][:most]

    def bind(self, pointers, rank):
        problem = self.problem
        batch, rows, columns, inner = problem.batch, problem.m, problem.n, problem.k

        def operand(address, layout, height, width):
            assert address % layout.alignment == 0
            assert layout.pitch >= (width if layout.by_rows else height)
            strides = (layout.pitch, 1) if layout.by_rows else (1, layout.pitch)
            return view(address, (batch, height, width), (layout.batch_stride, *strides))

        def view(address, shape, strides):
            return self.backend.view(address, problem.dtype, shape, strides)

        def launch(stream):
            a = operand(pointers.a, problem.a, rows, inner)
            b = operand(pointers.b, problem.b, inner, columns)
            result = view(pointers.result, (batch, rows, columns), (rows * columns, columns, 1))
            assert not np.shares_memory(result, a)
            with np.errstate(all="ignore"):
                wide = computed(problem.dtype)
                y = a.astype(wide) @ b.astype(wide) * wide.type(problem.alpha)
                if problem.bias:
                    y += view(pointers.bias, (columns,), (1,)).astype(wide)
                if problem.gelu:
                    y = y / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3)))
                result[...] = y

        return launch


class Plans:
    """What stands for cuDNN."""

    def __init__(self, backend, problem):
        self.backend, self.problem = backend, problem

    def names(self):
        return ["cuDNN plan"]

    def bind(self, pointers, name):
        dtype, images, strides, result, windows, groups, bias, residual, relu, pitch = self.problem
        taps = [window.taps for window in windows] or [1]

        def dense(address, *shape):
            steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
            return self.backend.view(address, dtype, shape, steps)

        def launch(stream):
            x = self.backend.view(pointers.images, dtype, images, strides).astype("f4")
            w = dense(pointers.weights, result[-1], pitch).astype("f4")
            each = images[-1] // groups
            w = w[:, : math.prod(taps) * each].reshape(-1, *taps, each)
            x, shape = (x, result) if windows else (x[None], (1, *result))
            y = Conv(windows or (Window(1),), groups).evaluate(np, shape, x, w)
            y += dense(pointers.bias, result[-1]).astype("f4") if bias else 0
            y += dense(pointers.residual, *shape).astype("f4") if residual else 0
            dense(pointers.result, *shape)[...] = np.maximum(y, 0) if relu else y

        return launch


class Event:
    def __call__(self, stream):
        self.time = time.perf_counter()

    def seconds_since(self, earlier):
        return self.time - earlier.time


class CpuBackend:
    xp = ArrayModule()
    identity = "the test double"
    properties = DeviceProperties("the test double", 90, sm_count=16, hertz=1e6, bandwidth=1e9)
    stream = 0
    has_peers = False
    event = Event

    def __init__(self, *, tf32, architecture=90, limit=NO_LIMIT):
        self.target = Target.of(architecture, 16, tf32=tf32).as_requested()
        self._budget = Budget(limit)
        self._allocations, self._scratch = weakref.WeakSet(), {}

    def activate(self, *, follow_caller):
        return contextlib.nullcontext()

    def synchronize(self):
        for memory in self._all_memory():
            memory.check_guards()

    def sibling(self, *, own_stream=False):
        return self

    def wait_for_all_streams(self):
        """Every launch has ended when it returns."""

    def shrink(self):
        """It has no pool."""

    def reset(self):
        self._scratch.clear()

    def scratch(self, size):
        if size not in self._scratch:
            self._scratch[size] = memory = self.allocate(size)
            ctypes.memset(memory.ptr, 0, size)
        return self._scratch[size].ptr

    def allocate(self, size):
        return self._budget.take(size, self._guarded)

    def _guarded(self, size):
        with _one_allocation_at_a_time:
            self._allocations.add(memory := Memory(size))
        return memory

    def _all_memory(self):
        with _one_allocation_at_a_time:
            return [*self._allocations]

    def view(self, address, dtype, shape, strides):
        """NumPy checks that it lies inside one allocation."""
        steps = [stride * dtype.itemsize for stride in strides]
        for memory in self._all_memory():
            if memory.ptr <= address < memory.ptr + memory.size:
                inside = memory.block[memory.start : memory.start + memory.size]
                return np.ndarray(shape, dtype, inside, address - memory.ptr, steps)
        with _one_allocation_at_a_time:
            ((start, array),) = ((a, x) for a, x in _arrays.items() if 0 <= address - a < x.nbytes)
        return np.ndarray(shape, dtype, array, address - start, steps)

    def allocate_pinned(self, size):
        return np.full(size, 0xFF, np.uint8)

    def copy(self, to, source, size):
        ctypes.memmove(to, source, size)

    def empty(self, shape, dtype):
        block = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + 256, np.uint8)
        array = DeviceArray(shape, dtype, block, -block.ctypes.data % 256)
        with _one_allocation_at_a_time:
            _arrays[array.ctypes.data] = array
        return array

    def borrow(self, address, shape, dtype):
        memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address or 1)
        return DeviceArray(shape, dtype, memory)

    def owns(self, array):
        return isinstance(array, DeviceArray)

    def is_dense_here(self, array):
        return array.flags.c_contiguous

    def local(self, array):
        return array

    def address(self, array):
        return array.ctypes.data

    def to_host(self, array):
        return np.array(array)

    def load(self, codes, *, index64):
        names = {code.source(index64=index64): code.name for code in codes}
        new = [source for source in names if source not in _functions]
        if new:
            _functions.update(zip(new, build.entry_points(new, map(names.get, new)), strict=True))
        return [_functions[code.source(index64=index64)] for code in codes]

    def compile_in_background(self, codes, *, index64):
        self.load(codes, index64=index64)
        return lambda: True

    def bind(self, function, launch_dims, shared, arguments):
        blocks, x, y, cluster = launch_dims
        assert blocks > 0
        assert blocks % cluster == 0
        assert cluster == 1 or self.target.has_clusters
        limit = self.target.max_shared_bytes
        assert x * y in range(32, 1025, 32)
        buffer, address = pack_arguments(arguments)
        table = ctypes.c_void_p(address)

        def launch(stream, _pointed_at=buffer):
            with _one_kernel_at_a_time:
                finished = build.fibers().launch(function, table, *launch_dims, shared, limit) & 1
            assert finished, "some threads never reach a barrier"

        return launch

    def launcher(self, function, threads):
        def launch(blocks, argument):
            self.bind(function, (blocks, threads, 1, 1), 0, [argument])(self.stream)

        return launch

    def tensor_map(self, descriptor):
        dtype, address, rows, columns, pitch, height, interleave = descriptor
        assert address % 16 == pitch * dtype.itemsize % 16 == 0
        self.view(address, dtype, (rows, columns), (pitch, 1))
        assert not interleave or rows % (4 * interleave) == height % (4 * interleave) == 0
        return struct.pack("7q", address, dtype.itemsize, rows, columns, pitch, height, interleave)

    def matmul(self, problem):
        return Matmul(self, problem)

    def convolution(self, problem):
        return Plans(self, problem)

    def capture(self, launches):
        return sequence(list(launches))

    def named_range(self, name):
        return contextlib.nullcontext()
