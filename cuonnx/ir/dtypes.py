"""Element types, and the rule that half-precision values are computed in float32."""

from __future__ import annotations

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = Any  # a NumPy or CuPy array

BOOL: DType = np.dtype(np.bool_)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
STRING: DType = np.dtype(object)

HALVES = frozenset({FLOAT16, BFLOAT16})
FLOATS = HALVES | {FLOAT32, FLOAT64}
INTEGERS = frozenset(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
ON_GPU = FLOATS | INTEGERS | {BOOL}


def computed(dtype: DType) -> DType:
    """The type in which values of `dtype` are held while they are worked on."""
    return FLOAT32 if dtype in HALVES else dtype


def rounded(array: Array, dtype: DType) -> Array:
    """A computed value with the precision that `dtype` would leave it."""
    return array.astype(dtype).astype(FLOAT32) if dtype in HALVES else array


def limits(dtype: DType) -> tuple[float, float]:
    """The least and the greatest value of a type."""
    if dtype in INTEGERS:
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype == BOOL else (-np.inf, np.inf)
