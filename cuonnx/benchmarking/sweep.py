"""`benchmark`: checks its arguments, and times each case in each precision."""

from __future__ import annotations

import json
import math
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from cuonnx.api.ort.providers import CPU, PRECISIONS, Providers, choose, parse
from cuonnx.api.session import InferenceSession
from cuonnx.benchmarking.cases import cases
from cuonnx.benchmarking.model import Model
from cuonnx.benchmarking.records import case_record, described
from cuonnx.benchmarking.report import Benchmark
from cuonnx.benchmarking.rows import Rows
from cuonnx.errors import Error, InvalidArgument
from cuonnx.insight.compare import Record
from cuonnx.precision.find import tolerance_for
from cuonnx.views.progress import progress


def benchmark(
    model: Any,
    shapes: Mapping[str, Any] | None = None,
    *,
    feeds: Iterable[Mapping[str, Any]] | Mapping[str, Any] | None = None,
    precisions: Sequence[str] | str | None = None,
    seconds: float = 2,
    tolerance: float | None = None,
    providers: Providers | None = None,
) -> Benchmark:
    """Times a model on cuonnx and on onnxruntime, and checks that their outputs agree.

    `shapes` gives the sizes of dimensions, or the shapes of inputs, to sweep. `feeds` is one dict
    or several, and inputs that they lack are generated. `model` and `providers` are those of
    InferenceSession, and `precisions` take the place of the provider's `precision`. Each row of the
    result is timed for `seconds`.
    """
    provider, options = next(iter(choose(parse(providers, None), may_fall_back=True).items()))
    # A stream's address means nothing in another process.
    options = {key: value for key, value in options.items() if "user_compute_stream" not in key}
    names = _precisions(options.get("precision", "fp32") if precisions is None else precisions)
    tolerances = {name: tolerance_for(name, tolerance) for name in names}
    if not (isinstance(seconds, int | float) and 0 <= seconds < math.inf):
        raise InvalidArgument(f"seconds must be a number from 0 up, not {seconds!r}")
    keep_fp32 = json.loads(options.get("keep_fp32", "[]"))
    with (
        # The rows run in other processes, and must not find the GPU in use.
        InferenceSession(model, providers=[(CPU, {"keep_fp32": keep_fp32})]) as session,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
    ):
        sweep, errors = cases(session._session_state, shapes, feeds), list[Error | None]()
        subject = Model(session, keep_fp32, Path(folder))

        def measured() -> Iterator[Record]:
            for case in sweep:
                timed = Rows(subject, case, provider, options, seconds)
                for precision, limit in tolerances.items():
                    errors.append((rows := timed(precision, limit))[0].error)
                    yield case_record(case, precision, limit, rows)

        records = [*progress(measured(), len(sweep) * len(tolerances), "timing")]
        if errors[0] and all(errors):
            if feeds is None and (inputs := described(records[0])):
                errors[0].add_note(f"The inputs were generated, as {inputs}.")
            raise errors[0]
        is_named = isinstance(model, str | os.PathLike)
        return Benchmark(
            os.fspath(model) if is_named else session.get_modelmeta().graph_name, records
        )


def _precisions(given: Any) -> list[str]:
    names = [*given] if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not names or not all(name in PRECISIONS for name in names):
        raise InvalidArgument(f"precisions must be among {list(PRECISIONS)}, not {given!r}")
    return names
