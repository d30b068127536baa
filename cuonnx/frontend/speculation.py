"""Keeps a small `If` on the GPU, by computing both of its branches and selecting the results.

That spares a graph break, which takes far longer than a few small kernels. It is only done where
the branch that is not taken can neither fail nor cost much.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cuonnx.frontend.model import Graph
from cuonnx.ir import primitives as p
from cuonnx.ir.dtypes import BOOL, ON_GPU
from cuonnx.ir.functions import where
from cuonnx.ir.graph import toposort
from cuonnx.ir.scalar.table import SCALARS
from cuonnx.ir.tensor import Tensor
from cuonnx.ir.values import Lazy

_MAX_NODES = 32  # of both branches
_MAX_ELEMENTS = 1 << 18  # of each tensor that they read or compute


class Speculation:
    """Selects the results of one trace's Ifs. It remembers what it has seen, to stay linear."""

    def __init__(
        self, is_data: Callable[[Tensor], bool], is_stored: Callable[[Tensor], bool]
    ) -> None:
        """`is_data` is true for a tensor that is on the GPU whatever its operands are."""
        self._is_data, self._is_stored = is_data, is_stored
        # The tensors that any call may compute, and whether each depends on data.
        self._allowed: dict[Tensor, bool] = {}

    def is_worth_trying(
        self, condition: Tensor, branches: Sequence[Graph], *, is_reached: bool
    ) -> bool:
        """True if the branches are short, and the host would have to wait for the condition.

        Unless the If `is_reached` in every call, its condition must be harmless too.
        """
        nodes = [node for x in branches for inner in x.with_subgraphs() for node in inner.nodes]
        if len(nodes) > _MAX_NODES or any(node.operator.is_custom for node in nodes):
            return False
        if condition.dtype != BOOL or isinstance(condition.base.op, p.Input):
            return False
        if not (is_reached or self._is_affordable([condition])):
            return False
        self._allow(self._new_behind([condition]))
        return self._depends_on_data(condition) and condition.size == 1

    def selected(
        self, condition: Tensor, if_true: Sequence[Lazy], if_false: Sequence[Lazy]
    ) -> list[Lazy] | None:
        """Returns the results of the If, or None if the host has to choose a branch."""
        tensors = [x for x in (*if_true, *if_false) if isinstance(x, Tensor) and x.dtype in ON_GPU]
        if not len(tensors) == 2 * len(if_true) == 2 * len(if_false):
            return None
        pairs = [*zip(tensors, tensors[len(if_true) :], strict=False)]
        if not self._is_affordable(tensors):
            return None
        if any(a.dtype != b.dtype or a.shape != b.shape for a, b in pairs):
            return None
        self._allow(self._new_behind(tensors))
        return [where(condition.reshaped(()), a, b) for a, b in pairs]

    def _is_affordable(self, tensors: Sequence[Tensor]) -> bool:
        """True if a call that does not need these tensors may compute them all the same."""
        if not all(map(_is_harmless, work := self._new_behind(tensors))):
            return False
        touched = dict.fromkeys([*tensors, *work, *(arg for x in work for arg in x.args)])
        return not any(x.size > _MAX_ELEMENTS for x in touched)

    def _new_behind(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return toposort(tensors, stop=lambda x: x in self._allowed or self._is_stored(x))

    def _allow(self, tensors: Sequence[Tensor]) -> None:
        for x in tensors:
            from_data = self._is_data(x) or any(map(self._depends_on_data, x.args))
            self._allowed[x] = from_data and not x.is_constant

    def _depends_on_data(self, x: Tensor) -> bool:
        return self._is_stored(x) or self._allowed[x]


def _is_harmless(x: Tensor) -> bool:
    """True if computing `x` from any values checks nothing, changes nothing and is soon done."""
    if x.dtype not in ON_GPU or isinstance(x.op, p.Gather):
        return False
    if isinstance(x.op, p.Pointwise):
        return not SCALARS[x.op.function].assert_message
    return isinstance(x.op, p.MatMul) or not isinstance(x.op, p.ExternOp)
