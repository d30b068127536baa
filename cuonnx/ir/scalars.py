"""The scalar functions that a Map or a Reduce can apply: one row for all three tiers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

from cuonnx.errors import InvalidArgument
from cuonnx.ir import special
from cuonnx.ir.dtypes import (
    BOOL,
    COMPLEX,
    FLOATS,
    INTEGERS,
    NARROW,
    NUMBERS,
    ON_GPU,
    STRING,
    Array,
    DType,
    limits,
)
from cuonnx.ir.expr import Dim


@dataclass(frozen=True)
class Scalar:
    types: Container[DType]  # that its operands may have
    array: Callable[..., Array]  # takes the array module, then the operands
    cuda: str  # a C expression; its helpers are in kernels/scalars.cuh
    size: Callable[..., Any] | None = None  # the same on symbolic sizes
    predicate: bool = False  # the result is boolean
    cuda_for_halves: str | None = None  # a cheaper one, good to well under a float16's last bit


def _ufunc(name: str) -> Callable[..., Array]:
    return lambda xp, *operands: getattr(xp, name)(*operands)


def _divide_sizes(a: Dim, b: Dim) -> Dim:
    if b == 0:
        return 0
    quotient = (a if a >= 0 else -a) // (b if b >= 0 else -b)
    return quotient if (a >= 0) == (b >= 0) else -quotient


def _remainder_of_sizes(a: Dim, b: Dim) -> Dim:
    return a % b if b else 0


_ANY = ON_GPU | NARROW | COMPLEX | {STRING}
_BITS = INTEGERS | {BOOL}
_ANGLES = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
_OTHERS = ("expm1", "log", "log1p", "sqrt", "floor", "ceil", "rint")
# From the name in C to the name in NumPy.
_LIBM = {name: name for name in _ANGLES + _OTHERS} | {f"a{name}": f"arc{name}" for name in _ANGLES}

SCALARS: dict[str, Scalar] = {
    **{name: Scalar(FLOATS, _ufunc(numpy), name + "({0})") for name, numpy in _LIBM.items()},
    "exp": Scalar(FLOATS, _ufunc("exp"), "exp({0})", cuda_for_halves="exp_for_halves({0})"),
    "erf": Scalar(FLOATS, special.erf, "erf({0})", cuda_for_halves="erf_for_halves({0})"),
    "copy": Scalar(_ANY, lambda xp, x: x, "{0}"),
    "neg": Scalar(NUMBERS, _ufunc("negative"), "-{0}", operator.neg),
    "abs": Scalar(NUMBERS, _ufunc("abs"), "magnitude({0})", abs),
    "add": Scalar(NUMBERS, _ufunc("add"), "{0} + {1}", operator.add),
    "sub": Scalar(NUMBERS, _ufunc("subtract"), "{0} - {1}", operator.sub),
    "mul": Scalar(NUMBERS, _ufunc("multiply"), "{0} * {1}", operator.mul),
    "div": Scalar(NUMBERS, special.divide, "divide({0}, {1})", _divide_sizes),
    "mod": Scalar(NUMBERS, _ufunc("mod"), "floored_remainder({0}, {1})", _remainder_of_sizes),
    "fmod": Scalar(NUMBERS, special.truncated_remainder, "truncated_remainder({0}, {1})"),
    "pow": Scalar(NUMBERS, special.power, "power({0}, {1})"),
    "max": Scalar(ON_GPU, _ufunc("maximum"), "greater_of({0}, {1})", max),
    "min": Scalar(ON_GPU, _ufunc("minimum"), "lesser_of({0}, {1})", min),
    "where": Scalar(_ANY, _ufunc("where"), "{0} ? {1} : {2}", lambda c, a, b: a if c else b),
    "equal": Scalar(ON_GPU | {STRING}, _ufunc("equal"), "{0} == {1}", operator.eq, predicate=True),
    "less": Scalar(ON_GPU, _ufunc("less"), "{0} < {1}", operator.lt, predicate=True),
    "less_equal": Scalar(ON_GPU, _ufunc("less_equal"), "{0} <= {1}", operator.le, predicate=True),
    "isnan": Scalar(NUMBERS, _ufunc("isnan"), "{0} != {0}", predicate=True),
    "not": Scalar({BOOL}, _ufunc("logical_not"), "!{0}"),
    "and": Scalar(_BITS, _ufunc("bitwise_and"), "{0} & {1}"),
    "or": Scalar(_BITS, _ufunc("bitwise_or"), "{0} | {1}"),
    "xor": Scalar(_BITS, _ufunc("bitwise_xor"), "{0} ^ {1}"),
    "shift_left": Scalar(INTEGERS, special.shift_left, "shift_left({0}, {1})"),
    "shift_right": Scalar(INTEGERS, special.shift_right, "shift_right({0}, {1})"),
    "join": Scalar({STRING}, _ufunc("add"), "{0} + {1}"),
}


def check_type(function: str, dtype: DType) -> None:
    if dtype not in SCALARS[function].types:
        kind = "a string" if dtype == STRING else dtype
        raise InvalidArgument(f"{kind} has no arithmetic such as {function!r}")


@dataclass(frozen=True)
class Reduction:
    method: str  # of an array
    identity: Callable[[DType], float]


# Keyed by the scalar function that combines two values.
REDUCTIONS: dict[str, Reduction] = {
    "add": Reduction("sum", lambda dtype: 0),
    "mul": Reduction("prod", lambda dtype: 1),
    "max": Reduction("max", lambda dtype: limits(dtype)[0]),
    "min": Reduction("min", lambda dtype: limits(dtype)[1]),
}
