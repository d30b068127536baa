"""Captures CUDA graphs without disturbing the program's other threads.

While a stream is being captured, CUDA refuses to wait for that stream's whole context, as
`torch.cuda.synchronize()` does. So captures use a stream of a green context. That shares the
primary context's memory, kernels and SMs, but CUDA does not count its streams among the primary's.

Importing this module needs the CUDA extra.
"""

from __future__ import annotations

import functools
import logging
import threading
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import cupy
from cuda.bindings import driver
from cupy.cuda import runtime

from cuonnx.cuda.contexts import Owned
from cuonnx.cuda.errors import checked
from cuonnx.cuda.protocol import LaunchFn, sequence
from cuonnx.errors import CudaError

_INVALIDATED = 901  # a cudaError_t
_GREEN_STREAMS = 12050  # the first version of the driver that has them
_log = logging.getLogger("cuonnx")

lock = threading.Lock()  # is held during a capture


def capture(launches: Sequence[LaunchFn], index: int) -> LaunchFn:
    """Captures `launches` on the GPU of this index, which is current. Returns their replay."""
    try:
        with lock:
            stream = _stream(index)
            try:
                stream.begin_capture(runtime.streamCaptureModeRelaxed)
                sequence(launches)(stream.ptr)
            finally:
                graph = Owned(stream.end_capture())
    except runtime.CUDARuntimeError as error:
        if error.status != _INVALIDATED:
            raise
        _log.warning("another thread broke off a capture, so these sizes run without a graph")
        return sequence(launches)
    return lambda stream: runtime.graphLaunch(graph.resource.graphExec, stream)


def external_stream(handle: int) -> Any:
    return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))


@functools.cache
def _stream(index: int) -> Any:
    """Gives the stream for all captures on a GPU, which is an ordinary one if it must be."""
    if runtime.driverGetVersion() >= _GREEN_STREAMS:
        (device,) = checked(driver.cuDeviceGet(index))
        try:
            kind = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
            (all_sms,) = checked(driver.cuDeviceGetDevResource(device, kind))
            (resources,) = checked(driver.cuDevResourceGenerateDesc([all_sms], 1))
            flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
            (context,) = checked(driver.cuGreenCtxCreate(resources, device, int(flags)))
            flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
            (handle,) = checked(driver.cuGreenCtxStreamCreate(context, int(flags), 0))
            return external_stream(int(handle))
        except CudaError as error:
            _log.info("graphs are captured in the primary context: %s", error)
    return cupy.cuda.Stream(non_blocking=True)
