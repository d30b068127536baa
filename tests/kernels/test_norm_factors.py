"""Group and instance norms of a convolution's result take one pass for their statistics."""

import numpy as np
import pytest

from cuonnx.compiler.lowered_ops import NormFactors
from tests.support import (
    FLOAT_TYPES,
    assert_close,
    latest_kernels,
    launches,
    normal,
    open_session,
    parse,
    trace_count,
)

# The first is how torch exports GroupNorm.
FORMS = {
    "reshaped": """r = Reshape(c, groups) n = InstanceNormalization(r, few, fewer) size = Shape(c)
        back = Reshape(n, size) m = Mul(back, column) a = Add(m, column)""",
    "group": "a = GroupNormalization<num_groups={groups}>(c, scale, shift)",
    "instance": "a = InstanceNormalization(c, scale, shift)",
}


def model(form, kind, channels, groups, axes="HW", more="", outputs=""):
    dtype, _ = FLOAT_TYPES[kind]
    shapes = {"few": groups, "fewer": groups, "scale": channels, "shift": channels}
    shapes["column"] = (channels, *[1] * len(axes))
    return parse(
        f"""g ({kind}[N,{channels},{",".join(axes)}] x) => ({kind}[] y {outputs}) {{
            c = MaxPool<kernel_shape={[2, *[1] * (len(axes) - 1)]}>(x)
            {FORMS[form].format(groups=groups)} y = Relu(a) {more} }}""",
        opset=21,
        groups=np.array([0, groups, -1]),
        **{name: normal(shape, dtype, n) for n, (name, shape) in enumerate(shapes.items())},
    )


def check(session, model, x, tolerance):
    expected = open_session(model, "numpy").run(None, {"x": x})
    for pair in zip(session.run(None, {"x": x}), expected, strict=True):
        assert_close(*pair, tolerance)
    assert {"channel_moments", "norm_factors"} <= {*latest_kernels(session)}


@pytest.mark.parametrize(
    ("form", "kind", "channels", "groups", "pixels"),
    [
        ("reshaped", "float16", 40, 4, (10, 9)),
        ("reshaped", "float", 6, 1, (300,)),
        ("group", "bfloat16", 24, 6, (3, 4, 5)),
        ("group", "float", 2052, 2, (3, 2)),
        ("instance", "float", 3, 3, (70, 31)),
    ],
)
def test_each_form_at_several_sizes(form, kind, channels, groups, pixels):
    (dtype, tolerance), axes = FLOAT_TYPES[kind], "DHW"[: len(pixels)]
    session = open_session(graph := model(form, kind, channels, groups, axes))
    for batch, more in [(2, 0), (1, 2), (3, 1)]:
        x = normal((batch, channels, *(n + more for n in pixels)), dtype)
        check(session, graph, x, 2 * tolerance)
    assert launches(session) == ["Fusion", "Pool", "NormFactors", "Fusion"]
    assert trace_count(session) == 1


def test_more_images_than_parts(monkeypatch):
    monkeypatch.setattr(NormFactors, "PARTS", 2)
    graph = model("group", "float", 4, 2)
    check(open_session(graph), graph, normal((5, 4, 9, 9)), 1e-5)


def test_a_large_mean_an_outlier_and_nan_stay_in_their_own_groups():
    graph, x = model("instance", "float", 4, 4), normal((1, 4, 41, 40))
    x[0, 0] += 100
    x[0, 1, 0, 0], x[0, 2, 7, 7] = 1e4, np.nan
    check(open_session(graph), graph, x, 1e-4)


def test_squares_past_float16s_range():
    graph = model("reshaped", "float16", 8, 2)
    check(open_session(graph), graph, normal((1, 8, 20, 20), "f2", scale=5000), 4e-3)


def test_a_norm_that_is_also_read_before_its_scale_is_computed_once():
    graph = model("reshaped", "float", 8, 2, more="z = Neg(back)", outputs=", float[] z")
    check(session := open_session(graph), graph, normal((2, 8, 5, 6)), 1e-5)
    assert launches(session).count("NormFactors") == 1


def test_a_layer_norm_of_an_images_tokens_stays_one_reduction():
    graph = parse(
        """g (float[N,8,4,3] x) => (float[] y) { c = MaxPool<kernel_shape=[2,1]>(x)
        r = Reshape(c, flat) t = Transpose<perm=[0,2,1]>(r) y = LayerNormalization(t, scale) }""",
        flat=np.array([0, 8, 9]),
        scale=normal(8),
    )
    (session := open_session(graph)).run(None, {"x": normal((2, 8, 4, 3))})
    assert launches(session) == ["Fusion", "Pool", "Fusion"]
