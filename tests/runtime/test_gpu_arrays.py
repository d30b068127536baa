"""What only a real GPU can show: other libraries' arrays, streams, and captured graphs."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cuonnx
from tests.support import (
    FLOAT_TYPES,
    assert_close,
    backend_of,
    context_of,
    needs_gpu,
    normal,
    open_session,
    parse,
)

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


@pytest.mark.parametrize("told", [False, True], ids=["default stream", "user_compute_stream"])
@pytest.mark.parametrize("bound", [False, True], ids=["run", "pointers"])
def test_torch_tensors_are_read_in_stream_order_and_never_visit_the_host(bound, told):
    torch = pytest.importorskip("torch")
    stream = torch.cuda.Stream() if told else torch.cuda.default_stream()
    session = open_session(MODEL, user_compute_stream=stream.cuda_stream)
    binding, transfers = session.io_binding(), context_of(session).transfers
    for turn in range(4):  # direct, captured, replayed
        if turn == 1:  # The sizes have gone up, and nothing else may.
            transfers._stage = backend_of(session).to_host = None
        with torch.cuda.stream(stream):
            x, y, b = (torch.zeros(shape, device="cuda") for shape in [(4, 8), (4, 4), 4])
            torch.cuda._sleep(100_000_000)
            x += turn + 1
            if bound:
                binding.bind_input("x", "cuda", 0, np.float32, x.shape, x.data_ptr())
                binding.bind_input("b", "cuda", 0, np.float32, b.shape, b.data_ptr())
                binding.bind_output("y", "cuda", 0, np.float32, y.shape, y.data_ptr())
                session.run_with_iobinding(binding)
            else:
                y = torch.from_dlpack(session.run(None, {"x": x, "b": b})[0])
        assert_close(y.cpu().numpy(), np.full((4, 8), turn + 1) @ W)
        assert backend_of(session).stream == stream.cuda_stream


def test_an_ort_value_shares_a_torch_tensor_both_ways():
    torch = pytest.importorskip("torch")
    x = torch.ones(4, device="cuda")
    value = cuonnx.OrtValue.from_dlpack(x)
    value.update_inplace(BIAS)
    assert torch.from_dlpack(value).data_ptr() == value.data_ptr() == x.data_ptr()
    assert_close(x.cpu().numpy(), BIAS, 0)


def test_a_host_address_is_not_taken_for_one_on_the_gpu():
    with pytest.raises(cuonnx.InvalidArgument, match="is not on a GPU"):
        open_session(MODEL).io_binding().bind_input("b", "cuda", 0, "f", [4], BIAS.ctypes.data)


def test_the_limit_counts_the_arrays_of_the_cupy_tier():
    session = open_session(MODEL, "cupy", gpu_mem_limit=1 << 20)
    with pytest.raises(cuonnx.OutOfMemory, match="gpu_mem_limit"):
        session.run(None, {"x": normal((1 << 16, 8)), "b": BIAS})
    for _ in range(9):  # Together they would be past it.
        x = normal((1 << 12, 8))
        assert_close(session.run(None, {"x": x, "b": BIAS})[0], x @ W + BIAS)


def test_another_thread_may_wait_for_the_gpu_while_graphs_are_captured(cupy, caplog):
    session, is_done = open_session(MODEL), threading.Event()

    def wait_again_and_again():
        while not is_done.is_set():
            cupy.cuda.Device().synchronize()

    def launch(_stream):
        pool.submit(cupy.cuda.Device().synchronize).result()

    with ThreadPoolExecutor(2) as pool, backend_of(session).activate(follow_caller=False):
        waiting = pool.submit(wait_again_and_again)
        try:
            backend_of(session).capture([launch])
            for rows in np.repeat(2 ** np.arange(12), 3):
                x = normal((rows, 8))
                assert_close(session.run(None, {"x": x, "b": BIAS})[0], x @ W + BIAS)
            session.warmup({"x": x, "b": BIAS})
        finally:
            is_done.set()
        waiting.result()
    assert "broke off" not in caplog.text


def test_a_capture_that_is_broken_off_gives_way_to_plain_launches(cupy, caplog, monkeypatch):
    """That can happen with a driver that is too old for green contexts."""
    device, streams = backend_of(open_session(MODEL)), []
    ordinary = cupy.cuda.Stream(non_blocking=True)
    monkeypatch.setattr("cuonnx.cuda.capture._stream", lambda _: ordinary)

    def launch(stream):
        if not streams:
            with pytest.raises(cupy.cuda.runtime.CUDARuntimeError):
                cupy.cuda.runtime.deviceSynchronize()
        streams.append(stream)

    with device.activate(follow_caller=False):
        device.capture([launch])(device.stream)
    assert len(streams) == 2
    assert "broke off" in caplog.text


def test_device_id_leaves_the_callers_device_current(cupy):
    if (last := cupy.cuda.runtime.getDeviceCount() - 1) == 0:
        pytest.skip("needs two GPUs")
    x = normal((5, 8))
    (y,) = open_session(MODEL, device_id=last).run(None, {"x": cupy.asarray(x), "b": BIAS})
    assert (y.device.id, cupy.cuda.runtime.getDevice()) == (last, 0)
    assert_close(y.get(), x @ W + BIAS)
