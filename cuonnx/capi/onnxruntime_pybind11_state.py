"""cuonnx's errors, under all the names that onnxruntime has for them."""

from cuonnx.errors import (
    CudaError,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    NoSuchFile,
    Unsupported,
)

EPFail = CudaError
NoModel = InvalidProtobuf
NotImplemented = Unsupported
EngineError = ModelLoaded = RuntimeException = Fail

__all__ = [
    "EPFail",
    "EngineError",
    "Fail",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelLoaded",
    "NoModel",
    "NoSuchFile",
    "NotImplemented",
    "RuntimeException",
]
