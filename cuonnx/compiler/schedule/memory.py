"""Shares the arena among tensors whose lifetimes do not overlap."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING

from cuonnx.ir import primitives as p
from cuonnx.ir.dtypes import FLOAT32, HALVES, DType
from cuonnx.ir.extern.conv_pool import Pool
from cuonnx.ir.symbolic.expr import hint
from cuonnx.ir.tensor import Tensor

if TYPE_CHECKING:
    from cuonnx.compiler.schedule.steps import PlanStep

_MAX_OPTIONS = 256  # free slots that a tensor chooses among


def storage_types(order: Sequence[Tensor], outputs: Sequence[Tensor]) -> dict[Tensor, DType]:
    """Returns the type in which each tensor would be stored.

    A half-precision square or sum that only generated kernels read stays float32, so that it cannot
    overflow. So does a computed vector that is broadcast, such as BatchNorm's per-channel factor.
    """
    as_declared = {x.base for x in outputs}
    as_declared.update(arg.base for x in order if isinstance(x.op, p.ExternOp) for arg in x.args)
    pointwise = (x for x in order if isinstance(x.op, p.Pointwise))
    broadcast = {arg.base for x in pointwise for arg in x.args if arg.size != x.size}
    large: set[Tensor] = set()
    for x in order:
        if x.dtype not in HALVES or x in as_declared:
            continue
        if isinstance(x.op, Pool) and x.op.function == "add":
            large.add(x)
        elif not isinstance(x.op, p.ExternOp):
            is_square = x.op == p.Pointwise("mul") and len(set(x.args)) == 1
            grows = is_square or x.op in (p.Pointwise("pow"), p.Pointwise("exp"))
            inherits = any(arg in large and arg.size == x.size for arg in x.args)
            is_broadcast_vector = x in broadcast and x.size in x.shape
            is_factor = is_broadcast_vector and isinstance(x.op, p.Pointwise | p.Cast)
            if isinstance(x.op, p.Reduce) or grows or inherits or is_factor:
                large.add(x)
    return {x: FLOAT32 if x in large else x.dtype for x in order}


def assign_slots(
    steps: Sequence[PlanStep],
    kept: Sequence[Tensor],
    storage: Mapping[Tensor, DType],
    outside: Container[Tensor],
    owners: Mapping[Tensor, Tensor],
) -> list[list[Tensor]]:
    """Groups the tensors into slots of the arena, each as large as its largest tensor.

    The groups hold for all shapes, so a new bucket only has to add up the slots' sizes. The `kept`
    tensors (inputs and outputs) live to the end, which makes running a Plan twice harmless.
    Those that are `outside` the arena get no slot, and the others share that of their `owners`.
    """

    def buffers(*tensors: Tensor) -> list[Tensor]:
        return [*dict.fromkeys(owners.get(x, x) for x in tensors)]

    used = [buffers(*step.writes, *step.reads) for step in steps]
    last_use = {x: n for n, each in enumerate(used) for x in each}
    last_use.update(dict.fromkeys(buffers(*kept), len(steps)))
    slots = [[x] for x in kept if isinstance(x.op, p.Input) and x not in outside]
    room: dict[int, int] = {}
    free: set[int] = set()
    place: dict[Tensor, int] = {}
    for n, step in enumerate(steps):
        done = [x for x in used[n] if last_use[x] == n]
        for x in (x for x in buffers(*step.writes) if x not in outside and x not in place):
            size = hint(x.size) * storage[x].itemsize
            options: Iterable[int] = islice(free, _MAX_OPTIONS)
            # Working in place halves what the cache must hold.
            for old in step.inplace_candidates if x is step.writes[0] else ():
                if old in place and old in done and storage[old].itemsize == storage[x].itemsize:
                    options, done = [place[old]], [y for y in done if y is not old]
                    break
            slot = min(
                options, key=lambda s: (room[s] < size, abs(room[s] - size)), default=len(slots)
            )
            if slot == len(slots):
                slots.append([])
            free.discard(slot)
            slots[slot].append(x)
            place[x], room[slot] = slot, max(size, room.get(slot, 0))
        free.update(place[x] for x in done if x in place)
    for x, owner in owners.items():
        slots[place[owner]] += [x] * (x is not owner)
    return slots
