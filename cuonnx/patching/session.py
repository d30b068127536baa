"""The sessions of a patched program, which hand to onnxruntime what cuonnx cannot run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

from cuonnx.api.caller import warn
from cuonnx.api.ort.binding import BindingError, IOBinding
from cuonnx.api.ort.options import RunOptions
from cuonnx.api.ort.providers import CUDA, DEFAULTS, Choice, Options, Providers, pair_up
from cuonnx.api.session import InferenceSession, NodeArg
from cuonnx.api.state import SessionState
from cuonnx.errors import CompilationError, Error, InvalidArgument, InvalidGraph, Unsupported
from cuonnx.frontend.initializers import NoFolder
from cuonnx.frontend.model import ModelMetadata
from cuonnx.frontend.modelfile import reread
from cuonnx.ir.dtypes import Array
from cuonnx.patching import installed
from cuonnx.patching.fallback import FallbackState
from cuonnx.runtime.dispatch.states import NO_STATES, States
from cuonnx.views.parts import View

# onnxruntime runs some models that break the standard, so it decides on those too.
_REFUSALS = (Unsupported, InvalidGraph, CompilationError, NoFolder)


class Session(InferenceSession):
    """A session that moves to the installed onnxruntime if cuonnx refuses its model or a call."""

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
        *,
        override: Mapping[str, Any] | None = None,
    ) -> list[Array]:
        if override is not None:
            return super().run(output_names, input_feed, run_options, override=override)
        return self._run_in_state(output_names, input_feed, run_options)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        try:
            super().run_with_iobinding(iobinding, run_options)
        except Error as error:
            if not self._fallback_state:
                raise
            raise BindingError(*error.args) from None

    def get_inputs(self) -> list[NodeArg]:
        real = self._fallback_state
        return _node_args(real.session.get_inputs()) if real else super().get_inputs()

    def get_outputs(self) -> list[NodeArg]:
        real = self._fallback_state
        return _node_args(real.session.get_outputs()) if real else super().get_outputs()

    def get_overridable_initializers(self) -> list[NodeArg]:
        if real := self._fallback_state:
            return _node_args(real.session.get_overridable_initializers())
        return super().get_overridable_initializers()

    def get_modelmeta(self) -> ModelMetadata:
        if real := self._fallback_state:
            theirs = real.session.get_modelmeta()
            return ModelMetadata(*(getattr(theirs, n) for n in ModelMetadata.__dataclass_fields__))
        return super().get_modelmeta()

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Options] | None = None
    ) -> None:
        if real := self._fallback_state:
            real.check_open()
            setup = self._made_from._replace(wanted=self._as_given(providers, provider_options))
            self._move_to(FallbackState(installed.package(), setup))
            self._made_from = setup
        else:
            super().set_providers(providers, provider_options)

    def end_profiling(self) -> str:
        real = self._fallback_state
        return str(real.session.end_profiling()) if real else super().end_profiling()

    def get_profiling_start_time_ns(self) -> int:
        if real := self._fallback_state:
            return int(real.session.get_profiling_start_time_ns())
        return super().get_profiling_start_time_ns()

    def close(self) -> None:
        if real := self._fallback_state:
            real.close()
        else:
            super().close()

    def __getattr__(self, name: str) -> Any:
        """Looks for a member that cuonnx lacks in onnxruntime's session, if there is one."""
        state = vars(self).get("_session_state")
        if isinstance(state, FallbackState) and state.is_open and not name.startswith("__"):
            return getattr(state.session, name)
        return object.__getattribute__(self, name)

    @property
    def _fallback_state(self) -> FallbackState | None:
        state: object = self._session_state
        return state if isinstance(state, FallbackState) else None

    def _inspected_state(self) -> SessionState:
        if self._fallback_state:
            raise Unsupported("this model runs on onnxruntime, so cuonnx cannot look inside it")
        return super()._inspected_state()

    def _view(self) -> View:
        if self._fallback_state:
            return View(f"onnxruntime session: {self._model_path or 'from bytes'}", {}, [])
        return super()._view()

    def _open_model(
        self, providers: Providers | None, provider_options: Sequence[Options] | None
    ) -> None:
        try:
            super()._open_model(providers, provider_options)
        except _REFUSALS as refusal:
            if not (ort := installed.package()):
                raise
            wanted = self._as_given(providers, provider_options)
            self._made_from = self._made_from._replace(wanted=wanted)
            with _noting(refusal):
                self._move_to(FallbackState(ort, self._made_from))
            _announce(refusal)

    def _run_in_state(
        self,
        names: Sequence[str] | None,
        feeds: Mapping[str, Any],
        options: RunOptions | None,
        outputs_on_host: bool | None = None,
        states: States = NO_STATES,
    ) -> list[Array]:
        """Runs a call. Some of a model's needs show only once it is traced with real feeds."""
        state = self._session_state
        try:
            results = state.run(
                names, feeds, options, outputs_on_host=outputs_on_host, states=states
            )
        except _REFUSALS as refusal:
            if isinstance(state, FallbackState) or not (real := self._reopened(state, refusal)):
                raise
            self._hand_over(state, real, refusal)
            with _noting(refusal):
                return real.run(names, feeds, options)
        except InvalidArgument as refusal:
            # Until a call has worked, the fault may be a node's that onnxruntime tolerates.
            if not (isinstance(state, FallbackState) or state.has_run):
                with contextlib.suppress(Exception):
                    state.feeds(feeds), state.outputs(names)  # Mistakes in these are the caller's.
                    if real := self._reopened(state, refusal):
                        results = real.run(names, feeds, options)
                        self._hand_over(state, real, refusal)
                        return results
            raise
        state.has_run = True
        return results

    def _reopened(self, state: SessionState, refusal: Error) -> FallbackState | None:
        """Opens the model on onnxruntime, unless that is missing or would find other files."""
        if (real := self._fallback_state) or not (ort := installed.package()):
            return real
        try:
            reread(self._made_from.source, state.graph)
            state.graph.files.check_paths()
        except Error as error:
            refusal.add_note(f"onnxruntime cannot take the model over: {error}")
            return None
        self._made_from.options.optimized_model_filepath = ""  # It was written at opening.
        with _noting(refusal):
            return FallbackState(ort, self._made_from)

    def _hand_over(self, state: SessionState, real: FallbackState, refusal: Error) -> None:
        """Drops the old state without closing it, because other threads may still be in it."""
        if self._session_state is state:
            self._move_to(real)
            if state.trace:
                state.trace.discard()
            _announce(refusal)

    def _as_given(self, providers: Providers | None, options: Sequence[Options] | None) -> Choice:
        """Returns the program's providers, including those that only onnxruntime has."""
        asked = pair_up(providers or (), options).items()
        wanted = {name: {key: str(x) for key, x in given.items()} for name, given in asked}
        return self._preferred(wanted)

    def _move_to(self, state: FallbackState) -> None:
        self._session_state = cast(SessionState, state)
        self._providers, self._provider_options = list(state.providers), state.providers


class GpuSession(Session):
    """A session that asks for the GPU first, even if the program names only the CPU."""

    def _preferred(self, wanted: Choice) -> Choice:
        return {CUDA: dict(DEFAULTS[CUDA])} | wanted


@contextlib.contextmanager
def _noting(refusal: Error) -> Iterator[None]:
    """Lets onnxruntime's error through, which the program expects, with cuonnx's as a note."""
    try:
        yield
    except Exception as error:
        error.add_note(f"The model went to onnxruntime because cuonnx cannot run it: {refusal}")
        raise


def _announce(refusal: Error) -> None:
    warn(f"cuonnx cannot run this model, so onnxruntime does: {refusal}")


def _node_args(theirs: Sequence[Any]) -> list[NodeArg]:
    return [NodeArg(each.name, each.type, each.shape) for each in theirs]
