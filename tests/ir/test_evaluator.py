import math

import numpy as np

from cuonnx.ir import bands
from cuonnx.ir.special import erf
from tests.support import assert_close, normal, open_session, parse


def test_the_float32_erf_is_good_to_its_last_places():
    x = np.linspace(-6, 6, 100_001, dtype=np.float32)
    assert abs(erf(np, x) - [*map(math.erf, x)]).max() < 2.5e-7


def test_work_in_bands_gives_the_same_bits(monkeypatch):
    model = parse(
        """g (float[N,5,8] x) => (float[] y, float[] p, float[] down) <int64[1] first = {0}> {
            a = Add(x, w)  p = Softmax(a)  m = ReduceMean(p, first)  down = Sub(p, m)
            y = Mul(down, a)
        }""",
        w=normal(8),
    )
    feeds = {"x": normal((23, 5, 8))}
    whole = open_session(model, "numpy").run(None, feeds)
    monkeypatch.setattr(bands, "LEAST_ELEMENTS", 100)
    for actual, expected in zip(open_session(model, "numpy").run(None, feeds), whole, strict=True):
        assert_close(actual, expected, 0)
