"""A call of a known form skips the checks and the Program, and must not behave differently."""

from unittest import mock

import numpy as np
import pytest

import cuonnx
from cuonnx.runtime.dispatch.dispatcher import Dispatcher
from tests.support import assert_close, dispatcher_of, normal, open_session

MODEL = """g (float[N,2] a, float[N,2] b) => (float[] x, float[] y) {
    x = Sub(a, b)  y = Mul(a, b)
}"""


def feeds(seed, rows=3):
    return {"a": normal((rows, 2), seed=seed), "b": normal((rows, 2), seed=seed + 1)}


def test_only_the_first_call_of_each_signature_follows_the_program():
    session = open_session(MODEL)
    with mock.patch.object(
        Dispatcher, "follow", autospec=True, side_effect=Dispatcher.follow
    ) as follow:
        for seed in range(3):
            for given in (feeds(seed), feeds(seed, 5), dict(reversed(feeds(seed).items()))):
                x, y = session.run(None, given)
                assert_close(x, given["a"] - given["b"])
                assert_close(y, given["a"] * given["b"])
            assert_close(session.run(["y", "x"], given)[0], y)
    assert follow.call_count == 4


@pytest.mark.parametrize(
    ("names", "change"),
    [
        (["x"], {"b": np.ones((3, 2))}),
        (["x"], {"b": np.ones((3, 3), "f")}),
        (["x"], {"c": np.ones((3, 2), "f")}),
        ("x", {}),
        ([["x"]], {}),
    ],
)
def test_a_call_that_is_nearly_the_same_is_still_checked(names, change):
    session = open_session(MODEL)
    session.run(["x"], feeds(0))
    for _ in range(2):
        with pytest.raises(cuonnx.InvalidArgument):
            session.run(names, feeds(0) | change)


@pytest.mark.parametrize(
    "convert", [np.asfortranarray, np.ma.array, np.ndarray.tolist, lambda x: x.astype(">f4")]
)
def test_feeds_that_need_converting_get_it_each_time(convert):
    session = open_session(MODEL)
    for seed in range(3):
        given = feeds(seed)
        x, _ = session.run(None, {name: convert(array) for name, array in given.items()})
        assert_close(x, given["a"] - given["b"])


@pytest.mark.parametrize("collection", [iter, np.array, dict.fromkeys])
def test_output_names_come_in_any_collection(collection):
    session, given = open_session(MODEL), feeds(0)
    for _ in range(2):
        y, x = session.run(collection(["y", "x"]), given)
        assert_close(x, given["a"] - given["b"])
        assert_close(y, given["a"] * given["b"])


def test_results_that_are_equal_or_fed_stay_separate_arrays():
    session = open_session("g (float[N] a) => (float[] x, float[] y) { x = Neg(a)  y = Neg(a) }")
    for names in [["x", "y"], ["x", "x"], ["a", "x"]] * 2:
        first, second = session.run(names, {"a": (a := normal(4))})
        assert not np.shares_memory(first, second)
        assert not np.shares_memory(first, a)


def test_a_known_signature_outlives_a_reset_but_not_closing():
    session = open_session(MODEL)
    session.run(None, given := feeds(0))
    dispatcher_of(session).reset()
    assert_close(session.run(None, given)[0], given["a"] - given["b"])
    session.close()
    with pytest.raises(cuonnx.Fail, match="closed"):
        session.run(None, given)


RESHAPED = "g (float[N] a, int64[2] shape) => (float[] y) { x = Reshape(a, shape) y = Softmax(x) }"


def test_a_feed_that_the_host_reads_keeps_the_fast_path_only_while_it_is_the_same():
    session, shape = open_session(RESHAPED), np.zeros(2, "i8")
    with mock.patch.object(
        Dispatcher, "follow", autospec=True, side_effect=Dispatcher.follow
    ) as follow:
        for seed, rows in enumerate([2, 2, 2, 2, 2, 3, 2, 6, 2]):
            shape[:] = rows, -1  # The caller may write into the array that it fed before.
            (y,) = session.run(None, {"a": (a := normal(12, seed=seed)), "shape": shape})
            powers = np.exp(a).reshape(rows, -1)
            assert_close(y, powers / powers.sum(1, keepdims=True))
    assert follow.call_count == 3


def test_a_size_that_is_computed_from_data_is_read_in_each_call():
    session = open_session("g (float[N] a) => (int64[] y) { x = NonZero(a)  y = Neg(x) }")
    for count in [2, 2, 2, 2, 3, 1]:
        (y,) = session.run(None, {"a": (np.arange(4) < count).astype("f")})
        assert y.tolist() == [[-n for n in range(count)]]
