"""Configures the kernels for a scatter with a reduction: atomic, or else deterministic."""

from __future__ import annotations

from cuonnx.codegen.builder import WAIT, KernelBuilder, combiner, literal
from cuonnx.codegen.dedup import KernelCache
from cuonnx.codegen.grid_stride import Grid, calling
from cuonnx.codegen.kernel import Kernel
from cuonnx.codegen.prologue import generate_prologue
from cuonnx.compiler.passes.determinism import OrderedScatter
from cuonnx.compiler.schedule.fusion import Fusion
from cuonnx.ir.dtypes import FLOAT32
from cuonnx.ir.extern.scan_sort_scatter import Scatter
from cuonnx.ir.symbolic.expr import gcd_of_coefficients
from cuonnx.ir.tensor import Tensor
from cuonnx.kernels.launchable import Launchable
from cuonnx.kernels.registry import generates, implements
from cuonnx.kernels.sequence import KernelSequence

_HEADER = "misc/scatter.cu"
_LANES = 4  # of a vector atomic


@implements(Scatter)
def with_atomics(fusion: Fusion, cache: KernelCache) -> Launchable:
    """The rows and their places may be computed on the way, so a gather of rows stores nothing."""
    x, builder, checks = fusion.root, KernelBuilder(cache.storage, fusion.writes), list[str]()
    assert isinstance(x.op, Scatter)
    (rows, places), identity = x.args, literal(x.op.identity(x.dtype), x.dtype)
    has_vectors = cache.target.has_vector_atomics and (x.op.function, x.dtype) == ("add", FLOAT32)
    lanes = _LANES if has_vectors and gcd_of_coefficients(rows.shape[1]) % _LANES == 0 else 1
    sizes, grid = ", ".join(map(builder.index, rows.shape)), Grid(rows.size // lanes)
    arguments = f"{builder.pointer(x)}, rows, places, {sizes}, atomics::{x.op.function}{{}}"
    body = [
        *generate_prologue("rows", rows, fusion, builder, lanes, checks),
        *generate_prologue("places", places, fusion, builder, 1, checks),
        WAIT,
        f"scattering::scatter<{lanes}>({arguments});",
    ]
    code = builder.function(_HEADER, "scatter", grid.threads, body)
    return KernelSequence(
        calling(_HEADER, x, cache.storage, "scattering::fill", Grid(x.size), x.size, identity),
        Kernel(code, builder.buffers, [grid.work], grid.launch_dims, checks),
    )


@generates(OrderedScatter)
def in_order(x: Tensor, cache: KernelCache) -> list[Kernel]:
    assert isinstance(x.op, Scatter)
    how = literal(x.op.identity(x.dtype), x.dtype), combiner(x.op.function, x.dtype)
    arguments = *x.args, *x.args[0].shape, x.shape[0], *how
    return [calling(_HEADER, x, cache.storage, "scattering::collect", Grid(x.size), *arguments)]
