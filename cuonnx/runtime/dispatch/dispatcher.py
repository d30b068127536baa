"""Runs a model: follows the Program that fits a call, and traces the graph where none does."""

from __future__ import annotations

import itertools
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any, Protocol, TypeVar
from weakref import WeakSet

import numpy as np

from cuonnx.compiler.partition import Tier
from cuonnx.cuda.protocol import Backend
from cuonnx.errors import Fail, InvalidGraph
from cuonnx.frontend.inference import output_types
from cuonnx.frontend.model import Graph
from cuonnx.frontend.paths import Paths
from cuonnx.frontend.recorder import Recorder
from cuonnx.frontend.tracer import Body
from cuonnx.ir.dtypes import FLOATS, ON_GPU, UINT64, Array
from cuonnx.ir.external_data import watch
from cuonnx.ir.program import ENTROPY, Bits, Segment, ValueRef
from cuonnx.ir.values import Map, Stored, TensorType, Value, holds_maps
from cuonnx.runtime.context import ExecutionContext
from cuonnx.runtime.dispatch.frame import Frame, Request, as_sizes
from cuonnx.runtime.dispatch.program import (
    MAX_SPECIALIZATIONS,
    Cursor,
    Program,
    Root,
    Specialization,
)
from cuonnx.runtime.dispatch.specializer import Settings, Specializer
from cuonnx.runtime.pool import ContextPool
from cuonnx.runtime.stages.compiled import CompiledStage
from cuonnx.runtime.stored.store import SegmentStore

# Each trace of a graph, and each Program root, is a surplus once there are MAX_SPECIALIZATIONS.
_MAX_SURPLUS = 256  # Then the session resets, which frees their kernels and constants.
_MAX_MEMOIZED = 256
_MAX_UNROLLED_LAUNCHES = 16  # of a loop's body; more take the GPU as long as a call takes Python
_EARLY = 32  # segments, which get all of a call's sizes; later ones pick out those that they use
_Result = TypeVar("_Result")


class Dependent(Protocol):
    """Holds on to stages of a Program, and must let go of them when the Dispatcher is reset."""

    def reset(self) -> None: ...


class Dispatcher:
    """Checks a call's guards, and traces and compiles the model for a call that none admit."""

    def __init__(self, graph: Graph, backend: Backend | None, settings: Settings) -> None:
        self.backend = backend
        self.pool = ContextPool(
            backend, captures=settings.captures, tunes=not settings.deterministic
        )
        self._specializer = specializer = Specializer(self.pool, settings)
        self.compiles = specializer.best == Tier.COMPILED
        self._store = SegmentStore.of(graph, specializer.identity) if self.compiles else None
        self.program: Program = {}
        self.dependents: WeakSet[Dependent] = WeakSet()
        self.trace_count = self._surplus = 0
        self._model, self.settings = Body(graph), settings
        seed = secrets.randbits(64) if settings.seed is None else settings.seed % 2**64
        self._entropy = zip(itertools.repeat(seed), itertools.count())

    @property
    def context(self) -> ExecutionContext | None:
        """The context of this thread's call, unless there is no GPU."""
        return self.pool.current if self.backend else None

    @property
    def is_overgrown(self) -> bool:
        return self._surplus > _MAX_SURPLUS

    def localize(self, feeds: Mapping[str, Value], request: Request) -> Mapping[str, Value]:
        """Returns the feeds, with a local copy of each array that lies on another GPU."""
        if request.on_gpu and self.backend and self.backend.has_peers:
            return self.pool.current.transfers.gathered(feeds)
        return feeds

    def with_lock(self, work: Callable[[], list[Value]], request: Request) -> list[Value]:
        """Does a call's work under the shared lock. One that is timed keeps that throughout."""
        if not self.backend:
            return work()
        is_timed = request.observer or request.profile_hook or request.warm_up
        return self.pool.current.with_lock(work, yields=not is_timed)

    def run(
        self, frame: Frame, feeds: Mapping[str, Value], outputs: tuple[str, ...]
    ) -> list[Value]:
        """Runs one call, inside `with_lock`. The GPU may still be at work afterwards."""
        return self._delivered(frame, self.follow(self._model, self.program, frame, feeds, outputs))

    def try_reset(self) -> None:
        """Resets, unless the GPU holds the only copy of some weights."""
        self._surplus = 0
        try:
            self._model.graph.files.check()
        except Fail:
            return
        self.reset()

    def reset(self) -> None:
        """Drops all that earlier calls have left. The pool must be idle."""
        for dependent in [*self.dependents]:
            dependent.reset()
        self.program, self._surplus = {}, 0
        self._specializer.reset()
        self.pool.reset()

    def follow(
        self,
        body: Body,
        program: Program,
        frame: Frame,
        feeds: Mapping[str, Value],
        outputs: Sequence[str],
    ) -> Sequence[ValueRef]:
        """Runs a Program, and says where the call has its results."""
        if (cancel_token := frame.request.cancel_token) and cancel_token.terminate:
            raise Fail("the call has stopped, because its RunOptions.terminate is set")
        host_scalars = self._host_scalars(feeds) if body.nested else ()
        key = outputs, frame.admit(feeds), host_scalars, frame.request.states
        if not isinstance(root := program.get(key), Root):
            # Regions round differently from the whole, so results would depend on earlier calls.
            may_cut = not (self.settings.deterministic or body.wrapper)
            self._surplus += len(program) >= MAX_SPECIALIZATIONS
            root = program[key] = Root(Paths(outputs, may_cut=may_cut, has_gpu=bool(self.backend)))
        is_storable = self._store and body is self._model and not root.paths.regions
        cursor = Cursor(root, [key] if is_storable else None)
        while specialization := cursor.fitting(frame.sizes) or self._load(
            root.paths, cursor, frame
        ):
            cursor.advance(specialization, self._step(frame, specialization))
            if specialization.segment.final:
                return specialization.segment.results
        results = self._alone(partial(self._trace, body, root.paths, cursor, frame, feeds))
        if regions := root.paths.cut(body, feeds):  # They replace the paths with graph breaks.
            program[key] = Root(regions, (x for x in root if x.segment.final))
        return results

    def fetch(self, frame: Frame, ref: ValueRef) -> Value:
        if isinstance(ref, int | str):
            return frame.values[ref]
        if isinstance(ref, Bits):
            return self.to_host(frame.values[ref.key]).view(ref.dtype)
        if isinstance(ref, Stored):
            return frame.values[ref.key]
        return ref and [self.fetch(frame, element) for element in ref]

    def to_host(self, array: Array) -> Array:
        if not (self.backend and self.backend.owns(array)):
            return array
        (context := self.pool.current).finish()
        return context.backend.to_host(array)

    def to_device(self, array: Array) -> Array:
        return self.backend.xp.asarray(array) if self.backend and array.dtype in ON_GPU else array

    def _step(self, frame: Frame, current: Specialization) -> list[Specialization]:
        """Runs a Specialization, and gives those that may come next."""
        segment = current.segment
        frame.specializations.append(current)
        if observer := frame.request.observer:
            observer.entering(segment, frame)
        if segment.draws and ENTROPY not in frame.values:
            frame.values[ENTROPY] = np.array(next(self._entropy), UINT64)
        if not (segment.final or segment.host_op):
            frame.host_reads.append(sizes := self._read_sizes(frame, current))
            frame.sizes += sizes
            frame.free(segment.dead)
            return current.next.setdefault((), [])
        frame.run(current)
        if not segment.host_op:
            return []
        values = [self.fetch(frame, ref) for ref in segment.results]
        frame.free(segment.dead)
        made = segment.host_op(_HostContext(self, frame, current), *values)
        frame.note_results(made)
        results = {segment.result_key(segment.key, n): value for n, value in enumerate(made)}
        return current.next.setdefault((frame.admit(results), self._host_scalars(results)), [])

    def _read_sizes(self, frame: Frame, current: Specialization) -> tuple[int, ...]:
        """Computes sizes from data. Even a little NumPy is slow, so host work is memoized."""
        memo_key = None
        if current.host_inputs is not None:
            arrays = [self.to_host(frame.values[key]).tobytes() for key in current.host_inputs]
            if (memo_key := (current.parts[0].own(frame.sizes), *arrays)) in current.host_reads:
                return current.host_reads[memo_key]
        frame.run(current)
        sizes = as_sizes(self.to_host(self.fetch(frame, current.segment.results[0])))
        if memo_key and len(current.host_reads) < _MAX_MEMOIZED:
            current.host_reads[memo_key] = sizes
        return sizes

    def _load(self, paths: Paths, cursor: Cursor, frame: Frame) -> Specialization | None:
        """Grows the Program by a segment that an earlier session has stored, if one fits."""
        if not (cursor.place and (store := self._store)):
            return None
        if not (stored := store.load(cursor.place, frame.sizes)):
            return None
        with watch(store.tensors.note_read):
            new, completed = self._alone(partial(self._specializer.build, stored))
        if completed != stored:  # Other weights were on the GPU already, so it has another Plan.
            store.store(cursor.place, completed)
        cursor.add(new, first=True)
        self._surplus += paths.trace_count >= MAX_SPECIALIZATIONS
        paths.trace_count += new.segment.final
        return new

    def _trace(
        self, body: Body, paths: Paths, cursor: Cursor, frame: Frame, feeds: Mapping[str, Value]
    ) -> Sequence[ValueRef]:
        """Grows the Program from the cursor on. Earlier segments do not run again."""
        self.trace_count += 1
        self._surplus += paths.trace_count >= MAX_SPECIALIZATIONS
        position, specializer, store = itertools.count(), self._specializer, self._store

        def grow(segment: Segment) -> None:
            is_late = len(frame.host_reads) >= _EARLY
            new, blueprint = specializer.build(specializer.split(segment, is_late=is_late))
            if store and cursor.place and not segment.host_op:
                store.store(cursor.place, blueprint)
            # The regions serve any call, so they come after the whole paths that remain.
            cursor.add(new, first=not paths.regions)
            cursor.advance(new, self._step(frame, new))

        def at_graph_break(segment: Segment) -> Sequence[Value]:
            if (n := next(position)) == len(frame.host_reads):
                grow(segment)
            return frame.host_reads[n]

        with watch(store.tensors.note_read if store else None):
            recorder = Recorder(at_graph_break, self._is_host_scalar, frame.request.states)
            last = paths.trace(body, feeds, recorder)
            grow(last)
        return last.results

    def _alone(self, work: Callable[[], _Result]) -> _Result:
        """Makes other threads wait meanwhile, or else they would all compile the same segments."""
        return self.pool.current.without_yielding(work) if self.backend else work()

    def _delivered(self, frame: Frame, refs: Sequence[ValueRef]) -> list[Value]:
        """Fetches the results. Each is a separate array, even if the graph computes two as one."""
        seen: set[int] = set()

        def own(value: Value) -> Value:
            if value is None or isinstance(value, list):
                return value and [*map(own, value)]
            memory = id(value if value.dtype in ON_GPU or value.base is None else value.base)
            if memory in seen:
                return value.copy()
            seen.add(memory)
            return value

        def stored(value: Value) -> Value:
            if isinstance(value, dict):
                return dict(value)
            if not holds_maps(value):
                return [move(array).copy() for array in value]
            # ZipMap's many dicts are new in each call, so their first taker needs no copies.
            if isinstance(value[0], Map) or id(value) in seen:
                return [*map(dict, value)]
            seen.add(id(value))
            return value

        move = self.to_host if frame.request.outputs_on_host else self.to_device
        return [
            (stored if isinstance(ref, Stored) else own)(self.fetch(frame, ref)) for ref in refs
        ]

    def _is_host_scalar(self, value: Value) -> bool:
        """True for a counter or a condition that the host can follow without the GPU."""
        is_single = isinstance(value, np.ndarray) and value.size == 1 and value.dtype not in FLOATS
        return is_single and not (self.backend and self.backend.owns(value))

    def _host_scalars(self, values: Mapping[Any, Value]) -> tuple[bool, ...]:
        return tuple(map(self._is_host_scalar, values.values()))


class _HostContext:
    """What a host op may use while it runs. It implements `ir.values.HostContext`."""

    def __init__(self, dispatcher: Dispatcher, frame: Frame, caller: Specialization) -> None:
        self._dispatcher, self._programs = dispatcher, caller.bodies
        self._request = frame.request._replace(outputs_on_host=False, states=())
        self._latest = frame
        self.xp: ModuleType = dispatcher.backend.xp if dispatcher.backend else np
        self.to_host, self.to_device = dispatcher.to_host, dispatcher.to_device

    def run(self, body: Body, values: Sequence[Value]) -> list[Value]:
        if len(values) != len(body.inputs):
            raise InvalidGraph("its body does not take as many inputs as it is given")
        self._latest = frame = Frame(self._request)
        if self._request.warm_up and not body.is_region:  # Once is enough for a whole loop.
            self._request = self._request._replace(warm_up=False)
        feeds = dict(zip(body.inputs, values, strict=True))
        program = self._programs.setdefault(body, {})
        refs = self._dispatcher.follow(body, program, frame, feeds, body.graph.output_names)
        return [self._dispatcher.fetch(frame, ref) for ref in refs]

    def may_unroll(self) -> bool:
        frame, request, settings = self._latest, self._request, self._dispatcher.settings
        # Fusion across iterations rounds differently, and reports are about the graph's own nodes.
        if settings.deterministic or request.observer or request.profile_hook:
            return False
        if len(frame.specializations) != 1 or frame.host_reads or ENTROPY in frame.values:
            return False
        (only,) = frame.specializations
        stages = only.parts[-1].stages if only.segment.work else ()
        launches = [len(x.executable.steps) for x in stages if isinstance(x, CompiledStage)]
        return len(stages) == len(launches) == 1 and launches[0] <= _MAX_UNROLLED_LAUNCHES

    def infer(self, body: Body, values: Sequence[Value], first: int) -> list[TensorType]:
        return output_types(body, values, first, self.to_host)
