"""The state of one call as it follows a Program, and what its caller has asked for."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

from cuonnx.cuda.protocol import ProfileHook
from cuonnx.ir.dtypes import FLOAT64, FLOATS, INT64, NARROW, UINT8, Array
from cuonnx.ir.program import Segment
from cuonnx.ir.values import Value, ValueKey
from cuonnx.runtime.dispatch.program import Specialization, StageExecutor


class CancelToken(Protocol):
    terminate: bool  # Another thread may set it.


class Observer(Protocol):
    """Watches a call as it goes, while the ExecutionContext is active."""

    def entering(self, segment: Segment, frame: Frame) -> None: ...

    def starting(self, stage: StageExecutor) -> None: ...

    def ran(self, stage: StageExecutor, inputs: StageInputs) -> None:
        """Is called after a stage has run. It may run the same work again."""


class StageInputs(NamedTuple):
    """What a stage is given."""

    values: Mapping[ValueKey, Array]
    sizes: tuple[int, ...]
    to_host: Container[int]


class Request(NamedTuple):
    """What a caller asks for besides the outputs."""

    on_gpu: bool  # whether it has arrays there, or wants some
    outputs_on_host: bool
    warm_up: bool = False
    cancel_token: CancelToken | None = None
    profile_hook: ProfileHook | None = None
    observer: Observer | None = None
    states: tuple[str, ...] = ()  # the feeds that the call may update in place


class Frame:
    """The values and sizes of one call, or of one turn of a loop's body."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.values: dict[Any, Value] = {}
        self.sizes: list[int] = []
        self.host_reads: list[Sequence[Value]] = []  # what the host got at each graph break so far
        self.specializations: list[Specialization] = []  # those that it has passed

    def admit(self, values: Mapping[Any, Value]) -> tuple[Hashable, ...]:
        """Takes in inputs, and gives their signature: all that the tracer sees but their sizes."""
        self.values.update(values)
        signature: list[Hashable] = [*values]
        for key, value in values.items():
            if value is None or isinstance(value, list | dict):
                signature.append(value is None)
                continue
            self.sizes += (shape := value.shape)
            signature += len(shape), (dtype := value.dtype)
            if dtype in NARROW:
                self.values[key] = value.view(UINT8)
        return tuple(signature)

    def run(self, specialization: Specialization) -> None:
        segment, values, request = specialization.segment, self.values, self.request
        to_host: Container[int]
        for part in specialization.parts:
            keys, sizes = part.keys, part.own(self.sizes)
            if segment.final or segment.host_op:
                to_host = keys.values() if segment.final and request.outputs_on_host else ()
            else:
                to_host = [own for key, own in keys.items() if key in segment.results]
            for stage in part.stages:
                if request.observer:
                    request.observer.starting(stage)
                values |= stage.run(values, sizes, to_host, request.warm_up, request.profile_hook)
                if request.observer:
                    request.observer.ran(stage, StageInputs(values, sizes, to_host))
            for key, own in keys.items():
                values[key] = values[own]
            for stage in part.stages:
                self.free(stage.stage.keys)

    def free(self, keys: Iterable[int]) -> None:
        for key in keys:
            self.values.pop(key, None)

    def note_results(self, values: Sequence[Value]) -> None:
        """Keeps what a later trace needs of a host op's results, without holding their memory."""
        self.host_reads.append([*map(_outline, values)])


def _outline(value: Value) -> Value:
    if isinstance(value, list | dict):
        return []
    is_small = value is None or value.size <= 1
    return value if is_small else SimpleNamespace(shape=value.shape, dtype=value.dtype)


def as_sizes(array: Array) -> tuple[int, ...]:
    """Turns values that the host has read into sizes of the call. Floats go by their bits."""
    values = array.astype(FLOAT64).view(INT64) if array.dtype in FLOATS else array
    return tuple(map(int, values.ravel().tolist()))
