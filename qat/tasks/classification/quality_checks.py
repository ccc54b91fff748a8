"""Detects that a trained classifier is unusable, and suggests the most likely fix."""

from collections import Counter

import numpy as np

from firmware_gen.tasks.confidence_intervals import compute_accuracy_drop
from qat.runs.recipe import Recipe
from qat.tasks.classification.metrics import ClassificationScores

# The largest accepted drop in top-1 accuracy from the float model to the integer model: 5 percentage points.
MAX_QUANTIZATION_DROP = 0.05
# The training split is imbalanced if the size ratio of its largest class to its smallest is at least this.
IMBALANCE_RATIO = 5


def find_problems(
    test_scores: ClassificationScores, val_scores: ClassificationScores, train_counts: Counter[str], recipe: Recipe
) -> list[str]:
    """Return a message for the first check that fails, or an empty list. `train_counts` counts images by label."""
    is_float_correct = test_scores.variant_classes["float"] == test_scores.targets
    drop = compute_accuracy_drop(is_float_correct.tolist(), test_scores.is_correct.tolist())
    if drop.value > MAX_QUANTIZATION_DROP and drop.lower_bound > 0:
        hint = "more --bits, or more --qat-epochs" if recipe.bits < 8 else "more --qat-epochs, or more --epochs"
        float_top1, int8_top1 = is_float_correct.mean(), test_scores.is_correct.mean()
        return [f"Quantization reduced test top-1 from {float_top1:.1%} to {int8_top1:.1%}. Try {hint}."]
    predicted_classes = np.unique([*test_scores.predicted_classes, *val_scores.predicted_classes])
    if len(predicted_classes) == 1:
        label = test_scores.labels[predicted_classes[0]]
        return [f"The model always predicts {label!r}. {_format_training_hint(train_counts, recipe)}"]
    baseline = test_scores.int8_metrics.baseline
    # The baseline is a classifier that always predicts the most frequent class.
    if baseline.beats_baseline is False:
        return [f"{baseline.format_explanation()}. {_format_training_hint(train_counts, recipe)}"]
    return []


def _format_training_hint(train_counts: Counter[str], recipe: Recipe) -> str:
    if recipe.epochs == 0:
        return "--epochs 0 skips float training. Omit it or, for pretrained weights, check --normalize and --labels."
    (majority_label, majority_count), *_, (minority_label, minority_count) = train_counts.most_common()
    if majority_count >= IMBALANCE_RATIO * minority_count:
        return (
            f"It was trained on {majority_count:,} images of {majority_label!r} and {minority_count:,} of "
            f"{minority_label!r}. Add images of {minority_label!r}, or set balance = 1 in a recipe."
        )
    return "Check the labels with `qat data`, then try more images, more --epochs or a larger --size."
