"""Cuts a trace into segments at each graph break, where the host needs a computed value."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from cuonnx.errors import Error, InvalidArgument, Unsupported
from cuonnx.ir import graph
from cuonnx.ir import primitives as p
from cuonnx.ir.dtypes import FLOAT64, FLOATS, INT64, NARROW, ON_GPU, UINT64, Array
from cuonnx.ir.extern.state import State
from cuonnx.ir.folding import is_small, known_array
from cuonnx.ir.functions import iota
from cuonnx.ir.program import ENTROPY, Bits, Segment, ValueRef, freeze
from cuonnx.ir.symbolic.expr import Dim
from cuonnx.ir.symbolic.guards import Guards
from cuonnx.ir.tensor import Tensor, as_tensor, make
from cuonnx.ir.values import HostOp, Lazy, Stored, Value, ValueKey, tensors_in

# Runs a segment. Returns the results of its host op, or else the sizes that the host has read.
Run: TypeAlias = Callable[[Segment], Sequence[Value]]

_MAX_READ = 1024  # elements of one tensor, as each becomes a symbol


class Recorder:
    """The state of one trace: its guards, and the results of the segments that have run so far."""

    def __init__(
        self, run: Run, is_host_scalar: Callable[[Array], bool], states: Container[ValueKey] = ()
    ) -> None:
        """`states` are the feeds that an operator may update in place."""
        self.interruption: Error | None = None  # from running a segment; it names its own node
        self._run, self._is_host_scalar, self._states = run, is_host_scalar, states
        self._guards = Guards()
        self.outcomes = self._guards.outcomes
        self._keys = itertools.count()
        # The keys that the call still stores, and for each the node whose operator may hold it.
        self._stored: dict[int, object] = {}
        self._holders: list[object] = []  # the nodes that are being traced, outermost first
        self._ready: dict[Tensor, int] = {}  # results of earlier segments, and their keys
        self._on_host: set[Tensor] = set()  # small integers, among the inputs
        self._numbering = graph.ValueNumbering()
        self._numbers: dict[Tensor, int] = {}
        self._already_read: dict[int, list[Any]] = {}  # by value number: exporters repeat reads
        self._draws = 0

    def input(
        self,
        key: ValueKey,
        value: Value,
        declared: Sequence[object] = (),
        *,
        fed: bool = False,
        guard: bool = False,
    ) -> Lazy:
        """Returns the lazy value for an input, with a symbol for each dimension not `declared`.

        `fed` marks a caller's feed. One Program serves feeds on the host and on the GPU alike.
        With `guard`, the call has not been checked against `declared`.
        """
        if value is None or isinstance(value, list | dict):
            return None if value is None else Stored(key)
        if is_host_scalar := not fed and self._is_host_scalar(value):
            declared, guard = value.shape, False
        shape: list[Dim] = []
        for axis, size in enumerate(value.shape):
            symbol = self._guards.symbol(size, low=0)
            is_static = len(declared) == len(value.shape) and isinstance(declared[axis], int)
            shape.append(symbol if not is_static else int(symbol) if guard else size)
        if key in self._states:
            return make(State(key), [], tuple(shape), value.dtype)
        x = make(p.Input(key), [], tuple(shape), value.dtype)
        # Floats are left to the GPU, where the same sum may round differently.
        if value.dtype not in FLOATS if fed else is_host_scalar:
            self._on_host.add(x)
        return x

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """Surrounds a node. Its operator may use its own results again, unknown to the tracer."""
        self._holders.append(object())
        try:
            yield
        finally:
            self._holders.pop()

    def draw(self, seed: float | None) -> Tensor:
        """Returns two uint64 that seed one node's random numbers, distinct for each call."""
        self._draws += 1
        entropy = make(p.Input(ENTROPY), [], (2,), UINT64)
        if seed is None:
            return entropy + self._draws * as_tensor(2**32, UINT64)
        is_count = iota(2).cast(UINT64)
        return entropy * is_count + (1 - is_count) * int(np.float64(seed).view(UINT64))

    def read(self, x: Tensor, live: Callable[[], list[Lazy]]) -> list[Any]:
        """Returns the elements of `x` on the host: floats, or integers that may be symbolic.

        This is a graph break unless the elements are known already. `live` returns the values that
        later nodes still need.
        """
        if x.size == 0:
            return []
        if x.dtype not in ON_GPU:
            raise InvalidArgument(f"it needs plain numbers, not {x}")
        if isinstance(x.op, p.Constant | p.Sizes):
            return list(known_array(x).ravel().tolist())
        if (number := self._numbering.extend(self._numbers, [x])[x]) not in self._already_read:
            if int(x.size) > _MAX_READ:  # The count of symbols must not differ between calls.
                raise Unsupported(f"{x} holds more than {_MAX_READ} computed sizes")
            sizes = self._run_segment(self._cut([x], live()))
            values = [self._guards.symbol(size) for size in sizes]
            if x.dtype in FLOATS:
                values = np.array([*map(int, values)], INT64).view(FLOAT64).tolist()
            self._already_read[number] = values
        return self._already_read[number]

    def host_call(
        self, host_op: HostOp, values: Sequence[Lazy], live: list[Lazy], origin: str, why: str
    ) -> list[Lazy]:
        """Ends the segment with `host_op`, runs both, and returns the results as new inputs."""
        key = next(self._keys)
        segment = self._cut(values, live, host_op=host_op, key=key, origin=origin, fallback=why)
        results = self._run_segment(segment)
        keys = [Segment.result_key(key, n) for n in range(len(results))]
        self._store(keys)
        return [*map(self.input, keys, results)]

    def finish(self, values: Sequence[Lazy], *, copies: bool) -> Segment:
        """Returns the final segment. `copies` asks for new arrays, all made in the best tier."""
        return self._cut(values, [], copies=copies, final=True)

    def is_stored(self, x: Tensor) -> bool:
        """True if an earlier segment has computed `x`."""
        return x in self._ready

    def is_data(self, x: Tensor) -> bool:
        """True if `x` is no work for the host, even if its operands are there."""
        return not is_small(x.shape) or (isinstance(x.op, p.Input) and x not in self._on_host)

    def _run_segment(self, segment: Segment) -> Sequence[Value]:
        try:
            return self._run(segment)
        except Error as error:
            self.interruption = error
            raise

    def _cut(
        self, values: Sequence[Lazy], live: list[Lazy], *, copies: bool = False, **end: Any
    ) -> Segment:
        """Returns the segment that computes `values`. `end` has the fields for how it ends."""
        keys: dict[Tensor, ValueKey] = {}
        work: dict[Tensor, int] = {}
        host_work: dict[Tensor, int] = {}
        for x in dict.fromkeys(tensors_in(values)):
            if not copies and (x in self._ready or isinstance(x.op, p.Input)):
                keys[x] = x.op.key if isinstance(x.op, p.Input) else self._ready[x]
            else:
                on_host = not copies and self._is_host_work(x, is_read=not end)
                keys[x] = (host_work if on_host else work)[x] = next(self._keys)
        needed = self._needed_later([*work], [*tensors_in(live)], is_read=not end)
        kept = {x: next(self._keys) for x in needed}

        def reference(value: Lazy) -> ValueRef:
            if isinstance(value, Tensor):
                return Bits(keys[value], value.dtype) if value.dtype in NARROW else keys[value]
            return [*map(reference, value)] if isinstance(value, list) else value

        def frozen(part: dict[Tensor, int]) -> dict[int, Tensor]:
            return dict(zip(part.values(), freeze([*part], self._ready), strict=True))

        parts = frozen(host_work), frozen(kept | work)
        self._ready.update((x, work.get(x, key)) for x, key in kept.items())
        dead = self._dead(live) if (work or "host_op" in end) and "final" not in end else ()
        self._store([*parts[0], *parts[1]])
        guards, count, results = self._guards.take(), self._guards.count, [*map(reference, values)]
        return Segment(guards, count, *parts, results, self._draws > 0, dead, **end)

    def _store(self, keys: Sequence[int]) -> None:
        self._stored.update(dict.fromkeys(keys, self._holders[-1] if self._holders else None))

    def _dead(self, live: Sequence[Lazy]) -> tuple[int, ...]:
        """Returns the stored keys that nothing `live` depends on, and forgets them."""
        if not (free := [key for key, node in self._stored.items() if node not in self._holders]):
            return ()
        pending = graph.toposort(tensors_in(live), stop=self._ready.__contains__)
        used = {*tensors_in(live), *(arg for x in pending for arg in x.args)}
        needed: set[object] = {self._ready.get(x) for x in used}
        needed.update(x.op.key for x in pending if isinstance(x.op, p.Input))
        needed.update(x.key for x in live if isinstance(x, Stored))
        dead = tuple(key for key in free if key not in needed)
        for key in dead:
            del self._stored[key]
        return dead

    def _is_host_work(self, x: Tensor, *, is_read: bool) -> bool:
        """True if `x` is wanted on the host, and depends only on sizes and small integers there."""
        if is_read and isinstance(x.base.op, p.Input):
            return True
        if not is_read and (x.dtype in FLOATS or not is_small(x.shape)):
            return False
        behind = graph.toposort([x], stop=lambda t: t.is_constant or t in self._ready)
        sources = {x, *(arg for t in behind for arg in t.args)}
        return self._ready.keys().isdisjoint(sources) and not any(map(self.is_data, behind))

    def _needed_later(
        self, outputs: Sequence[Tensor], live: list[Tensor], *, is_read: bool
    ) -> list[Tensor]:
        """Returns the intermediates of `outputs` to keep, so no later segment recomputes them."""
        from_data: dict[Tensor, None] = {}
        for x in graph.toposort(outputs, stop=self._ready.__contains__) if live else ():
            if any(a in from_data or a in self._ready or isinstance(a.op, p.Input) for a in x.args):
                from_data[x] = None
        done = {x for x in from_data if not isinstance(x.op, p.View)}
        pending = graph.toposort(live if done else (), stop=lambda x: x in done or x in self._ready)
        wanted = {*live, *(arg for x in pending for arg in x.args)}
        # The node that reads is not done yet, and may want its own ExternOps again.
        reading = {x.origin for x in outputs if is_read}
        wanted.update(x for x in done if isinstance(x.op, p.ExternOp) and x.origin in reading)
        return [x for x in from_data if x in done and x in wanted]
