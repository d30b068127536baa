"""The ONNX operators, by family. Importing this package registers them all."""

from cuonnx.ops import (  # noqa: F401
    activations,
    attention,
    constants,
    control,
    convolution,
    elementwise,
    indexing,
    interpolation,
    linalg,
    normalization,
    padding,
    pooling,
    reductions,
    resizing,
    shapes,
)
from cuonnx.ops.registry import Operator, find

__all__ = ["Operator", "find"]
