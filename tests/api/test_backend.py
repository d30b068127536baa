import numpy as np
import onnx
import pytest

import cuonnx
from cuonnx import backend
from tests.support import HAS_GPU, assert_close, needs_gpu, normal, parse

MODEL = parse(
    "g (float[N] a, float[N] b) => (float[] d, float[] s) { d = Sub(a, b) s = Add(a, b) }"
)
A, B = normal(3), normal(3, seed=1)


@pytest.mark.parametrize("device", ["CPU", pytest.param("CUDA", marks=needs_gpu)])
def test_inputs_and_outputs_go_by_position_or_by_name(device):
    prepared = backend.prepare(MODEL, device)
    assert prepared.session.get_providers()[0] == f"{device}ExecutionProvider"
    assert_close(prepared.run([A, B])[0], A - B)
    assert_close(prepared.run({"b": B, "a": A})["s"], A + B)
    assert_close(backend.run_model(MODEL, (B, A), device).d, B - A)


def test_a_node_has_the_meaning_of_the_opset_that_is_asked_for():
    node, x = onnx.helper.make_node("Softmax", ["x"], ["y"]), np.zeros((1, 2, 4), "f4")
    assert_close(backend.run_node(node, [x])[0], x + 1 / 4)
    assert_close(backend.run_node(node, x, opset_version=11)[0], x + 1 / 8)


def test_a_node_may_skip_an_input_and_repeat_another():
    node = onnx.helper.make_node("Clip", ["x", "", "most"], ["y"])
    assert_close(backend.run_node(node, [A, np.float32(0)])[0], np.minimum(A, 0))
    assert_close(backend.run_node(onnx.helper.make_node("Mul", "xx", "y"), [A, A])[0], A * A)


def test_it_says_which_devices_and_models_it_can_serve():
    assert backend.supports_device("CPU")
    assert backend.supports_device("CUDA") == backend.supports_device("CUDA:0") == HAS_GPU
    assert not any(map(backend.supports_device, ["CUDA:99", "TPU"]))
    assert backend.is_compatible(MODEL)
    assert not backend.is_compatible(MODEL, "TPU")
    assert not backend.is_compatible(parse("g (float x) => (float y) { y = Nonesuch(x) }"))


def test_a_missing_device_or_input_is_an_error():
    with pytest.raises(cuonnx.Fail, match="no device 'CUDA:99'"):
        backend.prepare(MODEL, "CUDA:99")
    with pytest.raises(cuonnx.InvalidArgument, match="but 1 were given"):
        backend.run_model(MODEL, [A])
