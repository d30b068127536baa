"""The interface between the runtime and a GPU. It is small, so that tests can run it on a CPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, Protocol, Self, TypeAlias

from cuonnx.compiler.target import Target
from cuonnx.cuda.launch import Code, LaunchDims, TmaDescriptor
from cuonnx.cuda.problems import ConvPointers, ConvProblem, GemmPointers, GemmProblem
from cuonnx.cuda.properties import DeviceProperties
from cuonnx.ir.dtypes import Array, DType

LaunchFn: TypeAlias = Callable[[int], None]  # puts work on the stream that it is given
# Tells a profile which nodes have run since it was last called, and whether on the GPU.
ProfileHook: TypeAlias = Callable[[Sequence[str], bool], None]

ALIGNMENT = 256  # of every buffer's start and length, so that a wide load may overhang the data


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def sequence(launches: Sequence[LaunchFn]) -> LaunchFn:
    def launch_all(stream: int) -> None:
        for launch in launches:
            launch(stream)

    return launch_all


class Memory(Protocol):
    """GPU memory that lasts as long as this object does."""

    ptr: int


class MatmulAlgorithms(Protocol):
    """The algorithms that cuBLASLt has for one GemmProblem."""

    def names(self, most: int) -> Sequence[str]:
        """Names the best algorithms, by rank. There may be none."""

    def bind(self, pointers: GemmPointers, rank: int) -> LaunchFn: ...


class ConvPlans(Protocol):
    """The execution plans that cuDNN has for one ConvProblem."""

    def names(self) -> Sequence[str]: ...

    def bind(self, pointers: ConvPointers, name: str) -> LaunchFn: ...


class Event(Protocol):
    """A point in a captured graph, at which the GPU notes the time."""

    def __call__(self, stream: int) -> None: ...

    def seconds_since(self, earlier: Self) -> float: ...


class Backend(Protocol):
    """One GPU as a session uses it: its memory, stream, kernels, libraries and graphs."""

    xp: ModuleType
    target: Target
    stream: int  # on which `copy` and `synchronize` act
    has_peers: bool  # whether the process sees other GPUs too

    @property
    def identity(self) -> str:
        """The GPU and the libraries, as far as autotuning depends on them."""

    @property
    def properties(self) -> DeviceProperties: ...

    def activate(self, *, follow_caller: bool) -> AbstractContextManager[None]:
        """Makes the GPU current. `follow_caller` orders work after the caller's current stream.

        Whatever a library raises inside comes out as one of our errors.
        """

    def synchronize(self) -> None: ...

    def sibling(self, *, own_stream: bool = False) -> Backend:
        """Opens the same GPU within the same memory limit, for work beside this one's.

        It has a stream of its own, unless the user has given one and `own_stream` is not set.
        """

    def wait_for_all_streams(self) -> None:
        """Waits for the whole GPU. Any thread may call this, without `activate`."""

    def allocate(self, size: int) -> Memory: ...

    def scratch(self, size: int) -> int:
        """Gives the address of memory that begins as zeros, and is the same for equal sizes."""

    def shrink(self) -> None:
        """Gives back the memory of arrays that are gone."""

    def reset(self) -> None:
        """Gives back the libraries' memory too. No earlier launch may be used again."""

    def allocate_pinned(self, size: int) -> Array:
        """Allocates bytes on the host that kernels and asynchronous copies can reach."""

    def copy(self, to: int, source: int, size: int) -> None: ...

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array: ...

    def borrow(self, address: int, shape: tuple[int, ...], dtype: DType) -> Array:
        """Makes an array over someone else's memory. It needs no `activate`."""

    def owns(self, array: object) -> bool: ...

    def is_dense_here(self, array: Array) -> bool:
        """True if a GPU array is contiguous, and on this very GPU."""

    def local(self, array: Array) -> Array:
        """Returns a GPU array, or if it is on another GPU, a copy made after the work there."""

    def address(self, array: Array) -> int: ...

    def to_host(self, array: Array) -> Array: ...

    def load(self, codes: Sequence[Code], *, index64: bool) -> list[Any]:
        """Compiles and loads each piece of code, as a function to give to `bind`."""

    def compile_in_background(self, codes: Sequence[Code], *, index64: bool) -> Callable[[], bool]:
        """Starts to compile for a later `load`. The result tells whether that has finished."""

    def bind(
        self, function: Any, launch_dims: LaunchDims, shared: int, arguments: Sequence[int | bytes]
    ) -> LaunchFn: ...

    def launcher(self, function: Any, threads: int) -> Callable[[int, bytes], None]:
        """Launches a function of one parameter on `stream`, given the blocks and that argument."""

    def tensor_map(self, descriptor: TmaDescriptor) -> bytes:
        """Encodes the TensorMap of tma.cuh."""

    def matmul(self, problem: GemmProblem) -> MatmulAlgorithms: ...

    def convolution(self, problem: ConvProblem) -> ConvPlans | None:
        """Gives cuDNN's plans, or None if it is not installed."""

    def capture(self, launches: Sequence[LaunchFn]) -> LaunchFn:
        """Captures `launches` in a CUDA graph, and returns its replay."""

    def event(self) -> Event: ...

    def named_range(self, name: str) -> AbstractContextManager[None]:
        """Nsight shows the launches inside it under this name."""
