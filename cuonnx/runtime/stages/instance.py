"""An Executable instantiated for one bucket: its addresses, its launches and its CUDA graph."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from cuonnx.compiler.schedule.steps import nodes_of
from cuonnx.cuda.protocol import ProfileHook
from cuonnx.ir.dtypes import Array, DType
from cuonnx.ir.symbolic.bounds import Bounds
from cuonnx.ir.tensor import Tensor
from cuonnx.kernels.launchable import Bindings
from cuonnx.runtime import autotune
from cuonnx.runtime.context import ExecutionContext
from cuonnx.runtime.stages.binder import Binder
from cuonnx.runtime.stages.executable import Executable
from cuonnx.runtime.stages.launches import Launches

_clock = itertools.count()


class _Outputs(NamedTuple):
    """The results of a call with certain sizes, by their keys."""

    feeds: list[tuple[int, Any]]  # that are a State as it was fed, with its own key
    others: list[tuple[int, Tensor, DType, tuple[int, ...]]]

    def fit(self, targets: Mapping[int, Array]) -> bool:
        """True if the targets are arrays of the right types and shapes for just the `others`."""
        wanted = {key: (dtype, shape) for key, _, dtype, shape in self.others}
        return wanted == {key: (x.dtype, x.shape) for key, x in targets.items()}


class Instance:
    """Launches its kernels one by one in its first call, and replays a CUDA graph after that.

    Its addresses are valid until the arena next moves, which making it may cause.
    """

    def __init__(
        self,
        executable: Executable,
        bounds: Bounds,
        weights: dict[Tensor, int],
        states: tuple[int, ...],  # the addresses of the Executable's `states`
        binder: Binder,
        context: ExecutionContext,
    ) -> None:
        self._executable, self._binder, self._context = executable, binder, context
        self.offsets, arena = executable.slot_offsets(bounds), context.arena
        arena.reserve(self.offsets[-1])
        slots = zip(executable.plan.slots, self.offsets, strict=False)
        addresses = weights | {x: arena.address + at for slot, at in slots for x in slot}
        self.states, feeds = states, dict(zip(executable.states, states, strict=True))
        addresses |= {x: feeds[key] for x, key in executable.plan.states.items()}
        self.bindings = Bindings(addresses, arena.address, bounds, context.backend)
        self._generations = arena.generation, context.autotuner.generation
        roots = [step.root for step in executable.plan.launches]
        binder.load_all(executable.steps, index64=bounds.index64)
        self.launches = Launches(roots, binder, self.bindings, context.autotuner)
        self.last_used, self._calls = next(_clock), 0
        # The other contexts of a session take the choices that its first one makes.
        keys = len(self.launches.tunable) if context.is_first else 0
        self._autotunes_at = autotune.calls_before_autotuning(keys)  # 0 for never
        self._autotuning: Iterator[autotune.Pause] | None = None
        # A FastPath gives the same tuple of sizes, and wants the same results, in every call.
        self._output_sizes: tuple[int, ...] | None = None
        self._outputs = _Outputs([], [])

    @property
    def only_replays(self) -> bool:
        """True if `launch` would replay and do nothing else, which needs no shared state."""
        context, is_due = self._context, self._calls + 1 == self._autotunes_at
        is_current = self._generations == (context.arena.generation, context.autotuner.generation)
        return bool(self.launches.replay) and is_current and not is_due

    def copy_in(self, values: Mapping[Any, Array], sizes: tuple[int, ...]) -> None:
        """Starts copying a call's sizes and inputs into the arena."""
        context, addresses = self._context, self.bindings.addresses
        self.last_used = next(_clock)
        context.unchecked[self._binder.asserts] = None
        context.arena.write_sizes(sizes)
        uploads = [(addresses[x], values[key]) for key, x in self._executable.plan.inputs.items()]
        arena, offsets = context.arena.address, self.offsets  # The inputs have the first slots.
        context.transfers.upload_region(arena + offsets[0], arena + offsets[len(uploads)], uploads)

    def launch(self, warm_up: bool = False) -> None:
        """Launches all steps. `warm_up` autotunes and captures now, and not after enough calls."""
        context, launches = self._context, self.launches
        self._calls += 1
        if warm_up or self._calls == self._autotunes_at:
            self._autotune(warm_up)
        if self._generations[1] != context.autotuner.generation:
            launches.update()
            self._generations = self._generations[0], context.autotuner.generation
        is_worth_capturing = launches.bound and (warm_up or self._calls > 1)
        if not launches.replay and context.shared.captures and is_worth_capturing:
            launches.capture()
        if launches.replay:
            launches.replay(context.backend.stream)
        else:
            for bound in launches.bound.values():
                bound.launch(context.backend.stream)

    def launch_replay(self) -> None:
        """Does what `launch` does while `only_replays`, even if that has just ceased to hold."""
        assert self.launches.replay
        self._calls += 1
        self.launches.replay(self._context.backend.stream)

    def launch_one_by_one(self, profile_hook: ProfileHook) -> None:
        """Waits for each step, and reports it to the hook and to Nsight."""
        backend = self._context.backend
        backend.synchronize()
        profile_hook((), True)
        for step in self._executable.plan.launches:
            nodes, bound = nodes_of(step), self.launches.bound[step.root]
            with backend.named_range(", ".join(node.path for node in nodes)):
                bound.launch(backend.stream)
            backend.synchronize()
            profile_hook(nodes, True)

    def copy_out(
        self,
        values: Mapping[Any, Array],
        sizes: tuple[int, ...],
        to_host: Container[int],
        targets: Mapping[int, Array] | None = None,
    ) -> dict[int, Array]:
        """Copies the results to new arrays, but for a State, which is among the call's `values`.

        If all the others fit their `targets`, they go there instead, unless an assert has failed.
        It waits for the GPU only if a result goes `to_host`.
        """
        executable, context, addresses = self._executable, self._context, self.bindings.addresses
        if sizes is not self._output_sizes:
            self._output_sizes, self._outputs = None, self._outputs_for(values, sizes, to_host)
            self._output_sizes = sizes
        (feeds, others), transfers, waits = self._outputs, context.transfers, False
        results = {key: values[feed] for key, feed in feeds} if feeds else {}
        if targets and self._outputs.fit(targets):
            fills = [(targets[key], addresses[x]) for key, x, _, _ in others]
            transfers.fill_unless(self._binder.asserts.flags, fills)
            return results | {**targets}
        for key, x, dtype, shape in others:
            if 0 in shape:
                results[key] = (np.empty if key in to_host else context.backend.empty)(shape, dtype)
            elif key in to_host:
                results[key], waits = transfers.download(addresses[x], shape, dtype), True
            elif x in executable.plan.states:
                results[key] = values[executable.plan.states[x]].reshape(shape)
            else:
                results[key] = transfers.duplicate(addresses[x], shape, dtype)
        if waits:
            context.finish()
        else:
            transfers.flush()
        return results

    def _outputs_for(
        self, values: Mapping[Any, Array], sizes: tuple[int, ...], to_host: Container[int]
    ) -> _Outputs:
        outputs, states = _Outputs([], []), self._executable.plan.states
        shapes = self._executable.output_shapes(*sizes)
        for (key, x, dtype), shape in zip(self._executable.outputs, shapes, strict=True):
            if x in states and not to_host and values[states[x]].shape == shape:
                outputs.feeds.append((key, states[x]))
            else:
                outputs.others.append((key, x, dtype, shape))
        return outputs

    def _autotune(self, warm_up: bool) -> None:
        """Autotunes to the end for `warm_up`, and otherwise for one short slice of time."""
        autotuner = self._context.autotuner
        if warm_up:
            autotuner.run_to_end(self.launches.autotuning(in_background=False))
            self._autotuning, self._autotunes_at = None, 0
            return
        self._autotuning = self._autotuning or self.launches.autotuning(in_background=True)
        self._autotunes_at += autotune.CALLS_PER_SLICE
        if autotuner.run_slice(self._autotuning):
            self._autotuning, self._autotunes_at = None, 0
