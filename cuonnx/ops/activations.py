"""Activation functions, written so that no intermediate value overflows."""

from __future__ import annotations

import math

from cuonnx.ir.dtypes import FLOAT64, FLOATS, computed
from cuonnx.ir.functions import (
    erf,
    exp,
    expm1,
    is_negative,
    log1p,
    maximum,
    minimum,
    softmax,
    tanh,
    where,
)
from cuonnx.ir.tensor import Axes, Tensor, apply, as_tensor
from cuonnx.ops.registry import one_of, op


@op()
def Relu(x: Tensor) -> Tensor:
    return maximum(x, 0)


@op()
def LeakyRelu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return PRelu(x, as_tensor(alpha, x.dtype))


@op(since=7)
def PRelu(x: Tensor, slope: Tensor) -> Tensor:
    return x * where(is_negative(x), slope, 1)


@op()
def Elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return where(is_negative(x), expm1(x) * alpha, x)


@op(since=6)
def Selu(
    x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> Tensor:
    return Elu(x, alpha=alpha) * gamma


@op()
def Celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return where(is_negative(x), expm1(x / alpha) * alpha, x)


@op()
def ThresholdedRelu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return where(x.cast(computed(x.dtype)) > alpha, x, 0)


@op()
def Shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    real = x.cast(computed(x.dtype) if x.dtype in FLOATS else FLOAT64)
    return where(real < -lambd, real + bias, where(real > lambd, real - bias, 0)).cast(x.dtype)


@op()
def Sigmoid(x: Tensor) -> Tensor:
    return apply("sigmoid", x)


@op()
def HardSigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return maximum(minimum(x * alpha + beta, 1), 0)


@op()
def HardSwish(x: Tensor) -> Tensor:
    return x * HardSigmoid(x, alpha=1 / 6)


@op()
def Swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * Sigmoid(x * alpha)


@op()
def Softplus(x: Tensor) -> Tensor:
    return maximum(x, 0) + log1p(exp(-abs(x)))


@op()
def Softsign(x: Tensor) -> Tensor:
    return x / (1 + abs(x))


@op()
def Mish(x: Tensor) -> Tensor:
    return x * tanh(Softplus(x))


@op()
def Gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    one_of("approximate", approximate, ["none", "tanh"])
    if approximate == "none":
        return x * 0.5 * (1 + erf(x * math.sqrt(0.5)))
    return x * 0.5 * (1 + tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)))


@op(since=13)
def Softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return softmax(x, axis)


@op(since=13)
def LogSoftmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return _log_softmax(x, axis)


# Before opset 13 Softmax and LogSoftmax normalise over all the axes from `axis` on.


@op(name="Softmax")
def _flat_softmax(x: Tensor, *, axis: int = 1) -> Tensor:
    return softmax(x, range(x.axis(axis), x.rank))


@op(name="LogSoftmax")
def _flat_log_softmax(x: Tensor, *, axis: int = 1) -> Tensor:
    return _log_softmax(x, range(x.axis(axis), x.rank))


def _log_softmax(x: Tensor, axes: Axes) -> Tensor:
    shifted = x - x.max(axes)
    # The largest term of the sum is 1, and adding the others to it could lose them in rounding.
    largest = shifted.cast(computed(x.dtype), rounds=False).equals(0)
    others = where(largest, 0, exp(shifted)).sum(axes) + (largest.cast(x.dtype).sum(axes) - 1)
    return shifted - log1p(others)
