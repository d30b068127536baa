"""Decides which tensors are stored. The rest are computed inside the kernels that read them."""

from __future__ import annotations

import copy
import itertools
import sys
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence

from cuonnx.compiler.lowered_ops import WeightOnlyGemm, is_weight_gemm
from cuonnx.compiler.placement import place_of
from cuonnx.ir import primitives as p
from cuonnx.ir.dtypes import HALVES, DType
from cuonnx.ir.extern.conv_pool import Sliding
from cuonnx.ir.rounding import rounded_for_all
from cuonnx.ir.symbolic import expr
from cuonnx.ir.symbolic.expr import Dim, Symbol, variable
from cuonnx.ir.symbolic.indexing import Index, broadcast_index, coordinates, flatten, source_index
from cuonnx.ir.tensor import Tensor, put

_MAX_TENSORS = 96  # in one kernel; it bounds the source, the parameters and the recursion
_CHEAP = 4  # loads and operations that are worth repeating to save a store


class Fusion:
    """One generated kernel, whose threads cover the axes of its root tensor.

    With reductions, the axes are split into rows and columns. A group of threads takes a row, and
    every reduction runs along the same columns.

    With an anchor, which is a convolution, a pool or a GEMM, the Fusion is that ExternOp's
    epilogue.
    """

    def __init__(self, root: Tensor, position: int) -> None:
        self.root = root
        self.position = position
        self.axes = _variables(coordinates(root.shape)) or []
        self.columns: list[Symbol] | None = None
        self.members: dict[Tensor, None] = {}  # consumers first
        self.stores: dict[Tensor, Index] = {root: coordinates(root.shape)}
        self.reductions: dict[Tensor, Index] = {}  # with the index at which each reads its operand
        self.anchor: Tensor | None = None
        self.rounded: Container[Tensor] = ()  # Members among these are rounded for all readers.
        self.size = 0

    @property
    def rows(self) -> list[Symbol]:
        return [axis for axis in self.axes if axis not in (self.columns or ())]

    @property
    def parts(self) -> int:
        """The number of equal ranges of the anchor's columns, each of which it reads in order."""
        return 2 if self.anchor and self.anchor.size != self.root.size else 1

    @property
    def reads(self) -> list[Tensor]:
        operands = [arg.base for arg in self.anchor.args] if self.anchor else []
        return list(dict.fromkeys([*self.loads, *operands]))

    @property
    def loads(self) -> list[Tensor]:
        """The tensors that the kernel loads from memory, besides the operands of its anchor."""
        args = (arg for x in self.members if x is not self.anchor for arg in x.args)
        return [x for x in args if x not in self.members and not needs_no_load(x)]

    @property
    def writes(self) -> list[Tensor]:
        return list(self.stores)

    @property
    def inplace_candidates(self) -> list[Tensor]:
        """The tensors read only at the position where the same thread then stores the root."""
        if self.anchor or self.reductions or place_of(self.root):
            return []
        moved: set[Tensor] = set()
        for x in self.members:
            in_step = isinstance(x.op, p.Pointwise | p.Cast | p.Reshape) and x not in moved
            moved.update(arg for arg in x.args if not in_step or arg.size != x.size)
        return [x for x in self.reads if x not in moved and not place_of(x)]

    def without_anchor(self) -> Fusion:
        """Returns the epilogue as a kernel of its own, which loads the anchor's result."""
        alone = copy.copy(self)
        alone.anchor, alone.members = None, {x: None for x in self.members if x is not self.anchor}
        return alone

    def can_store(self, x: Tensor, index: Index) -> bool:
        """True if reading `x` at `index` visits each of its elements exactly once."""
        used = _variables(index)
        if used is None or [axis.extent for axis in used] != [n for n in x.shape if n != 1]:
            return False
        covers = set(used) in (set(self.axes), set(self.rows))
        return covers and x.is_constant == self.root.is_constant

    def take_reduction(self, x: Tensor, index: Index) -> bool:
        """Adds the reduction `x` and returns True, if `index` picks one result for each row."""
        assert isinstance(x.op, p.Reduce)
        shape = x.args[0].shape
        axes = [axis for axis in x.op.axes if shape[axis] != 1]
        rows = _variables(index)
        if rows is None or not set(rows) <= set(self.axes) or self.anchor:
            return False
        columns = [axis for axis in self.axes if axis not in rows]
        if self.columns is None and not columns:
            columns = [Symbol(f"c{axis}", extent=shape[axis]) for axis in axes]
        if [column.extent for column in columns] != [shape[axis] for axis in axes]:
            return False
        if self.columns not in (None, columns):
            return False
        self.axes, self.columns = list(dict.fromkeys(self.axes + columns)), columns
        for axis, column in zip(axes, columns, strict=True):
            index = put(index, axis, expr.of(column))
        self.reductions[x] = index
        return True

    def can_follow(self, x: Tensor, index: Index) -> bool:
        """True if this can be the epilogue of the ExternOp `x`: it reads each element in order."""
        is_like_root = x.size == self.root.size and x.is_constant == self.root.is_constant
        if self.anchor or self.reductions or not is_like_root:
            return False
        return flatten(index, x.shape) == flatten(self.stores[self.root], self.root.shape)

    def can_follow_half(self, x: Tensor, index: Index) -> bool:
        """True if it reads the left or the right half of the GEMM `x` in order, as SwiGLU does."""
        (row, column), width = index, int(x.shape[1]) // 2
        if x.shape[1] != 2 * width or width % WeightOnlyGemm.TILE:
            return False
        half = x.slice(1, 0, width)
        return any(self.can_follow(half, (row, column - start)) for start in (0, width))


def needs_no_load(x: Tensor) -> bool:
    """True if a kernel can compute the elements of `x` without reading memory."""
    return isinstance(x.op, p.Iota | p.Sizes) or (isinstance(x.op, p.Constant) and x.size == 1)


def fuse(
    order: Sequence[Tensor], outputs: Sequence[Tensor], storage: Mapping[Tensor, DType]
) -> list[Fusion]:
    """Groups `order` into Fusions, except inputs, constants and ExternOps that anchor none.

    The pass goes from consumers to producers, so it knows every read of a tensor by the time it
    decides whether to store that tensor.
    """
    cost, weights = _costs(order), _weights(order)
    # For each tensor, the first position in `order` that reads it from memory.
    needed_by = {x.base: len(order) for x in outputs}
    readers: dict[Tensor, dict[tuple[Fusion, Index], None]] = defaultdict(dict)
    unknown = (f"u{n}" for n in itertools.count())
    fusions = []
    along: dict[tuple[Tensor, tuple[int, ...]], Fusion] = {}  # Fusions whose root is a reduction
    followed: dict[Fusion, Tensor] = {}  # the GEMM that anchors each, unless a Sliding does

    def include(fusion: Fusion, x: Tensor, index: Index) -> None:
        fusion.members[x] = None
        fusion.size += len(x.args)
        for arg, at in _operand_reads(x, fusion.reductions.get(x, index), unknown):
            readers[arg][fusion, at] = None

    def join(fusion: Fusion, x: Tensor, index: Index) -> bool:
        if fusion.size >= _MAX_TENSORS or (x in weights and not fusion.root.is_constant):
            return False
        if isinstance(x.op, p.Reduce) and not fusion.take_reduction(x, index):
            return False
        include(fusion, x, index)
        return True

    for position, x in reversed(list(enumerate(order))):
        reads = sorted(readers.pop(x, ()), key=lambda read: read[0].position)
        if isinstance(x.op, WeightOnlyGemm):
            if x not in needed_by and len(hosts := {f for f, _ in reads}) == 1:
                (only,) = hosts
                if all(only.can_follow(x, at) or only.can_follow_half(x, at) for _, at in reads):
                    followed.setdefault(only, x)
        elif isinstance(x.op, Sliding) or is_weight_gemm(x):
            host = reads[0][0] if reads and x not in needed_by else None
            if not (host and all(f is host and host.can_follow(x, at) for f, at in reads)):
                host = None
            if isinstance(x.op, Sliding):
                if not host:
                    fusions.append(host := Fusion(x, position))
                host.anchor, host.members[x] = x, None
            elif host and storage[host.root] == x.dtype and not place_of(host.root):
                followed.setdefault(host, x)  # A library puts `x` in the root's place.
        if isinstance(x.op, p.ExternOp):
            needed_by.update((arg.base, position) for arg in x.args)
        if isinstance(x.op, p.ExternOp | p.Input | p.Constant):
            continue
        if x not in needed_by and (not reads or needs_no_load(x)):
            continue
        if x not in needed_by and not any(expr.is_unwieldy(i) for _, at in reads for i in at):
            cheap = cost[x] <= _CHEAP or (isinstance(x.op, p.Cast) and x.size == 1)
            repeatable = isinstance(x.op, p.View) or (cheap and x not in weights)
            if repeatable and all(fusion.size < _MAX_TENSORS for fusion, _ in reads):
                for fusion, index in reads:
                    include(fusion, x, index)
                continue
            if len(reads) == 1 and join(reads[0][0], x, reads[0][1]):
                continue
        # `x` is stored, if possible by the first kernel that reads it, as with a residual stream.
        if reads and [fusion for fusion, _ in reads].count(reads[0][0]) == 1:
            host, index = reads[0]
            early = host.position < needed_by.get(x, len(order))
            if early and host.can_store(x, index) and join(host, x, index):
                host.stores[x] = index
                continue
        fusion = Fusion(x, position)
        if isinstance(x.op, p.Reduce):  # A minimum and a maximum, say, share one pass.
            host = along.setdefault((x.args[0], x.op.axes), fusion)
            due = min([needed_by.get(x, len(order)), *(reader.position for reader, _ in reads)])
            if position < host.position < due and join(host, x, host.stores[host.root]):
                host.stores[x] = host.stores[host.root]
                continue
        fusions.append(fusion)
        join(fusion, x, fusion.stores[x])
    for fusion, x in followed.items():
        if not (fusion.anchor or fusion.reductions):
            fusion.anchor, fusion.members[x] = x, None
    reloaded = [x for fusion in fusions for x in fusion.loads if storage[x] in HALVES]
    rounded = rounded_for_all(order, reloaded)
    for fusion in fusions:
        fusion.rounded = rounded
    return fusions[::-1]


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


def _variables(index: Sequence[Dim]) -> list[Symbol] | None:
    """Returns the nonzero coordinates of `index` if they are distinct variables, and else None."""
    atoms = [expr.lone_atom(coordinate) for coordinate in index if coordinate != 0]
    found = [atom for atom in atoms if isinstance(atom, Symbol)]
    return found if len(set(found)) == len(atoms) else None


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
