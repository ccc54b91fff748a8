"""Confidence intervals for accuracy, compared with SciPy."""

import pytest
from scipy.stats import binomtest

from firmware_gen.tasks.confidence_intervals import compute_wilson_interval


@pytest.mark.parametrize(("correct_count", "total_count"), [(0, 7), (33, 69), (1790, 1816), (12, 12)])
def test_wilson_interval_matches_scipy(correct_count, total_count):
    expected = binomtest(correct_count, total_count).proportion_ci(method="wilson")
    assert compute_wilson_interval(correct_count, total_count) == pytest.approx(expected)
