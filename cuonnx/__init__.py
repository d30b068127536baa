"""An ONNX inference engine on CuPy, with the interface of onnxruntime."""

from cuonnx import backend
from cuonnx.api.options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, SessionOptions
from cuonnx.api.providers import get_all_providers, get_available_providers, get_device
from cuonnx.api.session import InferenceSession, NodeArg
from cuonnx.errors import (
    Error,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    NoSuchFile,
    Unsupported,
)

__version__ = "0.1.0"

__all__ = [
    "Error",
    "ExecutionMode",
    "ExecutionOrder",
    "Fail",
    "GraphOptimizationLevel",
    "InferenceSession",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "NoSuchFile",
    "NodeArg",
    "SessionOptions",
    "Unsupported",
    "backend",
    "get_all_providers",
    "get_available_providers",
    "get_device",
]
