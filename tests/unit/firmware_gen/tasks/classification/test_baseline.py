"""The significance test that compares a model with the baseline of always predicting the majority class.

Its result, `beats_baseline`, is True, False, or None if there are too few images for a conclusion.
"""

import numpy as np
import pytest

from firmware_gen.tasks.classification.baseline import BaselineComparison


def compare_with_baseline(image_counts, correct_counts):
    """Compare a model that is correct on `correct_counts[k]` of the `image_counts[k]` images of class k."""
    class_count = max(len(image_counts), 2)
    targets = np.repeat(np.arange(len(image_counts)), image_counts)
    is_wrong = np.concatenate(
        [np.arange(total) >= correct for total, correct in zip(image_counts, correct_counts, strict=True)]
    )
    return BaselineComparison.from_predictions(targets, (targets + is_wrong) % class_count, class_count)


@pytest.mark.parametrize(
    ("image_counts", "correct_counts", "expected"),
    [
        # A top-1 accuracy of 12.7% on ten balanced classes, at three sample sizes.
        ([15] * 10, [2] * 9 + [1], False),
        ([60] * 10, [8] * 6 + [7] * 4, False),
        ([1000] * 10, [127] * 10, False),
        ([60] * 10, [15] * 10, True),
        ([50, 50], [28, 27], False),
        ([10, 10], [6, 6], False),
        ([5, 5], [5, 4], True),
        ([1, 1, 1], [1, 1, 1], True),
        ([1, 1], [1, 1], None),
        ([3, 3], [3, 2], None),
        ([1, 1], [1, 0], False),
        # Imbalanced classes: high recall on the rare class passes, even if top-1 is below the baseline's.
        ([980, 20], [940, 20], True),
        ([95, 5], [95, 4], True),
        ([99, 1], [99, 1], True),
        ([5, 1], [5, 1], None),
        ([980, 20], [980, 0], False),
        ([980, 20], [980, 1], False),
        ([980, 20], [490, 10], False),
        ([999, 1], [500, 1], False),
        # One class.
        ([10], [10], True),
        ([100], [55], False),
    ],
)
def test_result_depends_on_the_margin_and_the_sample_size(image_counts, correct_counts, expected):
    comparison = compare_with_baseline(image_counts, correct_counts)
    assert comparison.beats_baseline is expected
    assert ("too few images to tell" in comparison.format_explanation()) == (expected is None)


@pytest.mark.parametrize("image_counts", [[3, 3], [10, 10], [60] * 10, [95, 5], [200, 20, 2], [4] * 5])
def test_random_models_rarely_pass_and_good_models_rarely_fail(image_counts):
    rng, class_count = np.random.default_rng(0), len(image_counts)
    targets = np.repeat(np.arange(class_count), image_counts)

    def simulate_comparison(accuracy):
        random_predictions = rng.choice(class_count, len(targets), p=rng.dirichlet([1] * class_count))
        predictions = np.where(rng.random(len(targets)) < accuracy, targets, random_predictions)
        return BaselineComparison.from_predictions(targets, predictions, class_count).beats_baseline

    assert np.mean([simulate_comparison(0) is True for _ in range(300)]) <= 0.05
    assert np.mean([simulate_comparison(0.9) is False for _ in range(300)]) <= 0.05
