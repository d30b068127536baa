from unittest import mock

import numpy as np
import pytest

import cuonnx
from tests.support import assert_close, normal, open_session, oracle, parse

MODEL = parse(
    """g (float[batch,2] pixels, int64[?] ids, float[2] offset)
        => (float[batch,2] moved, int64[?] negated)
       <float[2] offset = {1.0, 2.0}> { moved = Add(pixels, offset)  negated = Neg(ids) }"""
)
BYTES = MODEL.SerializeToString()
FEEDS = {"pixels": np.ones((3, 2), "f"), "ids": np.array([4])}


def test_inputs_and_outputs_are_described_as_onnxruntime_does():
    ours, theirs = cuonnx.InferenceSession(BYTES), oracle(MODEL)
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        described = [
            [(a.name, a.type, a.shape) for a in getattr(s, method)()] for s in (ours, theirs)
        ]
        assert described[0] == described[1]


def test_outputs_come_in_the_order_asked_and_are_all_fresh(tier):
    session = open_session(MODEL, tier)
    assert len(session.run([], FEEDS)) == 2
    negated, moved, again = session.run(["negated", "moved", "moved"], FEEDS)
    moved += 1
    assert (negated.tolist(), again.tolist()) == ([-4], [[2, 3]] * 3)


@pytest.mark.parametrize(
    "pixels",
    [
        [[1, 2.5]],
        np.array([[1, 2.5]], ">f4"),
        np.float32([[1, 0, 2.5]])[:, ::2],
        np.float32([[1], [2.5]]).T,
    ],
    ids=["list", "big-endian", "strided", "transposed"],
)
def test_feeds_come_in_many_forms(pixels, tier):
    assert open_session(MODEL, tier).run(["moved"], {**FEEDS, "pixels": pixels})[0].tolist() == [
        [2, 4.5]
    ]


def test_dlpack_on_the_host_is_a_feed():
    array = FEEDS["pixels"]
    foreign = mock.Mock(__dlpack__=array.__dlpack__, __dlpack_device__=array.__dlpack_device__)
    assert_close(
        cuonnx.InferenceSession(BYTES).run(None, {**FEEDS, "pixels": foreign})[0], [[2, 3]] * 3
    )


def test_empty_and_scalar_feeds(tier):
    assert open_session(MODEL, tier).run(None, {"pixels": np.zeros((0, 2), "f"), "ids": []})[
        0
    ].shape == (0, 2)
    (y,) = open_session("g (float x) => (float y) { y = Neg(x) }", tier).run(
        None, {"x": np.float32(2)}
    )
    assert_close(y, -2.0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pixels": np.ones((3, 2))}, r"'pixels' is float64, but the model expects float32"),
        (
            {"pixels": np.ones(2, "f")},
            r"'pixels' has the shape \[2\], but the model expects \['batch', 2\]",
        ),
        ({"pixels": np.ones((1, 3), "f")}, r"'pixels' has the shape \[1, 3\]"),
        ({"ids": [1.5]}, "'ids' cannot be read: it holds values that int64 cannot"),
        ({"ids": [[1], [2, 3]]}, "'ids' cannot be read"),
        ({"ids": ["7"]}, "'ids' cannot be read"),
        ({"ids": None}, "'ids' cannot be read"),
        ({"pixel": 0}, "no input 'pixel'; did you mean 'pixels'"),
    ],
)
def test_a_bad_feed_is_named(change, message):
    with pytest.raises(cuonnx.InvalidArgument, match=message):
        cuonnx.InferenceSession(BYTES).run(None, FEEDS | change)


def test_a_missing_feed_is_a_value_error_as_in_onnxruntime():
    with pytest.raises(ValueError, match=r"\['ids'\] are missing"):
        cuonnx.InferenceSession(BYTES).run(None, {"pixels": FEEDS["pixels"]})


def test_an_unknown_output_gets_a_suggestion():
    with pytest.raises(cuonnx.InvalidArgument, match="did you mean 'moved'"):
        cuonnx.InferenceSession(BYTES).run(["move"], FEEDS)


def test_shapes_that_clash_name_the_node_and_leave_the_session_working(tier):
    session = open_session("g (float[A] a, float[B] b) => (float[] y) { y = Add(a, b) }", tier)
    with pytest.raises(
        cuonnx.InvalidArgument,
        match=r"Add node 'y' on \(float32\[2\], float32\[3\]\): cannot broadcast \[2\] and \[3\]",
    ):
        session.run(None, {"a": normal(2), "b": normal(3)})
    assert session.run(None, {"a": [1], "b": [1, 2]})[0].tolist() == [2, 3]


def test_a_free_dimension_can_be_fixed():
    options = cuonnx.SessionOptions()
    options.add_free_dimension_override_by_name("batch", 4)
    session = cuonnx.InferenceSession(BYTES, options)
    assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [4, 2]
    with pytest.raises(cuonnx.InvalidArgument, match="expects"):
        session.run(None, FEEDS)
