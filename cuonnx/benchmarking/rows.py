"""Times the rows of one case: each form of call on each engine, in the same precision if it can."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from cuonnx.api.ort.providers import CUDA
from cuonnx.benchmarking import engines
from cuonnx.benchmarking.cases import Case, named_sizes
from cuonnx.benchmarking.engines import BOUND, GRAPH, NHWC, Job, Timed
from cuonnx.benchmarking.model import Model
from cuonnx.benchmarking.process import Finished, in_a_process
from cuonnx.errors import Error, Unsupported
from cuonnx.insight.compare import Record, judged

OURS, THEIRS = "cuonnx", "onnxruntime"

# A tuned form may hang. It gets this many times as long as the plain one took, and some seconds.
_PATIENCE, _SPARE_SECONDS = 10, 120


class Row(NamedTuple):
    """One form of call on one engine. It has either `finished` or an `error`."""

    engine: str
    precision: str
    job: Job
    finished: Finished[Timed] | None = None
    error: Error | None = None
    outputs: list[Record] | None = None  # judged against the reference, if there is one

    @property
    def agrees(self) -> bool:
        return self.outputs is not None and not any(x["fault"] for x in self.outputs)

    def against(self, reference: Timed, tolerance: float) -> Row:
        if not self.finished:
            return self
        actual = self.finished.result.outputs
        return self._replace(outputs=judged(actual, reference.outputs, tolerance))


class Rows:
    """Times one case. Its precisions share the rows of onnxruntime on the model as it is."""

    def __init__(
        self, model: Model, case: Case, provider: str, options: Mapping[str, str], seconds: float
    ) -> None:
        self._model, self._gpu = model, int(options["device_id"]) if provider == CUDA else None
        self._job = Job(model.path, case.feeds, provider, options, seconds)
        self._known: dict[tuple[str, str, str], Row] = {}

    def __call__(self, precision: str, tolerance: float) -> list[Row]:
        """Returns the rows of cuonnx, and then those of onnxruntime.

        The reference is onnxruntime's `run` on the model as it is. That also stands in where
        onnxruntime has no form in `precision` that agrees with it.
        """
        model = self._model
        job = self._job._replace(options={**self._job.options, "precision": precision})
        if model.precision != "fp32" and precision != "fp8":
            precision = model.precision
        if not (ours := self._timed(Row(OURS, precision, job))).finished:
            return [ours]
        rows = [ours, self._tuned(ours, BOUND)]

        # onnxruntime gets TF32 only if cuonnx uses it, which it cannot on an older GPU.
        use_tf32 = str(int(ours.finished.result.uses_tf32))
        job = job._replace(options={"device_id": str(self._gpu or 0), "use_tf32": use_tf32})
        if not (theirs := self._timed(Row(THEIRS, model.precision, job))).finished:
            return [*rows, theirs]
        reference = theirs.finished.result
        if precision in ("fp16", "fp8") and model.precision == "fp32":
            if (half := self._in_fp16(job).against(reference, tolerance)).agrees:
                theirs = half
            else:
                rows.append(half)
        forms = [BOUND]
        if reference.provider == CUDA:
            forms += [GRAPH, NHWC] if model.has_convolutions else [GRAPH]
        rows += [theirs, *(self._tuned(theirs, form) for form in forms)]
        return [row.against(reference, tolerance) for row in rows]

    def _in_fp16(self, job: Job) -> Row:
        if isinstance(path := self._model.in_fp16, Error):
            return Row(THEIRS, "fp16", job, error=path)
        return self._timed(Row(THEIRS, "fp16", job._replace(path=path)))

    def _tuned(self, plain: Row, form: str) -> Row:
        """Times another form of a row that has finished, on the provider that it really had."""
        assert plain.finished
        timed, sizes = plain.finished.result, named_sizes(self._model.graph, plain.job.feeds)
        # Models give one name to dimensions that differ, and those must stay free.
        fixed = {name: min(each) for name, each in sizes.items() if len(each) == 1}
        job = plain.job._replace(form=form, provider=timed.provider, sizes=fixed)
        try:
            job = job._replace(layouts=engines.layouts(job.feeds, timed))
        except Error as error:
            return Row(plain.engine, plain.precision, job, error=error)
        timeout = _PATIENCE * plain.finished.seconds + _SPARE_SECONDS
        return self._timed(Row(plain.engine, plain.precision, job), timeout)

    def _timed(self, row: Row, timeout: float = threading.TIMEOUT_MAX) -> Row:
        if (key := (row.engine, row.precision, row.job.form)) not in self._known:
            try:
                self._known[key] = row._replace(finished=self._run(row, timeout))
            except Error as error:
                self._known[key] = row._replace(error=error)
        return self._known[key]

    def _run(self, row: Row, timeout: float) -> Finished[Timed]:
        timing = engines.time_cuonnx if row.engine == OURS else engines.time_onnxruntime
        try:
            return in_a_process(partial(timing, row.job), self._gpu, timeout)
        except Unsupported:  # Only this process has the operators of `register_op`.
            with timing(row.job) as timed:
                return Finished(timed, None, 0)
