"""`find_precision`: checks its arguments, searches, and reports."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from typing import Any

from cuonnx.api.io import arrays
from cuonnx.api.ort.options import SessionOptions
from cuonnx.api.ort.providers import HALF_TYPES, Providers
from cuonnx.api.session import InferenceSession
from cuonnx.api.state import SessionState
from cuonnx.errors import InvalidArgument
from cuonnx.insight.compare import TOLERANCE
from cuonnx.ir.values import Value
from cuonnx.precision.report import MixedPrecision
from cuonnx.precision.search import Search
from cuonnx.precision.trials import Trials
from cuonnx.views.progress import progress

MAX_RUNS = 200
# bfloat16 has three bits fewer than float16 and TF32. float8 has fewer still, but only in GEMMs.
_TOLERANCES = {"bf16": 8 * TOLERANCE, "fp8": 16 * TOLERANCE}


def find_precision(
    model: Any,
    feeds: Iterable[Mapping[str, Any]] | Mapping[str, Any],
    *,
    precision: str | None = None,
    tolerance: float | None = None,
    max_runs: int = MAX_RUNS,
    providers: Providers | None = None,
    sess_options: SessionOptions | None = None,
) -> MixedPrecision:
    """Finds a small set of nodes to keep in float32, so that half precision is accurate enough.

    The outputs must be within `tolerance` of float32 on all of `feeds`, which is one dict or
    several. The search tries at most `max_runs` sets of nodes. `precision` is "fp16", unless it or
    the provider's options say "bf16". `model`, `providers` and `sess_options` are those of
    InferenceSession.
    """
    if precision not in (None, *HALF_TYPES):
        raise InvalidArgument(f"precision must be 'fp16' or 'bf16', not {precision!r}")
    if not (isinstance(max_runs, int) and max_runs >= 2):
        raise InvalidArgument(f"max_runs must be a whole number from 2 up, not {max_runs!r}")
    with InferenceSession(model, sess_options, providers) as session:
        state, given = session._session_state, next(iter(session.get_provider_options().values()))
        precision = precision or ("bf16" if given.get("precision") == "bf16" else "fp16")
        tolerance = tolerance_for(precision, tolerance)
        checked = [on_host(state, each) for each in several(feeds)]
        with closing(_budget(max_runs)) as budget:
            options = session.get_session_options()
            trials = Trials(state, options, checked, precision, tolerance, budget)
            (search := Search(trials, max_runs)).run()
        return MixedPrecision(trials, search, given)


def tolerance_for(precision: str, given: float | None) -> float:
    """Validates a tolerance, or returns the default for the precision."""
    if given is None:
        return _TOLERANCES.get(precision, TOLERANCE)
    if not (isinstance(given, int | float) and given >= 0):
        raise InvalidArgument(f"the tolerance must be a number from 0 up, not {given!r}")
    return given


def several(feeds: Any) -> list[Mapping[str, Any]]:
    """Returns one dict of feeds, or several, as a list."""
    each = [*feeds] if isinstance(feeds, Iterable) and not isinstance(feeds, Mapping) else [feeds]
    if strays := [type(x).__name__ for x in each if not isinstance(x, Mapping)]:
        raise InvalidArgument(f"feeds must be a dict or a list of dicts, not of {strays[0]}")
    if not each:
        raise InvalidArgument("the list of feeds is empty")
    return each


def on_host(state: SessionState, feeds: Mapping[str, Any]) -> dict[str, Value]:
    """Validates feeds, and returns them as NumPy arrays."""
    given = ((name, x) for name, x in state.feeds(feeds).items() if x is not None)
    return {name: arrays.map_arrays(arrays.to_host, x) for name, x in given}


def _budget(max_runs: int) -> Generator[int]:
    yield from progress(range(max_runs), max_runs, f"trying sets of nodes, {max_runs} at most")
