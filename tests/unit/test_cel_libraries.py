"""Kubernetes' own CEL libraries. tests/integration/test_forecast.py puts the same expressions to a real scheduler."""

import pytest

from policy.devices import selectors
from policy.model.slices import Device
from tests.support.cel_cases import FAILING, TRUE

DEVICE = Device("d.example.com", "d0", {"d.example.com/index": 1}, {})


@pytest.mark.parametrize("expression", TRUE)
def test_it_is_true_and_its_negation_false(expression):
    answers = [selectors.compile_selector(text).answer(DEVICE) for text in (expression, f"!({expression})")]
    assert answers == [True, False], selectors.compile_selector(expression).problem


@pytest.mark.parametrize(("expression", "cause"), FAILING.items())
def test_an_error_that_the_allocator_shares_is_named(expression, cause):
    assert cause in selectors.compile_selector(expression).answer(DEVICE)


@pytest.mark.parametrize(
    "expression",
    [
        "[1].all(i, v, v > i)",
        'string(ip("10.0.0.1")) == "10.0.0.1"',
        "1 < 2.0",
        "optional.unwrap([optional.of(1)]) == [1]",
        'cel.bind(name, "other.example.com", !has(device.attributes[name].index))',
    ],
)
def test_what_remains_is_uncertain(expression):
    assert selectors.compile_selector(expression).answer(DEVICE) is None
