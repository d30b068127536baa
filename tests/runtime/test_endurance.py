"""Memory over a long life: `pytest -m endurance`, in one process, with the GPU to itself."""

import gc

import numpy as np
import psutil
import pytest

from tests.api.test_lifetime import watch_memory
from tests.runtime.test_replay import MODEL, check
from tests.support import HAS_GPU, normal, open_session, parse

pytestmark = pytest.mark.endurance
MIB = 1 << 20


def memory():
    """Bytes in use on the host, pinned ones among them, and on a real GPU."""
    gc.collect()
    free = total = 0
    if HAS_GPU:
        free, total = pytest.importorskip("cupy").cuda.runtime.memGetInfo()
    return np.array([psutil.Process().memory_info().rss, total - free])


@pytest.mark.parametrize("tier", ["compiled", "numpy"])
def test_100_000_calls_over_2_000_shapes_level_off(tier):
    session, random = open_session(MODEL, tier), np.random.default_rng(0)
    blocks = watch_memory(session) if tier == "compiled" else lambda: 0
    shapes = [(batch, length) for batch in range(1, 21) for length in range(1, 101)]
    levels = []
    for _ in range(50):
        for shape in random.permutation(shapes):
            check(session, *shape)
        levels.append((*memory(), blocks()))
    print(*(levels[n] for n in (0, 9, 24, 49)), sep="\n")
    host, gpu, count = np.subtract(levels[-1], levels[24])
    assert (host < 4 * MIB, gpu < 4 * MIB, count) == (True, True, 0)


@pytest.mark.parametrize("tier", ["compiled", "cupy"])
def test_200_closed_sessions_hold_no_more_than_20(tier):
    w = normal((512, 512))
    model = parse("g (float[N,512] x) => (float[N,512] y) { p = MatMul(x, w) y = Relu(p) }", w=w)
    x, levels = normal((300, 512)), []
    for _ in range(200):
        with open_session(model, tier) as session:
            for _ in range(3):
                np.testing.assert_allclose(
                    session.run(None, {"x": x})[0], (x @ w).clip(0), atol=1e-3
                )
        levels.append(memory())
    print(*(levels[n] for n in (0, 19, 199)), sep="\n")
    assert (levels[-1] - levels[19] < 8 * MIB).all()
