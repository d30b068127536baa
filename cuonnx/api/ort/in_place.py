"""Finds the bound buffers that a call may write directly, instead of copying to them afterwards."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from cuonnx.api.state import SessionState
from cuonnx.cuda.protocol import ALIGNMENT, Backend
from cuonnx.frontend.model import Graph
from cuonnx.ir.dtypes import ON_GPU, Array
from cuonnx.ir.values import Value
from cuonnx.runtime.dispatch.states import NO_STATES, States

_WIDEST_LOAD = 32  # bytes; one may overhang the data, up to the next multiple of its size


class InPlace:
    """One binding's inputs that are the same buffer as their outputs, and its other targets."""

    def __init__(
        self, state: SessionState, inputs: Mapping[str, Value], outputs: Mapping[str, Value]
    ) -> None:
        self.state, self.states, self.feeds = state, NO_STATES, inputs
        self.updated: dict[str, Array] = {}  # what a call returns for those that it has written
        self._outputs: dict[int, str] = {}  # by their addresses
        # A session that has fallen back to onnxruntime has no GPU, and no dispatcher.
        if state.gpu is not None and state.dispatcher.compiles:
            assert state.dispatcher.backend
            self._backend = backend = state.dispatcher.backend
            pairs = _pairs(state.graph, backend, inputs, outputs)
            self.updated = {output: inputs[name] for name, output in pairs.items()}
            targets = {name: x for name, x in outputs.items() if name not in self.updated}
            if not _are_apart_here(backend, outputs):
                targets = {}
            self.states = States({name: inputs[name] for name in pairs}, targets)
            self.updated |= targets
            self._outputs = {backend.address(outputs[name]): name for name in pairs.values()}

    def output_holding(self, result: Value) -> str | None:
        """Names the output in whose buffer a result of the call lies already, if any."""
        is_on_gpu = self._outputs and self._backend.owns(result)
        return self._outputs.get(self._backend.address(result)) if is_on_gpu else None


def _pairs(
    graph: Graph, backend: Backend, inputs: Mapping[str, Value], outputs: Mapping[str, Value]
) -> dict[str, str]:
    """Maps each such input to its output. No other input may share its memory."""

    def place(x: Array) -> tuple[object, ...] | None:
        if not (backend.owns(x) and x.dtype in ON_GPU and x.size and backend.is_dense_here(x)):
            return None
        is_aligned = backend.address(x) % ALIGNMENT == x.nbytes % _WIDEST_LOAD == 0
        return (backend.address(x), x.shape, x.dtype) if is_aligned else None

    pairs = {
        name: output
        for name, output in graph.updates.items()
        if (own := place(inputs.get(name))) and own == place(outputs.get(output))
    }
    on_gpu = {name: x for name, x in inputs.items() if pairs and backend.owns(x) and x.size}
    if not all(x.flags.c_contiguous for x in on_gpu.values()):  # Their extent is not their size.
        return {}
    shared = {*_overlapping({n: (backend.address(x), x.nbytes) for n, x in on_gpu.items()})}
    return {name: output for name, output in pairs.items() if name not in shared}


def _are_apart_here(backend: Backend, outputs: Mapping[str, Array]) -> bool:
    """True if all are dense arrays of this GPU, and none shares memory with another."""
    if not all(backend.owns(x) and x.size and backend.is_dense_here(x) for x in outputs.values()):
        return False
    return not [*_overlapping({n: (backend.address(x), x.nbytes) for n, x in outputs.items()})]


def _overlapping(extents: Mapping[str, tuple[int, int]]) -> Iterator[str]:
    """Yields the names of the ranges, each a start and a length, that meet another."""
    end, furthest = 0, ""
    for (start, length), name in sorted((extent, name) for name, extent in extents.items()):
        if start < end:
            yield from (name, furthest)
        end, furthest = max((end, furthest), (start + length, name))
