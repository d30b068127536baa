"""The interface between the kernels and the runtime, which every step of a Plan implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cuonnx.cuda.launch import Code, LaunchDims, TmaDescriptor
from cuonnx.cuda.protocol import Backend, LaunchFn
from cuonnx.ir.symbolic.bounds import Bounds
from cuonnx.ir.symbolic.expr import Dim
from cuonnx.ir.tensor import Tensor


class Bindings(NamedTuple):
    """What becomes known when a Plan is instantiated for one bucket."""

    addresses: Mapping[Tensor, int]
    sizes_address: int  # where kernels read the sizes of the current call
    bounds: Bounds
    backend: Backend


class LaunchSpec(NamedTuple):
    """A launch of one of our kernels, which the runtime has yet to compile and bind.

    With `buffers`, the `leading` arguments are followed by those of every generated kernel.
    """

    code: Code
    launch_dims: LaunchDims
    buffers: Sequence[Tensor] = ()
    leading: Sequence[int | TmaDescriptor] = ()
    shared_bytes: int = 0  # no more than the code's


class BoundLaunch(NamedTuple):
    """Work that has all of its arguments, and only needs a stream."""

    launch: LaunchFn
    codes: Sequence[Code] = ()
    library: str = ""  # whose kernels it runs, if not ours


class Candidate(NamedTuple):
    """One implementation of a step. Its name means the same kernels in every process."""

    name: str
    launches: Callable[[], Sequence[LaunchSpec | BoundLaunch]]


@dataclass(frozen=True)
class Candidates:
    """The implementations of a step in one bucket, among which autotuning chooses.

    They are generated lazily, with the default first. So a step that is not tuned generates no
    further source, and one that our own kernel wins never loads cuDNN.
    """

    tuning_key: Hashable  # all that they and their speed depend on; None if there is no choice
    generate: Callable[[], Iterator[Candidate]]
    # Listing these loads a library, which would stall a call. So only `warmup` tries them.
    generate_slowly: Callable[[], Iterator[Candidate]] | None = None

    def __iter__(self) -> Iterator[Candidate]:
        yield from self.generate()
        if self.generate_slowly:
            yield from self.generate_slowly()


class Launchable(ABC):
    """A step of a Plan, for any sizes. The sizes that it lists decide the Plan's buckets."""

    buffers: Sequence[Tensor]
    checks: Sequence[str]  # the message of each device assert, numbered from 1
    rounded: Sequence[Dim] = ()  # sizes for which an upper bound is enough
    padded_rows: Sequence[Dim] = ()  # the same, but the spare rows are computed and so cost time
    exact: Sequence[Dim] = ()  # sizes that must be the same in every call of a bucket
    compiles_slowly = False

    @abstractmethod
    def precompiled(self) -> list[Code]:
        """Lists the code that the default may need, so that no later shape has to compile."""

    @abstractmethod
    def candidates(self, bindings: Bindings) -> Candidates:
        """Lists the implementations of the step in one bucket."""

    def gains_from_exact_shapes(self, bounds: Bounds) -> bool:
        """True if specialising to the exact shapes of `bounds` adds autotuning candidates."""
        return False

    def peak_seconds(self, bounds: Bounds, backend: Backend) -> float:
        """Estimates the time that its `padded_rows` take in a bucket, at peak rate."""
        return 0
