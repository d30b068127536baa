"""The table of scalar functions that a Pointwise or a Reduce can apply, for all three tiers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

from cuonnx.errors import InvalidArgument
from cuonnx.ir.dtypes import (
    BOOL,
    COMPLEX,
    FLOAT32,
    FLOATS,
    HALVES,
    INTEGERS,
    NARROW,
    NUMBERS,
    ON_GPU,
    STRING,
    UINT8,
    Array,
    DType,
    limits,
)
from cuonnx.ir.scalar import numpy_impl
from cuonnx.ir.symbolic.expr import Dim


@dataclass(frozen=True)
class Scalar:
    """One scalar function, as it is computed on arrays, in CUDA and on symbolic sizes."""

    types: Container[DType]  # the types that its operands may have
    array: Callable[..., Array]  # takes the array module, then the operands
    cuda: str  # a C expression; its helpers are in kernels/include/math.cuh
    size: Callable[..., Any] | None = None  # the same on symbolic sizes; may return None
    predicate: bool = False  # the result is boolean
    cuda_for_halves: str | None = None  # a cheaper one, with an error well under a float16 ULP
    cuda_for_integers: str | None = None  # one that wraps, since C++ leaves overflow undefined
    jumps: bool = False  # The last bit of an operand can change the result by any amount.
    selects: bool = False  # The result is one of its operands, perhaps with the other sign.
    assert_message: str = ""  # of its device assert, whose number `cuda` then also gets

    def expression(self, dtype: DType) -> str:
        """Returns the CUDA expression for a result of type `dtype`."""
        if dtype in HALVES:
            return self.cuda_for_halves or self.cuda
        return (dtype in INTEGERS and self.cuda_for_integers) or self.cuda


def _ufunc(name: str) -> Callable[..., Array]:
    return lambda xp, *operands: getattr(xp, name)(*operands)


def _arithmetic(name: str, sign: str, size: Callable[..., Dim]) -> Scalar:
    wrapping = f"wrapping({{0}}) {sign} wrapping({{1}})"
    return Scalar(NUMBERS, _ufunc(name), f"{{0}} {sign} {{1}}", size, cuda_for_integers=wrapping)


def _comparison(name: str, sign: str, size: Callable[..., bool], *more_types: DType) -> Scalar:
    types = ON_GPU.union(more_types)
    return Scalar(types, _ufunc(name), f"{{0}} {sign} {{1}}", size, predicate=True, jumps=True)


def _divide_sizes(a: Dim, b: Dim) -> Dim:
    quotient = (a if a >= 0 else -a) // (b if b >= 0 else -b)
    return quotient if (a >= 0) == (b >= 0) else -quotient


_ANY = ON_GPU | NARROW | COMPLEX | {STRING}
_BITS = INTEGERS | {BOOL}
_ANGLES = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
_OTHERS = ("expm1", "log", "log1p", "sqrt")
_ROUNDINGS = ("floor", "ceil", "rint")
# From the name in C to the name in NumPy.
_LIBM = {name: name for name in _ANGLES + _OTHERS} | {f"a{name}": f"arc{name}" for name in _ANGLES}

SCALARS: dict[str, Scalar] = {
    **{name: Scalar(FLOATS, _ufunc(numpy), name + "({0})") for name, numpy in _LIBM.items()},
    **{name: Scalar(FLOATS, _ufunc(name), name + "({0})", jumps=True) for name in _ROUNDINGS},
    "exp": Scalar(FLOATS, _ufunc("exp"), "exp({0})", cuda_for_halves="exp_for_halves({0})"),
    "erf": Scalar(FLOATS, numpy_impl.erf, "erf({0})", cuda_for_halves="erf_for_halves({0})"),
    "sigmoid": Scalar(
        FLOATS,
        lambda xp, x: 1 / (1 + xp.exp(-x)),
        "sigmoid({0})",
        cuda_for_halves="sigmoid_for_halves({0})",
    ),
    "copy": Scalar(_ANY, lambda xp, x: x, "{0}", selects=True),
    "neg": Scalar(
        NUMBERS,
        _ufunc("negative"),
        "-{0}",
        operator.neg,
        cuda_for_integers="-wrapping({0})",
        selects=True,
    ),
    "abs": Scalar(NUMBERS, _ufunc("abs"), "magnitude({0})", abs, selects=True),
    "add": _arithmetic("add", "+", operator.add),
    "sub": _arithmetic("subtract", "-", operator.sub),
    "mul": _arithmetic("multiply", "*", operator.mul),
    "div": Scalar(NUMBERS, numpy_impl.divide, "divide({0}, {1})", _divide_sizes),
    "mod": Scalar(NUMBERS, _ufunc("mod"), "floored_remainder({0}, {1})", operator.mod, jumps=True),
    "fmod": Scalar(NUMBERS, numpy_impl.fmod, "truncated_remainder({0}, {1})", jumps=True),
    "divisor": Scalar(
        INTEGERS,
        numpy_impl.checked_divisor,
        "checked_divisor({0}, assert_flag, {1})",
        lambda size: size or None,
        assert_message=numpy_impl.DIVISION_BY_ZERO,
    ),
    "pow": Scalar(NUMBERS, numpy_impl.power, "power({0}, {1})"),
    "max": Scalar(ON_GPU, _ufunc("maximum"), "greater_of({0}, {1})", max, selects=True),
    "min": Scalar(ON_GPU, _ufunc("minimum"), "lesser_of({0}, {1})", min, selects=True),
    "where": Scalar(
        _ANY, _ufunc("where"), "{0} ? {1} : {2}", lambda c, a, b: a if c else b, selects=True
    ),
    "equal": _comparison("equal", "==", operator.eq, STRING),
    "less": _comparison("less", "<", operator.lt),
    "less_equal": _comparison("less_equal", "<=", operator.le),
    "isnan": Scalar(NUMBERS, _ufunc("isnan"), "{0} != {0}", predicate=True),
    # For activations whose two pieces meet at 0, and which therefore need no rounding.
    "is_negative": Scalar(NUMBERS, lambda xp, x: x < 0, "{0} < 0", predicate=True),
    "not": Scalar({BOOL}, _ufunc("logical_not"), "!{0}"),
    "and": Scalar(_BITS, _ufunc("bitwise_and"), "{0} & {1}"),
    "or": Scalar(_BITS, _ufunc("bitwise_or"), "{0} | {1}"),
    "xor": Scalar(_BITS, _ufunc("bitwise_xor"), "{0} ^ {1}"),
    "shift_left": Scalar(INTEGERS, numpy_impl.shift_left, "shift_left({0}, {1})"),
    "shift_right": Scalar(INTEGERS, numpy_impl.shift_right, "shift_right({0}, {1})"),
    # These two change the type, so only `subbyte` applies them.
    "to_float8": Scalar({FLOAT32}, numpy_impl.to_float8, "to_float8({0})", jumps=True),
    "from_float8": Scalar({UINT8}, numpy_impl.from_float8, "from_float8({0})"),
    "join": Scalar({STRING}, _ufunc("add"), "{0} + {1}"),
}


def check_type(function: str, dtype: DType) -> None:
    if dtype not in SCALARS[function].types:
        kind = "a string" if dtype == STRING else dtype
        raise InvalidArgument(f"{kind} has no arithmetic such as {function!r}")


@dataclass(frozen=True)
class Reduction:
    """The array method that performs a reduction, and the reduction's identity for each type."""

    method: str
    identity: Callable[[DType], float]


# Keyed by the scalar function that combines two values.
REDUCTIONS: dict[str, Reduction] = {
    "add": Reduction("sum", lambda dtype: 0),
    "mul": Reduction("prod", lambda dtype: 1),
    "max": Reduction("max", lambda dtype: limits(dtype)[0]),
    "min": Reduction("min", lambda dtype: limits(dtype)[1]),
}
