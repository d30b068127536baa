"""A damaged model gives a result or a `cuonnx.Error`, and nothing else."""

import numpy as np
import pytest

import cuonnx
from tests.capped import Capped
from tests.mutations import corpus, count_outcomes, outcome
from tests.support import open_session, parse

VALUES = {
    "f": np.ones((2, 2), "f4"),
    "i": np.array([2, 2]),
    "b": np.ones((2, 2), "?"),
    "s": np.array([["2", "99999999999999999999"]] * 2, object),
    "z": np.ones((2, 2), "c8"),
    "n": np.array(2),
}
BODY = "body = g (int64 t, bool go) => ({} again, float[] out) {{ {} }}"


@pytest.fixture(scope="module")
def capped():
    with Capped() as capped:
        yield capped


def failing_originals():
    written = [pair for share, group in corpus.sources() if share > 1 for pair in group]
    found = [outcome(model.SerializeToString(), feeds, "numpy") for model, feeds in written]
    return [error for error in found if isinstance(error, cuonnx.Error)]


def test_the_models_run_before_they_are_damaged(capped):
    assert not capped(failing_originals)


def test_mutations_on_numpy_and_through_the_compiler(capped):
    counts = capped(count_outcomes, range(1200), ["numpy", "source"])
    assert min(counts[kind] for kind in ("results", "InvalidGraph", "InvalidArgument")) > 200


def test_mutations_in_kernels_that_really_run(capped):
    assert capped(count_outcomes, range(2000, 2012), ["compiled"])["results"]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Sub(b, b)", "bool has no arithmetic"),
        ("y = Sigmoid(i)", "int64 has no arithmetic such as 'sigmoid'"),
        ("y = Mean(s, s)", "a string has no arithmetic"),
        ("y = Relu(z)", "complex64 has no arithmetic"),
        ("y = ReduceSum(s)", "a string has no arithmetic"),
        ("y = MatMul(s, s)", "cannot multiply"),
        ("y = Where(f, f, f)", "a condition must be bool"),
        ("y = EyeLike<dtype=17>(f)", "cannot turn bool into float8"),
        ("y = Cast<to=99>(f)", "no element type 99"),
        ("y = Cast<to=7>(s)", "too large for int64"),
        ("y = Expand(n, f)", "shape must hold integers"),
        ("y = Expand(n, s)", "needs plain numbers"),
        ("y = Range(n, n, f)", "three numbers of one type"),
        ("y = SplitToSequence(f, f)", "split must hold integers"),
        ("q = SequenceConstruct(i)  y = Reshape(f, q)", "'shape' is a sequence"),
        ("q = SequenceConstruct(i)  y = SequenceAt(q, f)", "position must be one integer"),
        ('y = Concat<axis=0>(f, "", f)', "'others' is missing"),
        ('y = com.microsoft.FusedGemm<activation="Tanh", activation_alpha=1.0>(f, f)', "not take"),
        (f'y = Loop(n, "", f) <{BODY.format("bool", "again = Not(go) out = Neg(f)")}>', "3 inputs"),
        (
            f'y = Loop(n, "") <{BODY.format("", "again = SequenceEmpty() out = Neg(f)")}>',
            "condition that its body gives",
        ),
        (
            f'y = Loop(n, "") <{BODY.format("bool", "again = Not(go) out = SequenceEmpty()")}>',
            "only tensors can be collected",
        ),
    ],
)
def test_an_operand_of_the_wrong_kind_is_named(nodes, message, tier):
    session = open_session(parse(f"g () => (float[] y) {{ {nodes} }}", **VALUES), tier)
    with pytest.raises(cuonnx.Error, match=f"node 'y'.*{message}"):
        session.run(None, {})
