"""Names the operands of a GEMM or a convolution to the MMA instructions."""

from __future__ import annotations

from collections.abc import Mapping

from cuonnx.codegen.builder import C_TYPES
from cuonnx.compiler.schedule.fusion import Fusion
from cuonnx.ir.dtypes import INTEGERS, DType
from cuonnx.ir.tensor import Tensor


def takes_bytes(x: Tensor) -> bool:
    """True if `x` accumulates the products of 8-bit integers or floats in a wider type."""
    return x.args[0].dtype.itemsize == 1 < x.dtype.itemsize


def operands(x: Tensor) -> str:
    """Gives the type that selects among the overloads of `mma` and `wgmma`."""
    a, b = (C_TYPES[y.dtype] for y in x.args[:2])
    if not takes_bytes(x):
        return a
    return f"Bytes<{a}, {b}>" if x.dtype in INTEGERS else "Float8"


def wgmma_headers(x: Tensor) -> list[str]:
    return ["wgmma_bytes.cuh"] * takes_bytes(x)


def epilogue_lanes(fusion: Fusion, storage: Mapping[Tensor, DType]) -> int:
    """Chooses how many adjacent results a thread takes, so that its stores are wide."""
    x = fusion.anchor or fusion.root
    itemsize = min(storage[fusion.root].itemsize, 4) if takes_bytes(x) else x.dtype.itemsize
    return min(8, 16 // itemsize)
