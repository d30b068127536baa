"""The `cuonnx` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import cuonnx
from cuonnx.tools import demo, script


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="cuonnx", description=cuonnx.__doc__)
    parser.add_argument("--version", action="version", version=f"cuonnx {cuonnx.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="command")
    commands.add_parser("demo", help="run a small built-in model")

    execute = commands.add_parser("exec", help="run a Python script with cuonnx as its onnxruntime")
    execute.add_argument(
        "--force-gpu",
        action="store_true",
        help="use the GPU even where the script asks for the CPU",
    )
    execute.add_argument("-m", dest="is_module", action="store_true", help="the script is a module")
    execute.add_argument("script")
    execute.add_argument("arguments", nargs=argparse.REMAINDER, help="those of the script")

    given = parser.parse_args(arguments)
    if given.command == "exec":  # What a script raises is for Python to show.
        return script.run(given.script, given.arguments, given.is_module, given.force_gpu)
    try:
        return demo.run()
    except cuonnx.Error as error:
        print(f"cuonnx: {error}", file=sys.stderr)
        return 1
