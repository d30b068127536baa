"""The primitives that only the compiler creates, by lowering or by fusing other operations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cuonnx.ir.dtypes import HALVES, INTEGERS
from cuonnx.ir.extern.conv_pool import Sliding
from cuonnx.ir.primitives import ExternOp, Pointwise
from cuonnx.ir.symbolic.expr import Dim
from cuonnx.ir.tensor import Tensor


@dataclass(frozen=True)
class Inlined(Pointwise):
    """A copy that marks an operand which is not stored: its ExternOp computes it in a prologue."""


@dataclass(frozen=True)
class Linear(ExternOp):
    """`a @ b * alpha + bias`, then GELU in its tanh form. The bias is an optional third operand."""

    is_continuous = True

    alpha: float = 1.0
    gelu: bool = False


def is_weight_gemm(x: Tensor) -> bool:
    """True if `x` is a GEMM of a non-constant matrix with a constant weight matrix."""
    return isinstance(x.op, Linear) and x.rank == 2 and x.args[1].is_constant and not x.is_constant


def streams_weights(x: Tensor) -> bool:
    """True if `x` is a half-precision GEMM whose weights take the time, if its rows are few."""
    return is_weight_gemm(x) and x.dtype in HALVES and int(x.args[1].size) >= 1 << 22


@dataclass(frozen=True)
class WeightOnlyGemm(ExternOp):
    """A BlockMatMul without its dequantised matrix. The first operand's rows are whole blocks.

    The other operands are the codes, the scales and any zero points of one or more matrices of
    weights, whose results stand side by side.
    """

    is_continuous = True
    TILE = 16  # columns that a warp takes together, which must lie in one matrix and in one part

    bits: int
    block: int
    rows: tuple[int, int]  # the fewest and the most
    has_zeros: bool

    def siblings(self, args: Sequence[Tensor]) -> list[Sequence[Tensor]]:
        """Groups the operands by the matrix of weights that they belong to."""
        count = 2 + self.has_zeros
        return [args[n : n + count] for n in range(1, len(args), count)]


@dataclass(frozen=True)
class TiledConv(Sliding):
    """An implicit-GEMM convolution, with one row of weights for each output channel.

    In a row, the channels of each tap are padded to a multiple of 16 bytes. More zeros may follow.
    With no windows, the first operand is a matrix. Operands of one byte are integers if the result
    is, and otherwise the codes of float8_e4m3fn. See `ConvOperands` for the rest.
    """

    groups: int


@dataclass(frozen=True)
class Depthwise(Sliding):
    """A convolution whose groups each fit in one vector load, with as many outputs as inputs.

    The weights are [*taps, input of the group, channel].
    """


class ConvOperands(NamedTuple):
    """The operands of a convolution, or of a Linear, by their roles."""

    image: Tensor
    weights: Tensor
    bias: Tensor | None  # only for floats
    padding: Tensor | None  # only for integers: 16 bytes that stand for what lies outside the image
    computed: Tensor | None  # an Inlined function of the image, which takes its place

    @staticmethod
    def of(x: Tensor) -> ConvOperands:
        image, weights, *rest = x.args
        computed = rest.pop() if rest and isinstance(rest[-1].op, Inlined) else None
        third = rest[0] if rest else None
        bias, padding = (None, third) if x.dtype in INTEGERS else (third, None)
        return ConvOperands(image, weights, bias, padding, computed)


@dataclass(frozen=True)
class NormFactors(ExternOp):
    """What a group norm multiplies each channel of each image by, and what it then adds.

    The operands are the images as [batch, pixel, channel], and each channel's scale and shift.
    The result has the factors of all images, then their shifts, and then room for the kernel.
    """

    has_kernel = is_continuous = True
    PARTS = 256  # into which a batch is cut, besides its images

    groups: int
    epsilon: float

    def rows(self, batch: Dim) -> Dim:
        return 2 * batch + 2 * (batch + self.PARTS)


@dataclass(frozen=True)
class Bias:
    """A step of Attention that adds an operand to the scores."""


@dataclass(frozen=True)
class Mask:
    """A step of Attention that hides scores past a diagonal, or where a bool operand is false."""

    fill: float
    adds: bool  # the fill is added to a hidden score, instead of replacing it
    has_operand: bool
    diagonal: Dim | None  # query q sees the keys up to q + diagonal


@dataclass(frozen=True)
class Attention(ExternOp):
    """Fused attention: `softmax(steps(q @ k.T * scale)) @ v`.

    The operands are q, k and v as [batch, head, position, width], then those of the steps as
    [batch, head, query, key]. The result is [batch, query, head, width], ready for the next layer.
    k and v may have fewer heads than q, each shared by adjacent query heads (GQA).

    With `has_lengths`, a further operand has for each item of the batch the number of keys and
    values that count. The rest are never read, so they may hold anything. With `has_spans`, one
    more sums up the masks for each query; see `passes/attention_spans.py`.
    """

    has_kernel = True
    WIDEST = 256  # of the values; the queries and keys may be twice as wide on Hopper

    scale: float
    cap: float | None  # before the steps, a score becomes `tanh(score) * cap`
    steps: tuple[Bias | Mask, ...]
    zeroes_nan: bool  # a row whose softmax is NaN gives zeros
    has_lengths: bool
    has_spans: bool = False

    def split(self, args: Sequence[Tensor]) -> AttentionMasks:
        """Names the operands that follow q, k and v."""
        rest = [*args[3:]]
        spans = rest.pop() if self.has_spans else None
        lengths = rest.pop() if self.has_lengths else None
        return AttentionMasks(rest, lengths, spans)


class AttentionMasks(NamedTuple):
    masks: Sequence[Tensor]  # of the steps
    lengths: Tensor | None
    spans: Tensor | None
