"""The arguments that name a model and its inputs, and the session that they describe."""

from __future__ import annotations

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager

import cuonnx
from cuonnx.api.examples.feeds import GIVEN, ExampleFeeds
from cuonnx.api.ort import providers
from cuonnx.tools.inputs import feeds_for

MODEL_HELP = "an ONNX file, or hf://owner/repo/file.onnx"


def model_arguments() -> ArgumentParser:
    shared = ArgumentParser(add_help=False)
    shared.add_argument("model", help=MODEL_HELP)
    for flags, form, meaning in (
        (["-i", "--input"], "FILE", "inputs as FILE.npz, FILE.npy or NAME=FILE.npy"),
        (
            ["--shape"],
            "NAME=1x128",
            "the shape of an input to generate, or the size of a dimension",
        ),
        (["--keep-fp32"], "NODE", "exempt a node from --precision"),
    ):
        meaning += "; repeatable"
        shared.add_argument(*flags, action="append", default=[], metavar=form, help=meaning)
    shared.add_argument("--precision", choices=providers.PRECISIONS, default="fp32")
    shared.add_argument("--cpu", action="store_true", help="use NumPy even if there is a GPU")
    return shared


def provider(given: Namespace) -> tuple[str, dict[str, str]]:
    """Returns the provider that the arguments ask for, with its options."""
    name = providers.CPU if given.cpu else providers.get_available_providers()[0]
    return name, {"precision": given.precision, "keep_fp32": json.dumps(given.keep_fp32)}


@contextmanager
def opened(given: Namespace) -> Iterator[tuple[cuonnx.InferenceSession, ExampleFeeds]]:
    """Gives a session and its feeds. What was generated is shown on standard error."""
    session = cuonnx.InferenceSession(given.model, providers=[provider(given)])
    feeds = feeds_for(session._session_state.graph, given.input, given.shape)
    if generated := any(record["values"] != GIVEN for record in feeds.inputs):
        print(feeds, end="\n\n", file=sys.stderr)
    try:
        yield session, feeds
    except cuonnx.InvalidArgument as error:
        if generated:
            error.add_note("Inputs were generated. --shape and --input choose others.")
        raise
