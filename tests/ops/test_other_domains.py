"""What ONNX's own cases leave out of ai.onnx.ml and of the optimisers."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from tests.support import assert_close, normal, open_session, parse

HEADER = '<ir_version: 10, opset_import: ["ai.onnx.ml" : 4, "ai.onnx.preview.training" : 1]>'


def test_a_label_may_be_nan_and_the_last_of_equal_ones_wins(tier):
    keys = "keys_tensor=float[4] {2, nan, -1, 2}, values_int64s=[10, 11, 12, 13]"
    text = f"{HEADER} g (float[N] x) => (int64[] y) {{ y = ai.onnx.ml.LabelEncoder<{keys}>(x) }}"
    (y,) = open_session(text, tier).run(None, {"x": [-1, 2, np.nan, 0, 9]})
    assert_close(y, [12, 13, 11, -1, -1])


@pytest.mark.parametrize(
    "node",
    [
        "y, a, b = {}.Adam<norm_coefficient_post=0.25>(rate, turn, x, g, v, h)",
        "y, a = {}.Adagrad<decay_factor=0.5>(rate, turn, x, g, h)",
        'y, a = {}.Momentum<alpha=0.5, beta=0.25, mode="nesterov", norm_coefficient=0.5>'
        "(rate, turn, x, g, v)",
    ],
)
def test_later_steps_of_an_optimiser_follow_the_standard(node, tier):
    state = {"g": normal(5, seed=1), "v": normal(5, seed=2), "h": abs(normal(5, seed=3))}
    node = node.format("ai.onnx.preview.training")
    text = f"{HEADER} g (int64 turn, float[5] x) => (float[] y, float[] a) {{ {node} }}"
    model = parse(text, rate=np.array(0.1, "f4"), **state)
    feeds = {"turn": np.array(7), "x": normal(5)}
    expected = ReferenceEvaluator(model).run(None, feeds)
    for pair in zip(open_session(model, tier).run(None, feeds), expected, strict=True):
        assert_close(*pair)
