"""Traces a graph once, with symbolic sizes, and records its work as segments."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from cuonnx.errors import Error, InvalidArgument, InvalidGraph, Unsupported
from cuonnx.frontend.model import Graph, Node
from cuonnx.frontend.recorder import Recorder
from cuonnx.frontend.speculation import Speculation
from cuonnx.ir import graph as graphs
from cuonnx.ir import primitives as p
from cuonnx.ir.dtypes import Array
from cuonnx.ir.origins import Label
from cuonnx.ir.tensor import Tensor, constant
from cuonnx.ir.values import HostContext, HostOp, Lazy, TensorType, Value, tensors_in


@dataclass(frozen=True, eq=False)
class Body:
    """A graph that has a Program of its own: a main graph, a loop's body, or a region."""

    graph: Graph
    nested: bool = False
    inputs: Sequence[str] = ()  # if nested: its own, then the outer values that may change
    constants: Mapping[str, Tensor] = field(default_factory=dict)  # the other outer values
    caller: Label | None = None
    output_types: dict[Hashable, list[TensorType]] = field(default_factory=dict)  # see `inference`
    is_region: bool = False  # True for a part of another Body; see `paths`
    # Traces in the graph's place. It gets a function that traces the graph, and then the inputs.
    wrapper: Callable[..., Sequence[Lazy]] | None = None

    def lazy_inputs(self, feeds: Mapping[str, Value], recorder: Recorder) -> dict[str, Lazy]:
        """Starts a trace. A region's declared dimensions are only likely, so they get guards."""
        is_fed = self.is_region or not self.nested
        declared = {d.name: d.shape for d in self.graph.inputs if is_fed}
        return {
            name: recorder.input(name, x, declared.get(name) or (), fed=is_fed, guard=self.nested)
            for name, x in feeds.items()
        }


class Tracer:
    """Calls the Operator of each node on lazy values, and tracks which values are still needed."""

    def __init__(self, recorder: Recorder, has_gpu: bool) -> None:
        self._recorder, self._has_gpu = recorder, has_gpu
        self._scopes: list[ChainMap[str, Lazy]] = []  # the values that some node still needs
        self._speculation = Speculation(recorder.is_data, recorder.is_stored)
        self._may_break = True  # False in a branch that may not be taken
        # Is told of each node of the outermost graph: its guards' outcomes, and its results.
        self.after_node: Callable[[Node, Sequence[bool], Mapping[str, Lazy]], None] | None = None

    def body(self, body: Body, inputs: Mapping[str, Lazy], outputs: Sequence[str]) -> list[Lazy]:
        """Traces a Body on `inputs` and its constants, and returns the values of `outputs`."""

        def trace(*values: Lazy) -> list[Lazy]:
            named = {**body.constants, **dict(zip(inputs, values, strict=True))}
            return self.graph(body.graph, named, outputs, body.caller)

        return [*body.wrapper(trace, *inputs.values())] if body.wrapper else trace(*inputs.values())

    def graph(
        self, graph: Graph, inputs: Mapping[str, Lazy], outputs: Sequence[str], caller: Label | None
    ) -> list[Lazy]:
        """Returns the lazy values of `outputs`. `inputs` may also replace a node's output."""
        scope, recorder = dict(inputs), self._recorder
        weights: dict[str, Lazy] = {name: constant(a) for name, a in graph.initializers.items()}
        self._scopes.append(ChainMap(scope, weights))
        nodes = graph.nodes_for(outputs, inputs)
        last_reader: dict[str, Node | None] = {name: node for node in nodes for name in node.reads}
        last_reader.update(dict.fromkeys(outputs))
        for node in nodes:
            origin = node.label
            if caller:
                origin = caller if graph.is_hidden else origin.inside(caller)
            decided = len(recorder.outcomes)
            with recorder.holding():
                pairs = zip(node.outputs, self._node(node, origin), strict=False)
            scope |= (made := {n: x for n, x in pairs if n in last_reader and n not in inputs})
            if self.after_node and len(self._scopes) == 1:
                self.after_node(node, recorder.outcomes[decided:], made)
            for name in node.reads:
                if last_reader[name] is node:
                    scope.pop(name, None)
        results = [self.value(name) for name in outputs]
        self._scopes.pop()
        return results

    def value(self, name: str) -> Lazy:
        return next(scope[name] for scope in reversed(self._scopes) if name in scope)

    def _node(self, node: Node, origin: Label) -> list[Lazy]:
        inputs = [self.value(name) if name else None for name in node.inputs]
        attributes = {
            name: _Subgraph(self, origin, value) if isinstance(value, Graph) else value
            for name, value in node.attributes.items()
        }
        services = {
            "Read": partial(self._read, origin),
            "HostCall": partial(self._host_call, origin),
            "OnHost": partial(self._on_host, origin),
            "Select": self._select,
            "Draw": self._recorder.draw,
            "Inline": partial(_Subgraph, self, origin),
            "OutputCount": len(node.outputs),
            "HasGpu": self._has_gpu,
        }
        try:
            results = node.operator(inputs, attributes, services)
            if any(node.outputs[len(results) :]):
                raise InvalidGraph(f"it gives {len(results)} outputs, not {len(node.outputs)}")
        except _NODE_ERRORS as error:
            if error is self._recorder.interruption:
                raise
            given = ", ".join(str(x) for x in inputs if x)
            raise _blamed(f"{node.label} on ({given})", error) from error
        graphs.name_after(origin, tensors_in(results))
        return results

    def _live(self) -> list[Lazy]:
        """Returns the values still needed, but no weights: each read would visit them all."""
        return [x for scope in self._scopes for x in scope.maps[0].values()]

    def _select(self, condition: Tensor, *branches: _Subgraph) -> list[Lazy] | None:
        if not self._has_gpu:
            return None
        bodies = [x.graph for x in branches]
        if not self._speculation.is_worth_trying(condition, bodies, is_reached=self._may_break):
            return None
        depth, could_break, self._may_break = len(self._scopes), self._may_break, False
        try:
            return self._speculation.selected(condition, *(branch() for branch in branches))
        except Error:  # It comes again if its branch is taken.
            return None
        finally:
            del self._scopes[depth:]
            self._may_break = could_break

    def _read(self, origin: Label, x: Tensor) -> list[Any]:
        if not (self._may_break or isinstance(x.op, p.Constant | p.Sizes)):
            raise Unsupported("it needs a graph break")
        graphs.name_after(origin, [x])
        return self._recorder.read(x, self._live)

    def _host_call(
        self, origin: Label, host_op: HostOp, *values: Lazy, why: str = ""
    ) -> list[Lazy]:
        def blaming(*arguments: Any) -> Sequence[Value]:
            try:
                return host_op(*arguments)
            except _NODE_ERRORS as error:
                raise _blamed(origin, error) from error

        if not self._may_break:
            raise Unsupported("it needs a graph break")
        graphs.name_after(origin, tensors_in(values))
        return self._recorder.host_call(blaming, values, self._live(), origin, why)

    def _on_host(self, origin: Label, function: HostOp, *tensors: Tensor) -> list[Lazy]:
        def host_op(host: HostContext, *arrays: Array) -> Sequence[Array]:
            return function(*map(host.to_host, arrays))

        return self._host_call(origin, host_op, *tensors, why="it is no work for a GPU")


_NODE_ERRORS = (Error, ValueError, TypeError, LookupError, ArithmeticError)


def _blamed(place: str, error: Exception) -> Error:
    """Returns `error` as one of cuonnx's errors, with `place` at the start of its message."""
    return (type(error) if isinstance(error, Error) else InvalidArgument)(f"{place}: {error}")


class _Subgraph:
    """Implements `ops.registry.Subgraph`: a graph that an operator can inline or detach."""

    def __init__(self, tracer: Tracer, caller: Label, graph: Graph) -> None:
        self._tracer, self._caller, self.graph = tracer, caller, graph
        self.output_count = len(graph.outputs)
        self.ranks = [len(d.shape or ()) for d in graph.inputs]

    def __call__(self, *inputs: Lazy) -> list[Lazy]:
        graph = self.graph
        if len(inputs) != len(graph.inputs):
            raise InvalidGraph(f"its body takes {len(graph.inputs)} inputs, not {len(inputs)}")
        named = {declared.name: x for declared, x in zip(graph.inputs, inputs, strict=True)}
        return self._tracer.graph(graph, named, graph.output_names, self._caller)

    def detached(
        self, wrapper: Callable[..., Sequence[Lazy]] | None = None
    ) -> tuple[Hashable, list[Lazy]]:
        outer = {name: self._tracer.value(name) for name in self.graph.outer_values}
        constants = {n: x for n, x in outer.items() if isinstance(x, Tensor) and x.is_constant}
        changing = {n: x for n, x in outer.items() if n not in constants}
        inputs = [*(declared.name for declared in self.graph.inputs), *changing]
        body = Body(self.graph, True, inputs, constants, self._caller, wrapper=wrapper)
        return body, list(changing.values())
