"""A language model's session, with the samplers' sessions and the arrays that it works on."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np

from cuonnx.api.io import arrays
from cuonnx.api.ort.options import SessionOptions
from cuonnx.api.ort.providers import CPU, CUDA, Providers
from cuonnx.api.session import InferenceSession
from cuonnx.errors import Error, InvalidArgument
from cuonnx.generation.folder import Folder
from cuonnx.generation.layout import Layout, Padding, find_layout
from cuonnx.generation.sampler import Method, sampler_model
from cuonnx.ir.dtypes import ON_GPU, Array, DType
from cuonnx.runtime.dispatch.states import States

_MAX_SAMPLERS = 8
_SHARED_OPTIONS = ("device_id", "enable_cuda_graph", "user_compute_stream")


class Caller(Protocol):
    failure: Error | None  # of a step that it has started


class Decoder:
    """Calls a model. Its arrays are on the model's GPU if it has one, so the outputs stay there."""

    def __init__(
        self, folder: Folder, options: SessionOptions | None, providers: Providers | None
    ) -> None:
        self.session = InferenceSession(folder.model, options, providers)
        state = self.session._session_state
        try:
            self.layout = find_layout(state.graph, folder)
        except Error:
            self.session.close()
            raise
        self.context_length = folder.context_length
        self._gpu = state.gpu
        self._outputs = [self.layout.logits.name, *(x.present for x in self.layout.states)]
        # A cache with empty slots is never shared, so the model may write its new rows into it.
        updates = state.graph.updates
        caches = self.layout.states if self.layout.padding is Padding.RIGHT else ()
        updated = (x for x in caches if updates.get(x.past) == x.present and x.dtype in ON_GPU)
        self._in_place = {x.past for x in updated if state.dispatcher.compiles}
        # On a user's stream, calls are not ordered with what CuPy does to their arrays.
        cuda = self.session.get_provider_options().get(CUDA, {})
        self.waits = bool(int(cuda.get("user_compute_stream", 0)))
        self._pasts = [x.past for x in self.layout.states]
        self._lock = threading.Lock()
        self._caller: Callable[[], Caller | None] = lambda: None
        self.sampler = functools.lru_cache(_MAX_SAMPLERS)(
            _sampler_opener(self.session, self.layout)
        )

    def in_place(self, states: Sequence[Array]) -> States:
        """Picks the states that the model may update where they lie."""
        pairs = zip(self.layout.states, states, strict=True)
        return States({x.past: array for x, array in pairs if x.past in self._in_place}, {})

    def run(
        self, feeds: Mapping[str, Array], states: Sequence[Array], in_place: States | None = None
    ) -> tuple[Array, list[Array]]:
        """Returns the logits and the new states. `feeds` has the inputs by their usual names.

        Without `in_place`, the feeds are a prompt. With it they are a step, which does not wait.
        """
        # These two steer the graph, so they stay on the host, which reads them without waiting.
        switches = {"use_cache_branch": bool(in_place), "num_logits_to_keep": 1}
        named = dict(zip(self._pasts, states, strict=True))
        for role, x in self.layout.inputs.items():
            if role in switches:
                named[x.name] = np.full((1,) * len(x.shape or ()), switches[role], x.dtype)
            else:
                named[x.name] = feeds[role]
        run, waits = self.session._session_state.run, self.waits or not in_place
        in_place = in_place or self.in_place(states)
        logits, *presents = run(self._outputs, named, None, states=in_place, waits=waits)
        return logits, presents

    @contextlib.contextmanager
    def turn(self, caller: Caller) -> Iterator[None]:
        """Surrounds a caller's calls, after waiting for the last step of any caller."""
        with self._lock:
            last, self._caller = self._caller(), weakref.ref(caller)
            try:
                self.session._session_state.finish()
            except InvalidArgument as error:
                if last:
                    last.failure = error
            if caller.failure:
                raise caller.failure
            yield

    def upload(self, array: Array) -> Array:
        return arrays.moved(np.ascontiguousarray(array), self._gpu)

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Array:
        array = arrays.empty(shape, dtype, self._gpu if dtype in ON_GPU else None)
        if array.size:
            arrays.fill(array, np.zeros((), dtype))
        return array

    def close(self) -> None:
        self.sampler.cache_clear()
        self.session.close()


def _sampler_opener(
    session: InferenceSession, layout: Layout
) -> Callable[[Method], InferenceSession]:
    """Returns a function that opens a sampler on the session's GPU and stream, or on the CPU."""
    cuda = session.get_provider_options().get(CUDA, {})
    shared = {name: cuda[name] for name in _SHARED_OPTIONS if name in cuda}
    options, theirs = SessionOptions(), session.get_session_options()
    options.graph_optimization_level = theirs.graph_optimization_level
    options.use_deterministic_compute = theirs.use_deterministic_compute
    providers = [(CUDA if cuda else CPU, shared)]
    return lambda method: InferenceSession(sampler_model(method, layout), options, providers)
