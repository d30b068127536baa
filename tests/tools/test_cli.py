import re

from cuonnx.tools.cli import main
from tests.support import HAS_GPU


def test_the_demo_says_where_it_ran_how_fast_and_how_well(capsys):
    assert main(["demo"]) == 0
    printed = capsys.readouterr().out
    assert re.search(f"Device: +{'GPU' if HAS_GPU else 'CPU'}", printed)
    assert re.search(r"Speed: +[\d.]+ ms", printed)
    assert re.search(r"Agreement: .* good", printed)
