"""The transforms that the models of ai.onnx.ml apply to their scores."""

from __future__ import annotations

import math

from cuonnx.ir.functions import softmax, where
from cuonnx.ir.tensor import Tensor, apply
from cuonnx.ops.registry import one_of

ML = "ai.onnx.ml"
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")  # by their codes


def post_transform(scores: Tensor, name: str) -> Tensor:
    """Applies one of TRANSFORMS along the last axis."""
    one_of("post_transform", name, TRANSFORMS)
    if name == "SOFTMAX":
        return softmax(scores, -1)
    if name == "LOGISTIC":
        return apply("sigmoid", scores)
    if name == "SOFTMAX_ZERO":  # A score of about 0 stands for a class that is ruled out.
        largest = scores.max(-1)
        weights = where(
            abs(scores) > 1e-7, apply("exp", scores - largest), scores * apply("exp", -largest)
        )
        return weights / weights.sum(-1)
    return _probit(scores) if name == "PROBIT" else scores


def _probit(p: Tensor) -> Tensor:
    """Inverts the normal distribution by Winitzki's approximation, as onnxruntime does."""
    x, a = 2 * p - 1, 0.147
    log = apply("log", (1 - x) * (1 + x))
    middle = 2 / (math.pi * a) + log / 2
    root = apply("sqrt", apply("sqrt", middle * middle - log / a) - middle)
    return math.sqrt(2) * where(x < 0, -root, root)
