"""Reads an ONNX file into a Graph and its metadata."""

from __future__ import annotations

import graphlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from cuonnx import ops
from cuonnx.errors import Fail, InvalidGraph, InvalidProtobuf, NoSuchFile, Unsupported
from cuonnx.frontend import functions
from cuonnx.frontend.initializers import TensorReader
from cuonnx.frontend.model import Declaration, Graph, Label, ModelMetadata, Node
from cuonnx.ops.registry import MICROSOFT, Operator


def load(source: str | os.PathLike[str] | bytes) -> tuple[Graph, ModelMetadata]:
    path = None if isinstance(source, bytes) else Path(source)
    model = _parse(source if isinstance(source, bytes) else _read(Path(source)), path)
    local = {(_domain(f.domain), f.name, f.overload): f for f in model.functions}
    reader = _GraphReader({}, TensorReader(path), local)
    graph = reader.whole(model.graph, model.opset_import)
    if graph.outer_values:
        raise InvalidGraph(f"nothing in the graph defines {list(graph.outer_values)}")
    return graph, ModelMetadata(
        producer_name=model.producer_name,
        graph_name=model.graph.name,
        domain=model.domain,
        description=model.doc_string,
        graph_description=model.graph.doc_string,
        version=model.model_version if model.HasField("model_version") else 2**63 - 1,
        custom_metadata_map={entry.key: entry.value for entry in model.metadata_props},
    )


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


@dataclass(frozen=True)
class _GraphReader:
    opsets: Mapping[str, int]
    tensors: TensorReader
    # By domain, name and overload. One that is being read is None.
    functions: Mapping[tuple[str, str, str], onnx.FunctionProto | None]
    unsupported: set[str] = field(default_factory=set)

    def whole(self, proto: onnx.GraphProto, imports: Iterable[onnx.OperatorSetIdProto]) -> Graph:
        """A graph of which every operator is supported."""
        reader = replace(self, unsupported=set())
        graph = reader.under(proto, imports)
        if reader.unsupported:
            raise Unsupported("unsupported operators: " + ", ".join(sorted(reader.unsupported)))
        return graph

    def under(self, proto: onnx.GraphProto, imports: Iterable[onnx.OperatorSetIdProto]) -> Graph:
        opsets = {MICROSOFT: 1, **self.opsets}  # onnxruntime needs no import of its own domain.
        opsets |= {_domain(entry.domain): entry.version for entry in imports}
        return replace(self, opsets=opsets).graph(proto)

    def graph(self, proto: onnx.GraphProto) -> Graph:
        sparse = {t.values.name: self.tensors.dense(t) for t in proto.sparse_initializer}
        return Graph(
            inputs=tuple(map(_declaration, proto.input)),
            outputs=tuple(map(_declaration, proto.output)),
            initializers={tensor.name: self.tensors(tensor) for tensor in proto.initializer}
            | sparse,
            nodes=_sorted([*filter(None, map(self._node, proto.node))]),
        )

    def _operator(self, proto: onnx.NodeProto, domain: str, opset: int) -> Operator | None:
        if (name := (domain, proto.op_type, proto.overload)) in self.functions:
            if (function := self.functions[name]) is None:
                raise InvalidGraph(f"the function {proto.op_type!r} calls itself")
            inside = replace(self, functions={**self.functions, name: None})
            return functions.local(proto, function, inside.under)
        if own := ops.find(domain, proto.op_type, opset):
            return own
        later = replace(self, functions={})  # It outlives the loading, which the file must not.
        return functions.standard(proto, domain, opset, later.whole)

    def _node(self, proto: onnx.NodeProto) -> Node | None:
        domain = _domain(proto.domain)
        opset = self.opsets.get(domain, 0)
        attributes = {attribute.name: self._attribute(attribute) for attribute in proto.attribute}
        operator = self._operator(proto, domain, opset)
        if operator is None:
            self.unsupported.add(f"{domain}.{proto.op_type} (opset {opset})".lstrip("."))
            return None
        inputs = list(proto.input)
        while inputs and not inputs[-1]:
            inputs.pop()
        label = Label.of(proto.op_type, proto.name or ", ".join(proto.output))
        return Node(label, operator, tuple(inputs), tuple(proto.output), attributes)

    def _attribute(self, proto: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(proto)
        match proto.type:
            case proto.TENSOR:
                return self.tensors(value)
            case proto.SPARSE_TENSOR:
                return self.tensors.dense(value)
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
    for kind, word in (("optional_type", "optional"), ("sequence_type", "seq")):
        if inner.HasField(kind):
            inner, spelling = getattr(inner, kind).elem_type, spelling.format(word + "({})")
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
