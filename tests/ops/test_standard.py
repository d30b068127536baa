"""The node tests that come with ONNX, for the operators that exist so far."""

import functools
import warnings

import numpy as np
import onnx
import pytest

import cuonnx
from cuonnx.ops import registry
from tests.support import assert_close, open_session, oracle

# onnx 1.23 and 1.24 expect different results of these, so onnxruntime decides.
DISPUTED = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    "test_maxunpool_export_with_output_shape",
    "test_resize_downsample_scales_cubic_align_corners",
    "test_resize_downsample_scales_linear_align_corners",
}
WITHOUT_CASES = {"GlobalLpPool", "MaxRoiPool"}  # in onnx 1.23; test_images.py has some


@functools.cache
def cases_by_operator():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    found = {}
    for case in cases:
        if len(case.model.graph.node) == 1:
            found.setdefault(case.model.graph.node[0].op_type, []).append(case)
    return found


def as_array(value):
    return (
        onnx.numpy_helper.to_array(value)
        if isinstance(value, onnx.TensorProto)
        else np.asarray(value)
    )


def check(case, tier):
    session = open_session(case.model, tier)
    for inputs, outputs in case.data_sets:
        feeds = {d.name: as_array(x) for d, x in zip(case.model.graph.input, inputs, strict=True)}
        outputs = oracle(case.model).run(None, feeds) if case.name in DISPUTED else outputs
        for actual, expected in zip(session.run(None, feeds), map(as_array, outputs), strict=True):
            assert actual.dtype == expected.dtype, case.name
            # The expected values of these types were rounded at every step, and ours only once.
            coarse = {"float16": 2e-3, "bfloat16": 2**-6}.get(actual.dtype.name, 0)
            assert_close(
                actual, expected, max(case.rtol, coarse), atol=case.atol, message=case.name
            )


@pytest.mark.parametrize("tier", ["numpy", "compiled"])
@pytest.mark.parametrize("operator", registry.names())
def test_the_standards_own_cases_pass_or_are_refused(operator, tier):
    cases, passed = cases_by_operator().get(operator, []), 0
    # Compiling takes time, so that tier gets a spread of the cases.
    for case in cases if tier == "numpy" else cases[:: max(1, -(-len(cases) // 2))]:
        try:
            check(case, tier)
            passed += 1
        except cuonnx.Unsupported:
            continue
    assert passed or (not cases and operator in WITHOUT_CASES)
