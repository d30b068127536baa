"""`cuonnx generate`"""

import io
import json
import re
import sys
from unittest import mock

import pytest

from cuonnx.tools.cli import main
from tests.generation.folders import (
    builder_folder,
    expected,
    grouped,
    reciting,
    spelled,
    write_json,
    write_tokenizer,
)


@pytest.fixture
def folder(tmp_path):
    write_tokenizer(tmp_path, [], byte_level=True)
    return reciting(tmp_path, spelled("né\n\x1b[A"))


def generate(folder, *words):
    return main(["generate", str(folder), *words])


def test_token_ids_need_no_tokenizer(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    folder, wanted = builder_folder(tmp_path, grouped()), expected(grouped(), [5, 17, 99], 10)
    words = ["--token-ids", "5,17,99", "--max-new-tokens", "10", "--cpu"]
    assert generate(folder, *words, "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert min(report.pop("time_to_first_token"), report.pop("tokens_per_second")) > 0
    assert report == {
        "text": None,
        "token_ids": wanted,
        "prompt_token_ids": [5, 17, 99],
        "finish_reason": "length",
        "provider": "CPUExecutionProvider",
    }
    assert generate(folder, *words) == 0
    assert capsys.readouterr().out == ",".join(map(str, wanted)) + "\n"


def test_the_text_goes_to_the_output_without_controls_and_the_speed_to_errors(folder, capsys):
    assert generate(folder, "--prompt", "Hi") == 0
    printed = capsys.readouterr()
    assert printed.out == "né\n\\x1b[A\n"
    assert "2 in the prompt, 8 new, ended by a stop token" in printed.err
    assert re.search(r"first token: [\d.]+ .?s\nTokens a second after it: [\d,.]+", printed.err)
    assert generate(folder, "--prompt", "Hi", "--json") == 0
    assert json.loads(capsys.readouterr().out)["text"] == "né\n\x1b[A"


def test_an_output_in_ascii_gets_escapes(folder, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    assert generate(folder, "--prompt", "Hi", "--max-new-tokens", "3") == 0
    assert written.getvalue() == b"n\\xe9\n"


def test_the_options_reach_the_template_and_the_sampler(folder, capsys):
    def report(*words):
        assert generate(folder, "--prompt", "Hi", "--json", "--max-new-tokens", "12", *words) == 0
        return json.loads(capsys.readouterr().out)

    template = "{% for x in messages %}{{ x.role }}:{{ x.content }};{% endfor %}"
    write_json(folder / "tokenizer_config.json", {"chat_template": template})
    assert report("--system", "Be")["prompt_token_ids"] == spelled("system:Be;user:Hi;")
    assert report("--no-chat-template")["prompt_token_ids"] == spelled("Hi")
    assert len(report("--stop-token-ids", "")["token_ids"]) == 12
    words = ["--temperature", "2", "--top-k", "9", "--top-p", "0.9", "--repetition-penalty", "1.2"]
    first, again, other = (report(*words, "--seed", seed)["token_ids"] for seed in "112")
    assert first == again != other


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--prompt", "x" * 600], "context length of 600"),
        (["--prompt", ""], "the prompt has no tokens"),
        (["--token-ids", "300"], "outside the model's vocabulary"),
        (["--token-ids", "1", "--top-p", "7"], "top_p must be"),
        (["--token-ids", "1", "--system", "Be"], "--system needs --prompt"),
    ],
    ids=range(5),
)
def test_an_error_is_one_line(words, message, folder, capsys):
    assert generate(folder, *words) == 1
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert message in printed.err


def test_ctrl_c_ends_it_quietly(folder):
    with mock.patch("cuonnx.api.state.SessionState.run", side_effect=KeyboardInterrupt):
        assert generate(folder, "--prompt", "Hi") == 130
