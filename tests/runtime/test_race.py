"""Races find the fastest candidate under noise, in few timings."""

from unittest import mock

import numpy as np

from cuonnx.cuda.protocol import sequence
from cuonnx.runtime import race


def run_race(seconds, seed, monkeypatch):
    """Gives the winner among replays of these lengths under noise, and the number of timings."""
    random, count = np.random.default_rng(seed), []

    def noisy(replay, repeats, _):
        count.append(repeats)
        return replay * repeats * (1 + random.exponential(0.002) + (random.random() < 0.05))

    monkeypatch.setattr(race, "_time", noisy)
    monkeypatch.setattr(race, "_ROUNDS", 9)
    contest = race.Race([*seconds])
    while not contest.winner:
        contest.step(seconds, mock.Mock())
    return contest.winner, len(count)


def test_a_race_finds_a_gain_of_one_percent_in_half_of_the_timings(monkeypatch):
    seconds = dict(zip("abcdefgh", [1.0, 1.05, 1.01, 0.99, 1.2, 1.0, 1.02, 1.03], strict=True))
    winners, counts = zip(
        *(run_race(seconds, seed, monkeypatch) for seed in range(200)), strict=True
    )
    assert winners.count("d") >= 196
    assert np.mean(counts) < 8 * 9 / 2


def test_a_lone_candidate_is_not_timed_and_a_tie_goes_to_the_default(monkeypatch):
    assert run_race({"only": 1.0}, 0, monkeypatch) == ("only", 0)
    winners = [
        run_race({"default": 1.0, "other": 1.0}, seed, monkeypatch)[0] for seed in range(100)
    ]
    assert winners.count("default") > 85


class Clock:
    """A Backend whose launches only advance its time."""

    stream, now, replays, capture = 0, 0.0, 0, staticmethod(sequence)

    def synchronize(self):
        self.replays += 1

    def launch(self, seconds):
        return lambda _: setattr(self, "now", self.now + seconds)

    def event(self):
        event = mock.Mock(side_effect=lambda _: setattr(event, "at", self.now))
        event.seconds_since = lambda earlier: event.at - earlier.at
        return event


def test_a_joint_race_finds_each_winner_however_long_the_other_steps_take():
    seconds = {"few": {"a": 5, "b": 4}, "many": {"a": 3, "b": 9, "c": 2, "d": 8}}
    seconds["tie"] = {"a": 1, "b": 0.99}
    contest = race.JointRace({key: [*each] for key, each in seconds.items()}, clock := Clock())
    for n, lineup in enumerate(contest.lineups):
        steps = [(key, each[lineup.get(key, "a")]) for key, each in seconds.items()]
        contest.enter((key, clock.launch(x)) for key, x in [*steps, (None, 1000 * n), *steps])
    while not (winners := contest.step()):
        pass
    assert winners == {"few": "b", "many": "c", "tie": "a"}
    assert clock.replays == 4 * race._JOINT_ROUNDS
