"""Matmuls and convolutions of 8-bit integers, which accumulate exactly in int32."""

from __future__ import annotations

from typing import Any

from cuonnx.errors import InvalidArgument
from cuonnx.ir.dtypes import FLOAT32
from cuonnx.ir.extern.conv_pool import IntegerConv
from cuonnx.ir.extern.quantized import BYTES, integer_convolve, integer_matmul
from cuonnx.ir.functions import channels_first, channels_last
from cuonnx.ir.tensor import Tensor, put
from cuonnx.ops.quantization import spread, to_integers
from cuonnx.ops.registry import Ints, op
from cuonnx.ops.windows import place, unplaced


@op(since=10)
def MatMulInteger(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return integer_matmul(a, b, a_zero and _by_rows(a_zero), b_zero)


@op(since=10)
def QLinearMatMul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    acc = MatMulInteger(a, b, a_zero, b_zero)
    return requantized(acc, _by_rows(a_scale), b_scale, _by_rows(y_scale), _by_rows(y_zero))


@op(since=10)
def ConvInteger(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    if x.rank < 3 or w.rank != x.rank or x.dtype not in BYTES or w.dtype not in BYTES:
        raise InvalidArgument("it needs 8-bit integers of one rank, which is 3 or more")
    w = w.reshaped(tuple(map(int, w.shape)))
    if group < 1 or w.shape[0] % group or x.shape[1] != w.shape[1] * group:
        raise InvalidArgument(f"the channels do not make {group} groups that fit the weights")
    if 0 in w.shape[2:] or (kernel_shape and tuple(kernel_shape) != w.shape[2:]):
        raise InvalidArgument(f"the weights do not hold a kernel of shape {list(kernel_shape)}")
    windows = unplaced([*map(int, w.shape[2:])], strides, dilations, x.rank - 2)
    placement = place(x.shape[2:], windows, auto_pad, pads)
    x, w = channels_last(x.reshaped(put(x.shape, 1, w.shape[1] * group))), channels_last(w)
    x_zero, w_zero = x_zero and x_zero.reshape(()), w_zero and spread(w_zero, w, 0)
    kind, shape = IntegerConv(tuple(placement.windows), group), (*placement.outputs, w.shape[0])
    return channels_first(integer_convolve(x, w, x_zero, w_zero, kind, (x.shape[0], *shape)))


@op(since=10)
def QLinearConv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    acc = channels_last(ConvInteger(x, w, x_zero, w_zero, **attributes))
    acc = acc + spread(bias, acc, -1) if bias else acc
    x_scale, y_scale, y_zero = (value.reshape(()) for value in (x_scale, y_scale, y_zero))
    return channels_first(requantized(acc, x_scale, spread(w_scale, acc, -1), y_scale, y_zero))


def requantized(
    acc: Tensor, a_scale: Tensor, b_scale: Tensor, y_scale: Tensor, y_zero: Tensor
) -> Tensor:
    """Rescales int32 accumulators to the scale, zero point and dtype of the output."""
    factor = a_scale.cast(FLOAT32) * b_scale.cast(FLOAT32) / y_scale.cast(FLOAT32)
    factor = factor.reshaped(()) if factor.size == 1 else factor.compact(acc.shape)
    return to_integers(acc.cast(FLOAT32) * factor, y_zero.cast(FLOAT32), y_zero.dtype)


def _by_rows(values: Tensor) -> Tensor:
    """Reshapes the left operand's scales or zero points, so that a vector applies row by row."""
    if values.rank != 1:
        return values
    return values.reshaped(()) if values.size == 1 else values.unsqueeze(1)
