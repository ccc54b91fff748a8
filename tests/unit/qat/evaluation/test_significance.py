import pytest
from scipy.stats import binomtest

from qat.evaluation.significance import compute_mcnemar_p_value


@pytest.mark.parametrize(
    ("fixed_count", "regressed_count"),
    [(0, 1), (5, 0), (6, 0), (3, 3), (4, 5), (3, 5), (2, 12), (5000, 5200), (0, 900)],
)
def test_p_value_matches_the_exact_binomial_test(fixed_count, regressed_count):
    expected = binomtest(fixed_count, fixed_count + regressed_count).pvalue
    assert compute_mcnemar_p_value(fixed_count, regressed_count) == pytest.approx(expected, rel=1e-8, abs=0)


def test_identical_results_have_a_p_value_of_one():
    assert compute_mcnemar_p_value(0, 0) == 1
