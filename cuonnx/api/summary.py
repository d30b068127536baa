"""The summary that a session displays: its size, device, memory, inputs, outputs and operators."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import numpy as np

from cuonnx.api.ort.providers import CUDA
from cuonnx.api.state import SessionState
from cuonnx.frontend.model import Declaration, ModelMetadata
from cuonnx.ir.external_data import ExternalArray
from cuonnx.views.parts import Cell, Figure, Table, View, counted, scaled, typed


def summary(state: SessionState, path: str | None, metadata: ModelMetadata) -> View:
    graph = state.graph
    nodes = [node for inner in graph.with_subgraphs() for node in inner.nodes]
    weights = [x for inner in graph.with_subgraphs() for x in inner.initializers.values()]
    attributes = (x for node in nodes for x in node.attributes.values())
    weights += [x for x in attributes if isinstance(x, np.ndarray | ExternalArray)]
    count, size = sum(x.size for x in weights), sum(x.nbytes for x in weights)
    facts = {
        "Size": f"{counted(len(nodes), 'node')}, {scaled(count, '')} weights, {scaled(size, 'B')}",
        "Device": _device(state),
        "Memory": _memory(state),
    }
    operators = Counter(node.label.op_type for node in nodes).most_common()
    sections = [
        Table("Inputs", _rows(d for d in graph.inputs if d.name not in graph.initializers)),
        Table("Outputs", _rows(graph.outputs)),
        Table("Operators", [{"Name": a, "Nodes": Figure(f"{n:,}")} for a, n in operators], True),
    ]
    return View(f"cuonnx session: {path or metadata.graph_name}", facts, sections)


def _device(state: SessionState) -> str:
    backend, options = state.dispatcher.backend, next(iter(state.providers.values()))
    parts = ["CPU, through NumPy"]
    if backend:
        parts = [f"GPU {state.providers[CUDA]['device_id']}", backend.properties.name]
        parts += ["TF32"] * backend.target.tf32
    if (precision := options.get("precision", "fp32")) != "fp32":
        parts.append(f"float32 runs as {'fp16' if precision == 'fp8' else precision}")
    if precision == "fp8" and (not backend or backend.target.has_fp8):
        parts.append("large GEMMs run as fp8")
    return ", ".join(parts)


def _memory(state: SessionState) -> str:
    if not state.is_open:
        return "none: the session is closed"
    if not (context := state.dispatcher.context):
        return "none on a GPU"
    arenas = sum(each.arena.size for each in state.dispatcher.pool.contexts)
    weights, arena = scaled(context.weights.size, "B"), scaled(arenas, "B")
    return f"{weights} of weights and an arena of {arena} on the GPU, so far"


def _rows(values: Iterable[Declaration]) -> list[dict[str, Cell]]:
    return [{"Name": declared.name, "Type": type_text(declared)} for declared in values]


def type_text(declared: Declaration) -> str:
    """Formats a declared type, such as float32[batch, 3]."""
    if declared.shape is None or not declared.type.startswith("tensor("):
        return declared.type
    return typed("string" if "string" in declared.type else declared.dtype, declared.shape)
