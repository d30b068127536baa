"""The kernel that runs one time step of a large recurrent layer, against onnxruntime."""

import pytest

from cuonnx.kernels.rnn import recurrence
from tests.ops.test_recurrent import layer
from tests.support import assert_close, latest_kernels, open_session, oracle, spoil_arena


@pytest.mark.parametrize(
    ("kind", "units", "settings", "tf32", "sizes"),
    [
        ("LSTM", 20, {"direction": "bidirectional"}, True, [(3, 37), (5, 2), (1, 5)]),
        ("LSTM", 44, {"clip": 0.5}, False, [(5, 1), (3, 6)]),
        ("GRU", 140, {"linear_before_reset": 1, "direction": "reverse"}, True, [(3, 9), (2, 3)]),
        ("RNN", 524, {}, True, [(2, 17), (3, 1)]),
    ],
)
def test_each_cell_with_ragged_rows_units_and_k(kind, units, settings, tf32, sizes, monkeypatch):
    monkeypatch.setattr(recurrence, "_BYTES_PER_STEP", 0)
    model, feeds = layer(kind, units, **settings)
    session, reference = open_session(model, tf32=tf32), oracle(model)
    for size in sizes:
        for pair in zip(*(s.run(None, feeds(*size)) for s in (session, reference)), strict=True):
            assert_close(*pair, 4e-3 if tf32 else 2e-5)
        assert "recurrent_step" in latest_kernels(session)
        spoil_arena(session)


def test_a_very_long_sequence_and_a_cell_of_two_phases_take_one_launch(monkeypatch):
    monkeypatch.setattr(recurrence, "_BYTES_PER_STEP", 0)
    monkeypatch.setattr(recurrence, "_MAX_LAUNCHES", 4)
    for kind, steps in [("LSTM", 5), ("GRU", 2)]:
        model, feeds = layer(kind, 8)
        (session := open_session(model)).run(None, feeds(steps, 1))
        assert "recurrence" in latest_kernels(session)
