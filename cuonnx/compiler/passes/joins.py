"""Makes a Concat of images' channels free: each piece is written straight into its place.

A Concat of adjacent pieces of a longer one, as in a dense block, is a part of that one's buffer.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from cuonnx.compiler.lowered_ops import NormFactors
from cuonnx.compiler.placement import Joined, Place, Placed
from cuonnx.ir import graph
from cuonnx.ir import primitives as p
from cuonnx.ir.extern.conv_pool import Sliding
from cuonnx.ir.tensor import Tensor

_ALIGNMENT = 16  # bytes, of each piece
_MAX_PIECES = 256


class _Buffer(NamedTuple):
    number: int
    pieces: Sequence[Tensor]
    offsets: Sequence[int]  # of each piece, and then of the end

    def place(self, piece: int) -> Place:
        return Place(self.number, self.offsets[piece], self.offsets[-1])


def place_pieces(outputs: Sequence[Tensor]) -> list[Tensor]:
    order = graph.toposort(outputs)
    if not any(isinstance(x.op, Sliding) for x in order):
        return [*outputs]
    layout = _Layout(order, outputs)
    for x in reversed(order):
        layout.add(x)
    new: dict[Tensor, Tensor] = {}

    def placed(buffer: _Buffer, n: int, x: Tensor) -> Tensor:
        op = Placed("copy", buffer.place(n))
        return x if x.op == op else Tensor(op, [x], x.shape, x.dtype)

    def change(old: Tensor, x: Tensor) -> Tensor:
        if old in layout.homes:
            x = placed(*layout.homes[old], x)
        elif old in layout.runs:
            buffer, numbers = layout.runs[old]
            args = [placed(buffer, n, new[buffer.pieces[n]]) for n in numbers]
            x = Tensor(Joined(buffer.place(numbers[0])), args, x.shape, x.dtype)
        new[old] = x
        return x

    return graph.rebuild(outputs, change) if layout.runs else [*outputs]


class _Layout:
    """Decides which Concats get a buffer. It is given the last tensor of a graph first."""

    def __init__(self, order: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self.runs: dict[Tensor, tuple[_Buffer, range]] = {}  # by the Concats
        self.homes: dict[Tensor, tuple[_Buffer, int]] = {}  # of the pieces that need no copy
        self._uses, self._outputs = graph.count_uses(order, outputs), {x.base for x in outputs}
        self._externs: dict[Tensor, list[p.Primitive]] = defaultdict(list)  # that read each tensor
        self._places: dict[Tensor, tuple[_Buffer, int]] = {}  # of all pieces
        for x in order:
            for arg in x.args if isinstance(x.op, p.ExternOp) else ():
                self._externs[arg.base].append(x.op)

    def add(self, x: Tensor) -> None:
        if x.op != p.Concat(x.rank - 1) or not (pieces := _pieces(x)):
            return
        if (place := self._places.get(pieces[0])) and self._takes_strides(x):
            buffer, first = place
            if buffer.pieces[first : first + len(pieces)] == pieces:
                self.runs[x] = buffer, range(first, first + len(pieces))
                return
        free = {y for y in pieces if y not in self.homes and self._is_free(y)}
        is_stored = x in self._externs or x in self._outputs  # If so, its launch is saved.
        if not free or len(pieces) - len(free) > is_stored:
            return
        offsets = accumulate((int(y.shape[-1]) for y in pieces), initial=0)
        buffer = _Buffer(len(self.runs), pieces, [*offsets])
        self.runs[x] = buffer, range(len(pieces))
        self._places |= {y: (buffer, n) for n, y in enumerate(pieces)}
        self.homes |= {y: self._places[y] for y in free}

    def _takes_strides(self, x: Tensor) -> bool:
        """True if none of the readers of `x` would need a dense copy."""
        ops = self._externs.get(x, ())
        return x not in self._outputs and all(isinstance(op, Sliding | NormFactors) for op in ops)

    def _is_free(self, piece: Tensor) -> bool:
        """True if the kernel that computes the piece can write it anywhere.

        That is the epilogue of a convolution or a pool, or pointwise work that is stored anyway.
        """
        if piece in self._externs and isinstance(piece.op, p.Pointwise | p.Cast):
            return self._takes_strides(piece)
        pending, reads = [piece] * self._takes_strides(piece), Counter[Tensor]()
        while pending:
            if isinstance((x := pending.pop()).op, Sliding):
                return True
            for arg in x.args if isinstance(x.op, p.Pointwise | p.Cast) else ():
                reads[arg] += 1
                pending += [arg] * (reads[arg] == self._uses[arg] and arg.shape == piece.shape)
        return False


def _pieces(x: Tensor) -> list[Tensor]:
    """Lists the pieces of a Concat and of those inside it, or nothing if they cannot be placed.

    The adjacent slices of a Split count as the tensor that they came from.
    """
    pieces: list[Tensor] = []
    for piece in _flattened(x):
        width = piece.shape[-1]
        is_aligned = isinstance(width, int) and width * x.dtype.itemsize % _ALIGNMENT == 0
        if piece.is_constant or not is_aligned or len(pieces) == _MAX_PIECES:
            return []
        pieces.append(piece)
        if isinstance(piece.op, p.Slice) and (count := _slices_of(whole := piece.args[0], pieces)):
            pieces[-count:] = [whole]
    return pieces


def _flattened(x: Tensor) -> Iterator[Tensor]:
    pending = [x]
    while pending:
        if (y := pending.pop()).op == x.op:
            pending += reversed(y.args)
        else:
            yield y


def _slices_of(whole: Tensor, pieces: Sequence[Tensor]) -> int:
    """Counts the last pieces if they are all the columns of `whole` in order, and else gives 0."""
    start, zeros = whole.shape[-1], (0,) * (whole.rank - 1)
    for count, piece in enumerate(reversed(pieces), 1):
        start -= piece.shape[-1]
        is_next = piece.op == p.Slice((*zeros, start), (1,) * whole.rank)
        if not (is_next and piece.args[0] is whole and piece.shape[:-1] == whole.shape[:-1]):
            break
        if start == 0:
            return count
    return 0
