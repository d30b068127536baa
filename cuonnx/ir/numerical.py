"""The Calls that a numerical library answers: cuFFT and cuSOLVER on a GPU."""

from __future__ import annotations

from dataclasses import dataclass
from types import ModuleType

import numpy as np

from cuonnx.ir.dtypes import FLOAT64, Array
from cuonnx.ir.primitives import Call, Extents


@dataclass(frozen=True)
class Fourier(Call):
    """Along the last axis but one. The last holds a real part, and perhaps an imaginary one."""

    inverse: bool
    onesided: bool

    def evaluate(self, xp: ModuleType, shape: Extents, /, *args: Array) -> Array:
        # NumPy goes forward in float64 unasked. So faint frequencies are the same in every tier.
        x = xp.ascontiguousarray(args[0], None if self.inverse else FLOAT64)
        signal = (x.view(np.result_type(x.dtype, np.complex64)) if x.shape[-1] == 2 else x)[..., 0]
        if self.inverse and self.onesided:
            return xp.fft.irfft(signal, shape[-2])[..., None]
        transform = xp.fft.ifft if self.inverse else xp.fft.rfft if self.onesided else xp.fft.fft
        result = xp.ascontiguousarray(transform(signal))
        return result.view(result.real.dtype).reshape(shape)


@dataclass(frozen=True)
class Determinant(Call):
    def evaluate(self, xp: ModuleType, shape: Extents, /, *args: Array) -> Array:
        return xp.linalg.det(args[0])
