"""Every operator of the default domain, at every opset, against ONNX's schemas."""

import inspect

import onnx
import pytest

from cuonnx.ops import registry

OPSETS = range(1, onnx.defs.onnx_opset_version() + 1)
NAMES = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain})
SERVICES = {"OutputCount", "Read", "HostCall", "Select", "OnHost", "Draw", "Inline"}
HINTS = {"consumed_inputs", "output_sequence"}  # These never reach a function.
# Opset 1 calls these attributes optional, but gives no meaning to their absence.
NO_DEFAULT = {"LpPool": {"kernel_shape"}, "Reshape": {"shape"}}


def versions(name):
    """Yields each opset that has the operator, its schema, and our function's signature or None."""
    for opset in OPSETS:
        if onnx.defs.has(name, opset):
            operator = registry.find("", name, opset)
            yield opset, onnx.defs.get_schema(name, opset), operator and operator._signature


def problems(schema, signature):
    if not signature:
        if not (schema.has_function or schema.has_context_dependent_function):
            yield "it has neither a definition nor a body"
        return
    parameters = signature.parameters
    services = [name for name, p in parameters.items() if p.annotation in SERVICES]
    required = [name for name, attribute in schema.attributes.items() if attribute.required]
    required += schema.attributes.keys() & NO_DEFAULT.get(schema.name, set())
    most = min(schema.max_input, len(schema.inputs) + 2)
    calls = [(most, schema.attributes)]
    if schema.name != "Constant":  # It needs one attribute, whichever.
        calls.append((schema.min_input, required))
    for inputs, names in calls:
        try:
            signature.bind(*range(inputs), **dict.fromkeys({*names, *services} - HINTS))
        except TypeError as error:
            yield f"with {inputs} inputs: {error}"
    for name, attribute in schema.attributes.items():
        if attribute.default_value.type and name in parameters:
            theirs = onnx.helper.get_attribute_value(attribute.default_value)
            if isinstance(theirs, bytes):
                # "bilinear" is GridSample's old name for "linear".
                theirs = theirs.decode().replace("bilinear", "linear")
            ours = parameters[name].default
            # An empty default leaves the choice to the function.
            if ours not in (None, (), inspect.Parameter.empty) and ours != pytest.approx(theirs):
                yield f"{name} defaults to {ours!r}, not {theirs!r}"


@pytest.mark.parametrize("name", NAMES)
def test_each_version_has_a_definition_that_takes_its_inputs_and_attributes(name):
    found = {
        problem: opset
        for opset, schema, signature in versions(name)
        for problem in problems(schema, signature)
    }
    assert not found
