"""What only a real GPU can show: other libraries' arrays, streams, and captured graphs."""

import numpy as np
import pytest

import cuonnx
from tests.support import FLOAT_TYPES, assert_close, needs_gpu, normal, open_session, parse

pytestmark = needs_gpu

W = normal((8, 4), seed=1)
MODEL = parse(
    "g (float[N,8] x, float[4] b) => (float[N,4] y) { p = MatMul(x, w) y = Add(p, b) }", w=W
)
BIAS = normal(4, seed=2)
SLOW_FILL = """extern "C" __global__ void slow_fill(float* x) {
    const long long start = clock64();
    while (clock64() - start < 100000000);
    x[threadIdx.x] = 1;
}"""


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def test_one_feed_on_the_gpu_keeps_the_outputs_there(cupy, tier):
    x = normal((8, 5)).T
    (y,) = open_session(MODEL, tier).run(None, {"x": cupy.asarray(x.T).T, "b": BIAS})
    assert isinstance(y, np.ndarray if tier == "numpy" else cupy.ndarray)
    assert_close(cupy.asnumpy(y), x @ W + BIAS)


def test_the_cuda_array_interface_is_enough(cupy):
    x = cupy.asarray(normal((5, 8)))
    foreign = type("Foreign", (), {"__cuda_array_interface__": x.__cuda_array_interface__})()
    (y,) = open_session(MODEL).run(None, {"x": foreign, "b": BIAS})
    assert_close(y.get(), x.get() @ W + BIAS)


@pytest.mark.parametrize("kind", FLOAT_TYPES)
def test_torch_tensors_go_straight_in(kind):
    torch = pytest.importorskip("torch")
    dtype = getattr(torch, FLOAT_TYPES[kind][0].name)
    x = torch.arange(12, device="cuda", dtype=dtype).reshape(3, 4).T
    session = open_session(f"g ({kind}[A,B] x) => ({kind}[A,B] y) {{ y = Add(x, x) }}")
    assert torch.equal(torch.from_dlpack(session.run(None, {"x": x})[0]), x + x)


@pytest.mark.parametrize("tier", ["compiled", "cupy"])
def test_a_call_waits_for_the_callers_stream(cupy, tier):
    session, fill = open_session(MODEL, tier), cupy.RawKernel(SLOW_FILL, "slow_fill")
    for _ in range(3):  # direct, captured, replayed
        with cupy.cuda.Stream(non_blocking=True):
            x = cupy.zeros((4, 8), "f")
            fill((1,), (32,), (x,))
            (y,) = session.run(None, {"x": x, "b": BIAS})
            assert_close((y + 0).get(), np.ones((4, 8)) @ W + BIAS)


def test_a_device_that_does_not_exist_is_refused():
    with pytest.raises(cuonnx.InvalidArgument, match="device_id is 99"):
        open_session(MODEL, device_id=99)
