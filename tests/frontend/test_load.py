import tracemalloc

import numpy as np
import onnx
import pytest

import cuonnx
from tests.support import assert_close, needs_gpu, normal, open_session, parse, runners

W, X = normal((40, 40)), normal((2, 40), seed=1)


def product():
    return parse("g (float[N,40] x) => (float[N,40] y) { y = MatMul(x, w) }", w=W)


def save_external(folder, location="w.bin"):
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(product(), folder / "m.onnx", save_as_external_data=True, location="w.bin")
    model = onnx.load(folder / "m.onnx", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


def test_a_missing_file(tmp_path):
    with pytest.raises(cuonnx.NoSuchFile, match=r"absent\.onnx"):
        cuonnx.InferenceSession(tmp_path / "absent.onnx")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html></html>", "HTML page"),
        (product().SerializeToString()[:-500], "cut off"),
        (b"", "empty"),
        (b"PK\x03\x04", "other format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_model_is_told_apart(content, cause, tmp_path):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(cuonnx.InvalidProtobuf, match=cause):
        cuonnx.InferenceSession(str(tmp_path / "m.onnx"))


def test_all_unknown_operators_are_reported_at_once():
    model = """<ir_version: 10, opset_import: ["" : 20, "acme" : 1, "unused" : 3]>
        g (float[1] x, bool c) => (float[1] y) {
            a = acme.Frobnicate(x)
            y = If(c) <
                then_branch = t () => (float[1] b) { b = Unheard(a) },
                else_branch = e () => (float[1] d) { d = Neg(a) }
            >
        }"""
    with pytest.raises(
        cuonnx.Unsupported, match=r"Unheard \(opset 20\), acme.Frobnicate \(opset 1\)$"
    ):
        open_session(model, "numpy")


def test_nodes_may_come_in_any_order_but_not_in_a_cycle():
    session = open_session("g (float x) => (float y) { y = Neg(a) a = Abs(x) }", "numpy")
    assert session.run(None, {"x": -2})[0] == -2
    with pytest.raises(cuonnx.InvalidGraph, match="cycle"):
        open_session("g (float x) => (float y) { y = Neg(a) a = Add(x, y) }", "numpy")
    with pytest.raises(cuonnx.InvalidGraph, match=r"defines \['a'\]"):
        open_session("g (float x) => (float y) { y = Neg(a) }", "numpy")


def test_a_tensor_shorter_than_its_shape():
    model = product()
    model.graph.initializer[0].raw_data = b"1234"
    with pytest.raises(cuonnx.InvalidGraph, match="'w' is damaged"):
        open_session(model, "numpy")


def test_local_functions_are_inlined():
    model = """<ir_version: 10, opset_import: ["" : 20, "mine" : 1]>
        g (float x) => (float y) { y = mine.Twice(x) }
        <domain: "mine", opset_import: ["" : 20]> Twice (a) => (b) { b = Add(a, a) }"""
    assert open_session(model, "numpy").run(None, {"x": 4})[0] == 8


def test_external_data_loads_from_a_bare_file_name(tmp_path, monkeypatch, tier):
    save_external(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert_close(open_session(type(tmp_path)("m.onnx"), tier).run(None, {"x": X})[0], X @ W)


@pytest.mark.parametrize("tier", ["numpy", pytest.param("compiled", marks=needs_gpu)])
def test_weights_of_over_2_gb_are_never_copied_on_the_host(tmp_path, tier):
    rows = 14_000_000
    text = "g (int64[N] i) => (float[N,40] y) { x = Gather(table, i)  y = MatMul(x, w) }"
    model = parse(text)
    for name, height, offset in [("table", rows, 0), ("w", 40, rows * 160)]:
        tensor = model.graph.initializer.add(name=name, dims=[height, 40], data_type=1)
        tensor.data_location = tensor.EXTERNAL
        for key, value in {"location": "w.bin", "offset": str(offset)}.items():
            tensor.external_data.add(key=key, value=value)
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with (tmp_path / "w.bin").open("wb") as file:  # The rest is a hole, and takes no disk.
        file.seek((rows - 2) * 160)
        file.write(X.tobytes() + W.tobytes())
    tracemalloc.start()
    try:
        (y,) = open_session(tmp_path / "m.onnx", tier).run(None, {"i": [-2, -1, 5]})
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()
    assert_close(y, np.pad(X @ W, [(0, 1), (0, 0)]))


def test_a_hugging_face_cache_of_links_loads(tmp_path):
    blobs, snapshot = save_external(tmp_path / "blobs").parent, tmp_path / "snapshots/main"
    snapshot.mkdir(parents=True)
    for name, blob in [("m.onnx", "1f"), ("w.bin", "2e")]:
        (snapshot / name).symlink_to((blobs / name).rename(blobs / blob))
    assert_close(open_session(snapshot / "m.onnx", "numpy").run(None, {"x": X})[0], X @ W)


@pytest.mark.parametrize("location", ["../other/w.bin", "{}/other/w.bin", "link.bin"])
def test_external_data_outside_the_folder_is_refused(location, tmp_path):
    save_external(tmp_path / "other")
    path = save_external(tmp_path / "model", location.format(tmp_path))
    (tmp_path / "model/link.bin").symlink_to(tmp_path / "other/w.bin")
    with pytest.raises(cuonnx.Fail, match="outside the model's folder"):
        cuonnx.InferenceSession(path)


def test_external_data_that_is_short_missing_or_has_no_folder(tmp_path):
    path = save_external(tmp_path)
    with pytest.raises(cuonnx.Fail, match="from its path"):
        cuonnx.InferenceSession(path.read_bytes())
    (tmp_path / "w.bin").write_bytes(b"1234")
    with pytest.raises(cuonnx.Fail, match=r"'w\.bin' ends before"):
        cuonnx.InferenceSession(path)
    (tmp_path / "w.bin").unlink()
    with pytest.raises(cuonnx.Fail, match=r"cannot read .*'w\.bin'"):
        cuonnx.InferenceSession(path)


def test_no_name_in_a_model_reaches_generated_source():
    name = '"*/\n#error \\ ż {0}'
    model = parse("g (int64[N] i) => (float[] y) { y = Gather(w, i) }", w=W)
    graph = model.graph
    graph.node[0].name = graph.node[0].input[1] = graph.input[0].name = name
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    session = open_session(model)
    assert_close(session.run(None, {name: np.array([3])})[0], W[[3]])
    (work,) = runners(session)[0]._launcher.work.values()
    assert not any("#error" in kernel.code.text for kernel in work.kernels)
