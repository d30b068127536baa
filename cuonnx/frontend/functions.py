"""Operators that cuonnx does not define, run as the function body that the standard gives them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import onnx
from onnx import helper

from cuonnx.errors import InvalidGraph
from cuonnx.frontend.model import Graph
from cuonnx.ir.sizes import plain
from cuonnx.ir.tensor import Tensor
from cuonnx.ir.values import Lazy
from cuonnx.ops import Operator
from cuonnx.ops.registry import Inline

_HOME = "cuonnx.body"  # a domain in which the inliner takes the body for a model's own function


def expansion(
    node: onnx.NodeProto,
    domain: str,
    opsets: Mapping[str, int],
    read: Callable[[onnx.ModelProto], Graph],
) -> Operator | None:
    if not onnx.defs.has(node.op_type, opsets.get(domain, 0), domain):
        return None
    schema: Any = onnx.defs.get_schema(node.op_type, opsets[domain], domain)
    if not (schema.has_function or schema.has_context_dependent_function):
        return None
    call = onnx.NodeProto()
    call.CopyFrom(node)  # The original would keep the whole file in memory.
    given = {attribute.name for attribute in call.attribute}
    defaults = (a.default_value for name, a in schema.attributes.items() if name not in given)
    call.attribute.extend(default for default in defaults if default.type)
    call.input[:] = [name and f"input {n}" for n, name in enumerate(call.input)]
    call.output[:] = [f"output {n}" for n in range(len(call.output))]

    def expand(*inputs: Lazy, inline: Inline, **attributes: Any) -> list[Lazy]:
        body = _body(schema, opsets[domain], call, inputs)
        present = [x for name, x in zip(call.input, inputs, strict=False) if name]
        return inline(read(_inlined(call, body, opsets)))(*present)

    return Operator(expand)


def _body(schema: Any, opset: int, call: onnx.NodeProto, inputs: tuple[Lazy, ...]) -> Any:
    """Some depend on the types of the inputs. One is written for each of a few opsets."""
    versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions
    version = max((n for n in versions if n <= opset), default=min(versions))
    if schema.has_context_dependent_function:
        types = [_type(x) for x in (*inputs, *[None] * (len(call.input) - len(inputs)))]
        build = schema.get_context_dependent_function_with_opset_version
        data = build(version, call.SerializeToString(), types)
    else:
        data = schema.get_function_with_opset_version(version)
    if not (body := onnx.FunctionProto.FromString(data)).node:
        raise InvalidGraph("the standard does not define it for these inputs and attributes")
    return body


def _type(x: Lazy) -> bytes:
    if not isinstance(x, Tensor):
        return b""
    shape = [size if isinstance(size, int) else None for size in map(plain, x.shape)]
    element = helper.np_dtype_to_tensor_dtype(x.dtype)
    return bytes(helper.make_tensor_type_proto(element, shape).SerializeToString())


def _inlined(call: onnx.NodeProto, body: Any, opsets: Mapping[str, int]) -> onnx.ModelProto:
    from onnx.inliner import inline_local_functions

    versions = {**opsets, **{entry.domain: entry.version for entry in body.opset_import}, _HOME: 1}
    inputs, outputs = (
        [helper.make_empty_tensor_value_info(name) for name in names if name]
        for names in (call.input, call.output)
    )
    model = helper.make_model(
        helper.make_graph([call], "body", inputs, outputs),
        opset_imports=[helper.make_opsetid(*entry) for entry in versions.items()],
        functions=[body],
    )
    model.graph.node[0].domain = model.functions[0].domain = _HOME
    model.functions[0].name = call.op_type
    return inline_local_functions(model)
