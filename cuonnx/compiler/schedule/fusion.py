"""A Fusion: the tensors that one generated kernel, epilogue or prologue computes."""

from __future__ import annotations

import copy
from collections.abc import Container, Sequence

from cuonnx.compiler.lowered_ops import Inlined, Linear, WeightOnlyGemm
from cuonnx.compiler.placement import place_of
from cuonnx.ir import primitives as p
from cuonnx.ir.symbolic import expr
from cuonnx.ir.symbolic.expr import Dim, Symbol
from cuonnx.ir.symbolic.indexing import Index, coordinates, flatten
from cuonnx.ir.tensor import Tensor, put


class Fusion:
    """One generated kernel, whose threads cover the axes of its root tensor.

    With reductions, the axes are split into rows and columns. A group of threads takes a row, and
    every reduction runs along the same columns.

    With an anchor, which is a convolution, a pool or a GEMM, the Fusion is that ExternOp's
    epilogue. One that stores nothing is a prologue, which computes its root's Inlined operands.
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
        self.prologue: Fusion | None = None  # of its ExternOp
        self.rounded: Container[Tensor] = ()  # Members among these are rounded for all readers.
        self.size = 0

    @staticmethod
    def prologue_of(x: Tensor, position: int = 0) -> Fusion:
        prologue = Fusion(x, position)
        prologue.stores = {}
        return prologue

    @property
    def rows(self) -> list[Symbol]:
        return [axis for axis in self.axes if axis not in (self.columns or ())]

    @property
    def parts(self) -> int:
        """The number of equal ranges of the anchor's columns, each of which it reads in order."""
        return 2 if self.anchor and self.anchor.size != self.root.size else 1

    @property
    def reads(self) -> list[Tensor]:
        operands = stored_operands(self.anchor, self.prologue) if self.anchor else []
        return list(dict.fromkeys([*self.loads, *operands]))

    @property
    def loads(self) -> list[Tensor]:
        """The tensors that the kernel loads from memory, besides the operands of its anchor."""
        args = (arg for x in self.members if x is not self.anchor for arg in x.args)
        return [x for x in args if x not in self.members and not needs_no_load(x)]

    @property
    def writes(self) -> list[Tensor]:
        return [*self.stores, *filter(None, [self.scratch])]

    @property
    def scratch(self) -> Tensor | None:
        """The anchor, if a library may have to store it and the root has no room for it."""
        is_linear = self.anchor and isinstance(self.anchor.op, Linear)
        return self.anchor if is_linear and self.parts > 1 else None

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

    @property
    def lies_densely(self) -> bool:
        """True if it reduces a tensor whose rows are contiguous, and moves no elements."""
        x, index = next(reversed(self.reductions.items()))
        order = [atom for i in index if (atom := expr.lone_atom(i))]
        in_place = p.Pointwise | p.Cast | p.Reduce | p.Reshape | p.Broadcast
        return (
            order == self.rows + (self.columns or [])
            and all(isinstance(y.op, in_place) for y in self.members)
            and any(y.size == x.args[0].size for y in self.reads)
        )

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
        # A reduction may be the first to decide which axes are rows.
        covers = set(used) in (set(self.axes), set(self.rows)) or isinstance(x.op, p.Reduce)
        return covers and bool(self.stores) and x.is_constant == self.root.is_constant

    def take_reduction(self, x: Tensor, index: Index) -> bool:
        """Adds the reduction `x` and returns True, if `index` picks one result for each row."""
        assert isinstance(x.op, p.Reduce)
        shape = x.args[0].shape
        axes = [axis for axis in x.op.axes if shape[axis] != 1]
        rows = _variables(index)
        if rows is None or not set(rows) <= set(self.axes) or self.anchor or not self.stores:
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
        if self.anchor or self.reductions or not (is_like_root and self.stores):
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


def stored_operands(x: Tensor, prologue: Fusion | None) -> list[Tensor]:
    """Lists the tensors that the kernel of the ExternOp `x` reads from memory."""
    plain = [arg.base for arg in x.args if not isinstance(arg.op, Inlined)]
    return plain + (prologue.loads if prologue else [])


def _variables(index: Sequence[Dim]) -> list[Symbol] | None:
    """Returns the nonzero coordinates of `index` if they are distinct variables, and else None."""
    atoms = [expr.lone_atom(coordinate) for coordinate in index if coordinate != 0]
    found = [atom for atom in atoms if isinstance(atom, Symbol)]
    return found if len(set(found)) == len(atoms) else None
