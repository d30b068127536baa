"""Running one operator by itself."""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence
from typing import Any

from cuonnx import ops
from cuonnx.api import providers
from cuonnx.api.options import NO_CPU_FALLBACK, SessionOptions
from cuonnx.api.session import InferenceSession
from cuonnx.errors import Fail, InvalidArgument, Unsupported
from cuonnx.frontend.single import one_node
from cuonnx.ir.values import Value

_MOST_SESSIONS = 64
_log = logging.getLogger("cuonnx")


def run_node(op_type: str, inputs: Sequence[Any], /, **attributes: Any) -> list[Value]:
    """The outputs of one operator, on the GPU if there is one. An input left out is None.

    Besides its attributes, it takes `domain`, `opset`, and the number of `outputs`.
    """
    return _run(op_type, inputs, attributes, gpu_only=False)


def try_run_cuda(op_type: str, inputs: Sequence[Any], /, **attributes: Any) -> list[Value] | None:
    """Like `run_node`, but None if the GPU cannot serve it. Bad input still raises."""
    if not providers.find_gpus()[0]:
        return None
    try:
        return _run(op_type, inputs, attributes, gpu_only=True)
    except (Fail, Unsupported) as error:
        _log.info("%s is left to the caller: %s", op_type, error)
        return None


def _run(
    op_type: str, inputs: Sequence[Any], attributes: dict[str, Any], *, gpu_only: bool
) -> list[Value]:
    if not isinstance(inputs, list | tuple):
        raise InvalidArgument(f"the inputs must be a list, not {type(inputs).__name__}")
    model = one_node(op_type, [x is not None for x in inputs], attributes)
    for declared, x in zip(model.graph.input, (x for x in inputs if x is not None), strict=True):
        if isinstance(x, list) and all(hasattr(element, "shape") for element in x) and x:
            declared.type.sequence_type.SetInParent()
    (opset,) = model.opset_import
    operator = ops.find(opset.domain, op_type, opset.version)
    session = _session(model.SerializeToString(), operator, gpu_only)
    return session.run(None, {f"input {n}": x for n, x in enumerate(inputs) if x is not None})


@functools.lru_cache(_MOST_SESSIONS)
def _session(model: bytes, operator: object, gpu_only: bool) -> InferenceSession:
    """`operator` is in the key because a user may register theirs anew."""
    options = SessionOptions()
    options.add_session_config_entry(NO_CPU_FALLBACK, str(int(gpu_only)))
    return InferenceSession(model, options)
