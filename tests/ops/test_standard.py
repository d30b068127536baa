"""The node tests that come with ONNX, and the schemas of its operators."""

import json

import pytest

from tests.standard import cases, check, known_failures, operator_of, page
from tests.support import HAS_GPU


def by_operator():
    found = {}
    for case in cases().values():
        found.setdefault(operator_of(case), []).append(case)
    return found


CASES = by_operator()


def assert_only_the_known_fail(chosen, tier, known):
    surprises = []
    for case in chosen:
        if operator_of(case) == "ImageDecoder":
            pytest.importorskip("PIL")
        try:
            check(case, tier)
        except Exception as error:
            if case.name not in known:
                surprises.append(f"{case.name}: {error!r}")
        else:
            if case.name in known:
                surprises.append(f"{case.name} passes, so failures.toml must not list it")
    assert not surprises, "\n".join(surprises)


@pytest.mark.parametrize("operator", sorted(CASES))
def test_the_standards_cases_pass_on_numpy(operator):
    assert_only_the_known_fail(CASES[operator], "numpy", known_failures("numpy"))


@pytest.mark.parametrize("operator", sorted(CASES))
def test_the_standards_cases_pass_compiled(operator):
    chosen, known = CASES[operator], known_failures("gpu")
    if not HAS_GPU:  # The double is slow, so it gets one case of each operator.
        plain = [case for case in chosen if "_expanded" not in case.name]
        chosen, known = [plain[len(plain) // 2]], known_failures("numpy")
    assert_only_the_known_fail(chosen, "compiled", known)


@pytest.mark.parametrize("place", ["numpy", "gpu"])
def test_the_known_failures_exist_and_are_few(place):
    assert known_failures(place).keys() <= cases().keys()
    assert len(known_failures(place)) <= 0.02 * len(cases())


def test_the_page_of_operators_is_up_to_date():
    assert page.PAGE.read_text() == page.text(), "run `python -m tests.standard`"


def test_the_recorded_failures_are_the_known_ones():
    for key, run in json.loads(page.RESULTS.read_text()).items():
        assert run["failed"] == sorted(known_failures(*key.split())), key
