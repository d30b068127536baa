"""One Attention node in float16, without warmup, beside cuDNN's: `python -m bench.attention`."""

from __future__ import annotations

import statistics
import timeit

import cuonnx
from bench import engines, report
from bench.branching import parse

# The batch, the heads, the length, the head size, and whether the mask is causal.
SHAPES = [
    (16, 16, 512, 64, False),
    (4, 12, 1500, 64, False),
    (4, 16, 4096, 64, False),
    (4, 16, 4096, 128, False),
    (4, 16, 4096, 128, True),
    (1, 16, 16384, 128, True),
    (2, 8, 4096, 256, True),
]
LAUNCHES = 10  # that are timed together


def row(batch: int, heads: int, length: int, width: int, is_causal: bool) -> list[str]:
    """Times the kernel alone, on the operands that a call has left in the arena."""
    import cupy
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    kind = f"float16[B,{heads},N,{width}]"
    node = f"y = Attention<is_causal={int(is_causal)}>(q, k, v)"
    model = parse(f"g ({kind} q, {kind} k, {kind} v) => ({kind} y) {{ {node} }}")
    model.opset_import[0].version = 23
    session = cuonnx.InferenceSession(model.SerializeToString(), providers=[engines.CUDA])
    qkv = torch.randn(3, batch, heads, length, width, dtype=torch.half, device="cuda")
    (y,) = session.run(None, dict(zip("qkv", map(cupy.asarray, qkv), strict=True)))
    (stage,) = engines.stages(session)
    kernel = next(iter(stage.latest_instance.launches.bound.values()))

    def theirs():
        return torch.nn.functional.scaled_dot_product_attention(*qkv, is_causal=is_causal)

    def seconds(launch) -> float:
        work = lambda: ([launch() for _ in range(LAUNCHES)], torch.cuda.synchronize())  # noqa: E731
        return timeit.timeit(work, number=1) / LAUNCHES

    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        expected = theirs().float()
        times = [(seconds(lambda: kernel.launch(0)), seconds(theirs)) for _ in range(9)]
    error = float((torch.as_tensor(y) - expected).norm() / expected.norm())
    operations = 4e-12 * batch * heads * length**2 * width / (1 + is_causal)
    ours, cudnn = (operations / statistics.median(each) for each in zip(*times, strict=True))
    shape = f"{batch} x {heads} x {length} x {width}{', causal' * is_causal}"
    return [shape, f"{ours:.0f}", f"{cudnn:.0f}", f"{ours / cudnn:.2f}", f"{error:.0e}"]


def main() -> None:
    print(f"On one {cuonnx.Device().name}, in TFLOP/s\n")
    header = "Batch x heads x length x head size|cuonnx|cuDNN|Share|Difference"
    print(report.table(header, [row(*shape) for shape in SHAPES]))


if __name__ == "__main__":
    main()
