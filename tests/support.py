"""Sessions in each tier, on a real GPU if there is one and on the test double if not."""

import contextlib
import json
import os
import tracemalloc
from dataclasses import replace
from itertools import chain, count, islice
from unittest import mock

import numpy as np
import onnx
import pytest

import cuonnx
from cuonnx.api.ort import providers
from cuonnx.cuda.budget import NO_LIMIT
from cuonnx.ir.dtypes import BFLOAT16, FLOATS
from cuonnx.runtime.dispatch import dispatcher
from cuonnx.runtime.stages.compiled import CompiledStage
from cuonnx.runtime.stages.launches import Launches
from tests.double import CpuBackend

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

TIERS = ("compiled", "cupy", "numpy")
HAS_GPU = cuonnx.get_device() == "GPU"
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
# The name of each float type in ONNX text, and the error to expect of a few operations in it.
FLOAT_TYPES = {
    "float": (np.dtype("f4"), 1e-5),
    "float16": (np.dtype("f2"), 2e-3),
    "bfloat16": (BFLOAT16, 1.6e-2),
    "double": (np.dtype("f8"), 1e-12),
}


def parse(text, opset=20, **weights):
    """A model from the text of its graph, with arrays as further initializers."""
    header = (
        "" if text.lstrip().startswith("<") else f'<ir_version: 10, opset_import: ["" : {opset}]>'
    )
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in weights.items())
    return model


def attributes(values):
    """Numbers, text and arrays as the attributes of a node in ONNX text."""
    pairs = (f"{name}={json.dumps(np.asarray(value).tolist())}" for name, value in values.items())
    return f"<{', '.join(pairs)}>"


def open_session(model, tier="compiled", *, tf32=False, options=None, double=False, **cuda_options):
    model = parse(model) if isinstance(model, str) else model
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    options = options or cuonnx.SessionOptions()
    if tier == "numpy":
        return cuonnx.InferenceSession(source, options, [(providers.CPU, cuda_options)])
    if tier == "cupy":
        options.graph_optimization_level = cuonnx.GraphOptimizationLevel.ORT_DISABLE_ALL
    arguments = (source, options, [(providers.CUDA, {"use_tf32": tf32, **cuda_options})])
    with some_gpu(double=double):
        return cuonnx.InferenceSession(*arguments)


def some_gpu(*, double=False):
    """Inside it, cuonnx finds the real GPU, or else the double."""
    if HAS_GPU and not double:
        return contextlib.nullcontext()

    def open_double(options):
        limit = int(options.get("gpu_mem_limit", NO_LIMIT))
        return CpuBackend(tf32=providers.allows_tf32(options), limit=limit)

    return mock.patch.multiple(providers, find_gpus=lambda: (1, None), open_backend=open_double)


def oracle(model, level="ORT_DISABLE_ALL"):
    """onnxruntime on the CPU, unoptimised, because its optimiser changes some answers."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.log_severity_level = 4
    options.intra_op_num_threads = 2
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def specializations(session):
    """Every Specialization of every Program so far, those nearest the root first."""
    pending, found = [dispatcher_of(session).program], []
    while pending:
        for specialization in chain.from_iterable(pending.pop(0).values()):
            found.append(specialization)
            pending += [*specialization.bodies.values(), specialization.next]
    return found


def stages(session):
    return [stage for each in specializations(session) for stage in each.stages]


def tiers(session):
    """The name of the tier of each stage."""
    return [x.stage.tier.name for x in stages(session)]


def plans(session):
    return [x.executable.plan for x in stages(session) if isinstance(x, CompiledStage)]


def launches(session):
    """What the one Plan launches in a call: the name of each ExternOp, or else "Fusion"."""
    (plan,) = plans(session)
    calls = [getattr(launch, "anchor", launch.root) for launch in plan.launches]
    return [type(x.op).__name__ if x else "Fusion" for x in calls]


def latest_codes(session):
    compiled = (x for x in stages(session) if isinstance(x, CompiledStage))
    bound = (x for stage in compiled for x in stage.latest_instance.launches.bound.values())
    return [code for x in bound for code in x.codes]


def latest_kernels(session):
    """The names of our own kernels that the last call ran."""
    return [code.name for code in latest_codes(session)]


def latest_libraries(session):
    """For each launch, the library whose kernels it runs, or "" for ours."""
    (stage,) = stages(session)
    return [bound.library for bound in stage.latest_instance.launches.bound.values()]


def dispatcher_of(session):
    return session._session_state.dispatcher


def context_of(session):
    return dispatcher_of(session).context


def contexts_of(session):
    return dispatcher_of(session).pool.contexts


def backend_of(session):
    return dispatcher_of(session).backend


def target_of(session):
    return backend_of(session).target


def instance_count(session):
    (stage,) = stages(session)
    return len(stage.instances)


def latest_capacity(session):
    """The largest rounded quantity of the bucket that served the last call."""
    (stage,) = stages(session)
    return max(stage.latest_instance.bindings.bounds._units.values())


def constant_count(session):
    """How many constants the eager tiers have computed and kept."""
    return sum(
        len(kept._values) for kept in dispatcher_of(session)._specializer._constants.values()
    )


def pretend_sm_count(session, count):
    """Makes a session that has not run yet plan for a GPU with so many SMs."""
    backend_of(session).target = replace(target_of(session), sm_count=count)
    return session


def each_candidate(session, feeds, monkeypatch):
    """Makes the session use each candidate in turn, having checked that no two share a name."""
    autotuner, counts = context_of(session).autotuner, []

    def note(_launches, by_key, **_):
        for names in by_key.values():
            assert len(set(names)) == len(names), names
            counts.append(len(names))
        return ()

    with mock.patch.object(Launches, "_race", note), mock.patch.object(autotuner, "untuned", list):
        session.warmup(feeds)
    for rank in range(max(counts, default=1)):
        monkeypatch.setattr(autotuner, "choice", lambda _, rank=rank: f"number {rank}")
        monkeypatch.setattr(
            autotuner, "select", lambda _, xs, rank=rank: [*islice(xs, rank + 1)][-1]
        )
        session.warmup(feeds)
        spoil_arena(session)
        yield


def limited_iterations(most):
    """Makes a loop fail after `most` iterations, because an endless loop is a valid model."""
    iterations, run = count(), dispatcher._HostContext.run

    def counted(*arguments):
        if next(iterations) > most:
            raise cuonnx.Fail("the loop goes on")
        return run(*arguments)

    return mock.patch.object(dispatcher._HostContext, "run", counted)


def spoil_arena(session):
    """Fills it with NaN, so that what a kernel leaves unwritten cannot be right from before."""
    context = context_of(session)
    with context.backend.activate(follow_caller=False):
        context.transfers.upload(context.arena.address, np.full(context.arena.size, 0xFF, np.uint8))
        context.transfers.finish()
    context.arena._sizes = None


def trace_count(session):
    return dispatcher_of(session).trace_count


def watched_calls(session):
    """Records the session's calls of any kind. The second argument of each is its feeds."""
    state = session._session_state
    return mock.patch.object(state, "run", wraps=state.run)


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def normal(shape, dtype=np.float32, seed=0, scale=1.0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape) * scale).astype(dtype)


def assert_close(actual, expected, tolerance=1e-5, *, atol=None, message=""):
    """Floats within a tolerance, with NaN equal to NaN; anything else exactly."""
    expected = np.asarray(expected)
    assert type(actual) is np.ndarray, message
    assert actual.shape == expected.shape, message
    if actual.dtype in FLOATS:
        atol = tolerance if atol is None else atol
        wide = actual.astype("f8"), expected.astype("f8")
        np.testing.assert_allclose(*wide, rtol=tolerance, atol=atol, err_msg=message)
    else:
        np.testing.assert_array_equal(actual, expected, err_msg=message)
