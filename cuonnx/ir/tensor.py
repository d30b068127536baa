"""Lazy tensors: each is a primitive applied to other tensors, with a symbolic shape."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from cuonnx.errors import InvalidArgument
from cuonnx.ir import dtypes, folding
from cuonnx.ir import primitives as p
from cuonnx.ir.dtypes import BOOL, FLOATS, INT64, INTEGERS, NARROW, ON_GPU, STRING, Array, DType
from cuonnx.ir.scalar.table import REDUCTIONS, SCALARS, check_type
from cuonnx.ir.symbolic.expr import Dim, Expr, Shape, product
from cuonnx.ir.symbolic.guards import identical, is_one, simplified, size_hint, unguarded

Operand: TypeAlias = "Tensor | float | Expr"
Axes: TypeAlias = int | Iterable[int]

MAX_ELEMENTS = 2**59  # Any more, and a count of bytes might overflow int64.

_CAST = ON_GPU | {STRING}
_CARRIERS = p.Permute | p.Reshape | p.Slice | p.Cast  # These may carry an input that is empty.


class Tensor:
    """A node of the graph: the primitive `op` applied to `args`, with a shape and a type.

    Tensors compare by identity. `equals` is the elementwise comparison.
    """

    __slots__ = ("_base", "args", "dtype", "is_constant", "op", "origin", "shape")

    def __init__(
        self, op: p.Primitive, args: Sequence[Tensor], shape: Shape, dtype: DType, origin: str = ""
    ) -> None:
        self.op = op
        self.args = tuple(args)
        self.shape = shape
        self.dtype = dtype
        self.origin = origin  # the ONNX node that it came from
        self._base = args[0].base if isinstance(op, p.View) else None
        self.is_constant: bool = (  # True if it has the same value in every call
            op.foldable
            and all(arg.is_constant for arg in args)
            and all(isinstance(size, int) for size in (*shape, *getattr(op, "starts", ())))
        )

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def base(self) -> Tensor:
        """The tensor beneath any views of which this one is made."""
        return self._base or self

    @property
    def scalar(self) -> float | None:
        """The value of every element, if this is a view of a one-element constant, or None."""
        op = self.base.op
        return op.array.item() if isinstance(op, p.Constant) and op.array.size == 1 else None

    def views(self) -> Iterator[Tensor]:
        """Yields the views that lead from this tensor down to its `base`, outermost first."""
        x = self
        while isinstance(x.op, p.View):
            yield x
            x = x.args[0]

    def with_base(self, base: Tensor) -> Tensor:
        """Returns the same views of another tensor, which has the shape of this one's base."""
        for view in reversed([*self.views()]):
            base = Tensor(view.op, [base], view.shape, base.dtype)
        return base

    def axis(self, axis: int) -> int:
        return normal_axis(axis, self.rank)

    # Views

    def reshape(self, shape: Iterable[Dim]) -> Tensor:
        shape = tuple(shape)
        if product(shape) != self.size:
            raise InvalidArgument(f"cannot reshape {list(self.shape)} to {list(shape)}")
        return self.reshaped(shape)

    def reshaped(self, shape: Shape) -> Tensor:
        """Reshapes without checking that `shape` has the same number of elements."""
        if identical(shape, self.shape):
            return self
        if isinstance(self.op, p.Reshape):
            return self.args[0].reshaped(shape)
        if isinstance(self.op, p.Broadcast) and identical(_no_ones(shape), _no_ones(self.shape)):
            # Keep the broadcast outermost, where the next Pointwise can leave it out.
            pairs = zip(self.args[0].shape, self.shape, strict=True)
            inner = iter(own for own, size in pairs if not is_one(size))
            compact = tuple(1 if is_one(size) else next(inner) for size in shape)
            return self.args[0].reshaped(compact).broadcast(shape)
        return make(p.Reshape(), [self], shape, self.dtype)

    def unsqueeze(self, axes: Axes) -> Tensor:
        axes = [axes] if isinstance(axes, int) else list(axes)
        rank = self.rank + len(axes)
        new, old = normal_axes(axes, rank), iter(self.shape)
        return self.reshaped(tuple(1 if axis in new else next(old) for axis in range(rank)))

    def squeeze(self, axes: Axes) -> Tensor:
        gone = normal_axes(axes, self.rank)
        if any(self.shape[axis] != 1 for axis in gone):
            raise InvalidArgument(f"cannot squeeze axes {list(gone)} of {list(self.shape)}")
        return self.reshaped(tuple(n for axis, n in enumerate(self.shape) if axis not in gone))

    def permute(self, order: Iterable[int]) -> Tensor:
        order = tuple(order)
        if sorted(order) != list(range(self.rank)):
            raise InvalidArgument(f"{list(order)} is not an order of {self.rank} axes")
        if order == tuple(range(self.rank)):
            return self
        if isinstance(self.op, p.Permute):
            return self.args[0].permute(self.op.order[axis] for axis in order)
        return make(p.Permute(order), [self], tuple(self.shape[axis] for axis in order), self.dtype)

    @property
    def transposed(self) -> Tensor:
        """This tensor with its last two axes swapped."""
        return self.permute([*range(self.rank - 2), self.rank - 1, self.rank - 2])

    def slice(self, axis: int, start: Dim, length: Dim, step: int = 1) -> Tensor:
        """Returns `length` elements along `axis`, which must all be in range."""
        shape = put(self.shape, axis, length)
        if step == 1 and identical(shape, self.shape):
            return self
        steps = tuple(step if n == axis else 1 for n in range(self.rank))
        return make(p.Slice(put((0,) * self.rank, axis, start), steps), [self], shape, self.dtype)

    def flip(self, axis: int) -> Tensor:
        return self.slice(axis, self.shape[axis] - 1, self.shape[axis], -1)

    def broadcast(self, shape: Iterable[Dim]) -> Tensor:
        shape = tuple(shape)
        if identical(shape, self.shape):
            return self
        compact = self.compact(shape)
        if all(is_one(n) or not is_one(own) for own, n in zip(compact.shape, shape, strict=True)):
            return compact
        return make(p.Broadcast(), [compact], shape, self.dtype)

    def compact(self, shape: Shape) -> Tensor:
        """Returns this tensor in the rank of `shape`, without any Broadcast on top.

        Raises InvalidArgument unless the tensor can be broadcast to `shape`.
        """
        x = self.args[0] if isinstance(self.op, p.Broadcast) else self
        if x.rank > len(shape):
            raise InvalidArgument(f"cannot broadcast {list(self.shape)} to {list(shape)}")
        sizes: list[Dim] = [1] * (len(shape) - x.rank)
        for own, size in zip(x.shape, shape[len(sizes) :], strict=True):
            if is_one(own) or own == size:
                sizes.append(own)
            elif own == 1:
                sizes.append(1)
            else:
                raise InvalidArgument(f"cannot broadcast {list(self.shape)} to {list(shape)}")
        return x.reshaped(tuple(sizes))

    # Elementwise operations

    def cast(self, dtype: DType, *, rounds: bool = True) -> Tensor:
        if dtype == self.dtype:
            return self
        if not (self.dtype in _CAST and dtype in _CAST) and (self.dtype.kind, dtype) != ("c", BOOL):
            raise InvalidArgument(f"it cannot turn {self.dtype} into {dtype}")
        x = self.compact(self.shape)
        return make(p.Cast(x.dtype, dtype, rounds), [x], x.shape, dtype).broadcast(self.shape)

    def bitcast(self, dtype: DType) -> Tensor:
        if dtype == self.dtype:
            return self
        if dtype.itemsize != self.dtype.itemsize or dtype.hasobject or self.dtype.hasobject:
            raise InvalidArgument(f"the bits of {self.dtype} do not make a {dtype}")
        op = p.Bitcast(dtypes.held(self.dtype), dtypes.held(dtype))
        return make(op, [self], self.shape, dtype)

    def equals(self, other: Operand) -> Tensor:
        return apply("equal", self, other)

    def __add__(self, other: Operand) -> Tensor:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Tensor:
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> Tensor:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> Tensor:
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> Tensor:
        return apply("div", other, self)

    def __neg__(self) -> Tensor:
        return apply("neg", self)

    def __abs__(self) -> Tensor:
        return apply("abs", self)

    def __invert__(self) -> Tensor:
        return apply("not", self)

    def __and__(self, other: Operand) -> Tensor:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Tensor:
        return apply("or", self, other)

    def __xor__(self, other: Operand) -> Tensor:
        return apply("xor", self, other)

    def __lshift__(self, other: Operand) -> Tensor:
        return apply("shift_left", self, other)

    def __rshift__(self, other: Operand) -> Tensor:
        return apply("shift_right", self, other)

    def __lt__(self, other: Operand) -> Tensor:
        return apply("less", self, other)

    def __le__(self, other: Operand) -> Tensor:
        return apply("less_equal", self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return apply("less", other, self)

    def __ge__(self, other: Operand) -> Tensor:
        return apply("less_equal", other, self)

    __radd__ = __add__
    __rmul__ = __mul__

    # Reductions. They keep their axes, with size 1.

    def reduce(self, function: str, axes: Axes) -> Tensor:
        check_type(function, self.dtype)
        axes = tuple(n for n in normal_axes(axes, self.rank) if not is_one(self.shape[n]))
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(self.shape))
        if 0 in self.shape:
            return full(shape, REDUCTIONS[function].identity(self.dtype), self.dtype)
        return make(p.Reduce(function, axes), [self], shape, self.dtype) if axes else self

    def sum(self, axes: Axes) -> Tensor:
        return self.reduce("add", axes)

    def max(self, axes: Axes) -> Tensor:
        return self.reduce("max", axes)

    def min(self, axes: Axes) -> Tensor:
        return self.reduce("min", axes)

    def mean(self, axes: Axes) -> Tensor:
        axes = normal_axes(axes, self.rank)
        return self.sum(axes) / product(self.shape[axis] for axis in axes)


def make(op: p.Primitive, args: Sequence[Tensor], shape: Shape, dtype: DType) -> Tensor:
    """Returns a new tensor, constant-folded if possible.

    An empty tensor becomes a broadcast constant. All other dimensions are therefore at least 1, and
    backends need not handle empty tensors. The exception is an input on its way to a Concat, such
    as a KV cache.
    """
    if not isinstance(op, _CARRIERS | p.Concat):
        any(0 in arg.shape for arg in args)  # Evaluated only to record the guards.
    _check_sizes(shape)
    if 0 in _own_sizes(op, args, shape):
        return empty(tuple(0 if n == 0 else n for n in shape), dtype)
    shape = tuple(map(simplified, shape))
    if not isinstance(op, p.Input) and (folded := folding.fold(op, args, shape, dtype)):
        return Tensor(folded, [], shape, dtype)
    return Tensor(op, args, shape, dtype)


def empty(shape: Shape, dtype: DType) -> Tensor:
    filler = np.full((1,) * len(shape), "" if dtype == STRING else 0, dtype)
    return Tensor(p.Broadcast(), [constant(filler)], shape, dtype)


def _check_sizes(shape: Shape) -> None:
    """Checks the traced call's sizes. It records no guard: a later call fails as it allocates."""
    count = 1
    for size in map(size_hint, shape):
        count *= size or 1
        if not 0 < count <= MAX_ELEMENTS:
            raise InvalidArgument(f"no tensor can have the shape {list(shape)}")


def _own_sizes(op: p.Primitive, args: Sequence[Tensor], shape: Shape) -> list[Dim]:
    """Returns the dimensions that need a guard against 0: those not inherited from an input."""
    if isinstance(op, p.Input):
        return [size for size in map(unguarded, shape) if isinstance(size, int)]
    if not isinstance(op, _CARRIERS):
        return list(shape)
    inherited = [size for size in map(unguarded, args[0].shape) if not isinstance(size, int)]
    return [size for size in shape if unguarded(size) not in inherited]


def constant(array: Array, dtype: DType | None = None) -> Tensor:
    """Returns a constant tensor. With a half-precision `dtype`, the array may hold float32."""
    dtype = array.dtype if dtype is None else dtype
    if array.dtype in NARROW:
        array = array.view(dtypes.held(array.dtype))
    if array.size == 0:
        return make(p.Constant(array), [], array.shape, dtype)
    return Tensor(p.Constant(array), [], array.shape, dtype)


def from_sizes(values: Sequence[Dim], shape: p.Extents, dtype: DType = INT64) -> Tensor:
    """Returns a small integer tensor whose elements are these sizes, symbolic or not."""
    op = folding.of_sizes(values, shape, dtype)
    return constant(op.array) if isinstance(op, p.Constant) else Tensor(op, [], shape, dtype)


def as_tensor(value: Operand, dtype: DType) -> Tensor:
    """Returns a number or a size as a scalar tensor, without rounding it to half precision."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Expr):
        return from_sizes([value], ()).cast(dtype, rounds=False)
    if dtype == STRING:  # The zero of strings is the empty string.
        if value != 0:
            raise InvalidArgument("a string has no arithmetic")
        return constant(np.array("", STRING))
    return constant(np.array(value).astype(dtypes.computed(dtype)), dtype)


def full(shape: Iterable[Dim], value: Operand, dtype: DType) -> Tensor:
    return as_tensor(value, dtype).broadcast(shape)


def apply(function: str, *operands: Operand) -> Tensor:
    """Applies one of SCALARS with NumPy's broadcasting. Repeated elements are computed once."""
    typed = operands[1:] if function == "where" else operands
    found = {x.dtype for x in typed if isinstance(x, Tensor)}
    if len(found) != 1:
        raise InvalidArgument(f"operands differ in type: {', '.join(sorted(map(str, found)))}")
    (dtype,) = found
    check_type(function, dtype)
    tensors = [as_tensor(x, dtype) for x in operands]
    if function == "where" and tensors[0].dtype != BOOL:
        raise InvalidArgument(f"a condition must be bool, not {tensors[0].dtype}")
    if function in ("div", "mod", "fmod") and dtype in INTEGERS:
        tensors[1] = apply("divisor", tensors[1])
    shape, args, least = align(tensors)
    result = _shortcut(function, args) or make(
        p.Pointwise(function), args, least, BOOL if SCALARS[function].predicate else dtype
    )
    return result.broadcast(shape)


def align(tensors: Sequence[Tensor]) -> tuple[Shape, list[Tensor], Shape]:
    """Returns the broadcast shape, the compact form of each tensor, and the shape those span."""
    shape = broadcast_shapes(*(x.shape for x in tensors))
    args = [x.compact(shape) for x in tensors]
    least = (1 if all(is_one(x.shape[n]) for x in args) else size for n, size in enumerate(shape))
    return shape, args, tuple(least)


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Returns the shape that `shapes` broadcast to, with guards on symbolic dimensions."""
    result: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            # Equality is tested first, so that a batch of 1 is not mistaken for a broadcast.
            if is_one(result[axis]):
                result[axis] = size
            elif is_one(size) or size == result[axis] or size == 1:
                continue
            elif result[axis] == 1:
                result[axis] = size
            else:
                listed = " and ".join(str(list(shape)) for shape in shapes)
                raise InvalidArgument(f"cannot broadcast {listed}")
    return tuple(result)


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InvalidArgument(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def normal_axes(axes: Axes, rank: int) -> tuple[int, ...]:
    given = [axes] if isinstance(axes, int) else list(axes)
    unique = {normal_axis(axis, rank) for axis in given}
    if len(unique) < len(given):
        raise InvalidArgument(f"axes {given} name one axis twice")
    return tuple(sorted(unique))


def put(shape: Shape, axis: int, size: Dim) -> Shape:
    """Returns `shape` with the dimension at `axis` replaced by `size`."""
    return (*shape[:axis], size, *shape[axis + 1 :])


def _no_ones(shape: Shape) -> list[Dim]:
    return [size for size in shape if not is_one(size)]


def _shortcut(function: str, args: Sequence[Tensor]) -> Tensor | None:
    """Applies exact identities that keep masks small. Exporters begin with `arange(n) >= 0`."""
    match function, args:
        case "less_equal", [zero, x] if zero.scalar == 0 and isinstance(x.base.op, p.Iota):
            return as_tensor(True, BOOL)
        case "and", [true, x] if true.scalar is True:
            return x
        case "and", [x, true] if true.scalar is True:
            return x
        case "add", [x, zero] if zero.scalar == 0 and x.dtype not in FLOATS:
            return x
        case "mul", [x, one] if one.scalar == 1:
            return x
    return None
