"""IOBinding and OrtValue with memory on the GPU, and their mistakes."""

from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import cuonnx
from cuonnx import OrtValue
from cuonnx.runtime.memory.transfers import Transfers
from tests.api.test_same_programs import IDS, MODEL, X, bound
from tests.support import assert_close, normal, open_session

pytestmark = pytest.mark.usefixtures("gpu")


def on_gpu(array):
    return OrtValue.ortvalue_from_numpy(array, "cuda", 0)


def test_an_ort_value_on_the_gpu_is_a_copy_that_stays_in_place():
    value = on_gpu(X)
    address = value.data_ptr()
    assert (value.device_name(), value.shape(), value.__dlpack_device__()[0]) == ("cuda", [3, 2], 2)
    value.numpy()[...] = 0
    assert_close(value.numpy(), X, 0)
    for source, expected in [(2 * X, 2 * X), (on_gpu(3 * X), 3 * X)]:
        value.update_inplace(source)
        assert_close(np.asarray(value), expected, 0)
    assert value.data_ptr() == address


def test_run_gives_numpy_arrays_for_ort_values_on_the_gpu(tier):
    assert_close(open_session(MODEL, tier).run(["y"], {"x": on_gpu(X), "ids": IDS})[0], -X, 0)


def test_each_output_goes_where_it_is_bound(tier):
    session = open_session(MODEL, tier)
    binding = bound(session)
    binding.bind_output("y", "cuda")
    binding.bind_output("picked", "cpu")
    for length in (3, 3, 7):
        binding.bind_cpu_input("x", x := normal((length, 2), seed=length))
        session.run_with_iobinding(binding)
        assert [value.device_name() for value in binding.get_outputs()] == ["cuda", "cpu"]
        for pair in zip(binding.copy_outputs_to_cpu(), [-x, -x[IDS]], strict=True):
            assert_close(*pair, 0)


def test_pointers_into_one_buffer_are_read_and_written_exactly(tier):
    session, whole = open_session(MODEL, tier), normal(13)
    buffer, binding = on_gpu(whole), bound(session)
    binding.bind_input("x", "cuda", 0, np.float32, (3, 2), buffer.data_ptr() + 4)
    binding.bind_output("y", "cuda", 0, np.float32, (3, 2), buffer.data_ptr() + 4)
    binding.bind_output("picked", "cuda", 0, np.float32, (2, 2), buffer.data_ptr() + 32)
    for _ in range(3):  # direct, captured, replayed
        session.run_with_iobinding(binding)
        whole[1:7] *= -1
        whole[8:12] = whole[1:7].reshape(3, 2)[IDS].ravel()
        assert_close(buffer.numpy(), whole, 0)


def test_an_empty_tensor_needs_no_address(tier):
    session = open_session(MODEL, tier)
    binding = bound(session)
    binding.bind_input("ids", "cuda", 0, np.int64, [0], 0)
    binding.bind_output("picked", "cuda", 0, np.float32, [0, 2], 0)
    session.run_with_iobinding(binding)
    assert binding.copy_outputs_to_cpu()[0].shape == (0, 2)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([0, 9], "Gather node 'pick': an index is out of range"),
        ([0], r"'picked' is float32\[1, 2\], but is bound to float32\[2, 2\]"),
    ],
)
def test_a_run_that_fails_writes_no_buffer(ids, message, tier):
    session, x = open_session(MODEL, tier), on_gpu(X)
    binding = bound(session)
    binding.bind_ortvalue_input("x", x)
    binding.bind_cpu_input("ids", ids)
    binding.bind_ortvalue_output("y", x)
    binding.bind_ortvalue_output("picked", OrtValue.ortvalue_from_shape_and_type([2, 2], 1, "cuda"))
    with pytest.raises(cuonnx.InvalidArgument, match=message):
        session.run_with_iobinding(binding)
    assert_close(x.numpy(), X, 0)


def test_a_repeated_run_writes_the_buffers_itself_unless_an_index_is_bad():
    session, ids = open_session(MODEL), on_gpu(IDS)
    binding, y, picked = session.io_binding(), on_gpu(0 * X), on_gpu(0 * X[IDS])
    binding.bind_ortvalue_input("x", x := on_gpu(X))
    binding.bind_ortvalue_input("ids", ids)
    binding.bind_ortvalue_output("y", y)
    binding.bind_ortvalue_output("picked", picked)
    session.run_with_iobinding(binding)
    with mock.patch.object(Transfers, "duplicate", None):
        for n in (2, 3, 4):
            x.update_inplace(n * X)
            session.run_with_iobinding(binding)
            assert_close(picked.numpy(), -n * X[IDS], 0)
        x.update_inplace(X), ids.update_inplace(IDS + 9)
        with pytest.raises(cuonnx.InvalidArgument, match="out of"):
            session.run_with_iobinding(binding)
    assert_close(y.numpy(), -4 * X, 0)
    ids.update_inplace(IDS)
    binding.bind_ortvalue_output("picked", on_gpu(np.zeros(99, "f4")))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="is bound to"):
            session.run_with_iobinding(binding)
    assert_close(y.numpy(), -4 * X, 0)


def test_sequences_and_strings_can_be_bound(tier):
    session = open_session(
        """g (float[3,2] x, string[1] s) => (seq(float[1,2]) rows, string[1] t) {
            rows = SplitToSequence(x)  t = Identity(s) }""",
        tier,
    )
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_ortvalue_input("s", OrtValue.ortvalue_from_numpy(np.array(["é"])))
    binding.bind_output("rows", "cuda")
    binding.bind_output("t", "cuda")
    for _ in range(2):
        session.run_with_iobinding(binding)
    kinds = [(value.data_type(), value.device_name()) for value in binding.get_outputs()]
    assert kinds == [("seq(tensor(float))", "cuda"), ("tensor(string)", "cpu")]
    np.testing.assert_equal(binding.copy_outputs_to_cpu(), [[*X[:, None]], np.array(["é"], object)])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda b: b.bind_cpu_input("idz", IDS), "did you mean 'ids'"),
        (lambda b: b.bind_output("pick"), "did you mean 'picked'"),
        (lambda b: b.bind_output("y", "tpu"), "'cpu' or 'cuda', not 'tpu'"),
        (lambda b: b.bind_input("x", "cuda", 0, np.float32, [3, 2], 0), "not the address"),
        (lambda b: b.bind_input("x", "cuda", 99, np.float32, [3, 2], 256), "device_id is 99"),
        (lambda b: b.bind_input("x", "cpu", 0, np.float32, [-1, 2], 256), "no tensor has"),
        (lambda b: b.bind_input("x", "cpu", 0, 999, [3, 2], 256), "no tensor has"),
        (lambda b: b.bind_output("y", "cpu", buffer_ptr=256), "no tensor has"),
        (lambda b: b.bind_input("x", "cpu", 0, object, [1], 256), "by its address"),
        (lambda b: b.bind_ortvalue_output("y", X), "an OrtValue is needed"),
        (lambda b: b._session.run_with_iobinding(b), "no output is bound"),
        (lambda b: open_session(MODEL).run_with_iobinding(b), "not one of this session's"),
        (lambda b: on_gpu(X).update_inplace(X.astype("f8")), "cannot take the place"),
        (lambda b: on_gpu(X.astype(ml_dtypes.float8_e5m2)), "cannot lie on a GPU"),
        (lambda b: OrtValue.from_dlpack(X.T), "not contiguous"),
        (lambda b: OrtValue.ortvalue_from_numpy([1]), "a NumPy array is needed"),
        (lambda b: OrtValue.ortvalue_from_shape_and_type([2**62, 8], 1), "too big"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(cuonnx.Error, match=message):
        mistake(bound(open_session(MODEL)))
