import json
from pathlib import Path

import numpy as np
import pytest

from bench import bandwidth, chart, page
from tests.support import FLOAT_TYPES, assert_close, normal, open_session

ROOT = Path(__file__).parent.parent


def test_a_peer_that_is_missing_or_wrong_gets_no_figure_and_no_ratio():
    ours = {"1": {"run": {"ms": 1.0}, "gpu": {"ms": 0.5}}}
    theirs = {"1": {"run": {"ms": 4.0}, "gpu": {"wrong": 0.3}}}
    jobs = {"cuonnx bert-fp16-dynamo": ours, "onnxruntime bert-fp16-dynamo": theirs}
    jobs["torch bert-fp16-dynamo"] = {"missing": "no torch"}
    text = page.tables({"date": "", "gpu": "", "versions": {}, "jobs": jobs})
    assert "| BERT-base | fp16 | 1 | 1.00 | 4.00 | **4.00x** | 0.50 | wrong | missing |  |" in text


def test_the_fixed_shapes_stand_beside_the_rate_of_their_gpu():
    jobs = {"gpu before": {"TFLOP/s": 650}, "gpu after": {"TFLOP/s": 170}}
    text = page.tables({"date": "", "gpu": "", "versions": {}, "jobs": jobs})
    assert "650 before these rows and 170 after" in text


def test_each_job_is_kept_at_once_beside_those_of_the_same_setting(tmp_path):
    store, text = tmp_path / "results.json", tmp_path / "page.md"
    store.write_text('{"date": "earlier", "jobs": {"cuonnx pages": {"seconds": 9.0}}}')
    text.write_text("<!-- results -->\n<!-- end of results -->")
    setting = {"date": "today", "gpu": "", "versions": {}}
    for engine, seconds in [("cuonnx", 1.0), ("onnxruntime", 2.0)]:
        page.record(setting, f"{engine} files", {"seconds": seconds}, store, text)
    assert list(json.loads(store.read_text())["jobs"]) == ["cuonnx files", "onnxruntime files"]
    assert "| files | cuonnx | 1.00 |" in text.read_text()


def test_the_published_tables_are_those_of_the_published_results():
    results = json.loads((ROOT / "bench/results.json").read_text())
    assert page.tables(results) in (ROOT / "docs/performance.md").read_text("utf-8")
    assert page.summary(results) in (ROOT / "README.md").read_text("utf-8")


def test_a_mean_needs_every_row_and_counts_those_that_lose():
    row = {"batch": 1, "prompt": 8, "slots": 9, "token ms": [2.0, 1.0], "prompt ms": [3.0, 1.0]}
    jobs = {
        "large a": {"cuonnx": 1.0, "onnxruntime": 9.0, "torch.compile": 8.0},
        "large b": {"cuonnx": 2.0, "onnxruntime": 1.0, "torch.compile": "wrong"},
        "language c": {"rows": [row | {"difference": 0.001}]},
    }
    assert "| 2 | **2.00x** | 0.50 to 8.00 |" in page.summary({"jobs": jobs})
    assert "| 1 | **3.00x** |" in page.summary({"jobs": jobs})
    jobs |= {"large d": {"failed": "x"}, "language e": {"rows": [row | {"difference": 0.5}]}}
    assert "**" not in page.summary({"jobs": jobs})


def test_the_chart_has_a_bar_only_where_both_sides_have_a_time(tmp_path):
    ours, theirs = ({"1": {"run": {"ms": ms}}} for ms in (0.5, 2.0))
    jobs = {"cuonnx bert-fp16-dynamo": ours, "onnxruntime bert-fp16-dynamo": theirs}
    figure = chart.draw({"gpu": "", "jobs": jobs}, tmp_path / "chart.png")
    widths = [bar.get_width() for axes in figure.axes for bar in axes.patches]
    assert [width for width in widths if np.isfinite(width)] == [4.0]


@pytest.mark.parametrize("case", {case.title: case for case in bandwidth.CASES}.values())
def test_each_kind_of_work_in_the_bandwidth_table_is_right(case):
    case = case._replace(shape=tuple(min(size, 17) for size in case.shape))
    model, (dtype, tolerance) = bandwidth.model(case, "float32", free=True), FLOAT_TYPES["float"]
    session = open_session(model)
    feeds = {x.name: normal(case.shape, dtype) for x in session.get_inputs()}
    (expected,) = open_session(model, "numpy").run(None, feeds)
    assert_close(session.run(None, feeds)[0], expected, tolerance)
