"""The registry of operators, which makes a plain function into an ONNX operator.

A node's inputs fill the function's positional parameters in order, and its attributes fill
parameters by name. So an attribute that a later opset made an input needs no second definition.
The annotation of a parameter says in what form it receives its value:

| Annotation | Gets |
|---|---|
| `Tensor` | a lazy tensor |
| `Dims`, `Dim` | values read on the host, as symbolic dimensions |
| `Ints`, `int`, `float`, `bool` | values read on the host, with a guard on each |
| `Lazy` | anything: a tensor, a sequence, or None for an empty optional |
| `Subgraph` | a graph attribute |

Other annotations ask the tracer for a service:

| Annotation | Gets |
|---|---|
| `OutputCount` | how many outputs the node has |
| `Read` | `read(x)`: the elements of a tensor on the host, as dimensions or numbers |
| `HostCall` | `host_call(host_op, *values)`: the results of a host op, which runs in every call |
| `OnHost` | `on_host(function, *tensors)`: the same for a function of NumPy arrays |
| `Select` | `select(condition, *branches)`: an If's results, or None if it needs a graph break |
| `Draw` | `draw(seed)`: two uint64 from which to make this call's random numbers |
| `Inline` | `inline(graph)`: that graph as a Subgraph |
| `HasGpu` | whether the session has a GPU |
"""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from types import ModuleType
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
from onnx import helper

from cuonnx.errors import InvalidArgument, InvalidGraph, Unsupported
from cuonnx.ir.dtypes import FLOAT32, INTEGERS, DType
from cuonnx.ir.symbolic.expr import Dim
from cuonnx.ir.tensor import Tensor, as_tensor, constant
from cuonnx.ir.values import Lazy, Stored


class Subgraph(Protocol):
    """A graph attribute, such as a branch of an If or the body of a Loop."""

    output_count: int
    ranks: Sequence[int]  # the declared rank of each input

    def __call__(self, *inputs: Lazy) -> list[Lazy]:
        """Traces the graph inline, as part of the caller, and returns its outputs."""

    def detached(
        self, wrapper: Callable[..., Sequence[Lazy]] | None = None
    ) -> tuple[Hashable, list[Lazy]]:
        """Returns a body for `HostContext.run`, and the outer values that follow its inputs.

        A `wrapper` is traced in the graph's place, on a function for the graph and on the inputs.
        """


Dims: TypeAlias = Sequence[Dim]
Ints: TypeAlias = Sequence[int]
OutputCount: TypeAlias = int
HasGpu: TypeAlias = bool
Read: TypeAlias = Callable[[Tensor], list[Any]]
HostCall: TypeAlias = Callable[..., list[Lazy]]
OnHost: TypeAlias = Callable[..., list[Tensor]]
Select: TypeAlias = Callable[[Tensor, Subgraph, Subgraph], list[Lazy] | None]
Draw: TypeAlias = Callable[[float | None], Tensor]
Inline: TypeAlias = Callable[[Any], Subgraph]

MICROSOFT = "com.microsoft"

_Function = TypeVar("_Function", bound=Callable[..., Any])
_NUMBERS = {"int": int, "float": float, "bool": bool}


class Operator:
    """One version of an operator: a function, and the binding of a node to its parameters.

    `kinds` maps each parameter's name to its annotation, as text and without `None`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        is_custom: bool = False,
        updates: Mapping[int, int] | None = None,
    ) -> None:
        """`updates` maps the positions of inputs that it can update in place to their outputs'."""
        self._function, self.is_custom, self.updates = function, is_custom, updates or {}
        self._signature = inspect.signature(function)
        self.kinds = {
            name: str(parameter.annotation).removesuffix(" | None")
            for name, parameter in self._signature.parameters.items()
        }

    def takes(self, count: int) -> bool:
        """True if the function has room for `count` inputs."""
        kinds = [parameter.kind for parameter in self._signature.parameters.values()]
        positional = sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in kinds)
        return count <= positional or inspect.Parameter.VAR_POSITIONAL in kinds

    def __call__(
        self, inputs: Sequence[Lazy], attributes: Mapping[str, Any], services: Mapping[str, Any]
    ) -> list[Lazy]:
        extras = {name: services[kind] for name, kind in self.kinds.items() if kind in services}
        try:
            bound = self._signature.bind(*inputs, **attributes, **extras)
        except TypeError as error:
            raise InvalidGraph(str(error)) from None
        for name, value in bound.arguments.items():
            parameter, kind = self._signature.parameters[name], self.kinds[name]
            if kind == "Lazy" or name in extras:
                continue
            given = value if isinstance(value, tuple) else [value]
            if name not in attributes and any(isinstance(x, list | Stored) for x in given):
                raise InvalidGraph(f"its input {name!r} is a sequence, not a tensor")
            if parameter.default is parameter.empty and any(x is None for x in given):
                raise InvalidGraph(f"its input {name!r} is missing")
            if value is None:
                bound.arguments[name] = parameter.default
            elif not isinstance(value, tuple):
                bound.arguments[name] = _convert(name, value, kind, inputs, services["Read"])
        results = self._function(*bound.args, **bound.kwargs)
        return [results] if isinstance(results, Tensor) else list(results)


def _convert(name: str, value: Any, kind: str, inputs: Sequence[Lazy], read: Read) -> Any:
    """Converts an input or an attribute to the form that the annotation `kind` asks for."""
    if kind == "Tensor" and isinstance(value, np.ndarray):
        return constant(value)
    if kind == "Tensor" and isinstance(value, float):
        first = inputs[0] if inputs else None
        return as_tensor(value, first.dtype if isinstance(first, Tensor) else FLOAT32)
    if kind == "Tensor" or not isinstance(value, Tensor):
        return value
    values = read(value)
    if values and kind not in ("float", "bool") and value.dtype not in INTEGERS:
        raise InvalidArgument(f"{name} must hold integers, not {value.dtype}")
    if kind == "Dim" or kind in _NUMBERS:
        if len(values) != 1:
            raise InvalidArgument(f"{name} must hold one value, not {len(values)}")
        return values[0] if kind == "Dim" else _NUMBERS[kind](values[0])
    return [*map(int, values)] if kind == "Ints" else values


_OPERATORS: dict[tuple[str, str], dict[int, Operator]] = {}


def op(
    since: int = 1, name: str = "", domain: str = "", updates: Mapping[int, int] | None = None
) -> Callable[[_Function], _Function]:
    """Returns a decorator that registers a function as an operator, from opset `since` on."""

    def register(function: _Function) -> _Function:
        add(domain, name or function.__name__, since, Operator(function, updates=updates))
        return function

    return register


def add(domain: str, op_type: str, since: int, operator: Operator) -> None:
    _OPERATORS.setdefault((domain, op_type), {})[since] = operator


def one_of(name: str, value: str, options: Collection[str]) -> None:
    """Raises InvalidGraph unless the attribute `name` has one of the allowed values."""
    if value not in options:
        raise InvalidGraph(f"{name} must be one of {', '.join(options)}, not {value!r}")


def element_type(code: int) -> DType:
    """Returns the dtype that an attribute names by its TensorProto code."""
    if code not in helper.get_all_tensor_dtypes():
        raise InvalidGraph(f"there is no element type {code}")
    return helper.tensor_dtype_to_np_dtype(code)


def element_type_or(code: int, default: DType) -> DType:
    """Returns the dtype that an optional attribute names, or `default` if the attribute is 0."""
    return element_type(code) if code else default


def optional_module(name: str, title: str, package: str) -> ModuleType:
    """Imports a module that cuonnx does not depend on, or says how to install its `package`."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise Unsupported(f"it needs {title}: pip install {package}") from None


def find(domain: str, op_type: str, opset: int = 2**31) -> Operator | None:
    """Returns the version of an operator that applies at `opset`, or None if there is none."""
    versions = _OPERATORS.get((domain, op_type), {})
    since = max((version for version in versions if version <= opset), default=None)
    return None if since is None else versions[since]


def names(domain: str = "") -> list[str]:
    return sorted(name for owner, name in _OPERATORS if owner == domain)
