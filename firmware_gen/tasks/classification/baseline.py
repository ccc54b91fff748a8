"""Tests whether a classifier is significantly better than the majority-class baseline.

That baseline is a constant prediction: it predicts the most frequent class for every image.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from firmware_gen.tasks.confidence_intervals import compute_wilson_interval
from firmware_gen.utils.arrays import Array

# Both constants are fractions of the gap between the baseline's accuracy and 100%.
# A model passes if its lower confidence bound exceeds the baseline by more than MIN_GAP_FRACTION of the gap. With this
# margin, a negligible improvement fails even on a large sample.
MIN_GAP_FRACTION = 0.05
# A "good" model exceeds the baseline by at least this fraction of the gap. A model that does not pass may still be
# good if its accuracy is above the baseline and its upper confidence bound reaches the good level. The result is then
# inconclusive instead of a failure.
GOOD_MODEL_GAP_FRACTION = 0.8


@dataclass(frozen=True)
class AccuracyEstimate:
    """One accuracy metric, its 95% confidence interval, and the baseline's value of the same metric."""

    metric_name: str
    value: float
    lower_bound: float
    upper_bound: float
    baseline: float

    @property
    def is_significantly_better(self) -> bool:
        return self.lower_bound > self._compute_threshold(MIN_GAP_FRACTION)

    @property
    def could_be_good_model(self) -> bool:
        """Whether the value is above the baseline and the upper bound reaches GOOD_MODEL_GAP_FRACTION of the gap."""
        return self.value > self.baseline and self.upper_bound >= self._compute_threshold(GOOD_MODEL_GAP_FRACTION)

    def format_evidence(self) -> str:
        return (
            f"{self.metric_name} is {self.value:.1%} against the baseline's {self.baseline:.1%}, and its 95% interval, "
            f"{self.lower_bound:.1%} to {self.upper_bound:.1%}, {'is' if self.is_significantly_better else 'is not'} "
            f"above the required {self._compute_threshold(MIN_GAP_FRACTION):.1%}"
        )

    def _compute_threshold(self, gap_fraction: float) -> float:
        return self.baseline + gap_fraction * (1 - self.baseline)


@dataclass(frozen=True)
class BaselineComparison:
    image_count: int
    # The baseline's top-1 accuracy.
    constant_top1: float
    # None if the sample is too small for a conclusion.
    beats_baseline: bool | None
    # The estimates that determined `beats_baseline`.
    estimates: list[AccuracyEstimate]

    @classmethod
    def from_predictions(cls, targets: Array, predicted: Array, class_count: int) -> Self:
        """Compare `predicted` with the baseline for `targets`. Both hold one class index per image."""
        is_correct, image_counts = predicted == targets, np.unique_counts(targets).counts
        # If all images have the same class, the majority-class baseline scores 100%. A uniform guess is used instead.
        constant_top1 = float(image_counts.max() / len(targets)) if len(image_counts) > 1 else 1 / class_count
        interval = compute_wilson_interval(int(is_correct.sum()), len(targets))
        estimates = [AccuracyEstimate("top-1", float(is_correct.mean()), *interval, constant_top1)]
        if image_counts.min() < image_counts.max():
            # A useful model may trade top-1 on a dominant class for recall on the rare ones.
            estimates.append(_estimate_balanced_accuracy(targets, is_correct))
        if passing_estimates := [estimate for estimate in estimates if estimate.is_significantly_better]:
            return cls(len(targets), constant_top1, True, passing_estimates[:1])
        is_inconclusive = any(estimate.could_be_good_model for estimate in estimates)
        return cls(len(targets), constant_top1, None if is_inconclusive else False, estimates)

    def format_explanation(self) -> str:
        """Return the conclusion and its evidence as one sentence, without the final period."""
        conclusion = {
            True: "The model is clearly better than the majority-class baseline",
            False: "The model is statistically no better than the majority-class baseline",
            None: "There are too few images to tell whether the model is better than the majority-class baseline",
        }[self.beats_baseline]
        evidence = "; ".join(estimate.format_evidence() for estimate in self.estimates)
        return f"{conclusion}: on {self.image_count:,} images, {evidence}"


def _estimate_balanced_accuracy(targets: Array, is_correct: Array) -> AccuracyEstimate:
    """Return the mean recall of the classes that occur in `targets`."""
    by_class = [is_correct[targets == class_index] for class_index in np.unique(targets)]
    mean_recall = float(np.mean([results.mean() for results in by_class]))
    # The result is the intersection of two conservative intervals, because each is too wide in some cases. The mean of
    # the per-class intervals is too wide if there are many classes. The interval at Kish's effective sample size is
    # too wide if one class is very rare.
    class_intervals = [compute_wilson_interval(results.sum(), len(results)) for results in by_class]
    mean_lower, mean_upper = np.mean(class_intervals, axis=0)
    effective_count = len(by_class) ** 2 / sum(1 / len(results) for results in by_class)
    pooled_lower, pooled_upper = compute_wilson_interval(mean_recall * effective_count, effective_count)
    bounds = max(float(mean_lower), pooled_lower), min(float(mean_upper), pooled_upper)
    return AccuracyEstimate("balanced accuracy", mean_recall, *bounds, 1 / len(by_class))
