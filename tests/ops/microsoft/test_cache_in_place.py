"""GroupQueryAttention on a cache that is bound to itself gives what it gives on a copy."""

import numpy as np
import pytest

import cuonnx
from cuonnx import OrtValue
from tests.ops.microsoft.nodes import present, to_float16
from tests.ops.microsoft.test_grouped_attention import VARIANTS, grouped, step
from tests.support import assert_close, instance_count, latest_kernels, open_session, trace_count

pytestmark = pytest.mark.usefixtures("gpu")
CACHES = {"past_key": "keys", "past_value": "values"}
ROOM = 80


class Sequences:
    """Runs calls on caches that begin as NaN, and the same calls on NumPy with clean copies."""

    def __init__(self, model, feeds):
        self.session, self.reference = open_session(model), open_session(model, "numpy")
        self.clean = {name: np.zeros_like(feeds[name]) for name in CACHES}
        dirty = {
            n: np.full_like(x, np.nan if x.dtype.kind == "f" else 77) for n, x in self.clean.items()
        }
        self.caches = {name: OrtValue.ortvalue_from_numpy(x, "cuda") for name, x in dirty.items()}

    def run(self, feeds):
        binding = self.session.io_binding()
        binding.bind_output("y")
        for name, x in feeds.items():
            binding.bind_cpu_input(name, self.caches.get(name, x))
        for name, output in CACHES.items():
            binding.bind_ortvalue_output(output, self.caches[name])
        self.session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()

    def check(self, feeds, tolerance):
        y, *caches = self.run(feeds)
        expected, *clean = self.reference.run(None, feeds | self.clean)
        self.clean = dict(zip(CACHES, clean, strict=True))
        assert_close(y, expected, tolerance)
        for item, last in enumerate(feeds["last"]):
            for ours, theirs in zip(caches, clean, strict=True):
                assert_close(ours[item, :, : last + 1], theirs[item, :, : last + 1], tolerance)
        return caches


def calls(halves=False, **inputs):
    """A prompt that is padded for the second sequence, and then steps."""
    for new, old, shorter in [(7, 0, 3), (1, 7, 3), (1, 8, 3), (60, 9, 3), (1, 69, 3)]:
        feeds = present(step(2, new, old, ROOM, **inputs))
        feeds["last"][1] -= shorter
        yield to_float16(feeds) if halves else feeds


@pytest.mark.parametrize(
    ("variant", "halves"),
    [*((name, True) for name in VARIANTS), ("plain", False), ("partly rotary", False)],
)
def test_empty_rows_are_neither_read_nor_written(variant, halves):
    inputs, settings = VARIANTS[variant]
    first = step(2, 7, 0, ROOM, **inputs)
    sequences = Sequences(
        grouped(to_float16(first) if halves else first, **settings), next(calls(halves, **inputs))
    )
    for feeds in calls(halves, **inputs):
        caches = sequences.check(feeds, 6e-3 if halves else 1e-5)
        assert all(np.isnan(cache[:, :, feeds["total"] :]).all() for cache in caches)
    kernels = latest_kernels(sequences.session)
    # Unfused attention reads the keys before the values are written.
    assert kernels.count("write_rows") == (
        1 if {"attention", "attention_decode"} & {*kernels} else 2
    )
    assert trace_count(sequences.session) == 1


def test_a_quantised_cache():
    scales = dict.fromkeys(["k_scale", "v_scale"], np.array([0.03], "f4"))

    def quantised(feeds):
        return feeds | {name: feeds[name].astype("i1") for name in CACHES} | scales

    kinds = {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR", "kv_cache_bit_width": 8}
    first = quantised(step(2, 7, 0, ROOM))
    sequences = Sequences(grouped(first, **kinds), first)
    for feeds in calls():
        sequences.check(quantised(feeds), 1e-5)
    assert latest_kernels(sequences.session).count("write_rows") == 2


def test_a_length_past_the_total_fails_and_keeps_the_filled_rows():
    prompt, token, *_ = calls()
    sequences = Sequences(grouped(step(2, 7, 0, ROOM)), prompt)
    before = sequences.check(prompt, 1e-5)
    with pytest.raises(cuonnx.InvalidArgument, match="out of range"):
        sequences.run(token | {"last": np.array([8, 2000], "i4")})
    np.testing.assert_array_equal([x.numpy() for x in sequences.caches.values()], before)


def test_an_evicting_cache_is_copied_and_needs_no_graph_for_each_address():
    first = step(2, 7, 0, ROOM)
    model = grouped(first, sliding_window_cache=1, local_window_size=4)
    sequences = Sequences(model, first)
    for _ in range(3):
        sequences.caches = {
            n: OrtValue.ortvalue_from_numpy(x, "cuda") for n, x in sequences.clean.items()
        }
        sequences.check(present(first), 1e-5)
    assert instance_count(sequences.session) == 1
