"""`cuonnx exec`: runs a script as `python` would, once cuonnx stands in for onnxruntime."""

from __future__ import annotations

import os
import runpy
import sys
from collections.abc import Sequence

from cuonnx.patching import patch_onnxruntime


def run(name: str, arguments: Sequence[str], is_module: bool, force_gpu: bool) -> int:
    if not (is_module or os.path.exists(name)):
        print(f"cuonnx: {name} does not exist", file=sys.stderr)
        return 2
    sys.argv = [name, *arguments]
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(name)))
    patch_onnxruntime(force_gpu)
    if is_module:
        runpy.run_module(name, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(name, run_name="__main__")
    return 0
