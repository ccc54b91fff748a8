"""95% confidence intervals for an accuracy, and for the difference between two accuracies on the same images."""

import math
from collections.abc import Sequence
from typing import NamedTuple

# The standard normal quantile for a two-sided 95% interval.
Z_95 = 1.959964


class AccuracyDrop(NamedTuple):
    """A measured loss of accuracy and its 95% confidence interval, all as fractions."""

    value: float
    lower_bound: float
    upper_bound: float


def compute_accuracy_drop(reference_correct: Sequence[bool], candidate_correct: Sequence[bool]) -> AccuracyDrop:
    """Return the reference model's accuracy minus the candidate's. Each argument has one entry per image.

    The interval is Bonett and Price's (2012) for paired proportions, which keeps its coverage on small samples.
    """
    pairs = list(zip(reference_correct, candidate_correct, strict=True))
    # An image is lost if only the reference model is correct, and gained if only the candidate is.
    lost_count, gained_count, image_count = pairs.count((True, False)), pairs.count((False, True)), len(pairs)
    lost_fraction, gained_fraction = (lost_count + 1) / (image_count + 2), (gained_count + 1) / (image_count + 2)
    center = lost_fraction - gained_fraction
    margin = Z_95 * math.sqrt((lost_fraction + gained_fraction - center**2) / (image_count + 2))
    drop = (lost_count - gained_count) / image_count
    return AccuracyDrop(drop, max(center - margin, -1.0), min(center + margin, 1.0))


def compute_wilson_interval(correct_count: float, total_count: float) -> tuple[float, float]:
    """Return the bounds of the 95% Wilson (1927) score interval for the proportion `correct_count / total_count`."""
    denominator = total_count + Z_95**2
    center = (correct_count + Z_95**2 / 2) / denominator
    margin = Z_95 * math.sqrt(correct_count * (total_count - correct_count) / total_count + Z_95**2 / 4) / denominator
    return max(center - margin, 0.0), min(center + margin, 1.0)
