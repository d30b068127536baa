"""Describes what a GPU can do, which is all that the compiler and the kernels may know of it."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Literal

from cuonnx.errors import InvalidArgument
from cuonnx.ir.dtypes import FLOAT16, FLOAT32, HALVES, DType


@dataclass(frozen=True)
class Target:
    """The features and limits of a GPU. CUDA sees each `has_` field as a macro, such as HAS_TMA."""

    sm: int  # the architecture that NVRTC compiles for: 90 for sm_90
    max_shared_bytes: int  # of one block
    mma: Literal["none", "turing", "ampere", "wgmma", "tcgen05"] = "none"  # the newest that it has
    has_ampere_mma: bool = False  # Without its shapes, each `mma` takes several of Turing's.
    has_bf16: bool = False
    has_cp_async: bool = False
    has_fp8: bool = False  # on the tensor cores
    has_nan_max: bool = False  # `max.NaN` and `min.NaN`
    has_clusters: bool = False
    has_pdl: bool = False  # programmatic dependent launch
    has_tf32_rn: bool = False  # `cvt.rn.tf32`
    has_tma: bool = False
    has_vector_atomics: bool = False
    sm_count: int = 1
    tf32: bool = False  # True if float32 may use the tensor cores

    @staticmethod
    def of(sm: int, sm_count: int = 1, *, tf32: bool = False) -> Target:
        """Returns the Target of an architecture. An unlisted one is like the listed one before."""
        known = next((x for x in reversed(_KNOWN) if x.sm <= sm), _KNOWN[0])
        return replace(known, sm=sm, sm_count=sm_count, tf32=tf32 and known.has_ampere_mma)

    def is_low_precision(self, dtype: DType) -> bool:
        """True if a GEMM in this type keeps no more than 11 bits of its operands."""
        return dtype in HALVES or (dtype == FLOAT32 and self.tf32)

    def allows_tensor_cores(self, dtype: DType) -> bool:
        """True if our own kernels can multiply this float type, or bytes, on the tensor cores."""
        if dtype.itemsize == 1:
            return self.mma != "none"
        if self.mma == "turing":
            return dtype == FLOAT16
        return self.has_ampere_mma and self.is_low_precision(dtype)

    def allows_mma_in_half(self, dtype: DType) -> bool:
        return dtype in HALVES and self.allows_tensor_cores(dtype)

    def has_wgmma_for(self, dtype: DType) -> bool:
        """True if wgmma can multiply this type with either operand transposed."""
        return self.mma == "wgmma" and dtype in HALVES

    def as_requested(self) -> Target:
        """Returns this Target with the features and limits of the GPU in `$CUONNX_TARGET`."""
        if not (name := os.environ.get("CUONNX_TARGET")):
            return self
        usable = {f"sm_{x.sm}": x.sm for x in _KNOWN if self._can_stand_in_for(x)}
        if name not in usable:
            raise InvalidArgument(
                f"CUONNX_TARGET is {name!r}, but this GPU can only stand in for {', '.join(usable)}"
            )
        return replace(Target.of(usable[name], self.sm_count, tf32=self.tf32), sm=self.sm)

    def _can_stand_in_for(self, other: Target) -> bool:
        has_its_mma = other.mma in (self.mma, "none", "turing", "ampere")
        has_its_memory = other.max_shared_bytes <= self.max_shared_bytes
        return other.sm <= self.sm and has_its_memory and has_its_mma


_AMPERE = Target(
    80, 163 << 10, "ampere", has_ampere_mma=True, has_bf16=True, has_cp_async=True, has_nan_max=True
)
_ADA = replace(_AMPERE, sm=89, max_shared_bytes=99 << 10, has_fp8=True)
_LATER = replace(
    _ADA, has_clusters=True, has_pdl=True, has_tf32_rn=True, has_tma=True, has_vector_atomics=True
)
_KNOWN = (
    Target(70, 96 << 10),
    Target(75, 64 << 10, "turing"),
    _AMPERE,
    replace(_AMPERE, sm=86, max_shared_bytes=99 << 10),
    _ADA,
    replace(_LATER, sm=90, max_shared_bytes=227 << 10, mma="wgmma"),
    replace(_LATER, sm=100, max_shared_bytes=227 << 10, mma="tcgen05"),
    replace(_LATER, sm=120, max_shared_bytes=99 << 10),
)
