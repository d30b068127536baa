"""InferenceSession."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cuonnx.api import providers as provider_table
from cuonnx.api.feeds import Feeds, check_names
from cuonnx.api.options import GraphOptimizationLevel, SessionOptions
from cuonnx.api.providers import CUDA, Options, Providers
from cuonnx.errors import InvalidArgument
from cuonnx.frontend.load import load
from cuonnx.frontend.model import Declaration, ModelMetadata
from cuonnx.ir.dtypes import Array
from cuonnx.runtime.engine import Engine, Settings

_NO_FALLBACK = "session.disable_cpu_ep_fallback"


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. A free size is its name, or None if it has none."""

    name: str
    type: str
    shape: list[int | str | None]


class InferenceSession:
    """A model that is ready to run. Threads may share it; it takes their calls one at a time.

    It runs on the GPU if there is one, unless `providers` puts the CPU first.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Options] | None = None,
        *,
        disabled_optimizers: Sequence[str] | None = None,
        enable_fallback: bool = True,
    ) -> None:
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise InvalidArgument(f"a model is a path or bytes, not {type(path_or_bytes).__name__}")
        self._options = options = sess_options or SessionOptions()
        if options.enable_profiling:
            warnings.warn("cuonnx ignores enable_profiling", stacklevel=2)
        self._provider_options = provider_table.choose(providers, provider_options)
        graph, self._metadata = load(path_or_bytes)
        self._graph = graph = replace(
            graph,
            inputs=_with_sizes(graph.inputs, options._fixed_sizes),
            outputs=_with_sizes(graph.outputs, options._fixed_sizes),
        )
        self._output_names = graph.output_names

        cuda = self._provider_options.get(CUDA)
        device = provider_table.open_device(cuda) if cuda else None
        settings = Settings(
            compiles=options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL,
            captures=bool(cuda and cuda["enable_cuda_graph"] == "1"),
            tunes=not options.use_deterministic_compute,
            falls_back_to_cpu=options._entries.get(_NO_FALLBACK) != "1",
        )
        self._feeds = Feeds(graph, device)
        self._engine = Engine(graph, device, settings)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: None = None,
    ) -> list[Array]:
        """The named outputs, or all of them, as new arrays.

        They are CuPy arrays if any feed is on the GPU, and NumPy arrays otherwise.
        """
        return self._engine.run(self._feeds(input_feed), self._outputs(output_names))

    def warmup(
        self, input_feed: Mapping[str, Any], output_names: Sequence[str] | None = None
    ) -> None:
        """Compile, tune and capture now for feeds of these sizes, instead of as calls earn it."""
        self._engine.run(self._feeds(input_feed), self._outputs(output_names), warm_up=True)

    def get_inputs(self) -> list[NodeArg]:
        return [_node_arg(d) for d in self._graph.inputs if d.name not in self._graph.initializers]

    def get_outputs(self) -> list[NodeArg]:
        return [_node_arg(d) for d in self._graph.outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [_node_arg(d) for d in self._graph.inputs if d.name in self._graph.initializers]

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_providers(self) -> list[str]:
        return list(self._provider_options)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: dict(options) for name, options in self._provider_options.items()}

    def get_session_options(self) -> SessionOptions:
        return self._options

    def _outputs(self, names: Sequence[str] | None) -> tuple[str, ...]:
        if not names:
            return self._output_names
        if isinstance(names, str):
            raise InvalidArgument(f"output_names must be a list, such as [{names!r}]")
        check_names("output", names, self._output_names)
        return tuple(names)


def _node_arg(declared: Declaration) -> NodeArg:
    return NodeArg(declared.name, declared.type, list(declared.shape or ()))


def _with_sizes(values: Sequence[Declaration], sizes: Mapping[Any, int]) -> tuple[Declaration, ...]:
    return tuple(
        replace(d, shape=d.shape and tuple(sizes.get(n, n) for n in d.shape)) for d in values
    )
