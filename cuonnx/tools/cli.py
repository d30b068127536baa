"""The `cuonnx` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import cuonnx
from cuonnx.tools import demo


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="cuonnx", description=cuonnx.__doc__)
    parser.add_argument("--version", action="version", version=f"cuonnx {cuonnx.__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("demo", help="run a small built-in model").set_defaults(run=demo.run)
    try:
        return int(parser.parse_args(arguments).run())
    except cuonnx.Error as error:
        print(f"cuonnx: {error}", file=sys.stderr)
        return 1
