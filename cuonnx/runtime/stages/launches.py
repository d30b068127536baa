"""The launches of one Instance: which candidate runs each step, and how autotuning finds it."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import chain

from cuonnx.cuda.protocol import LaunchFn
from cuonnx.ir.tensor import Tensor
from cuonnx.kernels.launchable import Bindings, BoundLaunch, Candidate
from cuonnx.runtime.autotune import Autotuner, Pause
from cuonnx.runtime.race import JointRace, Lineup, Race, suits_joint_race
from cuonnx.runtime.stages.binder import Binder
from cuonnx.views.progress import progress


class Launches:
    """Binds the chosen candidate of each step to the addresses of one bucket."""

    def __init__(
        self, roots: Sequence[Tensor], binder: Binder, bindings: Bindings, autotuner: Autotuner
    ) -> None:
        self._binder, self._bindings, self._autotuner = binder, bindings, autotuner
        self._candidates = {x: binder.launchables[x].candidates(bindings) for x in roots}
        self.tunable = {x.tuning_key: x for x in self._candidates.values() if x.tuning_key}
        self._choices: dict[Tensor, Hashable] = {}  # the autotuner's, when each step was bound
        self.bound: dict[Tensor, BoundLaunch] = {}  # by the roots of the steps, in order
        self.replay: LaunchFn | None = None  # their CUDA graph, once it has been captured
        self.update()

    def update(self) -> None:
        """Binds again each step for which the autotuner's choice has changed, here or elsewhere."""
        for root, candidates in self._candidates.items():
            key = candidates.tuning_key
            if root not in self._choices or self._choices[root] != self._autotuner.choice(key):
                candidate = self._autotuner.select(key, candidates)
                self.replay = None
                self.bound[root] = self._binder.bind(root, candidate, self._bindings)
                self._choices[root] = self._autotuner.choice(key)

    def capture(self) -> None:
        self.replay = self._captured_with({})

    def autotuning(self, *, in_background: bool) -> Iterator[Pause]:
        """Finds the winner of each untuned key, in short steps between which calls may run.

        Each step needs a call's inputs in the arena, and overwrites its results.
        """
        autotuner, index64 = self._autotuner, self._bindings.bounds.index64
        pending = autotuner.untuned if in_background else autotuner.unfinished
        listed: dict[Hashable, list[Candidate]] = {}
        for key in pending(self.tunable):
            for candidate in self.tunable[key].generate():
                listed.setdefault(key, []).append(candidate)
                candidate.launches()  # This generates its source.
                yield Pause.STEP_DONE
        if not listed:
            return
        is_compiled = self._binder.compile_in_background(chain(*listed.values()), index64=index64)
        slow = {key: more for key in listed if (more := self.tunable[key].generate_slowly)}
        for key in () if in_background else progress([*slow], len(slow), "asking the libraries"):
            listed[key] += slow.pop(key)()
        while not is_compiled():
            yield Pause.COMPILING
        # Another Instance may have been quicker.
        names = {key: [x.name for x in listed[key]] for key in pending(listed)}
        for outcome in self._race(names, shows_progress=not in_background):
            for key, winner in outcome.items():
                autotuner.record(key, winner, is_final=key not in slow)
            yield Pause.STEP_DONE

    def _race(
        self, names: Mapping[Hashable, Sequence[str]], *, shows_progress: bool
    ) -> Iterator[Lineup]:
        """Times the candidates in short steps, each of which gives the winners that it found."""
        backend = self._bindings.backend
        contested = {key: each for key, each in names.items() if len(each) > 1}
        yield {key: each[0] for key, each in names.items() if key not in contested}
        if not contested:
            return
        self.update()
        if suits_joint_race(self.replay or self._captured_with({}), len(contested), backend):
            yield from self._race_jointly(contested)
            return
        keys = progress(contested, len(contested), "autotuning") if shows_progress else contested
        for key in keys:
            self.update()
            race, replays = Race(contested[key]), {}
            for name in contested[key]:
                replays[name] = self._captured_with({key: name})
                yield {}
            while not race.winner:
                race.step(replays, backend)
                yield {key: race.winner} if race.winner else {}

    def _race_jointly(self, names: Mapping[Hashable, Sequence[str]]) -> Iterator[Lineup]:
        race = JointRace(names, self._bindings.backend)
        for lineup in race.lineups:
            steps = []
            for root, launch in self._launches_with(lineup):
                steps.append((self._candidates[root].tuning_key, launch))
                yield {}
            race.enter(steps)
            yield {}
        while not (winners := race.step()):
            yield {}
        yield winners

    def _captured_with(self, lineup: Lineup) -> LaunchFn:
        return self._bindings.backend.capture([x for _, x in self._launches_with(lineup)])

    def _launches_with(self, lineup: Lineup) -> Iterator[tuple[Tensor, LaunchFn]]:
        """Binds the named candidates, and gives the launches of all steps by their roots."""
        for root, candidates in self._candidates.items():
            name, bound = lineup.get(candidates.tuning_key), self.bound[root]
            if name and (candidate := next((x for x in candidates if x.name == name), None)):
                bound = self._binder.bind(root, candidate, self._bindings)
            yield root, bound.launch
