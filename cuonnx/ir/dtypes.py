"""Element types, and the rule that half-precision values are computed in float32."""

from __future__ import annotations

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = Any  # a NumPy or CuPy array

BOOL: DType = np.dtype(np.bool_)
UINT8: DType = np.dtype(np.uint8)
UINT64: DType = np.dtype(np.uint64)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT8: DType = np.dtype(ml_dtypes.float8_e4m3fn)  # the one that tensor cores take
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
STRING: DType = np.dtype(object)

HALVES = frozenset({FLOAT16, BFLOAT16})
FLOATS = HALVES | {FLOAT32, FLOAT64}
INTEGERS = frozenset(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
COMPLEX = frozenset(map(np.dtype, (np.complex64, np.complex128)))
NUMBERS = FLOATS | INTEGERS
ON_GPU = NUMBERS | {BOOL}
# No backend has arithmetic for these types. Each value is stored as its bits, in one byte.
NARROW = frozenset(
    np.dtype(getattr(ml_dtypes, name))
    for name in (
        *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
        *("float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn", "int4", "uint4", "int2", "uint2"),
    )
)


def held(dtype: DType) -> DType:
    """Returns the type in which backends store `dtype`: uint8 for a narrow type, else `dtype`."""
    return UINT8 if dtype in NARROW else dtype


def computed(dtype: DType) -> DType:
    """Returns the type in which values of `dtype` are computed: float32 for half precision."""
    return FLOAT32 if dtype in HALVES else held(dtype)


def rounded(array: Array, dtype: DType) -> Array:
    """Rounds a float32 array to the precision of a half `dtype`. Other types are unchanged."""
    return array.astype(dtype).astype(FLOAT32) if dtype in HALVES else array


def normal_range(dtype: DType) -> tuple[float, float]:
    """Returns the smallest and the largest normal magnitude of a float type."""
    facts = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    return float(facts.smallest_normal), float(facts.max)


def limits(dtype: DType) -> tuple[float, float]:
    """Returns the minimum and the maximum of a type, which are infinite for floats."""
    if dtype in INTEGERS:
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype == BOOL else (-np.inf, np.inf)
