"""`cuonnx bench`: a model's times beside those of onnxruntime, over shapes and precisions."""

from __future__ import annotations

from argparse import ArgumentTypeError, Namespace

from cuonnx.api.ort.providers import CPU, PRECISIONS
from cuonnx.api.session import InferenceSession
from cuonnx.benchmarking.report import check_matplotlib
from cuonnx.benchmarking.sweep import benchmark
from cuonnx.ir.dtypes import Array
from cuonnx.tools import sweeps
from cuonnx.tools.arguments import Commands, add_output_file, amount
from cuonnx.tools.model import provider
from cuonnx.tools.printing import printing_arguments, show


def add_to(commands: Commands) -> None:
    own = sweeps.sweep_arguments()
    own.add_argument(
        "--precision",
        dest="precisions",
        action="extend",
        type=_precisions,
        metavar=",".join(PRECISIONS),
        help="one or several (default: fp32)",
    )
    own.set_defaults(precision=None)
    does = "time a model beside onnxruntime"
    command = commands.add("bench", does, _main, own, printing_arguments())
    command.add_argument("--seconds", type=amount, default=2, help="for each row (default: 2)")
    command.add_argument(
        "--tolerance", type=amount, help="relative (default: 0.01; 0.08 in bf16; 0.16 in fp8)"
    )
    add_output_file(command, "--plot", "draw latency and throughput", ".png", ".svg", ".pdf")


def _main(given: Namespace) -> int:
    if given.plot:
        check_matplotlib()
    report = benchmark(
        given.model,
        sweeps.shapes(given),
        feeds=_read(given) if given.input else None,
        precisions=given.precisions,
        seconds=given.seconds,
        tolerance=given.tolerance,
        providers=[provider(given)],
    )
    show(report, given)
    if given.plot:
        report.plot(given.plot)
    return int(report.agrees is False or any("failure" in case for case in report.cases))


def _read(given: Namespace) -> dict[str, Array]:
    with InferenceSession(given.model, providers=[CPU]) as session:
        files = sweeps.files(given, session._session_state.graph)
    return {name: array for file in files for name, array in file.items()}


def _precisions(text: str) -> list[str]:
    if not set(names := text.split(",")) <= set(PRECISIONS):
        raise ArgumentTypeError(f"{text} is not one or several of {','.join(PRECISIONS)}")
    return names
