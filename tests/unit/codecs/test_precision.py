"""Selection of the `adaptive` codec's precisions."""

import math

import pytest

from rackline.codecs.precision import (
    PRECISIONS,
    QUANTIZERS,
    get_error_bound,
    get_initial_precision,
    select_precisions,
)
from tests.codec_fixtures import build_layout, create_feedback, generate_normal


def test_error_bound_is_strictest_for_muon_and_unknown_optimizers():
    strictest = get_error_bound(["Muon"])
    assert strictest < get_error_bound(["AdamW"]) == get_error_bound(["SGD"])
    for names in (["AdamW", "Muon"], ["CustomOptimizer"], []):
        assert get_error_bound(names) == strictest


def test_initial_precision_increases_with_rounding_count():
    assert [get_initial_precision(0.2, count) for count in (1, 2, 8, 64, 10**6)] == [9, 15, 39, 255, 255]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_nominal_error_matches_measurement(precision):
    feedback = create_feedback("adaptive", build_layout((300, 400)).with_precisions({0: precision}))
    feedback.compress(generate_normal(120000))
    squared_error, squared_norm = feedback.error_statistics[0].tolist()
    expected = QUANTIZERS[precision].nominal_error
    assert math.sqrt(squared_error / squared_norm) == pytest.approx(expected, rel=0.06)


@pytest.mark.parametrize(
    ("precision", "error", "rounding_count", "expected"),
    [
        (9, 0.24, 1, 9),
        (9, 0.26, 1, 15),
        (9, 0.2, 2, 15),
        (9, 0.6, 1, 39),
        (15, 0.15, 1, 15),
        (15, 0.12, 1, 9),
        (9, 0.001, 1, 9),
        (5, math.nan, 1, 9),
        (39, math.inf, 1, 39),
    ],
)
def test_select_precisions_uses_measured_error(precision, error, rounding_count, expected):
    assert select_precisions({7: precision}, {7: (4 * error**2, 4)}, 0.25, rounding_count) == {7: expected}


def test_parameter_without_statistics_keeps_precision():
    assert select_precisions({0: 15, 1: 39}, {0: (0.0, 0.0)}, 0.25, 1) == {0: 15, 1: 39}
