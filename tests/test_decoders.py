"""A small Llama and GPT-2 with a KV cache, from both of torch's exporters."""

import numpy as np
import pytest

from bench.decoders import text_feeds
from tests.models import HERE, LAYERS, VOCABULARY, transformer
from tests.support import launches, open_session, oracle, plans, stages, trace_count

NAMES = sorted(path.stem for path in (HERE / "decoders").glob("*.onnx"))


def decode(name, session, lengths, first_position=0):
    """Feeds tokens in chunks of these lengths, and yields the greatest error of each step."""
    # onnxruntime 1.30 cannot load a Cast from fp16 to fp16 unless its optimiser removes it.
    level = "ORT_ENABLE_BASIC" if "eager" in name else "ORT_DISABLE_ALL"
    reference, random = oracle(transformer(f"decoders/{name}"), level), np.random.default_rng(0)
    cache = {
        x.name: np.zeros((2, x.shape[1], 0, x.shape[3]), "f2" if "fp16" in name else "f4")
        for x in session.get_inputs()[3:]
    }
    past = 0
    for length in lengths:
        feeds = text_feeds(random.integers(0, VOCABULARY, (2, length)), past) | cache
        feeds["attention_mask"][1, 1:3] = 0
        feeds["position_ids"] += first_position
        actual, expected = (s.run(None, feeds) for s in (session, reference))
        pairs = [(a.astype("f8"), b.astype("f8")) for a, b in zip(actual, expected, strict=True)]
        yield max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs)
        cache, past = dict(zip(cache, actual[1:], strict=True)), past + length


@pytest.mark.parametrize("name", [name for name in NAMES if "fp32" in name])
def test_a_float32_decoder_runs_in_half_precision_from_an_empty_cache(name):
    session = open_session(transformer(f"decoders/{name}"), precision="fp16")
    assert max(decode(name, session, [7, 1, 3], first_position=50)) < 3e-3
    assert (trace_count(session), launches(session).count("Attention")) == (1, LAYERS)


@pytest.mark.parametrize("tier", ["numpy", "compiled"])
@pytest.mark.parametrize("name", NAMES)
def test_one_trace_serves_the_prompt_and_every_step(name, tier):
    session = open_session(transformer(f"decoders/{name}"), tier, tf32=True)
    is_low_precision = "fp16" in name or tier == "compiled"
    assert max(decode(name, session, [7, 1, 1, 60, 1])) < (3e-3 if is_low_precision else 1e-5)
    assert trace_count(session) == len(stages(session)) == 1
    if tier == "numpy":
        return

    places = [n for n, kind in enumerate(launches(session)) if kind == "Attention"]
    assert len(places) == LAYERS
    assert places[1] - places[0] == (10 if name.startswith("llama") else 9)
    (plan,) = plans(session)
    read = [x.base for n in places for x in plan.launches[n].root.args[1:3]]
    assert read == [x.base for x in plan.outputs[1:]]  # the cache itself, not repeats of it


def test_without_tf32_the_cache_is_not_repeated_either():
    name = "llama-fp32-dynamo-sdpa"
    session = open_session(transformer(f"decoders/{name}"), tf32=False)
    assert max(decode(name, session, [7, 1])) < 1e-5
    (plan,) = plans(session)
    gemms = [x.root for x in plan.launches if type(x.root.op).__name__ == "Linear"]
    assert [x.args[1].base for x in gemms if x.rank == 4] == [x.base for x in plan.outputs[1:]]


def test_tf32_does_not_blur_late_rotary_positions():
    name = "llama-fp32-dynamo-sdpa"
    session = open_session(transformer(f"decoders/{name}"), tf32=True)
    assert max(decode(name, session, [7], first_position=5001)) < 3e-3
