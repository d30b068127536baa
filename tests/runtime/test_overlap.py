"""A large batch from the host may run in halves, but only where its items never meet."""

import itertools
from unittest import mock

import numpy as np
import pytest

import cuonnx
from cuonnx.runtime import race
from cuonnx.runtime.context import ExecutionContext
from cuonnx.runtime.dispatch import overlap
from tests.models import vision_model
from tests.runtime.test_recovery import interrupted
from tests.support import assert_close, backend_of, normal, open_session, parse, stages

APART = {
    "elementwise": "y = Add(x, z)",
    "an unbatched feed": "y = Mul(x, row)",
    "rows merged and split": "m = Reshape(x, merged) p = MatMul(m, w) y = Reshape(p, apart)",
    "batch in the middle": "t = Transpose<perm=[1,0,2]>(x) s = Softmax<axis=0>(t) "
    "y = Transpose<perm=[1,0,2]>(s)",
    "attention": "t = Transpose<perm=[0,2,1]>(z) s = MatMul(x, t) p = Softmax(s) y = MatMul(p, x)",
    "a token in front": "s = Shape(x) e = Expand(row, s) y = Concat<axis=1>(e, x)",
    "a lookup": "i = ArgMax<axis=2, keepdims=0>(x) y = Gather(w, i)",
    "a slice": "y = Slice(x, one, many, one)",
}
MEETING = {
    "a softmax over them": "y = Softmax<axis=0>(x)",
    "their mean": "m = ReduceMean(x, zero) y = Sub(x, m)",
    "their number": "s = Shape<end=1>(x) n = Cast<to=1>(s) y = Div(x, n)",
    "reversed": "y = Slice(x, back, least, zero, back)",
    "shifted": "y = Pad(x, shift)",
    "the first": "f = Gather(x, zero) y = Sub(x, f)",
    "picked by data": "i = ArgMax<axis=2, keepdims=0>(x) j = ReduceMin<keepdims=0>(i, one) "
    "y = Gather(x, j)",
    "interleaved": "t = Transpose<perm=[1,0,2]>(x) y = Reshape(t, apart)",
    "interleaved, of merged rows": "m = Reshape(x, thirds) y = Transpose<perm=[1,0,2]>(m)",
    "doubled": "c = Concat<axis=0>(x, z) y = Reshape(c, twice)",
    "their positions": "s = Shape<end=1>(x) c = Slice(table, zero, s) y = Add(x, c)",
    "a running sum": "y = CumSum(x, zero)",
    "pairs": "f = Flatten(x) t = Transpose(f) p = MatMul(f, t) y = MatMul(p, f)",
    "an inner product": "f = Flatten(x) t = Transpose(f) p = MatMul(t, f) y = MatMul(f, p)",
    "a branch on their number": "s = Shape<end=1>(x) c = Greater(s, four) y = If(c) <then_branch = "
    "a () => (float[] p) { p = Neg(x) }, else_branch = b () => (float[] q) { q = Abs(x) }>",
}
CONSTANTS = {"merged": [-1, 4], "apart": [-1, 3, 4], "thirds": [3, -1, 4], "twice": [-1, 6, 4]}
CONSTANTS |= {"zero": [0], "one": [1], "four": [4], "many": [99], "back": [-1], "least": [-99]}
CONSTANTS |= {"shift": [1, 0, 0, -1, 0, 0]}


@pytest.fixture(autouse=True)
def halvings(tmp_path, monkeypatch):
    """Every input is large enough, and the halves are always the faster."""
    monkeypatch.setenv("CUONNX_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(overlap, "MIN_HALVED", 0)
    seconds, real = itertools.count(10**6, -1), race._time
    monkeypatch.setattr(race, "_time", lambda *args: real(*args) * 0 + next(seconds))
    monkeypatch.setattr(race, "_ROUNDS", 2)
    monkeypatch.setattr(race, "_MIN_GAIN", 0)
    spy = mock.patch.object(
        ExecutionContext,
        "upload_meanwhile",
        autospec=True,
        side_effect=ExecutionContext.upload_meanwhile,
    )
    with spy as uploads:
        yield uploads


def model(nodes):
    return parse(
        f"g (float[N,3,4] x, float[N,3,4] z, float[4] row) => (float[] y) {{ {nodes} }}",
        w=normal((4, 4), seed=5),
        table=normal((20, 3, 4), seed=6),
        **{name: np.array(values) for name, values in CONSTANTS.items()},
    )


def feeds(batch, seed=0):
    x, z = normal((2, batch, 3, 4), seed=seed)
    return {"x": x, "z": z, "row": normal(4, seed=seed + 1)}


def check(session, nodes, given):
    (expected,) = open_session(model(nodes), "numpy").run(None, given)
    assert_close(session.run(None, given)[0], expected, 1e-4)


@pytest.mark.parametrize("name", APART | MEETING)
def test_it_happens_exactly_where_the_items_stay_apart(name, halvings):
    session = open_session(model(nodes := (APART | MEETING)[name]))
    session.warmup(feeds(7))
    halvings.reset_mock()
    for seed in range(3):
        check(session, nodes, feeds(7, seed))
    assert halvings.call_count == (2 if name in APART else 0)


@pytest.mark.parametrize("name", ["resnet", "mobilenet", "vit"])
def test_image_classifiers_qualify(name):
    session = open_session(source := vision_model(name), double=True)
    (declared,) = session.get_inputs()
    side = declared.shape[-1] if isinstance(declared.shape[-1], int) else 32
    dtype = np.float16 if "16" in declared.type else np.float32
    with mock.patch.multiple(
        backend_of(session), load=lambda codes, index64: codes, bind=mock.Mock()
    ):
        session.run(None, {declared.name: normal((2, 3, side, side), dtype)})
    assert stages(session)[0].executable.batched_inputs == [source.graph.input[0].name]


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_form_earns_its_trial_and_one_item_has_no_halves(deterministic, halvings, monkeypatch):
    monkeypatch.setattr(overlap, "CALLS_BEFORE_TRIAL", 3)
    options, nodes = (
        cuonnx.SessionOptions(use_deterministic_compute=deterministic),
        APART["a slice"],
    )
    session = open_session(model(nodes), options=options)
    for batch in (1, 1, 1, 1, 1, 4, 4, 4):
        check(session, nodes, feeds(batch))
    assert not halvings.called
    check(session, nodes, feeds(4))
    assert halvings.called != deterministic
    for _ in range(7):
        check(session, nodes, feeds(4))
    with mock.patch.object(race, "_time", None):
        check(session, nodes, feeds(4))


def test_a_bad_index_in_either_half_and_ctrl_c_at_any_moment_spoil_nothing():
    table, good = normal((5, 2)), np.arange(6) % 5
    session = open_session(parse("g (int64[N] i) => (float[] y) { y = Gather(w, i) }", w=table))
    session.warmup({"i": good})
    for place in (0, 0, 5):
        assert_close(session.run(None, {"i": good})[0], table[good], 0)
        with pytest.raises(cuonnx.InvalidArgument, match="out of range"):
            session.run(None, {"i": np.where(np.arange(6) == place, 9, good)})
    for moment in itertools.count():
        if not interrupted(lambda: session.run(None, {"i": good[::-1]}), moment):
            break
        assert_close(session.run(None, {"i": good})[0], table[good], 0)
    assert moment > 50
