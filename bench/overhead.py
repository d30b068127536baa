"""What a replayed call with three small inputs costs: `python -m bench.overhead`."""

from __future__ import annotations

import numpy as np
import onnx

from bench import engines, jobs, report

MODEL = """<ir_version: 10, opset_import: ["" : 20]>
g (int64[B,L] ids, int64[B,L] mask, int64[B,L] types) => (int64[B,L] y) {
    masked = Mul(ids, mask)  y = Add(masked, types)
}"""


def main() -> None:
    import cupy

    cuonnx = engines.library("cuonnx")
    session = cuonnx.InferenceSession(onnx.parser.parse_model(MODEL).SerializeToString())
    feeds = {declared.name: np.ones((1, 16), np.int64) for declared in session.get_inputs()}
    session.warmup(feeds)
    calls = [way(session, feeds)[0] for way in (engines.plain_run, engines.cuonnx_on_gpu)]
    whole = [1e3 * jobs.median_ms(call) for call in calls]

    # The same calls again, with nothing in place of the copies, the launches and the wait.
    gpu = session._runner.engine.gpu
    cupy.cuda.Device().synchronize()
    gpu.device.copy = gpu.device.synchronize = gpu.transfers._batch._kernel = lambda *_: None
    engines.stages(session)[0].latest_bucket.replay = lambda _: None
    python = [1e3 * jobs.median_ms(call) for call in calls]
    rows = [*map(list, zip(("NumPy", "CuPy"), whole, python, strict=True))]
    print(f"On one {jobs.card()}\n\n{report.table('Arrays|The call, µs|Python, µs', rows)}")


if __name__ == "__main__":
    main()
