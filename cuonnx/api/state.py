"""The private part of an InferenceSession: a model on one choice of providers."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from cuonnx import forks
from cuonnx.api.io import arrays
from cuonnx.api.io.feeds import Feeds, check_names
from cuonnx.api.ort import process, providers
from cuonnx.api.ort.chrome_trace import ChromeTrace
from cuonnx.api.ort.options import GraphOptimizationLevel, RunOptions, SessionOptions
from cuonnx.api.ort.ortvalue import OrtValue
from cuonnx.compiler.passes.autocast import Precision
from cuonnx.errors import Fail, InvalidArgument, OutOfMemory, Unsupported
from cuonnx.frontend.model import Graph
from cuonnx.ir.dtypes import Array
from cuonnx.ir.values import Value
from cuonnx.runtime.dispatch.dispatcher import Dispatcher
from cuonnx.runtime.dispatch.fast_path import FastPath, call_signature
from cuonnx.runtime.dispatch.frame import Frame, Observer, Request
from cuonnx.runtime.dispatch.specializer import Settings
from cuonnx.runtime.dispatch.states import NO_STATES, States

_MAX_SIGNATURES = 1024
_Result = TypeVar("_Result")


class SessionState:
    """Validates every kind of call, gives it a context, and recovers when memory runs out."""

    def __init__(
        self,
        graph: Graph,
        options: SessionOptions,
        chosen: providers.Choice,
        trace: ChromeTrace | None = None,
        seed: int | None = None,
    ) -> None:
        self.graph, self.providers, self.trace = graph, chosen, trace
        cuda = chosen.get(providers.CUDA)
        backend = None
        if cuda:
            with forks.starting_cuda():
                backend = providers.open_backend(cuda)
        level = int(options.graph_optimization_level)
        settings = Settings(
            compiles=level != GraphOptimizationLevel.ORT_DISABLE_ALL,
            captures=bool(cuda and cuda["enable_cuda_graph"] == "1"),
            deterministic=options.use_deterministic_compute,
            falls_back_to_cpu=options._allows_cpu,
            seed=process.seed if seed is None else seed,
            precision=_precision(graph, next(iter(chosen.values()))),
        )
        self.feeds = Feeds(graph, backend)
        self.input_names, self.output_names = self.feeds.names, graph.output_names
        self.dispatcher = Dispatcher(graph, backend, settings)
        self.is_open, self._has_lost_gpu = True, False
        self.has_run = False  # kept by sessions that can fall back to onnxruntime
        self.gpu = int(cuda["device_id"]) if cuda else None
        self._fast_paths: dict[Hashable, FastPath] = {}  # by call signature
        self._start_threads()
        forks.in_children(self, SessionState._after_fork)

    def run(
        self,
        names: Sequence[str] | None,
        given: Mapping[str, Any],
        options: RunOptions | None,
        *,
        outputs_on_host: bool | None = None,
        warm_up: bool = False,
        traced: bool = True,
        override: Mapping[str, Any] | None = None,
        observer: Observer | None = None,
        states: States = NO_STATES,
        waits: bool = True,
    ) -> list[Value]:
        """Runs one call. Unless told, it leaves the outputs on the GPU if any feed is there.

        It may update the feeds that are among `states` in place, and return them as their outputs.
        Unless it `waits`, the GPU may still be at work on the caller's stream; see `finish`.
        """
        trace, signature, path = self.trace if traced else None, None, None
        is_plain = options is None or (type(options) is RunOptions and options._is_plain)
        if is_plain and override is None and not (trace or observer):
            try:
                signature = call_signature(names, given, outputs_on_host, states)
                path = self._fast_paths.get(signature)
            except (AttributeError, TypeError):  # Validation will take a closer look.
                signature = None
            if path and not warm_up:
                request = path.request._replace(cancel_token=options) if options else path.request
                return self._execute(partial(path.run, given, request, states), request, waits)
        if options is not None and not isinstance(options, RunOptions):
            raise InvalidArgument(f"run_options must be cuonnx.RunOptions, not {type(options)}")
        if options and options._adapters:
            raise Unsupported("LoRA adapters are not supported")
        feeds = self.feeds(given)
        if override is not None:
            feeds |= self.feeds.overrides(override)
        on_gpu = self.feeds.any_on_gpu(feeds)
        if outputs_on_host is None:  # Programs that feed OrtValues expect NumPy arrays.
            outputs_on_host = not on_gpu or OrtValue in map(type, given.values())
        profile_hook, start = (trace.profile_hook, trace.now()) if trace else (None, 0)
        on_gpu = on_gpu or not outputs_on_host
        hooks = options, profile_hook, observer
        request = Request(on_gpu, outputs_on_host, warm_up, *hooks, states.names)
        dispatcher, outputs = self.dispatcher, self.outputs(names)

        def dispatch() -> list[Value]:
            run = partial(dispatcher.run, Frame(request), dispatcher.localize(feeds, request))
            return dispatcher.with_lock(partial(run, outputs), request)

        if signature and self.feeds.are_as_given(feeds, given):
            path = FastPath(dispatcher, feeds, outputs, request._replace(cancel_token=None))
            results = self._execute(partial(path.run, feeds, request, states), request, waits)
            if len(self._fast_paths) >= _MAX_SIGNATURES:
                self._fast_paths.clear()
            if not warm_up:
                self._fast_paths[signature] = path
            return results
        results = self._execute(dispatch, request, waits)
        if trace:
            trace.add("model_run", start)
        if options and options._shrinks:
            self._shrink()
        return results

    def outputs(self, names: Sequence[str] | None) -> tuple[str, ...]:
        if isinstance(names, str):
            raise InvalidArgument(f"output_names must be a list, such as [{names!r}]")
        outputs = () if names is None else tuple(names)
        check_names("output", outputs, self.graph.own_values)
        return outputs or self.graph.output_names

    def copy(self, pairs: Sequence[tuple[Array, Array]]) -> None:
        """Fills the first of each pair from the second. Those on our GPU share a launch."""
        ours = []
        for target, source in pairs:
            if self.gpu is not None and arrays.device_of(target) == self.gpu:
                ours.append((target, source))
            else:
                arrays.fill(target, source)
        if ours and (backend := self.dispatcher.backend):
            uploads = [(backend.address(target), source) for target, source in ours]
            pool = self.dispatcher.pool
            upload = partial(
                self._attempt, lambda: pool.current.transfers.upload_all(uploads), True
            )
            pool.in_a_context(upload)

    def finish(self) -> None:
        """Waits for the calls that did not wait, and raises the first of their failed asserts."""
        self.dispatcher.pool.in_a_context(partial(self._attempt, list, True), first=True)

    def wait_for_gpu(self) -> None:
        if self.dispatcher.backend:
            forks.check_cuda()
            self.dispatcher.backend.wait_for_all_streams()

    def wait_for_feeds(self, given: Mapping[str, Any]) -> None:
        """Validates feeds for another thread, which cannot wait on this one's current stream."""
        if self.feeds.any_on_gpu(self.feeds(given)):
            self.wait_for_gpu()

    def close(self) -> None:
        """Frees the session's memory, once the calls in progress have ended."""

        def free() -> None:
            was_open, self.is_open = self.is_open, False
            if was_open and not self._has_lost_gpu:
                self.dispatcher.reset()

        self.dispatcher.pool.while_idle(free)

    def check_open(self) -> None:
        if not self.is_open:
            raise Fail("the session is closed")
        if self._has_lost_gpu:
            forks.check_cuda()

    def _execute(
        self, call: Callable[[], list[Value]], request: Request, waits: bool
    ) -> list[Value]:
        """Runs a call in a context. If the GPU's memory runs out, it frees some and retries."""
        dispatcher, attempt = self.dispatcher, partial(self._attempt, call, request.on_gpu, waits)
        if dispatcher.is_overgrown:
            self._while_idle(lambda: dispatcher.try_reset() if dispatcher.is_overgrown else None)
        try:
            # Reports are made from the first context, and a lone thread finds that one warm.
            in_first = bool(request.observer) or request.warm_up or not waits
            return dispatcher.pool.in_a_context(attempt, in_first)
        except OutOfMemory:
            if not dispatcher.backend:
                raise
        # The error's traceback must be gone by now, or it would hold on to arrays.
        return self._while_idle(partial(self._retry_alone, attempt))

    def _retry_alone(self, attempt: Callable[[], list[Value]]) -> list[Value]:
        pool = self.dispatcher.pool
        in_use = sum(context.arena.size > 0 for context in pool.contexts)
        pool.shrink()
        with contextlib.suppress(OutOfMemory):
            results = attempt()
            if len(pool.contexts) > 1:  # There was no room for the others, and will not be again.
                pool.size = max(min(in_use, pool.size - 1), 1)
            return results
        self.dispatcher.try_reset()
        return attempt()

    def _attempt(self, work: Callable[[], _Result], on_gpu: bool, waits: bool = True) -> _Result:
        self.check_open()
        context = self.dispatcher.context
        try:
            return context.run(work, on_gpu, waits) if context else work()
        except MemoryError as error:
            raise OutOfMemory(str(error) or "the host has no more memory") from None

    def _while_idle(self, work: Callable[[], _Result]) -> _Result:
        def checked() -> _Result:
            self.check_open()
            return work()

        return self.dispatcher.pool.while_idle(checked)

    def _shrink(self) -> None:
        """Gives back the memory of the largest call so far, unless that was little."""
        pool = self.dispatcher.pool
        if any(context.arena.is_large for context in pool.contexts):
            pool.while_idle(pool.shrink)

    def _start_threads(self) -> None:
        self.worker = ThreadPoolExecutor(self.dispatcher.pool.size, "cuonnx")  # for `run_async`

    def _after_fork(self) -> None:
        """A child lacks the parent's threads. Their calls stop at some step, as with Ctrl-C."""
        self.dispatcher.pool.renew_locks()
        self._start_threads()
        if self.dispatcher.backend:
            self._has_lost_gpu = True
            forks.leak(self.dispatcher)


def _precision(graph: Graph, options: Mapping[str, str]) -> Precision | None:
    if exempt := json.loads(options.get("keep_fp32", "[]")):
        nodes = {node.label.name for inner in graph.with_subgraphs() for node in inner.nodes}
        check_names("node", exempt, nodes)
    is_float8 = (name := options.get("precision", "")) == "fp8"
    dtype = providers.HALF_TYPES.get("fp16" if is_float8 else name)
    return None if dtype is None else Precision(dtype, frozenset(exempt), is_float8)
