"""The fast path: runs a call whose signature an earlier call has had."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from typing import Any
from weakref import ref

from cuonnx.ir.program import ENTROPY
from cuonnx.ir.values import Value
from cuonnx.runtime.context import ExecutionContext
from cuonnx.runtime.dispatch.dispatcher import Dispatcher
from cuonnx.runtime.dispatch.frame import Frame, Request
from cuonnx.runtime.dispatch.overlap import CopyComputeOverlap
from cuonnx.runtime.dispatch.program import Part, Specialization
from cuonnx.runtime.dispatch.states import States
from cuonnx.runtime.stages.compiled import CompiledStage
from cuonnx.runtime.stages.instance import Instance


def call_signature(
    names: Any, feeds: Any, outputs_on_host: bool | None, states: States
) -> Hashable:
    """Makes a key of all that validation and guards see. It raises unless feeds are arrays."""
    if names is not None and not isinstance(names, list | tuple):
        return None
    known = states.arrays
    arrays = [(name, type(x), x.dtype, x.shape) for name, x in feeds.items() if name not in known]
    signature: tuple[Any, ...] = (type(feeds), *(names or ()), outputs_on_host, *arrays)
    return states.signature, signature


class FastPath:
    """Runs the calls of one signature, whose feeds are known to be valid as they are.

    If the first call needed just one compiled stage, later ones skip the guards as well, and once
    their bucket is settled they go straight to its Instance, without the shared lock. If that call
    also read some small feeds on the host, this holds for the calls in which those are the same.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        inputs: Iterable[str],
        outputs: tuple[str, ...],
        request: Request,
    ) -> None:
        self._dispatcher, self._inputs, self._outputs = dispatcher, [*inputs], outputs
        self.request = request
        self.reset()
        dispatcher.dependents.add(self)

    def reset(self) -> None:
        """Lets go of the stage, so that the next call follows the Program again."""
        self._stage: CompiledStage | None = None
        self._overlap: CopyComputeOverlap | None = None
        self._read: dict[str, bytes] = {}  # the values of the feeds that decided its path
        # With the stage's epoch, and the States whose addresses it has.
        self._settled: dict[ExecutionContext, tuple[Instance, int, ref[States]]] = {}

    def run(self, given: Mapping[str, Value], request: Request, states: States) -> list[Value]:
        """Runs one call in the current context, which may still be at work afterwards."""
        dispatcher, stage = self._dispatcher, self._stage
        feeds = dispatcher.localize(given, request)
        settled = stage and self._settled.get(dispatcher.pool.current)
        if stage and settled and (not self._read or self._reads_the_same(feeds)):
            instance, epoch, seen = settled
            is_same_memory = seen() is states or instance.states == stage.states(feeds)
            is_current = epoch == stage.epoch and instance.only_replays and is_same_memory
            if is_current and stage.repeat(self._sizes):
                return self._launch(instance, instance.launch_replay, feeds, states)
        return dispatcher.with_lock(partial(self._run_with_lock, feeds, request, states), request)

    def _run_with_lock(
        self, given: Mapping[str, Value], request: Request, states: States
    ) -> list[Value]:
        dispatcher, feeds = self._dispatcher, {name: given[name] for name in self._inputs}
        if not (stage := self._stage) or not self._reads_the_same(feeds):
            results = dispatcher.run(frame := Frame(request), feeds, self._outputs)
            if not self._stage:  # Another thread may have linked it meanwhile.
                self._link(frame, feeds)
            return results
        if self._overlap and self._overlap.admit(feeds):
            return [*map(self._overlap.run(feeds).__getitem__, self._keys)]
        instance = stage.select(self._sizes, states=(addresses := stage.states(feeds)))
        if not self._overlap and stage.is_settled(self._sizes, addresses):
            self._settled[dispatcher.pool.current] = instance, stage.epoch, ref(states)
        return self._launch(instance, instance.launch, feeds, states)

    def _reads_the_same(self, feeds: Mapping[str, Any]) -> bool:
        return all(feeds[name].tobytes() == value for name, value in self._read.items())

    def _launch(
        self,
        instance: Instance,
        launch: Callable[[], None],
        feeds: Mapping[str, Value],
        states: States,
    ) -> list[Value]:
        instance.copy_in(feeds, self._sizes)
        launch()
        named = states.targets
        targets = {self._key_of[name]: x for name, x in named.items()} if named else None
        results = instance.copy_out(feeds, self._sizes, self._to_host, targets)
        return [*map(results.__getitem__, self._keys)]

    def _link(self, frame: Frame, feeds: Mapping[str, Value]) -> None:
        """Keeps the stage of a finished call, if each output was a distinct result of that one."""
        match frame.specializations[-1:]:
            case [Specialization(parts=[Part([CompiledStage() as stage], keys, None)]) as last]:
                results = last.segment.results
            case _:
                return
        self._keys = [keys[x] for x in results if isinstance(x, int) and x in keys]
        if len(set(self._keys)) < len(results) or ENTROPY in frame.values:
            return
        if (read := self._read_on_host(frame, feeds)) is None:
            return
        self._key_of = dict(zip(self._outputs, self._keys, strict=True))
        self._sizes, pool = tuple(frame.sizes), self._dispatcher.pool
        self._to_host = self._keys if self.request.outputs_on_host else ()
        if self.request.outputs_on_host and not (self.request.states or frame.host_reads):
            self._overlap = CopyComputeOverlap.of(pool, stage, feeds, last.guards_hold)
        self._read, self._stage = read, stage
        if self._overlap and self.request.warm_up:
            self._overlap.warm_up(feeds)

    def _read_on_host(self, frame: Frame, feeds: Mapping[Any, Any]) -> dict[str, bytes] | None:
        """Gives the feeds that decided a call's path, or None if anything else had a part in it."""
        backend, read = self._dispatcher.pool.current.backend, {}
        for passed in frame.specializations[:-1]:
            keys = passed.host_inputs if passed.parts else passed.segment.results
            if passed.segment.host_op or keys is None:
                return None
            for key in keys:
                if key not in feeds or backend.owns(feeds[key]):
                    return None
                read[str(key)] = feeds[key].tobytes()
        return read
