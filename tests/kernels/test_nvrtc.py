"""The real compiler, which needs no GPU, on the source that the test double was given."""

import sys

import numpy as np
import pytest

import cuonnx
from cuonnx.compiler.target import Target
from cuonnx.cuda import nvrtc, nvrtc_worker, toolkit
from cuonnx.ir.scalar.table import SCALARS
from tests.double import CpuBackend
from tests.models import transformer, transformer_feeds, vision_model
from tests.support import FLOAT_TYPES, backend_of, normal, open_session, parse

FLOAT_WORK = (
    "Exp Log Sqrt Erf Sin Cos Tan Sinh Cosh Tanh Asin Acos Atan Asinh Acosh Atanh "
    "Floor Ceil Round Elu Softplus Sigmoid "
    "Abs Neg Softmax Softmax<axis=0> Hardmax"
)
ANY_WORK = "Add Sub Mul Div Mod Mod<fmod=1> Pow Max Min"
TINY = 'extern "C" __global__ void k(int* x) { *x = 1; }'


def sources(model, feeds, architecture, monkeypatch):
    found = []
    monkeypatch.setattr(
        CpuBackend,
        "load",
        lambda _, codes, index64: [found.append(c.source(index64=index64)) for c in codes],
    )
    monkeypatch.setattr(CpuBackend, "bind", lambda *_: lambda stream: None)
    session = open_session(model, double=True)
    backend_of(session).target = Target.of(architecture, 132, tf32=True)
    session.run(None, feeds)
    return found


def assert_compiles(texts, architecture):
    assert texts
    assert all(
        cubin.startswith(b"\x7fELF") for cubin in nvrtc.compile_all(texts, Target.of(architecture))
    )


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("bert-fp32-dynamo", 90),
        ("gpt2-fp16-dynamo", 90),
        ("gpt2-fp16-dynamo", 75),
        ("gpt2-fp32-dynamo", 80),
        ("bert-fp16-dynamo", 120),
    ],
)
def test_a_transformers_kernels_compile(name, architecture, monkeypatch):
    assert_compiles(
        sources(transformer(name), transformer_feeds(1, 4), architecture, monkeypatch), architecture
    )


@pytest.mark.parametrize("architecture", [75, 80, 90, 120])
def test_a_resnets_kernels_compile(architecture, monkeypatch):
    feeds = {"pixel_values": normal((1, 3, 32, 32), "f2")}
    texts = sources(vision_model("resnet"), feeds, architecture, monkeypatch)
    assert_compiles(texts if architecture == 90 else texts[::3], architecture)


@pytest.mark.parametrize(
    ("kind", "architecture"), [("float", 90), ("bfloat16", 80), ("double", 75)]
)
def test_convolutions_and_pools_compile_in_other_types(kind, architecture, monkeypatch):
    dtype, _ = FLOAT_TYPES[kind]
    nodes = "c = Conv(x, w) d = Conv<group=8>(c, each) y = AveragePool<kernel_shape=[2]>(d)"
    weights = {"w": normal((8, 1, 3), dtype), "each": normal((8, 1, 3), dtype)}
    model = parse(f"g ({kind}[N,1,W] x) => ({kind}[] y) {{ {nodes} }}", **weights)
    feeds = {"x": normal((1, 1, 9), dtype)}
    assert_compiles(sources(model, feeds, architecture, monkeypatch), architecture)


@pytest.mark.parametrize("kind", [*FLOAT_TYPES, "int8", "uint16", "int32", "uint64"])
def test_every_scalar_function_compiles(kind, monkeypatch):
    calls = [f"{name}(x{{}}, z)" for name in ANY_WORK.split()] + ["ReduceProd(x{})", "Abs(x{})"]
    if kind in FLOAT_TYPES:
        calls += [f"{name}(x{{}})" for name in FLOAT_WORK.split()]
    nodes = " ".join(f"x{n + 1} = {call.format(n)}" for n, call in enumerate(calls[::-1]))
    model = parse(f"g ({kind}[N,8] x0, {kind}[N,8] z) => ({kind}[] x{len(calls)}) {{ {nodes} }}")
    x = np.ones((2, 8), FLOAT_TYPES[kind][0] if kind in FLOAT_TYPES else kind)
    architecture = 75 if kind == "bfloat16" else 90
    texts = sources(model, {"x0": x, "z": x}, architecture, monkeypatch)
    assert_compiles(texts, architecture)
    if kind in FLOAT_TYPES:
        codes = [(x.itemsize == 2 and s.cuda_for_halves) or s.cuda for s in SCALARS.values()]
        functions = [code.partition("(")[0] for code in codes if "(" in code]
        missing = {function for function in functions if f"{function}(" not in "".join(texts)}
        of_integers = {"checked_divisor", "shift_left", "shift_right"}
        assert missing == of_integers | {"to_float8", "from_float8"}  # See test_architectures.py.


def test_bad_source_is_an_error_with_the_log():
    with pytest.raises(cuonnx.CompilationError, match="undefined"):
        nvrtc.compile_all([TINY.replace("1", "nothing")], Target.of(90))


def test_an_nvrtc_that_is_too_new_for_the_driver_is_refused(monkeypatch):
    major, _ = nvrtc.version()
    monkeypatch.setattr(toolkit, "driver_version", lambda: (major - 1, 8))
    with pytest.raises(cuonnx.MissingLibrary, match=f"cannot run the code of NVRTC {major}"):
        nvrtc.compile_all([TINY], Target.of(90))


@pytest.mark.parametrize("python", [sys.executable, "no such program"], ids=["works", "fails"])
def test_processes_share_many_kernels_where_that_works(python, compilations, monkeypatch):
    monkeypatch.setattr(nvrtc.os, "cpu_count", lambda: 4)
    monkeypatch.setattr(nvrtc, "MANY_SOURCES", 2)
    monkeypatch.setattr(sys, "executable", python)
    texts = [TINY.replace("1", str(n)) for n in range(4)]
    cubins = nvrtc.compile_all(texts, Target.of(90))
    assert len(compilations) == (4 if python == "no such program" else 2)
    assert cubins == [*nvrtc_worker.compile_in_threads(texts, *compilations[0][1:])]
