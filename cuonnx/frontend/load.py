"""Reads an ONNX file into a Graph."""

from __future__ import annotations

import graphlib
import os
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from cuonnx import ops
from cuonnx.errors import Fail, InvalidGraph, InvalidProtobuf, NoSuchFile, Unsupported
from cuonnx.frontend import functions
from cuonnx.frontend.initializers import TensorReader
from cuonnx.frontend.model import Declaration, Graph, Node
from cuonnx.ops.registry import MICROSOFT


def load(source: str | os.PathLike[str] | bytes) -> Graph:
    path = None if isinstance(source, bytes) else Path(source)
    model = _parse(source if isinstance(source, bytes) else _read(Path(source)), path)
    if model.functions:
        from onnx.inliner import inline_local_functions

        model = inline_local_functions(model)
    graph = _graph_of(model, TensorReader(path))
    if graph.outer_values:
        raise InvalidGraph(f"nothing in the graph defines {list(graph.outer_values)}")
    return graph


def _graph_of(model: onnx.ModelProto, tensors: TensorReader) -> Graph:
    opsets = {MICROSOFT: 1}  # onnxruntime needs no import of its own domain.
    opsets |= {_domain(entry.domain): entry.version for entry in model.opset_import}
    reader = _GraphReader(opsets, tensors)
    graph = reader.graph(model.graph)
    if reader.unsupported:
        raise Unsupported("unsupported operators: " + ", ".join(sorted(reader.unsupported)))
    return graph


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise NoSuchFile(f"{path} does not exist") from None
    except OSError as error:
        raise Fail(f"cannot read {path}: {error.strerror}") from None


def _parse(data: bytes, path: Path | None) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(data)
        if model.HasField("graph") and model.opset_import:
            return model
    except DecodeError:
        pass
    if not data:
        cause = "it is empty"
    elif data.startswith(b"version https://git-lfs"):
        cause = "it is a Git LFS pointer; fetch the real file with `git lfs pull`"
    elif data[:100].lstrip().startswith(b"<"):
        cause = "it is an HTML page; download the raw file instead"
    elif data.startswith(b"\x08"):  # a model begins with its IR version
        cause = "it begins like one, but is cut off or damaged"
    else:
        cause = "it is in some other format"
    raise InvalidProtobuf(f"{path or 'the given data'} is not an ONNX model: {cause}")


class _GraphReader:
    def __init__(self, opsets: dict[str, int], tensors: TensorReader) -> None:
        self._opsets = opsets
        self._tensors = tensors
        self.unsupported: set[str] = set()

    def graph(self, proto: onnx.GraphProto) -> Graph:
        sparse = {t.values.name: self._tensors.dense(t) for t in proto.sparse_initializer}
        return Graph(
            inputs=tuple(map(_declaration, proto.input)),
            outputs=tuple(map(_declaration, proto.output)),
            initializers={tensor.name: self._tensors(tensor) for tensor in proto.initializer}
            | sparse,
            nodes=_sorted([*filter(None, map(self._node, proto.node))]),
        )

    def _function_body(self, model: onnx.ModelProto) -> Graph:
        return _graph_of(model, self._tensors)

    def _node(self, proto: onnx.NodeProto) -> Node | None:
        domain = _domain(proto.domain)
        opset = self._opsets.get(domain, 0)
        attributes = {attribute.name: self._attribute(attribute) for attribute in proto.attribute}
        operator = ops.find(domain, proto.op_type, opset) or functions.expansion(
            proto, domain, self._opsets, self._function_body
        )
        if operator is None:
            self.unsupported.add(f"{domain}.{proto.op_type} (opset {opset})".lstrip("."))
            return None
        inputs = list(proto.input)
        while inputs and not inputs[-1]:
            inputs.pop()
        label = f"{proto.op_type} node {proto.name or ', '.join(proto.output)!r}"
        return Node(label, operator, tuple(inputs), tuple(proto.output), attributes)

    def _attribute(self, proto: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(proto)
        match proto.type:
            case proto.TENSOR:
                return self._tensors(value)
            case proto.SPARSE_TENSOR:
                return self._tensors.dense(value)
            case proto.GRAPH:
                return self.graph(value)
            case proto.STRING:
                return value.decode(errors="replace")
            case proto.STRINGS:
                return [text.decode(errors="replace") for text in value]
        return value


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _declaration(proto: onnx.ValueInfoProto) -> Declaration:
    inner, spelling = proto.type, "{}"
    for field, word in (("optional_type", "optional"), ("sequence_type", "seq")):
        if inner.HasField(field):
            inner, spelling = getattr(inner, field).elem_type, spelling.format(word + "({})")
    if (kind := inner.WhichOneof("value")) not in ("tensor_type", None):
        raise Unsupported(f"{proto.name!r} holds a {kind}, where only tensors are supported")
    tensor = inner.tensor_type
    if tensor.elem_type not in onnx.TensorProto.DataType.values():
        raise Unsupported(f"{proto.name!r} has the unknown element type {tensor.elem_type}")
    shape = tuple(
        size.dim_value
        if size.HasField("dim_value") and size.dim_value >= 0
        else size.dim_param or None
        for size in tensor.shape.dim
    )
    return Declaration(
        name=proto.name,
        type=spelling.format(f"tensor({onnx.TensorProto.DataType.Name(tensor.elem_type).lower()})"),
        dtype=onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else None,
        shape=shape if tensor.HasField("shape") else None,
    )


def _sorted(nodes: list[Node]) -> tuple[Node, ...]:
    """The standard asks for nodes in order, but onnxruntime takes any."""
    makers = {name: n for n, node in enumerate(nodes) for name in node.outputs if name}
    needs = {
        n: [makers[name] for name in node.reads if name in makers] for n, node in enumerate(nodes)
    }
    if all(earlier < n for n, others in needs.items() for earlier in others):
        return tuple(nodes)
    try:
        return tuple(nodes[n] for n in graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        raise InvalidGraph(f"{nodes[error.args[1][0]].label} is part of a cycle") from None
