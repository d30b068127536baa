"""Runs float32 work in half precision, as if the model had been exported in that precision.

Matmuls and convolutions become half precision, and so does the work that depends on them.
Everything else, such as positions, masks and computed sizes, stays as it is. Half-precision values
are computed in float32 anyway, and their squares and sums are stored in float32 too.
"""

from __future__ import annotations

from collections.abc import Sequence, Set
from typing import NamedTuple

from cuonnx.ir import graph, origins
from cuonnx.ir import primitives as p
from cuonnx.ir.dtypes import FLOAT32, Array, DType, normal_range
from cuonnx.ir.extern.conv_pool import Conv, Pool
from cuonnx.ir.external_data import largest
from cuonnx.ir.tensor import Tensor

_FOLLOWERS = p.View | p.Pointwise | p.Reduce | p.Concat | p.Pad | p.Gather | Pool


class Precision(NamedTuple):
    """The half-precision type to use, and the nodes that stay in float32."""

    dtype: DType
    exempt: Set[str]  # the names of nodes
    float8: bool = False  # True if large GEMMs go further; see `float8.py`

    def exempts(self, x: Tensor) -> bool:
        names = (name for node in origins.nodes([x]) for name in (node.name, *node.callers))
        return not self.exempt.isdisjoint(names)


def autocast(outputs: Sequence[Tensor], precision: Precision) -> list[Tensor]:
    """Returns a graph with the same input and output types, and half precision in between."""
    return [*map(_Autocaster(outputs, precision).single, outputs)]


def work_in_half(outputs: Sequence[Tensor], precision: Precision) -> dict[Tensor, Tensor]:
    """Maps each tensor that `autocast` would compute from half operands to its new form."""
    return _Autocaster(outputs, precision).work_in_half


class _Autocaster:
    """Maps each tensor of the old graph to its new form in full precision, in half, or both."""

    def __init__(self, outputs: Sequence[Tensor], precision: Precision) -> None:
        self.work_in_half: dict[Tensor, Tensor] = {}  # comparisons too, which give no floats
        self._dtype, self._is_exempt = precision.dtype, precision.exempts
        self._least, self._most = normal_range(self._dtype)
        self._singles: dict[Tensor, Tensor] = {}
        self._halves: dict[Tensor, Tensor] = {}
        self._computed_in_half: set[Tensor] = set()
        self._wide: set[Tensor] = set()  # may exceed the half type's range, like a mask's fill
        for x in graph.toposort(outputs):
            self._visit(x)

    def _visit(self, x: Tensor) -> None:
        """Chooses the precision of `x` and rebuilds it. Its operands must have been visited."""
        floats = [arg for arg in x.args if arg.dtype == FLOAT32]
        if x.is_constant:
            is_wide = isinstance(x.op, p.Constant) and self._is_out_of_range(x.op.array)
            is_wide, is_half = is_wide or not self._wide.isdisjoint(floats), False
        elif self._is_exempt(x):
            is_wide, is_half = True, False
        elif type(x.op) in (p.MatMul, Conv):
            is_wide = any(arg.is_constant and arg in self._wide for arg in floats)
            is_half = x.dtype == FLOAT32 and not is_wide
        else:
            is_wide = isinstance(x.op, p.Input | p.ExternOp) and not isinstance(x.op, Pool)
            is_wide = is_wide or not self._wide.isdisjoint(floats)
            follows = isinstance(x.op, _FOLLOWERS) and not self._computed_in_half.isdisjoint(floats)
            # The threshold of `x < 1e-10` would be rounded to 0.
            tiny = any(0 < abs(arg.scalar or 0) < self._least for arg in floats)
            is_half = follows and not is_wide and not (tiny and x.op.rounds_operands)

        convert = self._half if is_half else self.single
        args = tuple(convert(a) if a in floats else self._singles[a] for a in x.args)
        if is_half and x.dtype == FLOAT32:
            self._computed_in_half.add(x)
            self._halves[x] = Tensor(x.op, args, x.shape, self._dtype, x.origin)
        else:
            self._singles[x] = Tensor(x.op, args, x.shape, x.dtype, x.origin)
        if is_half:
            self.work_in_half[x] = (self._halves if x.dtype == FLOAT32 else self._singles)[x]
        if is_wide and x.dtype == FLOAT32:
            self._wide.add(x)

    def single(self, x: Tensor) -> Tensor:
        """Returns the new form of `x` in its original type, casting it back if necessary."""
        if x not in self._singles:
            # A kernel rounds what an ExternOp gives, so the other tiers should show that too.
            cast = p.Cast(self._dtype, FLOAT32, rounds=isinstance(x.base.op, p.ExternOp))
            self._singles[x] = Tensor(cast, [self._halves[x]], x.shape, FLOAT32, x.origin)
        return self._singles[x]

    def _half(self, x: Tensor) -> Tensor:
        """Returns `x` in half precision.

        The Cast goes beneath any views, because pattern matching and layout look for views on top.
        """
        path = [x]
        while path[-1] not in self._halves and isinstance(path[-1].op, p.View):
            path += path[-1].args
        for y in (y for y in reversed(path) if y not in self._halves):
            op, args = y.op, [self._halves[arg] for arg in y.args if isinstance(y.op, p.View)]
            if not isinstance(y.op, p.View | p.Constant):
                op, args = p.Cast(FLOAT32, self._dtype, rounds=False), [self._singles[y]]
            self._halves[y] = Tensor(op, args, y.shape, self._dtype, y.origin)
        return self._halves[x]

    def _is_out_of_range(self, array: Array) -> bool:
        return array.dtype == FLOAT32 and largest(array) > self._most
