"""Configures the two kernels that find the factors and shifts of a group norm."""

from __future__ import annotations

import math
from functools import partial

from cuonnx.codegen.builder import literal
from cuonnx.codegen.dedup import KernelCache
from cuonnx.codegen.grid_stride import Grid, calling
from cuonnx.codegen.kernel import Kernel
from cuonnx.compiler.lowered_ops import NormFactors
from cuonnx.compiler.passes.operands import laid_out
from cuonnx.ir.tensor import Tensor
from cuonnx.kernels.registry import generates


@generates(NormFactors)
def generate(x: Tensor, cache: KernelCache) -> list[Kernel]:
    op = x.op
    assert isinstance(op, NormFactors)
    call = partial(calling, "misc/norm_factors.cu", x, cache.storage)
    image, scale, shift = x.args
    (batch, pixels, channels), view = image.shape, laid_out(image)
    lanes, sizes = math.gcd(16 // image.dtype.itemsize, int(channels)), (batch, pixels, op.PARTS)
    parts, groups = Grid(batch + op.PARTS, 1, 512), Grid(batch * op.groups, 1, 512)
    moments = f"norms::channel_moments<{channels}, {lanes}, {parts.threads}>"
    factors = f"norms::norm_factors<{channels}, {op.groups}, {groups.threads}>"
    return [
        call(moments, parts, *sizes, image, view.offset, *view.strides[:2]),
        call(factors, groups, *sizes, scale, shift, literal(op.epsilon, x.dtype)),
    ]
