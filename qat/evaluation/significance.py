"""McNemar's exact test, which compares the accuracies of two models on the same images."""

from scipy.special import bdtr

SIGNIFICANCE_LEVEL = 0.05


def compute_mcnemar_p_value(fixed_count: int, regressed_count: int) -> float:
    """Return the two-sided p-value, given the numbers of images that only one model or only the other gets right.

    If the models are equally accurate, each such image is equally likely to be in either group.
    """
    # `bdtr` is the binomial distribution function. It avoids the slow import of scipy.stats.
    return min(2 * float(bdtr(min(fixed_count, regressed_count), fixed_count + regressed_count, 0.5)), 1.0)
