"""Runs a model: follows the Program that fits a call, and walks the graph where none does."""

from __future__ import annotations

import logging
import threading
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cuonnx.compiler import stages
from cuonnx.compiler.stages import Stage, Tier
from cuonnx.errors import Fail
from cuonnx.frontend.model import Graph
from cuonnx.frontend.walk import as_sizes, walk
from cuonnx.ir.dtypes import Array
from cuonnx.ir.evaluator import Constants
from cuonnx.ir.program import Segment
from cuonnx.ir.sizes import compile_function
from cuonnx.runtime.compiled import CompiledStage, Gpu
from cuonnx.runtime.device import Device
from cuonnx.runtime.evaluated import EvaluatedStage

_MOST_BRANCHES = 64  # from one point of a Program; the oldest is dropped
_log = logging.getLogger("cuonnx")


@dataclass(frozen=True)
class Settings:
    compiles: bool = True
    captures: bool = True
    tunes: bool = True
    falls_back_to_cpu: bool = True


class Branch:
    """A segment that is ready to run, and those that have followed it so far."""

    def __init__(
        self, segment: Segment, runners: list[CompiledStage | EvaluatedStage], keys: list[int]
    ) -> None:
        self.segment = segment
        self.runners = runners
        self.keys = keys  # of its outputs
        self.holds = compile_function(" and ".join(segment.guards) or "True", segment.symbol_count)
        self.next: list[Branch] = []


class _Call:
    def __init__(self, feeds: Mapping[str, Array], outputs_on_host: bool, warm_up: bool) -> None:
        self.values: dict[Any, Array] = dict(feeds)  # by the key of an Input
        self.sizes = tuple([size for feed in feeds.values() for size in feed.shape])
        self.reads: list[list[int]] = []
        self._outputs_on_host, self._warm_up = outputs_on_host, warm_up

    def run(self, branch: Branch) -> list[Array]:
        segment, keys, values = branch.segment, branch.keys, self.values
        to_host = keys[:1] if not segment.final else keys if self._outputs_on_host else ()
        for runner in branch.runners:
            values.update(runner.run(values, self.sizes, to_host, self._warm_up))
        results = [values[key] for key in keys]
        if segment.final:
            return _distinct(results)
        self.reads.append(as_sizes(results[0]))
        self.sizes += tuple(self.reads[-1])
        values.update(zip(segment.keys, results[1:], strict=True))
        return results


def _distinct(arrays: list[Array]) -> list[Array]:
    """Each output is an array of its own, even if the graph computes two of them as one."""
    firsts = {id(array): n for n, array in reversed(list(enumerate(arrays)))}
    return [array if firsts[id(array)] == n else array.copy() for n, array in enumerate(arrays)]


class Engine:
    def __init__(self, graph: Graph, device: Device | None, settings: Settings) -> None:
        self.device = device
        self.gpu = device and Gpu(device, captures=settings.captures, tunes=settings.tunes)
        self.programs: dict[Hashable, list[Branch]] = {}
        self.walks = 0
        self._graph, self._settings = graph, settings
        self._best = Tier.NUMPY if not device else Tier.COMPILED if settings.compiles else Tier.CUPY
        self._constants = {
            Tier.NUMPY: Constants(np),
            Tier.CUPY: Constants(device.xp if device else np),
        }
        self._lock = threading.Lock()

    def run(
        self, feeds: Mapping[str, Array], outputs: tuple[str, ...], *, warm_up: bool = False
    ) -> list[Array]:
        """`feeds` are valid, and in the order of the graph's inputs."""
        on_gpu = self.device is not None and any(map(self.device.owns, feeds.values()))
        call = _Call(feeds, not on_gpu, warm_up)
        with self._lock:
            if self.device is None:
                return self._follow(call, feeds, outputs)
            with self.device.activate(follow_caller=on_gpu):
                return self._follow(call, feeds, outputs)

    def _follow(
        self, call: _Call, feeds: Mapping[str, Array], outputs: tuple[str, ...]
    ) -> list[Array]:
        signature = (outputs, *[(name, feed.ndim, feed.dtype) for name, feed in feeds.items()])
        branches = self.programs.setdefault(signature, [])
        while True:
            for branch in branches:
                if branch.holds(*call.sizes):
                    break
            else:
                return self._walk(call, feeds, outputs, branches)
            results = call.run(branch)
            if branch.segment.final:
                return results
            branches = branch.next

    def _walk(
        self,
        call: _Call,
        feeds: Mapping[str, Array],
        outputs: Sequence[str],
        branches: list[Branch],
    ) -> list[Array]:
        """Grow the Program from `branches` on. The segments before that do not run again."""
        self.walks += 1
        already_read = call.reads[::-1]

        def grow(segment: Segment) -> list[Array]:
            nonlocal branches
            branch = self._prepare(segment)
            branches[:] = [branch, *branches[: _MOST_BRANCHES - 1]]
            branches = branch.next
            return call.run(branch)

        def read(segment: Segment) -> list[int]:
            return already_read.pop() if already_read else as_sizes(grow(segment)[0])

        return grow(walk(self._graph, feeds, outputs, read))

    def _prepare(self, segment: Segment) -> Branch:
        parts, keys = stages.split(segment.outputs, Tier.NUMPY if segment.on_host else self._best)
        return Branch(segment, [self._runner(stage, segment.symbol_count) for stage in parts], keys)

    def _runner(self, stage: Stage, symbol_count: int) -> CompiledStage | EvaluatedStage:
        for reason in stage.reasons:
            if stage.tier == Tier.NUMPY and not self._settings.falls_back_to_cpu:
                raise Fail(f"{reason}, and falling back to the CPU is disabled")
            level = logging.WARNING if stage.tier == Tier.NUMPY else logging.INFO
            _log.log(
                level,
                "%s, so it runs on %s",
                reason,
                "NumPy" if stage.tier == Tier.NUMPY else "CuPy",
            )
        if self.gpu and stage.tier == Tier.COMPILED:
            return CompiledStage(stage, symbol_count, self.gpu)
        return EvaluatedStage(stage, symbol_count, self._constants[stage.tier], self.device)
