"""Decides which tensors are stored. The rest are computed inside the kernels that read them."""

from __future__ import annotations

import itertools
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from cuonnx.compiler.lowered_ops import Inlined, WeightOnlyGemm, is_weight_gemm
from cuonnx.compiler.placement import place_of
from cuonnx.compiler.schedule.fusion import Fusion, needs_no_load
from cuonnx.ir import primitives as p
from cuonnx.ir.dtypes import HALVES, DType
from cuonnx.ir.extern.conv_pool import Sliding
from cuonnx.ir.rounding import rounded_for_all
from cuonnx.ir.symbolic import expr
from cuonnx.ir.symbolic.expr import variable
from cuonnx.ir.symbolic.indexing import Index, broadcast_index, coordinates, source_index
from cuonnx.ir.tensor import Tensor, put

_MAX_TENSORS = 96  # in one kernel; it bounds the source, the parameters and the recursion
_CHEAP = 4  # loads and operations that are worth repeating to save a store

_Reads: TypeAlias = Sequence[tuple[Fusion, Index]]  # of one tensor, the earliest first


def fuse(
    order: Sequence[Tensor], outputs: Sequence[Tensor], storage: Mapping[Tensor, DType]
) -> tuple[list[Fusion], dict[Tensor, Fusion]]:
    """Groups `order` into Fusions, except inputs, constants and ExternOps that anchor none.

    It also gives the prologue of each ExternOp that has one.
    """
    grouping = _Grouping(order, outputs, storage)
    for position, x in reversed(list(enumerate(order))):
        grouping.visit(x, position)
    for fusion, x in grouping.followed.items():
        if not (fusion.anchor or fusion.reductions):
            fusion.anchor, fusion.members[x] = x, None
    everything = [*grouping.fusions, *grouping.prologues.values()]
    reloaded = [x for fusion in everything for x in fusion.loads if storage[x] in HALVES]
    rounded = rounded_for_all(order, reloaded)
    for fusion in everything:
        fusion.rounded = rounded
        fusion.prologue = grouping.prologues.get(fusion.anchor) if fusion.anchor else None
    return grouping.fusions[::-1], grouping.prologues


class _Grouping:
    """Visits consumers before producers, so it knows every read of a tensor when it places that."""

    def __init__(
        self, order: Sequence[Tensor], outputs: Sequence[Tensor], storage: Mapping[Tensor, DType]
    ) -> None:
        self.fusions: list[Fusion] = []
        self.prologues: dict[Tensor, Fusion] = {}  # by their ExternOps
        self.followed: dict[
            Fusion, Tensor
        ] = {}  # the GEMM that anchors each, unless a Sliding does
        self._storage, self._end = storage, len(order)
        self._cost, self._weights = _costs(order), _weights(order)
        self._narrowing = _narrowing(order, storage)
        self._claimed: set[Fusion] = set()  # as the epilogue that has one of those
        # For each tensor, the first position in `order` that reads it from memory.
        self._needed_by = {x.base: len(order) for x in outputs}
        self._readers: dict[Tensor, dict[tuple[Fusion, Index], None]] = defaultdict(dict)
        self._unknown = (f"u{n}" for n in itertools.count())
        self._along: dict[tuple[Tensor, tuple[int, ...]], Fusion] = {}  # whose root is a reduction

    def visit(self, x: Tensor, position: int) -> None:
        reads = sorted(self._readers.pop(x, ()), key=lambda read: read[0].position)
        if isinstance(x.op, p.ExternOp):
            self._find_epilogue(x, position, reads)
            self._read_operands(x, position)
        elif isinstance(x.op, p.Input | p.Constant):
            return
        elif x in self._needed_by or (reads and not needs_no_load(x)):
            may_join = x not in self._narrowing or self._claim(x, reads)
            if not (may_join and (self._inline(x, reads) or self._store_in_reader(x, reads))):
                self._begin(x, position, reads)

    def _find_epilogue(self, x: Tensor, position: int, reads: _Reads) -> None:
        """Makes the ExternOp `x` an anchor, if one Fusion is its only reader and can follow it."""
        host = reads[0][0] if reads and x not in self._needed_by else None
        is_gemm = isinstance(x.op, WeightOnlyGemm) or is_weight_gemm(x)
        if not (is_gemm or isinstance(x.op, Sliding)):
            return
        for fusion, index in reads:
            follows = fusion.can_follow(x, index) or (is_gemm and fusion.can_follow_half(x, index))
            host = host if fusion is host and follows else None
        if not is_gemm:
            if not host:
                self.fusions.append(host := Fusion(x, position))
            host.anchor, host.members[x] = x, None
        elif host:
            # A library puts `x` in the place of a root of its size.
            has_room = self._storage[host.root] == x.dtype and not place_of(host.root)
            if has_room or isinstance(x.op, WeightOnlyGemm):
                self.followed.setdefault(host, x)

    def _read_operands(self, x: Tensor, position: int) -> None:
        for arg in x.args:
            if isinstance(arg.op, Inlined):
                prologue = self.prologues.setdefault(x, Fusion.prologue_of(x, position))
                self._readers[arg][prologue, coordinates(arg.shape)] = None
            else:
                self._needed_by[arg.base] = position

    def _claim(self, x: Tensor, reads: _Reads) -> bool:
        """True if the one reader of `x` can be the epilogue of the ExternOp that `x` narrows."""
        if (
            len(reads) != 1
            or reads[0][0] in self._claimed
            or not reads[0][0].can_follow(x, reads[0][1])
        ):
            return False
        self._claimed.add(reads[0][0])
        return True

    def _inline(self, x: Tensor, reads: _Reads) -> bool:
        """Computes `x` wherever it is read, if it is cheap or has one reader."""
        if x in self._needed_by or any(expr.is_unwieldy(i) for _, at in reads for i in at):
            return False
        cheap = self._cost[x] <= _CHEAP or (isinstance(x.op, p.Cast) and x.size == 1)
        repeatable = isinstance(x.op, p.View) or (cheap and x not in self._weights)
        fits = all(fusion.size < _MAX_TENSORS for fusion, _ in reads)
        if isinstance(x.op, Inlined) or (repeatable and fits):
            for fusion, index in reads:
                self._include(fusion, x, index)
            return True
        return len(reads) == 1 and self._join(reads[0][0], x, reads[0][1])

    def _store_in_reader(self, x: Tensor, reads: _Reads) -> bool:
        """Has the first kernel that reads `x` store it too, as with a residual stream."""
        if not reads or [fusion for fusion, _ in reads].count(reads[0][0]) != 1:
            return False
        host, index = reads[0]
        early = host.position < self._needed_by.get(x, self._end)
        if is_stored := early and host.can_store(x, index) and self._join(host, x, index):
            host.stores[x] = index
        return is_stored

    def _begin(self, x: Tensor, position: int, reads: _Reads) -> None:
        """Makes `x` the root of a Fusion. But a minimum and a maximum, say, share one pass."""
        fusion = Fusion(x, position)
        if isinstance(x.op, p.Reduce):
            host = self._along.setdefault((x.args[0], x.op.axes), fusion)
            due = min(
                [self._needed_by.get(x, self._end), *(reader.position for reader, _ in reads)]
            )
            if position < host.position < due and self._join(host, x, host.stores[host.root]):
                host.stores[x] = host.stores[host.root]
                return
        self.fusions.append(fusion)
        self._join(fusion, x, fusion.stores[x])

    def _join(self, fusion: Fusion, x: Tensor, index: Index) -> bool:
        if fusion.size >= _MAX_TENSORS or (x in self._weights and not fusion.root.is_constant):
            return False
        if isinstance(x.op, p.Reduce) and not fusion.take_reduction(x, index):
            return False
        self._include(fusion, x, index)
        return True

    def _include(self, fusion: Fusion, x: Tensor, index: Index) -> None:
        fusion.members[x] = None
        fusion.size += len(x.args)
        for arg, at in _operand_reads(x, fusion.reductions.get(x, index), self._unknown):
            self._readers[arg][fusion, at] = None


def _operand_reads(x: Tensor, index: Index, unknown: Iterator[str]) -> list[tuple[Tensor, Index]]:
    """Returns each operand of `x`, with the index at which the element at `index` reads it.

    A coordinate that depends on data becomes a new variable, with a name from `unknown`.
    """
    match x.op:
        case p.View():
            return [(x.args[0], source_index(x, index))]
        case p.Concat(axis):
            return [(a, put(index, axis, variable(next(unknown), a.shape[axis]))) for a in x.args]
        case p.Pad(starts):
            source, fill = x.args
            axes = zip(index, starts, x.shape, source.shape, strict=True)
            at = (i if (a, n) == (0, m) else variable(next(unknown), m) for i, a, n, m in axes)
            return [(source, tuple(at)), (fill, broadcast_index(index, fill))]
        case p.Gather(axis):
            source, *indices = x.args
            picked = (variable(next(unknown), n) for n in source.shape[axis : axis + len(indices)])
            reads = [(arg, broadcast_index(index[axis:], arg)) for arg in indices]
            return [(source, (*index[:axis], *picked, *index[axis + indices[0].rank :])), *reads]
    return [(arg, broadcast_index(index, arg)) for arg in x.args]


def _costs(order: Sequence[Tensor]) -> dict[Tensor, int]:
    """Counts the loads and operations per element of each tensor, if no intermediate is stored."""
    cost: dict[Tensor, int] = {}
    for x in order:
        if isinstance(x.op, p.ExternOp | p.Input | p.Constant):
            cost[x] = not needs_no_load(x)
        else:
            own = _CHEAP + 1 if isinstance(x.op, p.Reduce) else not isinstance(x.op, p.View)
            cost[x] = min(own + sum(cost[arg] for arg in x.args), _CHEAP + 1)
    return cost


def _weights(order: Sequence[Tensor]) -> set[Tensor]:
    """Returns the constants worth precomputing: those no larger than the data they come from."""
    mass: dict[Tensor, int] = {}
    for x in order:
        if x.is_constant:
            own = int(x.size) if isinstance(x.op, p.Constant) else 0
            mass[x] = min(own + sum(mass[arg] for arg in set(x.args)), sys.maxsize)
    return {x for x in mass if int(x.size) <= mass[x] and not isinstance(x.op, p.View)}


def _narrowing(order: Sequence[Tensor], storage: Mapping[Tensor, DType]) -> set[Tensor]:
    """Finds where the accumulators of a GEMM of bytes first become a narrower type.

    Such a tensor is cheaper to store than they are, so an epilogue should reach at least that far.
    """
    wide, found = set[Tensor](), set[Tensor]()
    for x in order:
        if isinstance(x.op, Sliding) and x.args[0].dtype.itemsize < x.dtype.itemsize:
            wide.add(x)
        is_elementwise = isinstance(x.op, p.Pointwise | p.Cast | p.Bitcast | p.Reshape)
        if is_elementwise and any(arg in wide and arg.size == x.size for arg in x.args):
            is_narrow = storage[x].itemsize < 4 and x.dtype.kind != "b"
            (found if is_narrow else wide).add(x)
    return found
