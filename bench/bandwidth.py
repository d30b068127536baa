"""Times memory-bound kernels against a plain copy: `python -m bench.bandwidth`."""

from __future__ import annotations

import math
import statistics
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np
import onnx

from bench import engines, jobs, report
from bench.workers import Worker, measure_all

KINDS = {"float16": ("float16", 2e-3), "float32": ("float", 1e-4)}  # ONNX name, and tolerance
WORKERS = 8
REPEATS = 100


class Case(NamedTuple):
    """One row of the table: a few nodes, and the shape of their input."""

    title: str
    nodes: str  # from `x`, and perhaps `z` of its shape or `w` of its last axis, to `y`
    shape: tuple[int, ...]
    axis: int = -1  # the nodes know it as `axes`


def _cases() -> list[Case]:
    def rows(length: int) -> tuple[int, int]:
        return 2**27 // length | length % 2, length

    add, norm = "y = Add(x, z)", "y = LayerNormalization(x, w, w)"
    cases = [Case("Add", add, rows(1024)), Case("Add", add, rows(1023))]
    cases += [Case("bias, Gelu", "b = Add(x, w)  y = Gelu(b)", rows(n)) for n in (3072, 1023)]
    lengths = (64, 197, 1024, 4099, 32000, 50257)
    cases += [Case("Softmax", "y = Softmax(x)", rows(n)) for n in lengths]
    cases += [Case("Softmax, axis 1", "y = Softmax<axis=1>(x)", (27, 19, 511, 513))]
    cases += [Case("LayerNormalization", norm, rows(n)) for n in (96, 768, 1023, 8192)]
    total = "y = ReduceSum(x, axes)"
    cases += [Case("ReduceSum", total, rows(n)) for n in (49, 1024, 4099, 2**27 - 1)]
    cases += [Case("ReduceSum, axis 0", total, rows(n), 0) for n in (1024, 16383)]
    for order, shape in [
        ([1, 0], (16384, 8192)),
        ([1, 0], (16383, 8191)),
        ([0, 2, 3, 1], (446, 96, 56, 56)),
        ([0, 2, 1, 3], (887, 197, 12, 64)),
    ]:
        cases.append(Case(f"Transpose {order}", f"y = Transpose<perm={order}>(x)", shape))
    return cases


CASES = _cases()


def model(case: Case, dtype: str, *, free: bool) -> bytes:
    """Builds a case's model. With `free` its dimensions are symbolic, unless weights fix one."""
    kind, shape, has_weights = KINDS[dtype][0], case.shape, "w)" in case.nodes
    sizes = [f"d{axis}" if free else str(size) for axis, size in enumerate(shape)]
    sizes[-1] = str(shape[-1]) if has_weights else sizes[-1]
    inputs = ", ".join(f"{kind}[{','.join(sizes)}] {name}" for name in _inputs(case))
    text = f"""<ir_version: 10, opset_import: ["" : 20]>
        g ({inputs}) => ({kind}[] y) <int64[1] axes = {{{case.axis}}}> {{ {case.nodes} }}"""
    parsed = onnx.parser.parse_model(text)
    if has_weights:
        weights = np.random.default_rng(0).standard_normal(shape[-1]).astype(dtype)
        parsed.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return parsed.SerializeToString()


def _inputs(case: Case) -> str:
    return "xz" if "z)" in case.nodes else "x"


def measure_cases(cases: list[tuple[int, str, bool]]):
    """Measures bytes a second before and after autotuning, counting inputs and output once."""
    import cupy

    cuonnx = engines.library("cuonnx")
    noise = cupy.random.default_rng(0).standard_normal(2**27 + 2**20, dtype="f4")

    def feeds_of(case: Case, dtype: str) -> dict:
        size = math.prod(case.shape)
        parts = enumerate(_inputs(case))
        return {name: noise[n : n + size].astype(dtype).reshape(case.shape) for n, name in parts}

    sessions, shrink = {}, cuonnx.RunOptions()
    shrink.add_run_config_entry("memory.enable_memory_arena_shrinkage", "gpu:0")
    for n, dtype, free in cases:
        case, feeds = CASES[n], feeds_of(CASES[n], dtype)
        session = cuonnx.InferenceSession(model(case, dtype, free=free))
        engines.compile_candidates(session, feeds)
        (result,) = session.run(None, feeds, shrink)
        moved = result.nbytes + sum(x.nbytes for x in feeds.values())
        sessions[n, dtype, free] = session, moved, _error(case, dtype, feeds, result)
        del feeds, result
    cupy.get_default_memory_pool().free_all_blocks()
    yield
    rates = {}
    for (n, dtype, free), (session, moved, error) in sessions.items():
        feeds, (stage,) = feeds_of(CASES[n], dtype), engines.stages(session)
        with session:
            for _ in range(2):  # The second call captures.
                session.run(None, feeds)
            untuned = _seconds(stage.latest_instance.launches.replay)
            session.warmup(feeds)
            error = max(error, _error(CASES[n], dtype, feeds, *session.run(None, feeds)))
            both = [moved / untuned, moved / _seconds(stage.latest_instance.launches.replay)]
        rates[n, dtype, free] = both if error < KINDS[dtype][1] else "wrong"
    return rates


def _error(case: Case, dtype: str, feeds: dict, result) -> float:
    """Returns the relative error against CuPy's own kernels."""
    with engines.on_cupy(model(case, dtype, free=True)) as session:
        expected = session.run(None, feeds)[0].astype("f4")
    return math.sqrt(((result - expected) ** 2).sum() / (expected**2).sum())


def _seconds(launch) -> float:
    """Returns the median time of a launch on the default stream, among many back to back."""
    import cupy

    events = [cupy.cuda.Event() for _ in range(REPEATS)]
    for event in events:
        launch(0)
        event.record()
    events[-1].synchronize()
    # At first the driver may still be clearing the memory that the last case gave back.
    late = pairwise(events[REPEATS // 2 :])
    return statistics.median(starmap(cupy.cuda.get_elapsed_time, late)) / 1e3


def copy_rate():
    import cupy

    source, target = cupy.ones((2, 1 << 29), "u1")
    yield
    return {"copy": 2 * source.nbytes / _seconds(lambda _: cupy.copyto(target, source))}


def _shares(untuned: float, tuned: float, copy: float) -> str:
    """Formats the tuned share of the copy's rate, and the untuned one if it is clearly less."""
    return f"{tuned / copy:.0%}" + f" ({untuned / copy:.0%})" * (untuned < 0.95 * tuned)


def main() -> None:
    columns = [(dtype, free) for dtype in KINDS for free in (False, True)]
    cases = [(n, *column) for column in columns for n in range(len(CASES))]
    workers = {f"cases {n}": Worker(measure_cases, cases[n::WORKERS]) for n in range(WORKERS)}
    rates = {}
    for _, figures in measure_all(workers | {"copy": Worker(copy_rate)}):
        rates |= figures
    rows = []
    for n, case in enumerate(CASES):
        found = [rates.get((n, *column), "failed") for column in columns]
        shares = [r if isinstance(r, str) else _shares(*r, rates["copy"]) for r in found]
        rows.append([case.title, " x ".join(map(str, case.shape)), *shares])
    print(f"\nOn one {jobs.gpu()}, which copies {rates['copy'] / 1e12:.2f} TB/s\n")
    print(report.table("Work|Shape|fp16|fp16, free|fp32|fp32, free", rows))


if __name__ == "__main__":
    main()
