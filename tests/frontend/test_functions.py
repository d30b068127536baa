"""A model's own functions, and those of the standard."""

import numpy as np
import pytest

import cuonnx
from tests.support import assert_close, open_session, parse

HEADER = '<ir_version: 10, opset_import: ["" : 20, "own" : 1]>'
X = np.float32([[[-4, 2], [1, 3]]])


def model(nodes, *functions, opset=20):
    head = f'<domain: "own", opset_import: ["" : {opset}, "own" : 1]>'
    return f"{HEADER} g (float[] x) => (float[] y) {{ {nodes} }}" + "".join(
        head + f for f in functions
    )


@pytest.mark.parametrize(
    ("nodes", "slope"),
    [
        ("y = own.Leaky(x)", 0.5),
        ("y = own.Leaky<a=0.25>(x)", 0.25),
        ("y = own.Outer(x)", 0.5),
        ("y = own.Outer<b=2.0>(x)", 2),
    ],
)
def test_an_attribute_that_is_left_out_takes_its_default(nodes, slope):
    leaky = "Leaky <a: float = 0.5> (x) => (y) { y = LeakyRelu<alpha: float = @a>(x) }"
    outer = """Outer <b> (u) => (v) { c = Constant<value=bool {1}>()  v = If(c) <
        then_branch = t () => (float[] p) { p = own.Leaky<a: float = @b>(u) },
        else_branch = e () => (float[] q) { q = Identity(u) }> }"""
    (y,) = open_session(model(nodes, leaky, outer), "numpy").run(None, {"x": X})
    assert_close(y, np.where(X < 0, X * slope, X))


def test_inputs_may_be_left_out_and_names_stay_inside(tier):
    limit = "Limit (x, low, high) => (y, z) { z = Neg(x)  y = Clip(x, low, high) }"
    nodes = (
        'z = Constant<value_float=2.0>()  a = own.Limit(x, "", z)  b = own.Limit(a)  y = Mul(b, z)'
    )
    assert_close(open_session(model(nodes, limit), tier).run(None, {"x": X})[0], X.clip(max=2) * 2)


def test_a_function_keeps_the_meanings_of_its_own_opset():
    text = model("y = own.Old(x)", "Old (x) => (y) { y = Softmax(x) }", opset=11)
    assert_close(open_session(text, "numpy").run(None, {"x": X})[0], np.exp(X) / np.exp(X).sum())


def test_recursion_and_unknown_operators_are_refused_on_loading():
    with pytest.raises(cuonnx.InvalidGraph, match="'F' calls itself"):
        open_session(model("y = own.F(x)", "F (x) => (y) { y = own.F(x) }"), "numpy")
    with pytest.raises(cuonnx.Unsupported, match=r"Odd .*Odder"):
        open_session(model("a = Odd(x)  y = own.F(a)", "F (x) => (y) { y = Odder(x) }"), "numpy")


def test_a_function_sees_no_value_of_its_caller():
    with pytest.raises(cuonnx.InvalidGraph, match=r"defines \['x'\]"):
        open_session(model("y = own.F(x)", "F (a) => (b) { b = Add(a, x) }"), "numpy")


def test_a_standard_body_that_needs_its_sizes_gets_them():
    text = """g (float[B,C,L] x, float[C,1,K] w) => (float[] y, float[] state) {
        y, state = CausalConvWithState(x, w)
    }"""
    y, state = open_session(parse(text, opset=27), "numpy").run(None, {"x": X, "w": [[[1, 2]]] * 2})
    assert_close(y, [[[-8, 0], [2, 7]]])
    assert_close(state, X[..., 1:])
