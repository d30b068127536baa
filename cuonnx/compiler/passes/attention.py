"""Matches the patterns in which exporters write attention, and fuses each into one ExternOp."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from cuonnx.compiler.lowered_ops import Attention, Bias, Mask
from cuonnx.compiler.passes.matching import (
    as_softmax,
    both_orders,
    is_ordinary,
    is_private,
    operands_of,
    scaled,
)
from cuonnx.compiler.target import Target
from cuonnx.ir import primitives as p
from cuonnx.ir.dtypes import FLOAT16, FLOAT32, FLOATS, HALVES, INT64, DType
from cuonnx.ir.graph import Uses
from cuonnx.ir.origins import joint
from cuonnx.ir.symbolic import expr
from cuonnx.ir.symbolic.expr import Dim, Shape
from cuonnx.ir.symbolic.indexing import Index, base_index, broadcast_index, coordinates
from cuonnx.ir.tensor import Tensor, put

_MAX_STEPS = 12


@dataclass
class _Scores:
    """The matmul of queries and keys, and the operations between it and the softmax."""

    matmul: Tensor
    shape: Shape  # of the highest rank that they take, since some exporters join batch and heads
    scale: float = 1.0
    cap: float | None = None
    steps: list[Bias | Mask] = field(default_factory=list)
    operands: list[Tensor] = field(default_factory=list)
    inner: list[Tensor] = field(default_factory=list)
    last_tests: list[Tensor] = field(default_factory=list)  # that the latest Mask's operand joins


def fuse(x: Tensor, uses: Uses, target: Target) -> Tensor | None:
    """Returns an Attention for the pattern that ends in the matmul `x`, or None if none matches.

    Where no attention kernel applies, it only regroups a matmul whose heads share keys or values.
    """
    if not isinstance(x.op, p.MatMul) or x.rank > 4:
        return None
    has_kernel = target.allows_tensor_cores(x.dtype)
    # The first matmul of attention must stay as it is, until the second has been looked at.
    widths = _widths(x.dtype, target, x.shape[-2], x.args[1].shape[-2:])
    may_fuse = has_kernel and any(size in widths for size in x.args[1].shape[-2:])
    return _as_attention(x, uses, target) if may_fuse else _by_group(x)


def _widths(dtype: DType, target: Target, queries: Dim, keys: Shape) -> list[int]:
    """Lists the sizes of the heads that the kernels take. One of `keys` is their number.

    The widest would be slow with a KV cache, so they need as many keys as queries.
    """
    widest = Attention.WIDEST if target.has_wgmma_for(dtype) else 128
    own = (n for n in keys if n == queries or expr.lone_atom(n))
    is_self = any(expr.hint(n) == expr.hint(queries) for n in own)
    halved = range(widest + 16, 2 * widest + 1, 16)
    return [*range(8, widest + 1, 8), *(halved if is_self and widest == Attention.WIDEST else ())]


def _by_group(x: Tensor) -> Tensor | None:
    """Rewrites a matmul so that the heads that share keys or values are the rows of one matrix."""
    if x.rank != 4 or x.dtype not in FLOATS:
        return None
    a, (repeated, scale) = x.args[0], _unscaled(x.args[1])
    if (b := _unrepeated(repeated)) is repeated:
        return None
    rows = (*b.shape[:2], a.shape[1] // b.shape[1] * a.shape[2])
    args = [a.reshaped((*rows, a.shape[3])), b]
    return Tensor(x.op, args, (*rows, x.shape[3]), x.dtype).reshaped(x.shape) * scale


def _as_attention(x: Tensor, uses: Uses, target: Target) -> Tensor | None:
    """Returns an Attention if `x` is `softmax(scores) @ v` and its intermediates are private."""
    weights, v = x.args
    inner: list[Tensor] = []
    weights = _unwrapped(weights, inner)
    zeroes_nan = False
    if (guard := operands_of(weights, "where")) and guard[1].scalar == 0:
        zeroes_nan = operands_of(guard[0], "isnan") == (guard[2],)
        if zeroes_nan:
            inner += [weights, guard[0]]
            weights = _unwrapped(guard[2], inner)
    softmax = as_softmax(weights)
    if not softmax or softmax.total.op != p.Reduce("add", (weights.rank - 1,)):
        return None
    logits, *steps = softmax
    inner += [weights, *steps]
    scores = _scores(logits, _MAX_STEPS)
    if not scores or not is_private(inner + scores.inner, x, uses):
        return None

    (q, q_scale), (k, k_scale) = map(_unscaled, scores.matmul.args)
    if q.dtype in HALVES and v.dtype == FLOAT32:
        # TorchScript's masks widen the scores, and with them the values. TF32 has float16's digits.
        if q.dtype == FLOAT16 and isinstance(v.op, p.Cast) and v.op.source == FLOAT16:
            v = v.args[0]
        else:
            q, k = (y.with_base(y.base.cast(FLOAT32)) for y in (q, k))
    widths = _widths(v.dtype, target, q.shape[-2], v.shape[-2:-1])
    if q.dtype != v.dtype or any(width not in widths for width in (q.shape[-1], v.shape[-1])):
        return None
    operands = [q, k.transposed, v, *scores.operands]
    operands = [y.reshaped((*scores.shape[:-2], 1, 1)[:2] + y.shape[-2:]) for y in operands]
    batch, heads, queries, _ = operands[0].shape
    if int(v.shape[-1]) > Attention.WIDEST:
        operands = _with_halved_values(operands)
    operands[1:3] = map(_unrepeated, operands[1:3])
    if lengths := _lengths(scores):
        operands[2] = _uncleared(operands[2], lengths)
        operands.append(lengths.broadcast((batch, 1, 1, 1)))
    scale = scores.scale * q_scale * k_scale
    op = Attention(scale, scores.cap, tuple(scores.steps), zeroes_nan, bool(lengths))
    factors = [y.base for y in scores.matmul.args if scaled(y.base)]
    origin = joint([*factors, *scores.inner, *reversed(inner), x])
    shape = (batch, queries, operands[0].shape[1], operands[2].shape[3])
    result = Tensor(op, operands, shape, v.dtype, origin).cast(x.dtype)
    result = result.reshaped((batch, queries, heads, v.shape[-1]))
    return result.permute([0, 2, 1, 3]).reshaped(x.shape)


def _with_halved_values(operands: Sequence[Tensor]) -> list[Tensor]:
    """Makes two heads of each, with half of its values, so that their results fit in registers."""
    q, k, v, *masks = operands
    batch, heads, keys, width = v.shape
    halves = v.reshaped((batch, heads, keys, 2, width // 2)).permute([0, 1, 3, 2, 4])
    pairs = (batch, heads, 2)
    q, k, *masks = (y.unsqueeze(2).broadcast(pairs + y.shape[2:]) for y in (q, k, *masks))
    return [y.reshaped((batch, 2 * heads, *y.shape[3:])) for y in (q, k, halves, *masks)]


def _unrepeated(x: Tensor) -> Tensor:
    """Returns keys or values with one head for each group of heads that are views of the same."""
    batch, heads, length, width = x.shape
    if not isinstance(heads, int):
        return x
    for group in (n for n in range(heads, 1, -1) if heads % n == 0):
        groups = x.reshaped((batch, heads // group, group, length, width))
        index = coordinates(groups.shape)
        if base_index(groups, index) == base_index(groups, put(index, 2, 0)):
            return groups.slice(2, 0, 1).reshaped((batch, heads // group, length, width))
    return x


def _unwrapped(x: Tensor, inner: list[Tensor]) -> Tensor:
    """Skips reshapes of the batch axes, and casts between half precision and float32.

    The skipped tensors are appended to `inner`.
    """
    while _keeps_matrices(x) or (
        isinstance(x.op, p.Cast) and {x.op.source, x.op.target} <= HALVES | {FLOAT32}
    ):
        inner.append(x)
        x = x.args[0]
    return x


def _keeps_matrices(x: Tensor) -> bool:
    """True for a reshape that only regroups a batch of matrices, within four axes."""
    if not isinstance(x.op, p.Reshape):
        return False
    return x.shape[-2:] == x.args[0].shape[-2:] and max(x.rank, x.args[0].rank) <= 4


def _scores(x: Tensor, depth: int) -> _Scores | None:
    """Matches `x` as a matmul followed by at most `depth` scales, caps, biases and masks."""

    def source(y: Tensor) -> _Scores | None:
        found = _scores(y, depth - 1) if depth and y.shape == x.shape else None
        if found:
            found.inner.append(x)
        return found

    if isinstance(x.op, p.MatMul):
        return _Scores(x, x.shape, inner=[x])
    if depth and _keeps_matrices(x) and (found := _scores(x.args[0], depth - 1)):
        found.inner.append(x)
        found.shape = max(found.shape, x.shape, key=len)
        return found
    if isinstance(x.op, p.Cast) and x.op.source in HALVES and x.dtype == FLOAT32:
        return source(x.args[0])
    if (pair := scaled(x)) and (found := source(pair[0])) and not found.steps:
        if found.cap is None:
            found.scale *= pair[1]
        else:
            found.cap *= pair[1]
        return found if is_ordinary(found.scale) and is_ordinary(found.cap or 1) else None
    if operands_of(x, "tanh") and (found := source(x.args[0])):
        fits = found.cap is None and not found.steps
        return replace(found, cap=1.0) if fits else None
    for y, bias in both_orders(x, "add"):
        if found := source(y):
            choice = operands_of(bias, "where")
            if choice and choice[1].scalar == 0 and choice[2].scalar is not None:
                _add_mask(found, choice[0], x.shape, choice[2].scalar, adds=True)
            else:
                found.steps.append(Bias())
                found.operands.append(bias.broadcast(x.shape))
            return found
    if choice := operands_of(x, "where"):
        for keep, y, fill in (choice, (~choice[0], choice[2], choice[1])):
            if fill.scalar is not None and (found := source(y)):
                _add_mask(found, keep, x.shape, fill.scalar, adds=False)
                return found
    return None


def _add_mask(scores: _Scores, keep: Tensor, shape: Shape, fill: float, *, adds: bool) -> None:
    """Appends a Mask, with the causal part of `keep` as a diagonal. Often a key mask remains."""
    diagonal, others = None, []
    pending, seen = [keep], set()
    while pending:
        if (part := pending.pop()) in seen:
            continue
        seen.add(part)
        if operands_of(part, "and"):
            pending += part.args
        elif diagonal is not None or (diagonal := _diagonal(part, shape)) is None:
            others.append(part)
    scores.steps.append(Mask(fill, adds, bool(others), diagonal))
    scores.last_tests = others if shape == scores.shape else []
    if others:
        operand = keep if diagonal is None else reduce(Tensor.__and__, others)
        scores.operands.append(operand.broadcast(shape))


def _lengths(scores: _Scores) -> Tensor | None:
    """Returns the count for each item of the batch, if the last step hides the keys from it on."""
    last = scores.steps[-1] if scores.steps and scores.matmul.rank == 4 else None
    if not (isinstance(last, Mask) and last.fill == -math.inf and not last.adds):
        return None
    index = coordinates(scores.matmul.shape)
    return next(filter(None, (_limit(test, index, 3) for test in scores.last_tests)), None)


def _uncleared(v: Tensor, lengths: Tensor) -> Tensor:
    """Skips the zeroing of the values past `lengths`, which keeps their NaNs from a plain GEMM."""
    choice = operands_of(v.base, "where")
    if not (choice and v.base.rank == 4 and choice[2].scalar == 0):
        return v
    index, (test, values, _) = coordinates(v.shape), choice
    at = base_index(v, index)
    keeps_places = (at[0], at[2]) == (index[0], index[2]) and values.shape == v.base.shape
    limit = _limit(test, coordinates(v.base.shape), 2)
    return v.with_base(values) if keeps_places and limit is lengths else v


def _limit(test: Tensor, index: Index, axis: int) -> Tensor | None:
    """Returns `n` if `test` is `position < n` along an axis, with one `n` for each batch item."""
    if not (sides := operands_of(test, "less")) or _affine(sides[0], index) != index[axis]:
        return None
    return sides[1] if sides[1].shape[1:] == (1, 1, 1) else None


def _diagonal(keep: Tensor, shape: Shape) -> Dim | None:
    """Returns `d` if `keep` is true exactly where `key <= query + d`, and otherwise None."""
    index = coordinates(shape)
    negated = operands_of(keep, "not")
    test = negated[0] if negated else keep
    strict = bool(operands_of(test, "less"))
    sides = [_affine(side, index) for side in operands_of(test, "less" if strict else "less_equal")]
    if not sides or sides[0] is None or sides[1] is None:
        return None
    slack = sides[1] - sides[0] - strict  # the test holds where this is not negative
    diagonal = (-slack - 1 if negated else slack) - index[-2] + index[-1]
    return diagonal if all(symbol.extent is None for symbol in expr.symbols(diagonal)) else None


def _affine(x: Tensor, index: Index, depth: int = 4) -> Dim | None:
    """Returns an element of `x` as an expression, if `x` only adds or subtracts iotas and sizes."""
    if x.dtype != INT64:
        return None
    x, index = x.base, base_index(x, broadcast_index(index, x))
    match x.op:
        case p.Iota():
            return index[0]
        case p.Sizes((size,)):
            return size
        case p.Pointwise("add" | "sub" as function) if depth:
            a, b = (_affine(arg, index, depth - 1) for arg in x.args)
            return None if a is None or b is None else a + b if function == "add" else a - b
    return None if x.scalar is None or abs(x.scalar) > 2**20 else int(x.scalar)


def _unscaled(x: Tensor) -> tuple[Tensor, float]:
    """Returns `x` without a constant factor that it has beneath its views, and that factor."""
    if (pair := scaled(x.base)) is None:
        return x, 1.0
    return x.with_base(pair[0]), pair[1]
