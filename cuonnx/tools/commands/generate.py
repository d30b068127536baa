"""`cuonnx generate`: completes a prompt with a language model."""

from __future__ import annotations

import json
import os
import re
import signal
import sys
from argparse import ArgumentTypeError, Namespace
from dataclasses import asdict
from typing import Any

from cuonnx.api.ort import providers
from cuonnx.errors import InvalidArgument
from cuonnx.generation.generator import Prompt, TextGenerator
from cuonnx.generation.row import Completion
from cuonnx.generation.settings import Overrides
from cuonnx.tools.arguments import Commands
from cuonnx.views.parts import duration, printable

# These could move the cursor or turn the text's direction. Tabs and newlines are text.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def add_to(commands: Commands) -> None:
    command = commands.add("generate", "complete a prompt with a language model", _main)
    command.add_argument("folder", help="an exported model's folder, or one ONNX file in it")
    prompt = command.add_mutually_exclusive_group(required=True)
    prompt.add_argument("--prompt", metavar="TEXT", help="the text, or a chat model's question")
    meaning = "a prompt that needs no tokenizer"
    prompt.add_argument("--token-ids", type=_ids, metavar="5,17,99", help=meaning)
    form = command.add_mutually_exclusive_group()
    form.add_argument("--system", metavar="TEXT", help="a system message for a chat model")
    form.add_argument(
        "--no-chat-template",
        dest="use_chat_template",
        action="store_false",
        help="continue the prompt as it is",
    )
    settings = command.add_argument_group("settings", "The defaults are the folder's own.")
    for flag, kind, value, meaning in (
        ("--max-new-tokens", int, "N", "stop after this many"),
        ("--temperature", float, "T", "sample at this temperature; 0 is greedy"),
        ("--top-k", int, "K", "sample among the K likeliest tokens; 0 is all"),
        ("--top-p", float, "P", "sample among the likeliest tokens that add up to P"),
        ("--repetition-penalty", float, "R", "above 1, discourage tokens that have occurred"),
        ("--seed", int, "N", "sample the same text each time"),
        ("--stop-token-ids", _ids, "2,7", "stop after any of these; '' is none"),
    ):
        settings.add_argument(flag, type=kind, metavar=value, help=meaning)
    command.add_argument("--precision", choices=providers.PRECISIONS, default="fp32")
    command.add_argument("--cpu", action="store_true", help="use NumPy even if there is a GPU")
    command.add_argument("--json", action="store_true", help="print the result as JSON at the end")


def _ids(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not all(word.isdecimal() for word in words):
        raise ArgumentTypeError(f"{text!r} is not a list of token ids, such as 5,17,99")
    return [*map(int, words)]


def _main(given: Namespace) -> int | None:
    prompt = _prompt(given)
    settings: Any = {k: x for k, x in vars(given).items() if k in Overrides.__optional_keys__}
    provider = providers.CPU if given.cpu else providers.get_available_providers()[0]
    chosen = [(provider, {"precision": given.precision})]
    try:
        with TextGenerator(given.folder, providers=chosen) as generator:
            provider = generator.session.get_providers()[0]
            if given.json:
                completion = generator.generate(prompt, **settings)
                print(json.dumps(asdict(completion) | {"provider": provider}), flush=True)
            else:
                print(_summary(_show(generator, prompt, settings), provider), file=sys.stderr)
    except BrokenPipeError:  # The reader, such as `head`, has closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:  # It is the usual way to stop a model that goes on and on.
        print(file=sys.stderr)
        return 128 + signal.SIGINT
    return None


def _prompt(given: Namespace) -> Prompt:
    prompt: Prompt = given.token_ids if given.prompt is None else given.prompt
    if given.system is None:
        return prompt
    if given.prompt is None:
        raise InvalidArgument("--system needs --prompt, not --token-ids")
    return [{"role": "system", "content": given.system}, {"role": "user", "content": prompt}]


def _show(generator: TextGenerator, prompt: Prompt, settings: Overrides) -> Completion:
    """Prints the text as it comes, or the new ids for a prompt of ids."""
    if prompt and isinstance(prompt[0], int):
        completion = generator.generate(prompt, **settings)
        print(*completion.token_ids, sep=",", flush=True)
        return completion
    encoding = sys.stdout.encoding or "utf-8"
    for piece in (stream := generator.stream(prompt, **settings)):
        safe = _CONTROLS.sub(lambda found: printable(found[0]), piece)
        print(safe.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
    print(flush=True)
    assert stream.completion
    return stream.completion


def _summary(completion: Completion, provider: str) -> str:
    counts = (
        f"{len(completion.prompt_token_ids):,} in the prompt, {len(completion.token_ids):,} new"
    )
    end = "a stop token" if completion.finish_reason == "stop" else "the length limit"
    lines = [f"\nTokens: {counts}, ended by {end}, on {provider}"]
    if completion.time_to_first_token is not None:
        lines.append(f"Time to the first token: {duration(completion.time_to_first_token * 1e3)}")
    if completion.tokens_per_second is not None:
        lines.append(f"Tokens a second after it: {completion.tokens_per_second:,.1f}")
    return "\n".join(lines)
