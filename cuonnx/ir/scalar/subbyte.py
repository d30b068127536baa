"""Casts to and from the narrow types (float8, int4 and the like), as fusable bit arithmetic."""

from __future__ import annotations

import functools
from typing import Any

import ml_dtypes
import numpy as np

from cuonnx.ir.dtypes import (
    FLOAT8,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT32,
    INT64,
    NARROW,
    UINT8,
    Array,
    DType,
)
from cuonnx.ir.functions import clamp, gather, isnan, maximum, minimum, where
from cuonnx.ir.primitives import Pointwise
from cuonnx.ir.tensor import Tensor, apply, constant, make

INT8: DType = np.dtype(np.int8)
POWERS_OF_TWO: DType = np.dtype(ml_dtypes.float8_e8m0fnu)
NARROW_INTEGERS = frozenset(dtype for dtype in NARROW if "int" in dtype.name)
# The standard leaves open what a float out of range becomes. Casts agree with the user's `astype`,
# which wraps in older versions of ml_dtypes and gives 0 in newer ones.
with np.errstate(all="ignore"):
    _WRAPS = bool(np.float32(17).astype(ml_dtypes.uint4))


def facts(dtype: DType) -> Any:
    """Returns the `iinfo` of an integer type, or the `finfo` of a narrow float type."""
    describe: Any = ml_dtypes.finfo if dtype in NARROW - NARROW_INTEGERS else ml_dtypes.iinfo
    return describe(dtype)


def width(dtype: DType) -> int:
    """Returns the number of bits in an integer type or a narrow float type."""
    return int(facts(dtype).bits)


def widened(x: Tensor) -> Tensor:
    """Returns the values of `x` in a type that has arithmetic."""
    if x.dtype not in NARROW:
        return x
    bits, count = x.bitcast(UINT8), 1 << width(x.dtype)
    if x.dtype == FLOAT8:
        return make(Pointwise("from_float8"), [bits], x.shape, FLOAT32)
    if count < 256:
        bits &= count - 1
    if x.dtype not in NARROW_INTEGERS:
        return gather(constant(_values(x.dtype)), [bits])
    sign = -int(facts(x.dtype).min)
    return (bits.cast(INT8) ^ sign) - sign if sign else bits


def narrowed(x: Tensor, dtype: DType, *, saturate: bool = True, rounding: str = "up") -> Tensor:
    """Casts `x` to a narrow type. `rounding` applies only to float8_e8m0fnu."""
    if dtype in NARROW_INTEGERS:
        if x.dtype in FLOATS and not _WRAPS:
            x = where((x > facts(dtype).min - 1) & (x < facts(dtype).max + 1), x, 0)
        bits = x.cast(INT32) & (1 << width(dtype)) - 1
    elif dtype == FLOAT8 and saturate and x.dtype != FLOAT64:
        bits = make(Pointwise("to_float8"), [x.cast(FLOAT32)], x.shape, UINT8)
    elif dtype == POWERS_OF_TWO:
        bits = _exponent(x.cast(FLOAT64), saturate, rounding)
    else:
        bits = _float_bits(x.cast(FLOAT32) if x.dtype != FLOAT64 else x, dtype, saturate)
    return bits.cast(UINT8).bitcast(dtype)


@functools.cache  # Large constants are deduplicated only if they share their memory.
def _values(dtype: DType) -> Array:
    """Returns a lookup table of the float32 value of each bit pattern of `dtype`."""
    with np.errstate(invalid="ignore"):
        return np.arange(1 << width(dtype), dtype=UINT8).view(dtype).astype(FLOAT32)


def _float_bits(x: Tensor, dtype: DType, saturate: bool) -> Tensor:
    """Returns the bits of the narrow float that is nearest to `x`, with ties to even."""
    own, wide = facts(dtype), np.finfo(x.dtype)
    word, bias = INT32 if x.dtype == FLOAT32 else INT64, wide.maxexp - 1

    def code(value: float) -> int:
        with np.errstate(all="ignore"):
            return int(np.array(value, FLOAT32).astype(dtype).view(UINT8))

    size = minimum(where(isnan(x), 0, abs(x)), 2 * float(own.max))
    exponent = maximum((size.bitcast(word) >> wide.nmant) - bias, own.minexp)
    per_step = ((own.nmant + bias - exponent) << wide.nmant).bitcast(x.dtype)
    # The steps include the leading 1, so rounding up carries into the exponent.
    bits = ((exponent - own.minexp) << own.nmant) + apply("rint", size * per_step).cast(word)
    largest = code(float(own.max))
    bits = where(bits > largest, largest if saturate else code(np.inf), bits)
    bits = where(isnan(x), code(np.nan), bits)
    negative = x.bitcast(word) < 0
    if code(-0.0) == 0:  # Those bits mean NaN.
        negative &= bits > 0
    return where(negative, bits | 1 << own.bits - 1, bits)


def _exponent(x: Tensor, saturate: bool, rounding: str) -> Tensor:
    """Returns the bits of float64 `x` as a float8_e8m0fnu, which is only a biased exponent."""
    size = abs(x)
    carry = {"down": 0, "nearest": 1 << 51, "up": (1 << 52) - 1}[rounding]
    bits = ((size.bitcast(INT64) + carry) >> 52) - (1023 - 127)
    valid = ~isnan(x) if saturate else (size >= 2.0**-127) & (size <= 2.0**127)
    return where(valid, clamp(bits, 0, 254), 255)
