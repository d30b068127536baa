"""Times a replayed call with three small inputs: `python -m bench.overhead`."""

from __future__ import annotations

import numpy as np
import onnx

from bench import engines, jobs, report

MODEL = """<ir_version: 10, opset_import: ["" : 20]>
g (int64[B,L] ids, int64[B,L] mask, int64[B,L] types) => (int64[B,L] y) {
    masked = Mul(ids, mask)  y = Add(masked, types)
}"""
ROUNDS = 9  # A host's speed drifts within a second, so the four calls take turns.


def calls(*, only_python: bool) -> list:
    """Returns a call with NumPy arrays and one with CuPy's. `only_python` stubs out the GPU."""
    cuonnx = engines.library("cuonnx")
    session = cuonnx.InferenceSession(onnx.parser.parse_model(MODEL).SerializeToString())
    feeds = {declared.name: np.ones((1, 16), np.int64) for declared in session.get_inputs()}
    session.warmup(feeds)
    if only_python:
        context = session._session_state.dispatcher.context
        backend, batcher = context.backend, context.transfers._batch
        launches = engines.stages(session)[0].latest_instance.launches
        stubbed = [(backend, "copy"), (backend, "synchronize"), (batcher, "_kernel")]
        for owner, name in [*stubbed, (launches, "replay")]:
            assert getattr(owner, name), f"there is no {name} to stub out"
            setattr(owner, name, lambda *_: None)
    return [mode(session, feeds)[0] for mode in (engines.plain_run, engines.cuonnx_on_gpu)]


def main() -> None:
    four = calls(only_python=False) + calls(only_python=True)
    rounds = 1e3 * np.array([[*map(jobs.median_ms, four)] for _ in range(ROUNDS)])
    cells = [f"{np.median(us):.0f} ({us.min():.0f} to {us.max():.0f})" for us in rounds.T]
    rows = [["NumPy", *cells[0::2]], ["CuPy", *cells[1::2]]]
    print(f"On one {jobs.gpu()}\n\n{report.table('Arrays|The call, µs|Python, µs', rows)}")


if __name__ == "__main__":
    main()
