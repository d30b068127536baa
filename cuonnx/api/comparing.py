"""Gets every tensor of one call, from cuonnx and from a reference."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import onnx

from cuonnx.api import arrays
from cuonnx.api.providers import CPU, Choice
from cuonnx.api.runner import Runner
from cuonnx.api.setup import Setup
from cuonnx.errors import Fail, InvalidArgument
from cuonnx.frontend.model import Graph
from cuonnx.insight.compare import Comparison
from cuonnx.insight.taps import Taps
from cuonnx.ir.values import Value


def compare(
    runner: Runner, setup: Setup, given: Mapping[str, Any], reference: str, tolerance: float
) -> Comparison:
    if reference not in ("numpy", "onnxruntime"):
        raise InvalidArgument(f"the reference must be 'numpy' or 'onnxruntime', not {reference!r}")
    if not (isinstance(tolerance, int | float) and tolerance >= 0):
        raise InvalidArgument(f"the tolerance must be a number from 0 up, not {tolerance!r}")
    runner.executor.check_open()
    graph, feeds = runner.graph, {name: _on_host(x) for name, x in runner.feeds(given).items()}
    taps = Taps(graph)

    def computed(model: Graph, chosen: Choice, names: Sequence[str]) -> list[Value]:
        """A new runner draws the same random numbers, and takes its large arena with it."""
        fresh = Runner(model, setup.options, chosen, seed=0)
        try:
            return fresh.run(names, feeds, None)
        finally:
            fresh.executor.close()

    if reference == "numpy":
        expected = taps.tensors(computed(taps.graph, {CPU: {}}, taps.outputs))
    else:
        expected = _from_onnxruntime(setup.source, taps.names, feeds)
    actual = taps.tensors(computed(taps.graph, runner.providers, taps.outputs))
    plain = dict(zip(graph.output_names, computed(graph, runner.providers, ()), strict=True))
    return Comparison(graph, feeds, actual, plain, expected, reference, tolerance)


def real_onnxruntime() -> ModuleType:
    try:
        import onnxruntime
    except ImportError as error:
        raise Fail(f"{error}; install onnxruntime or onnxruntime-gpu") from None
    if hasattr(onnxruntime, "patch_onnxruntime"):
        raise Fail("cuonnx stands in for onnxruntime in this process, so it cannot be its peer")
    module: ModuleType = onnxruntime
    return module


def _from_onnxruntime(
    source: str | bytes, names: Sequence[str], feeds: Mapping[str, Value]
) -> dict[str, Value]:
    """On the CPU and unoptimised, where it follows the graph most closely."""
    ort = real_onnxruntime()
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    try:
        if isinstance(source, bytes):
            model = onnx.load_model_from_string(source)
        else:
            model = onnx.load(source, "protobuf", load_external_data=False)
            entry = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(entry, os.path.dirname(os.path.realpath(source)))
        declared = {output.name for output in model.graph.output}
        model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in names if n not in declared)
        session = ort.InferenceSession(model.SerializeToString(), options, [CPU])
        return dict(zip(names, session.run(names, feeds), strict=True))
    except Exception as error:  # Its exceptions have no other base.
        raise Fail(f"onnxruntime cannot run this: {error}") from error


def _on_host(value: Value) -> Value:
    if value is None or isinstance(value, list):
        return value and [*map(arrays.to_host, value)]
    return arrays.to_host(value)
