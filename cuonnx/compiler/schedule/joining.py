"""Joins steps of a Plan that one kernel can do, to save launches in a decoder's layers."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import TypeAlias

from cuonnx.compiler.lowered_ops import WeightOnlyGemm, streams_weights
from cuonnx.compiler.placement import place_of
from cuonnx.compiler.schedule.fusion import Fusion
from cuonnx.compiler.schedule.steps import ExternStep, NormedGemm, PlanStep, extern_of
from cuonnx.ir import primitives as p
from cuonnx.ir.dtypes import FLOATS
from cuonnx.ir.extern.state import WriteRows
from cuonnx.ir.symbolic.expr import nonnegative
from cuonnx.ir.tensor import Tensor

_LONGEST_NORM = 8192  # elements, which each block of the GEMM keeps in shared memory

_Step: TypeAlias = Fusion | ExternStep


def joined_writes(launches: Iterable[_Step]) -> list[_Step]:
    """Joins steps that write the same rows of different States, as those of keys and values do.

    A write can wait for a later one until something reads its result.
    """
    joined: list[_Step] = []
    unread: dict[Hashable, _Step] = {}  # by the rows that each writes
    for step in launches:
        reads = set(step.reads) if unread else set()
        unread = {rows: x for rows, x in unread.items() if reads.isdisjoint(x.writes)}
        if isinstance((x := step.root).op, WriteRows):
            rows = x.dtype, x.args[1].shape, x.args[2].base
            if earlier := unread.get(rows):
                joined.remove(earlier)
            unread[rows] = ExternStep(x, step.position, earlier.writes if earlier else ())
            joined.append(unread[rows])
        else:
            joined.append(step)
    return joined


def joined_norms(launches: Iterable[_Step]) -> list[PlanStep]:
    """Joins each norm to the weight-only GEMM that follows it, if that may have just one row."""
    joined: list[PlanStep] = []
    for step in launches:
        if joined and isinstance(norm := joined[-1], Fusion) and _is_norm_of(norm, step):
            joined[-1] = NormedGemm(norm, step)
        else:
            joined.append(step)
    return joined


def _is_norm_of(norm: Fusion, step: _Step) -> bool:
    """True if `norm` works along the rows of a GEMM's operand, and each block could repeat it."""
    if not ((x := extern_of(step)) and _may_stream_one_row(x)):
        return False
    a, length = x.args[0], x.args[0].shape[1]
    if not (norm.columns and norm.columns == norm.axes[-1:] and norm.lies_densely):
        return False
    if norm.axes[-1].extent != length or a.size != norm.root.size:
        return False
    is_whole = a.base is norm.root and all(isinstance(y.op, p.Reshape) for y in a.views())
    # The blocks do not wait for each other, so the epilogue cannot read what one of them stores.
    loads = step.loads if isinstance(step, Fusion) else []
    is_independent = {*norm.writes}.isdisjoint(loads) and not place_of(norm.root)
    cannot_fail = all(y.dtype in FLOATS for y in norm.members)
    return is_whole and is_independent and cannot_fail and int(length) <= _LONGEST_NORM


def _may_stream_one_row(x: Tensor) -> bool:
    has_kernel = x.op.rows[0] <= 1 if isinstance(x.op, WeightOnlyGemm) else streams_weights(x)
    return has_kernel and not nonnegative(x.shape[0] - 2)
