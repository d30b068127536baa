"""`benchmark` and its command. The rows run in this process; see test_processes.py for the rest."""

import json
import sys

import numpy as np
import onnx
import pytest

import cuonnx
from cuonnx.api.ort.providers import CPU, CUDA
from cuonnx.benchmarking import engines, model, rows
from cuonnx.tools.cli import main
from tests.benchmarking.fakes import GpuRuntime, in_this_process
from tests.models import transformer, transformer_feeds
from tests.precision.test_find_precision import OVERFLOWS
from tests.support import normal, parse

X = normal((3, 16))
MODEL = parse(
    """g (float[batch,16] x, int64[batch,length] mask) => (float[batch,16] y, int64[] z) {
        y = MatMul(x, w) z = Neg(mask) }""",
    w=normal((16, 16), seed=1),
)
RANDOM = parse("g (float[99] x) => (float[99] y) { y = RandomUniformLike(x) }")
CONV = parse(
    "g (float[N,8,4,4] x) => (float[N,8,4,4] y) { y = Conv(x, w) }", w=normal((8, 8, 1, 1))
)


@pytest.fixture(autouse=True)
def _in_this_process(monkeypatch, tmp_path):
    for module in (rows, model):
        monkeypatch.setattr(module, "in_a_process", in_this_process)
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "model.onnx")
    np.save("x.npy", X)


@pytest.fixture
def peer(gpu, monkeypatch):
    runtime = GpuRuntime()
    monkeypatch.setattr(engines, "real_onnxruntime", lambda: runtime)
    return runtime


def bench(proto=MODEL, shapes=None, provider=CPU, **arguments):
    arguments = {"seconds": 0, "providers": [provider]} | arguments
    return cuonnx.benchmark(proto.SerializeToString(), shapes, **arguments)


def named(report):
    return [f"{row['engine']} {row['form']} {row['precision']}" for row in report.rows]


def answer(capsys, line, status=0):
    assert main(["bench", *line.split(), "--cpu", "--seconds", "0", "--json"]) == status
    return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)


def test_a_sweep_has_each_form_of_each_engine_for_each_size():
    report = bench(shapes={"batch": [1, 8], "length": np.arange(2, 4)})
    assert [case["inputs"]["mask"] for case in report.cases] == [
        f"int64[{batch}, {length}]" for batch in (1, 8) for length in (2, 3)
    ]
    forms = [f"{e} {f} fp32" for e in ("cuonnx", "onnxruntime") for f in ("run", "IOBinding")]
    assert named(report) == forms * 4
    for row in report.rows:
        assert 0 < row["p50_ms"] <= row["p90_ms"] <= row["p99_ms"]
        assert (row["calls"], row["gpu_bytes"], row["failure"], row["fault"]) == (5, None, "", "")
    assert report.agrees


def test_the_figures_follow_from_the_times(monkeypatch):
    measure, medians = engines._measure, iter([4, 2, 12, 7])

    def fixed(*arguments):
        return measure(*arguments)._replace(ms=[(ms := next(medians)), ms, 4 * ms])

    monkeypatch.setattr(engines, "_measure", fixed)
    (case,) = bench(shapes={"batch": 8}).cases
    assert (case["speedup"], case["tuned_speedup"]) == (3, 3.5)
    assert case["engines"]["cuonnx"]["items_per_s"] == 1000


def test_the_shapes_of_inputs_go_in_step():
    report = bench(shapes={"x": [(1, 16), (4, 16)], "mask": [(1, 2), (4, 3)]})
    assert [case["inputs"]["mask"] for case in report.cases] == ["int64[1, 2]", "int64[4, 3]"]
    assert bench(shapes={"x": (5, 16)}).cases[0]["inputs"]["x"] == "float32[5, 16]"


def test_given_feeds_are_used_and_completed():
    report = bench(shapes={"length": 2}, feeds=[{"x": X}, {"x": X[:1].tolist()}])
    assert [case["inputs"]["mask"] for case in report.cases] == ["int64[3, 2]", "int64[1, 2]"]
    assert [case["shapes"]["feeds"] for case in report.cases] == [0, 1]
    assert report.cases[0]["outputs"][0]["largest"] == pytest.approx(
        abs(X @ normal((16, 16), seed=1)).max()
    )


def test_onnxruntime_gets_fp16_too_and_lacks_bf16():
    feeds = transformer_feeds(2, 9)
    report = bench(
        transformer("bert-fp32-dynamo"), feeds=feeds, precisions=["fp32", "fp16", "bf16"]
    )
    assert [case["same_precision"] for case in report.cases] == [True, True, False]
    assert all(0 < case["error"] < case["tolerance"] for case in report.cases)
    theirs = [case["engines"]["onnxruntime"] for case in report.cases]
    assert [(x["precision"], x["error"] > 1e-5) for x in theirs] == [
        ("fp32", False),
        ("fp16", True),
        ("fp32", False),
    ]
    assert report.to_text().count("not the same precision: onnxruntime has fp32") == 1


def test_a_file_in_half_precision_is_called_that():
    report = bench(transformer("bert-fp16-dynamo"), feeds=transformer_feeds(2, 9))
    assert {row["precision"] for row in report.rows} == {"fp16"}


def test_onnxruntime_stays_in_fp32_if_its_fp16_is_wrong():
    masked = parse(
        "g (float[N,16] x) => (float[N,16] y) { a = MatMul(x, w) y = Add(a, big) }",
        w=normal((16, 16)),
        big=np.float32(1e6),
    )
    report = bench(masked, precisions="fp16")
    assert named(report)[2:] == [
        f"onnxruntime {x}" for x in ("run fp16", "run fp32", "IOBinding fp32")
    ]
    assert "do not agree" in report.rows[2]["fault"]
    assert (report.agrees, report.cases[0]["same_precision"]) == (True, False)


def test_a_converter_that_fails_is_a_row(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime.transformers.float16", None)
    report = bench(precisions="fp16")
    assert "its converter to fp16 fails" in report.rows[2]["failure"]
    assert "not the same precision" in report.to_text()


def test_the_result_of_find_precision_serves_both_engines():
    found = cuonnx.find_precision(OVERFLOWS.SerializeToString(), {"x": X}, providers=[CPU])
    assert bench(OVERFLOWS, feeds={"x": X}, precisions="fp16").agrees is False
    (case,) = bench(OVERFLOWS, feeds={"x": X}, providers=found.providers).cases
    assert (case["precision"], case["agrees"], case["same_precision"]) == ("fp16", True, True)


def test_outputs_that_cannot_be_bound_only_lose_the_tuned_rows():
    report = bench(parse("g (float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x, x) }"))
    assert ["cannot be bound" in row["failure"] for row in report.rows] == [False, True] * 2
    assert report.cases[0]["speedup"] > 0
    assert report.cases[0]["tuned_speedup"] is None


def test_one_name_for_two_sizes_is_not_fixed():
    report = bench(feeds={"x": X, "mask": np.ones((2, 2), "i8")})
    assert not any(row["failure"] for row in report.rows)


def test_a_size_that_fails_does_not_end_the_sweep(capsys):
    text = "g (float[N] x) => (float[] y) <int64[2] s = {-1, 2}> { y = Reshape(x, s) }"
    onnx.save(parse(text), "pairs.onnx")
    even, odd = answer(capsys, "pairs.onnx --shape N=2,3 --plot times.png", status=1)["cases"]
    assert (even["agrees"], odd["agrees"], odd["speedup"]) == (True, None, None)
    assert "Reshape" in odd["failure"]
    with pytest.raises(cuonnx.InvalidArgument, match=r"generated, as x float32\[3\]"):
        bench(parse(text), {"N": 3})


def test_on_a_gpu_onnxruntime_gets_its_tuned_forms(peer):
    report = bench(CONV, {"N": 2}, CUDA)
    forms = ["run", "IOBinding", "CUDA graph", "CUDA graph, NHWC"]
    assert named(report)[2:] == [f"onnxruntime {form} tf32" for form in forms]
    assert all(row["provider"] == CUDA and not row["fault"] for row in report.rows)
    assert [
        (x.options.get("enable_cuda_graph"), x.options.get("prefer_nhwc")) for x in peer.sessions
    ] == [
        (None, None),
        (None, None),
        ("1", None),
        ("1", "1"),
    ]
    assert [x.get_inputs()[0].shape[0] for x in peer.sessions] == ["N", 2, 2, 2]
    assert peer.devices == {("cuda", 0)}
    best = min(row["p50_ms"] for row in report.rows[2:])
    assert report.cases[0]["tuned_speedup"] == best / report.rows[1]["p50_ms"]
    assert "537 MB" in report.to_text()


@pytest.mark.parametrize("how", ["option", "environment", "older GPU"])
def test_neither_engine_has_tf32_without_the_other(peer, how, monkeypatch):
    variables = {
        "environment": ("NVIDIA_TF32_OVERRIDE", "0"),
        "older GPU": ("CUONNX_TARGET", "sm_75"),
    }
    if how in variables:
        monkeypatch.setenv(*variables[how])
    report = bench(provider=(CUDA, {"use_tf32": how != "option"}))
    assert {session.options["use_tf32"] for session in peer.sessions} == {"0"}
    assert {row["precision"] for row in report.rows} == {"fp32"}


def test_a_peer_on_the_cpu_is_said_to_differ(peer):
    peer.falls_back = lambda options: True
    report = bench(provider=CUDA)
    assert named(report)[2:] == ["onnxruntime run fp32", "onnxruntime IOBinding fp32"]
    assert "not the same precision" in report.to_text()
    assert f"not the same provider: onnxruntime has {CPU}" in report.to_text()


@pytest.mark.parametrize(
    ("fault", "problem"),
    [("raises", "cannot be captured"), ("idles", "do not agree"), ("falls back", "fallen back")],
)
def test_a_tuned_form_that_goes_wrong_is_a_row_and_no_rival(peer, fault, problem):
    def misbehave(session):
        if "enable_cuda_graph" in session.options and fault == "raises":
            raise RuntimeError("this cannot be\n captured")
        return "enable_cuda_graph" in session.options and session.bound_calls > 2

    peer.fault = misbehave
    peer.falls_back = lambda options: fault == "falls back" and "enable_cuda_graph" in options
    report = bench(provider=CUDA)
    _, ours, *theirs, graph = report.rows
    assert problem in graph["failure"] + graph["fault"]
    assert problem in " ".join(report.to_text().split())
    assert report.agrees
    assert report.cases[0]["tuned_speedup"] == min(x["p50_ms"] for x in theirs) / ours["p50_ms"]


def test_the_plot_has_latency_and_throughput_along_the_sweep():
    report = bench(shapes={"batch": [8, 1], "length": [2, 3]})
    latency, throughput, *others = report.plot().axes
    ours = [case["engines"]["cuonnx"] for case in report.cases[2::-2]]
    assert latency.lines[0].get_xydata().tolist() == [
        [n, x["p50_ms"]] for n, x in zip((1, 8), ours, strict=True)
    ]
    assert list(throughput.lines[0].get_ydata()) == [x["items_per_s"] for x in ours]
    assert (len(latency.lines), len(others)) == (4, 2)


def test_a_notebook_shows_the_plot_if_it_can(monkeypatch):
    proto = parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")
    proto.graph.name = proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "<b>$^$"
    report = bench(proto, {"<b>$^$": [0, 2]})
    assert 'src="data:image/png;base64,' in report.to_html()
    assert "<b>" not in report.to_html()
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "<img" not in report.to_html()
    with pytest.raises(cuonnx.Fail, match="pip install matplotlib"):
        report.plot()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shapes": [1, 8]}, "must be a dict"),
        ({"shapes": {"batch": []}}, "needs sizes"),
        ({"shapes": {"batch": "1,8"}}, "needs sizes"),
        ({"shapes": {"batch": [1, -1]}}, "from 0 up"),
        ({"shapes": {"bach": [1]}}, "did you mean 'batch'"),
        ({"shapes": {"x": [(1, 16)] * 2, "mask": [(1, 1)] * 3}}, "as many shapes"),
        ({"shapes": {"batch": [3, 8]}, "feeds": {"x": X}}, "batch cannot be 8"),
        ({"shapes": {"x": (3, 16)}, "feeds": {"x": X}}, "both a value and a shape"),
        ({"feeds": {"x": X.astype("f8")}}, "is float64"),
        ({"precisions": ["fp4"]}, "must be among"),
        ({"seconds": float("inf")}, "from 0 up"),
        ({"tolerance": -1}, "from 0 up"),
        ({"provider": (CPU, {"keep_fp32": ["w"]})}, "no node 'w'"),
    ],
)
def test_bad_arguments_get_a_clear_error_before_any_timing(arguments, message, monkeypatch):
    monkeypatch.delattr(rows, "in_a_process")
    with pytest.raises(cuonnx.InvalidArgument, match=message):
        bench(**arguments)


def test_the_command_has_the_keys_of_one_case_at_the_top(capsys):
    report = answer(capsys, "model.onnx -i x=x.npy --plot times.svg")
    ours, theirs = report["engines"]["cuonnx"], report["engines"]["onnxruntime"]
    assert (report["model"], report["inputs"]["x"]) == ("model.onnx", "float32[3, 16]")
    assert (report["agrees"], report["tolerance"], ours["provider"]) == (True, 0.01, CPU)
    assert {"version", "calls", "p90_ms", "p99_ms", "first_result_ms"} < theirs.keys()
    assert report["speedup"] == pytest.approx(theirs["p50_ms"] / ours["p50_ms"])
    assert report["error"] == max(output["error"] for output in report["outputs"])
    with open("times.svg") as plot:
        assert f"onnxruntime, {CPU}" in plot.read()


def test_the_command_sweeps_shapes_and_precisions(capsys):
    report = answer(capsys, "model.onnx --shape batch=1,8 --precision fp32,bf16")
    assert [(case["shapes"]["batch"], case["precision"]) for case in report["cases"]] == [
        (batch, precision) for batch in (1, 8) for precision in ("fp32", "bf16")
    ]
    report = answer(capsys, "model.onnx --shape x=1x16,2x16")
    assert [case["shapes"] for case in report["cases"]] == [{"x": [1, 16]}, {"x": [2, 16]}]


def test_outputs_that_differ_get_no_speed_up(capsys):
    onnx.save(RANDOM, "any.onnx")
    assert main(["bench", "any.onnx", "--cpu", "--seconds", "0", "--plot", "times.svg"]) == 1
    printed = capsys.readouterr().out
    assert "do not agree: 'y' differs by" in printed
    assert " times" not in printed
    with open("times.svg") as plot:
        assert "no speed-up" in plot.read()
    report = answer(capsys, "any.onnx", status=1)
    assert (report["agrees"], report["speedup"], report["tuned_speedup"]) == (False, None, None)
    assert answer(capsys, "any.onnx --tolerance 5")["speedup"] > 0


def test_outputs_of_only_nan_do_not_agree(capsys):
    onnx.save(parse("g (float[4] x) => (float[4] y) { z = Sub(x, x)  y = Div(z, z) }"), "nan.onnx")
    assert "no finite value" in answer(capsys, "nan.onnx", status=1)["outputs"][0]["fault"]


def test_cuonnx_stands_alone_if_the_peer_cannot_run_the_model(capsys):
    onnx.save(parse("g (bfloat16[2] x) => (bfloat16[2] y) { y = Neg(x) }"), "half.onnx")
    report = answer(capsys, "half.onnx --plot times.png")
    assert ([*report["engines"]], report["agrees"]) == (["cuonnx"], None)
    assert main(["bench", "half.onnx", "--cpu", "--seconds", "0"]) == 0
    assert f"onnxruntime  {report['peer_failure']}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--shape batch=1,,8", "written like"),
        ("--shape batch=1x2", "takes one size"),
        ("--shape x=3", "has the shape [3]"),
        ("-i x.npy", "say which of"),
    ],
)
def test_the_command_explains_bad_input(line, message, capsys):
    assert main(["bench", "model.onnx", *line.split()]) == 1
    assert message in capsys.readouterr().err
