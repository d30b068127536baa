"""Walks a graph once, with symbolic sizes, and records what it does as segments."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from cuonnx.errors import Error, InvalidArgument, InvalidGraph
from cuonnx.frontend.model import Graph, Node
from cuonnx.ir import graph as graphs
from cuonnx.ir import primitives as p
from cuonnx.ir.dtypes import FLOAT64, FLOATS, INT64, Array
from cuonnx.ir.expr import Dim
from cuonnx.ir.folding import is_small, known_array
from cuonnx.ir.program import Segment, freeze
from cuonnx.ir.sizes import Guards
from cuonnx.ir.tensor import Tensor, constant, make


def walk(
    graph: Graph,
    feeds: Mapping[str, Array],
    outputs: Sequence[str],
    run: Callable[[Segment], Sequence[int]],
) -> Segment:
    """The final segment for these feeds, of which only the types and shapes are looked at.

    Each earlier segment is handed to `run`, which answers with `as_sizes` of its first output.
    """
    walker = _Walker(run)
    inputs = {
        d.name: walker.input(d.name, feeds[d.name], d.shape)
        for d in graph.inputs
        if d.name in feeds
    }
    return walker.segment(walker.graph(graph, inputs, outputs), final=True)


def as_sizes(array: Array) -> list[int]:
    """Values that the host has read, as further sizes of the call. Floats go by their bits."""
    values = array.astype(FLOAT64).view(INT64) if array.dtype in FLOATS else array
    return [int(value) for value in values.ravel().tolist()]


class _Walker:
    def __init__(self, run: Callable[[Segment], Sequence[int]]) -> None:
        self._run = run
        self._guards = Guards()
        self._scopes: list[dict[str, Tensor]] = []  # the values that some node still needs
        self._ready: dict[Tensor, int] = {}  # results of earlier segments, and their keys
        self._already_read: dict[Tensor, list[Any]] = {}
        self._interrupted: BaseException | None = None

    def input(self, name: str, feed: Array, declared: Sequence[object] | None) -> Tensor:
        shape: list[Dim] = []
        for axis, size in enumerate(feed.shape):
            symbol = self._guards.symbol(size, low=0)
            shape.append(size if declared and isinstance(declared[axis], int) else symbol)
        return make(p.Input(name), [], tuple(shape), feed.dtype)

    def graph(
        self, graph: Graph, inputs: Mapping[str, Tensor], outputs: Sequence[str]
    ) -> list[Tensor]:
        scope = {name: constant(array) for name, array in graph.initializers.items()} | dict(inputs)
        self._scopes.append(scope)
        nodes = graph.nodes_for(outputs)
        last_reader: dict[str, Node | None] = {name: node for node in nodes for name in node.reads}
        last_reader.update(dict.fromkeys(outputs))
        for node in nodes:
            made = zip(node.outputs, self._node(node), strict=False)
            scope.update((name, x) for name, x in made if name in last_reader)
            for name in node.reads:
                if last_reader[name] is node:
                    scope.pop(name, None)
        results = [self._value(name) for name in outputs]
        self._scopes.pop()
        return results

    def segment(self, outputs: Sequence[Tensor], *, final: bool, **details: Any) -> Segment:
        frozen = freeze(outputs, self._ready)
        return Segment(self._guards.take(), self._guards.count, frozen, final, **details)

    def _value(self, name: str) -> Tensor:
        return next(scope[name] for scope in reversed(self._scopes) if name in scope)

    def _node(self, node: Node) -> list[Tensor]:
        inputs = [self._value(name) if name else None for name in node.inputs]
        attributes = {
            name: partial(self._subgraph, value) if isinstance(value, Graph) else value
            for name, value in node.attributes.items()
        }
        try:
            results = node.operator(
                inputs, attributes, partial(self._read, node), len(node.outputs)
            )
            if any(node.outputs[len(results) :]):
                raise InvalidGraph(f"it gives {len(results)} outputs, not {len(node.outputs)}")
        except (Error, ValueError, TypeError, LookupError, ArithmeticError) as error:
            if error is self._interrupted:
                raise
            given = ", ".join(str(x) for x in inputs if x)
            kind = type(error) if isinstance(error, Error) else InvalidArgument
            raise kind(f"{node.label} on ({given}): {error}") from error
        graphs.name_after(node.label, results)
        return results

    def _subgraph(self, graph: Graph, *inputs: Tensor) -> list[Tensor]:
        named = {declared.name: x for declared, x in zip(graph.inputs, inputs, strict=True)}
        return self.graph(graph, named, [declared.name for declared in graph.outputs])

    def _read(self, node: Node, x: Tensor) -> list[Any]:
        """The elements of `x` on the host: floats, or integers that may be symbolic."""
        if x.size == 0:
            return []
        if isinstance(x.op, p.Constant | p.Sizes):
            return list(known_array(x).ravel().tolist())
        if x not in self._already_read:
            int(x.size)  # How many symbols there are must not differ between calls.
            graphs.name_after(node.label, [x])
            values: list[Any] = [self._guards.symbol(value) for value in self._end_segment(x)]
            if x.dtype in FLOATS:
                values = np.array([*map(int, values)], INT64).view(FLOAT64).tolist()
            self._already_read[x] = values
        return self._already_read[x]

    def _end_segment(self, x: Tensor) -> Sequence[int]:
        work = graphs.ordered([x], stop=self._ready.__contains__)
        if self._is_host_work(x):
            segment = self.segment([x], final=False, on_host=True)
        else:
            kept = self._needed_later(work)
            keys = range(len(self._ready), len(self._ready) + len(kept))
            segment = self.segment([x, *kept], final=False, keys=tuple(keys))
            self._ready.update(zip(kept, keys, strict=True))
        try:
            return self._run(segment)
        except Error as error:  # It names its own node, which need not be the present one.
            self._interrupted = error
            raise

    def _is_host_work(self, x: Tensor) -> bool:
        """Whether `x` is a feed, or comes from sizes and small integer feeds alone.

        Float feeds are left to the GPU, where the same sum may round another way.
        """
        if isinstance(x.base.op, p.Input):
            return True
        return all(
            t not in self._ready
            and (t.static or is_small(t.shape))
            and not (isinstance(t.op, p.Input) and t.dtype in FLOATS)
            for t in graphs.ordered([x], stop=lambda t: t.static)
        )

    def _needed_later(self, work: Sequence[Tensor]) -> list[Tensor]:
        """The part of `work` to keep, so that nothing in it is computed twice."""
        from_data: dict[Tensor, None] = {}
        for x in work:
            if any(a in from_data or a in self._ready or isinstance(a.op, p.Input) for a in x.args):
                from_data[x] = None
        done = {x for x in from_data if not isinstance(x.op, p.View)}
        live = [x for scope in self._scopes for x in scope.values()]
        pending = graphs.ordered(live, stop=lambda x: x in done or x in self._ready)
        wanted = {*live, *(arg for x in pending for arg in x.args)}
        return [x for x in from_data if x in done and x in wanted]
