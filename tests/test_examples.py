"""The notebooks in examples/, each in a real kernel."""

from pathlib import Path

import pytest

pytestmark = [pytest.mark.download, pytest.mark.small]
EXAMPLES = Path(__file__).parent.parent / "examples"


def outputs(name):
    """What each cell that shows something gives as text, and as HTML."""
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    notebook = nbclient.execute(nbformat.read(EXAMPLES / f"{name}.ipynb", 4), timeout=600)
    shown = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    text = "\n".join(x.get("text") or x["data"].get("text/plain", "") for x in shown)
    return text, "".join(x.get("data", {}).get("text/html", "") for x in shown)


def test_the_tour_shows_every_view():
    text, html = outputs("tour")
    for title in ("cuonnx session", "One call on", "Time of one call", "tensors against numpy"):
        assert title in text
        assert title in html
    assert "[[0.6, 0.8]]" in text


def test_the_hunt_finds_the_planted_node_and_cures_the_model():
    text, _ = outputs("overflow")
    assert "NaN in float32: 0%. In float16: 100%." in text
    assert (
        "First NaN or infinity  MatMul node '/encoder/layer.3/attention/self/value/MatMul'" in text
    )
    assert "agree, to" in text
