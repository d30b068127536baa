import numpy as np
import pytest

from cuonnx.runtime import buckets
from tests.support import assert_close, normal, open_session, parse


@pytest.mark.parametrize("kind", ["float16", "float", "int8", "int64"])
def test_a_length_that_is_no_whole_number_of_wide_loads(kind):
    model = f"""g ({kind}[N] x) => ({kind}[] y) <int64[1] one = {{1}},
        int64[1] last = {{-1}}, int64[1] zero = {{0}}, int64[1] far = {{9999}}> {{
        head = Slice(x, zero, last)  tail = Slice(x, one, far)  y = Sub(tail, head)
    }}"""
    session = open_session(model)
    for length in (2, 8, 9, 10, 1025):
        x = normal(length, kind.replace("float", "float32") if kind == "float" else kind, scale=9)
        assert_close(session.run(None, {"x": x})[0], np.diff(x), 0)


def test_the_spare_lanes_of_the_last_load_check_no_index():
    session = open_session(
        parse("g (int64[N] i) => (float[] y) { y = Gather(w, i) }", w=np.arange(99, dtype="f"))
    )
    assert session.run(None, {"i": np.array([98, -1, 3])})[0].tolist() == [98, 98, 3]


def test_sizes_are_values_too():
    model = """g (float[A,B] x) => (float[] y, int64[2] shape) <int64 one = {1}> {
        shape = Shape(x)  width = Gather(shape, one)  real = Cast<to=1>(width)  root = Sqrt(real)
        y = Div(x, root)
    }"""
    session = open_session(model)
    for size in [(2, 4), (1, 9)]:
        y, shape = session.run(None, {"x": np.ones(size, "f")})
        assert_close(y, np.full(size, size[1] ** -0.5))
        assert tuple(shape) == size


def test_wide_indices_give_the_same_results(monkeypatch):
    model = parse(
        """g (int64[B,L] i) => (float16[] y) {
            e = Gather(w, i)  q = MatMul(e, v)  t = Transpose<perm=[0,2,1]>(e)  s = MatMul(q, t)
            p = Softmax(s)  a = MatMul(p, e)  y = LayerNormalization(a, g)
        }""",
        w=normal((50, 32), np.float16),
        v=normal((32, 32), np.float16, 1, 0.1),
        g=normal(32, np.float16),
    )
    feeds = {"i": np.random.default_rng(0).integers(0, 50, (3, 11))}
    (narrow,) = open_session(model).run(None, feeds)
    monkeypatch.setattr(buckets, "_NARROW", 0)
    assert_close(open_session(model).run(None, feeds)[0], narrow, 0)
