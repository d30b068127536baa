"""Array functions that NumPy lacks, or defines differently from ONNX."""

from __future__ import annotations

import math
from types import ModuleType

import numpy as np

from cuonnx.errors import InvalidArgument
from cuonnx.ir.dtypes import FLOAT8, FLOAT32, UINT8, Array

DIVISION_BY_ZERO = "an integer is divided by zero"

# erf(x) = tanh(x * P(x * x)), fitted on [0, 4] and good to 2e-7. At 5 it has reached 1.
_ERF = (
    1.12837933,
    0.102767849,
    -1.8861784e-4,
    -6.22651682e-4,
    8.87052106e-5,
    -5.83818863e-6,
    1.51240393e-7,
)
_BLOCK = 1 << 15  # elements that stay in the cache for the whole polynomial


def erf(xp: ModuleType, x: Array) -> Array:
    if xp is not np:
        return xp.ElementwiseKernel("T x", "T y", "y = erf(x)", "cuonnx_erf")(x)
    if x.dtype != FLOAT32:
        return np.frompyfunc(math.erf, 1, 1)(x)
    flat = x.ravel()
    result = np.empty_like(flat)
    for start in range(0, flat.size, _BLOCK):
        part = np.clip(flat[start : start + _BLOCK], -5, 5)
        square = part * part
        total = square * _ERF[-1]
        for coefficient in _ERF[-2:0:-1]:
            total += coefficient
            total *= square
        total += _ERF[0]
        total *= part
        np.tanh(total, out=result[start : start + _BLOCK])
    return result.reshape(x.shape)


def checked_divisor(xp: ModuleType, x: Array) -> Array:
    if not x.all():
        raise InvalidArgument(DIVISION_BY_ZERO)
    return x


def divide(xp: ModuleType, a: Array, b: Array) -> Array:
    """Divides as C does: an integer quotient is rounded toward zero."""
    if a.dtype.kind == "f":
        return a / b
    quotient = a // b
    inexact = (quotient * b != a) & ((a < 0) != (b < 0))
    return quotient + inexact.astype(a.dtype)


def fmod(xp: ModuleType, a: Array, b: Array) -> Array:
    """Returns the remainder of a truncating division, which has the sign of `a`."""
    if a.dtype.kind == "f":
        return xp.fmod(a, b)
    return a - divide(xp, a, b) * b


def power(xp: ModuleType, base: Array, exponent: Array) -> Array:
    """Returns `base ** exponent`. An integer to a negative power is truncated, like a quotient."""
    if base.dtype.kind != "i":
        return xp.power(base, exponent)
    result = xp.power(base, abs(exponent))
    return xp.where((exponent < 0) & (abs(base) != 1), 0, result)


def to_float8(xp: ModuleType, x: Array) -> Array:
    """Gives the codes of the nearest finite values of float8_e4m3fn, with ties to even."""
    size = xp.fmin(abs(x), FLOAT32.type(448))
    exponent = xp.frexp(xp.maximum(size, FLOAT32.type(2**-6)))[1]
    # The steps include the leading 1, so rounding up carries into the exponent.
    codes = (exponent + 5) * 8 + xp.rint(xp.ldexp(size, 4 - exponent)) + 128 * xp.signbit(x)
    return xp.where(xp.isnan(x), 127, codes)


def from_float8(xp: ModuleType, codes: Array) -> Array:
    return xp.asarray(np.arange(256, dtype=UINT8).view(FLOAT8).astype(FLOAT32))[codes]


def shift_left(xp: ModuleType, x: Array, count: Array) -> Array:
    return xp.where(_is_shift(count), x << count, x.dtype.type(0))


def shift_right(xp: ModuleType, x: Array, count: Array) -> Array:
    """Shifts arithmetically: the sign fills the vacated bits."""
    return xp.where(_is_shift(count), x >> count, -(x < 0).astype(x.dtype))


def _is_shift(count: Array) -> Array:
    """True where `count` is within the type's width. Any other count shifts all the bits out."""
    return (count >= 0) & (count < 8 * count.dtype.itemsize)
