"""InferenceSession, the entry point of cuonnx. Pickles name this module, so it cannot move."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Self

from cuonnx.api import pickling
from cuonnx.api.caller import warn
from cuonnx.api.compare import at_full_precision, compare, compare_models, names_engine
from cuonnx.api.drawing import draw
from cuonnx.api.examples.feeds import ExampleFeeds, Shapes, example_feeds
from cuonnx.api.opening import open_model
from cuonnx.api.ort.binding import BindingError, IOBinding
from cuonnx.api.ort.chrome_trace import ChromeTrace
from cuonnx.api.ort.options import RunOptions, SessionOptions
from cuonnx.api.ort.ortvalue import OrtValue
from cuonnx.api.ort.providers import CUDA, Choice, Options, Providers, choose, parse
from cuonnx.api.sources import Model, resolve
from cuonnx.api.state import SessionState
from cuonnx.api.summary import summary
from cuonnx.errors import Error, InvalidArgument
from cuonnx.frontend.model import Declaration, Graph, ModelMetadata
from cuonnx.insight.compare import TOLERANCE, Comparison
from cuonnx.insight.explain import Explanation, explain
from cuonnx.insight.graph import ModelGraph
from cuonnx.insight.profile import Profile, profile
from cuonnx.ir.dtypes import Array
from cuonnx.runtime.dispatch.frame import Observer
from cuonnx.runtime.dispatch.states import NO_STATES, States
from cuonnx.views import Displayable
from cuonnx.views.parts import View

# Programs subclass sessions and add attributes, so a session has few of its own.
_ORT_ATTRIBUTES = ("_model_path", "_providers", "_provider_options")
_ATTRIBUTES = (*_ORT_ATTRIBUTES, "_model_description", "_made_from", "_session_state")


@dataclass(frozen=True)
class NodeArg:
    """Describes an input or an output. A symbolic dimension is its name, or None if it has none."""

    name: str
    type: str
    shape: list[int | str | None]


class InferenceSession(Displayable):
    """A model that is ready to run. Threads may share it.

    `path_or_bytes` is a path, an `hf://` address, bytes or an `onnx.ModelProto`. The session runs
    on the GPU if there is one, unless `providers` puts the CPU first. With `enable_fallback=False`,
    asking for a GPU that cannot be used raises an error.
    """

    def __init__(
        self,
        path_or_bytes: Model,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Options] | None = None,
        *,
        disabled_optimizers: Sequence[str] | None = None,
        enable_fallback: bool = True,
        **unknown: object,
    ) -> None:
        for name in unknown:
            warn(f"cuonnx ignores the argument {name!r}")
        if not isinstance(sess_options, SessionOptions | None):
            found = type(sess_options)
            raise InvalidArgument(f"sess_options must be cuonnx.SessionOptions, not {found}")
        options = (sess_options or SessionOptions())._snapshot()
        source, address = resolve(path_or_bytes, options)
        self._model_path = source if isinstance(source, str) else None
        source = os.path.join(os.getcwd(), source) if isinstance(source, str) else source
        self._made_from = pickling.Setup(source, options, {}, bool(enable_fallback), address)
        self._open_model(providers or options._default_providers, provider_options)

    def _open_model(
        self, providers: Providers | None, provider_options: Sequence[Options] | None
    ) -> None:
        source, options = self._made_from.source, self._made_from.options
        trace = ChromeTrace(options.profile_file_prefix) if options.enable_profiling else None
        try:
            # Errors name the path as the program gave it.
            graph, self._model_description = open_model(self._model_path or source, options)
            self._start(graph, providers, provider_options, trace)
        except Error:
            if trace:
                trace.discard()
            raise
        if trace:
            trace.add("session_initialization", 0)

    # Running

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
        *,
        override: Mapping[str, Any] | None = None,
    ) -> list[Array]:
        """Runs the model, and returns the named tensors as new, writable arrays.

        `None` or `[]` names all the outputs. The results are CuPy arrays if any feed is a GPU
        array, and NumPy arrays otherwise. `override` gives values that replace any of the graph's
        tensors in this call.
        """
        return self._session_state.run(output_names, input_feed, run_options, override=override)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Array], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Starts a call on one of the session's threads, and returns without waiting for it.

        That thread then calls `callback(outputs, user_data, error)`, where `error` is the message
        of a failure, or `""`.
        """
        state = self._session_state
        state.check_open()
        state.wait_for_feeds(input_feed)
        names, feeds = state.outputs(output_names), dict(input_feed)

        def work() -> None:
            try:
                outputs, message = self._run_in_state(names, feeds, run_options), ""
            except Error as error:
                outputs, message = [], str(error)
            callback(outputs, user_data, message)

        state.worker.submit(work).add_done_callback(Future.result)  # This logs any exception.

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """Like `run`, but returns OrtValues, which are on the host."""
        feeds = input_dict_ort_values
        return [*map(OrtValue, self._run_in_state(output_names, feeds, run_options, True))]

    def create_ortvalue_from_shape_and_type(
        self,
        shape: Sequence[int],
        element_type: Any,
        device_type: str,
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        """Allocates an uninitialised tensor, which any session can use."""
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, device_type, device_id)

    def io_binding(self) -> IOBinding:
        """Returns a new IOBinding for this session, with nothing bound."""
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        """Runs with the bound inputs, and returns when the bound outputs are complete."""
        if getattr(iobinding, "_session", None) is not self:
            raise BindingError("the binding is not one of this session's")
        iobinding._run(run_options)

    def warmup(
        self, input_feed: Mapping[str, Any], output_names: Sequence[str] | None = None
    ) -> None:
        """Compiles, autotunes and captures a CUDA graph now, for feeds of these shapes."""
        self._session_state.run(output_names, input_feed, None, warm_up=True, traced=False)

    def end_profiling(self) -> str:
        """Writes the profile and returns its file name, or "" if profiling is off."""
        name = self._session_state.trace.end() if self._session_state.trace else ""
        self._session_state.trace = None
        return name

    def get_profiling_start_time_ns(self) -> int:
        """Returns the nanoseconds from 1970 to the profile's start, or 0 if profiling is off."""
        trace = self._session_state.trace
        return trace.start_time_ns if trace else 0

    def close(self) -> None:
        """Frees the session's memory and closes its files, once the calls in progress have ended.

        The end of a `with` block does the same. Outputs stay valid.
        """
        self._session_state.close()
        self._session_state.graph.files.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run_in_state(
        self,
        names: Sequence[str] | None,
        feeds: Mapping[str, Any],
        options: RunOptions | None,
        outputs_on_host: bool | None = None,
        states: States = NO_STATES,
    ) -> list[Array]:
        """Runs a call of any kind, at a point where a subclass can step in."""
        state = self._session_state
        return state.run(names, feeds, options, outputs_on_host=outputs_on_host, states=states)

    # Looking inside

    def example_feeds(self, shapes: Shapes | None = None) -> ExampleFeeds:
        """Generates feeds that fit the model.

        `shapes` maps an input to its shape, or a dimension to its size.
        """
        (state := self._inspected_state()).check_open()
        return example_feeds(state.graph, shapes)

    def explain(
        self, input_feed: Mapping[str, Any], output_names: Sequence[str] | None = None
    ) -> Explanation:
        """Runs one call, and reports its kernel launches, their nodes and their CUDA source."""
        state = self._inspected_state()
        return explain(state.graph, state.dispatcher, self._observed(output_names, input_feed))

    def profile(
        self, input_feed: Mapping[str, Any], output_names: Sequence[str] | None = None
    ) -> Profile:
        """Runs a call many times, and reports the time of each launch and node."""
        return profile(self._inspected_state().dispatcher, self._observed(output_names, input_feed))

    def compare(
        self,
        input_feed: Mapping[str, Any],
        reference: Model | InferenceSession = "numpy",
        *,
        tolerance: float = TOLERANCE,
    ) -> Comparison:
        """Reports the error of each tensor against a reference.

        The reference is `"numpy"`, `"onnxruntime"`, another model or another session.
        """
        state, setup = self._inspected_state(), self._made_from
        if isinstance(reference, InferenceSession):
            other = reference._inspected_state(), reference._made_from
            return compare_models(state, setup, input_feed, *other, tolerance)
        if names_engine(reference):
            return compare(state, setup, input_feed, reference, tolerance)
        with InferenceSession(reference, providers=at_full_precision(state.providers)) as opened:
            return self.compare(input_feed, opened, tolerance=tolerance)

    def graph(
        self,
        feeds: Mapping[str, Any] | None = None,
        reference: str | None = "numpy",
        *,
        tolerance: float = TOLERANCE,
    ) -> ModelGraph:
        """Draws the model. With feeds, it adds what `explain`, `profile` and `compare` find."""
        state, name = self._inspected_state(), self._model_description.metadata.graph_name
        title = os.path.basename(self._model_path) if self._model_path else name
        return draw(state, self._made_from, title, feeds, reference, tolerance)

    def _inspected_state(self) -> SessionState:
        """Returns the state that reports look into. A subclass may have none."""
        return self._session_state

    def _observed(
        self, names: Sequence[str] | None, feeds: Mapping[str, Any]
    ) -> Callable[[Observer | None], object]:
        """Returns a function that runs this call with a given Observer."""
        state = self._session_state
        state.check_open()
        return lambda observer: state.run(names, feeds, None, traced=False, observer=observer)

    def _view(self) -> View:
        name = self._made_from.address or self._model_path
        return summary(self._session_state, name, self._model_description.metadata)

    # The model

    def get_inputs(self) -> list[NodeArg]:
        """Describes the inputs that have no initializer."""
        return [*map(_node_arg, self._model_description.inputs)]

    def get_outputs(self) -> list[NodeArg]:
        """Describes the outputs, with the sizes that the model declares or implies."""
        return [*map(_node_arg, self._model_description.outputs)]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Describes the initializers that are also inputs, and so may be fed."""
        return [*map(_node_arg, self._model_description.overridable)]

    def get_modelmeta(self) -> ModelMetadata:
        """Returns the model's metadata."""
        return self._model_description.metadata

    def get_session_options(self) -> SessionOptions:
        """Returns the session's own copy of its options."""
        return self._made_from.options

    # Providers

    def get_providers(self) -> list[str]:
        """Returns the providers that the session really uses, with the preferred one first."""
        return list(self._session_state.providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """Returns the options of each provider in use, as strings, with their defaults."""
        return copy.deepcopy(self._session_state.providers)

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Options] | None = None
    ) -> None:
        """Moves the session to other providers. If that fails, the session is unchanged."""
        previous = self._session_state
        if not previous.is_open:  # A forked child may still leave its parent's GPU.
            previous.check_open()
        previous.graph.files.check()
        self._start(previous.graph, providers, provider_options, previous.trace)
        previous.close()

    def disable_fallback(self) -> None:
        """Makes a later request for an unusable GPU raise, instead of falling back to the CPU."""
        self._made_from = self._made_from._replace(falls_back=False)

    def enable_fallback(self) -> None:
        """Lets a later request for an unusable GPU fall back to the CPU, with a warning."""
        self._made_from = self._made_from._replace(falls_back=True)

    def _start(
        self,
        graph: Graph,
        providers: Providers | None,
        provider_options: Sequence[Options] | None,
        trace: ChromeTrace | None,
    ) -> None:
        """Chooses the providers, and replaces the session's state with a new one on them."""
        options = self._made_from.options
        wanted = self._preferred(parse(providers, provider_options))
        chosen = choose(wanted, may_fall_back=self._made_from.falls_back and options._allows_cpu)
        self._session_state = SessionState(graph, options, chosen, trace)
        graph.files.keep_on_host(CUDA not in chosen)
        self._made_from = self._made_from._replace(wanted=wanted)
        self._providers, self._provider_options = self.get_providers(), self.get_provider_options()

    def _preferred(self, wanted: Choice) -> Choice:
        """Lets a subclass change the providers that the program has asked for."""
        return wanted

    # Pickling

    def __getstate__(self) -> dict[str, Any]:
        """Returns the model's path, address or bytes, the options, and a program's attributes."""
        added = {name: value for name, value in vars(self).items() if name not in _ATTRIBUTES}
        return pickling.to_state(self._made_from) | {"attributes": added}

    def __setstate__(self, state: dict[str, Any]) -> None:
        InferenceSession.__init__(self, **pickling.session_arguments(state))
        vars(self).update(state["attributes"])


def _node_arg(declared: Declaration) -> NodeArg:
    shape = None if declared.is_sequence else declared.shape  # That would be its elements'.
    return NodeArg(declared.name, declared.type, list(shape or ()))
