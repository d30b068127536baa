"""The errors cuonnx raises. Their names are onnxruntime's, where it has one."""


class Error(Exception):
    """The base of every error of cuonnx's own."""


class Fail(Error):
    """Something outside the model and its feeds went wrong."""


class InvalidArgument(Error):
    """A feed, a name or an option does not suit the model."""


class InvalidGraph(Error):
    """The model breaks the rules of ONNX."""


class InvalidProtobuf(Error):
    """The file is not an ONNX model."""


class NoSuchFile(Error):
    """The model's file does not exist."""


class Unsupported(Error):
    """The model is valid, but needs something that cuonnx lacks."""


class MissingInput(InvalidArgument, ValueError):
    """A required feed was left out. onnxruntime raises ValueError for this."""
