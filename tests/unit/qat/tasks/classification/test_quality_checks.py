"""Tests the detection of an unusable classifier."""

from collections import Counter

import numpy as np
import pytest

from firmware_gen.tasks.classification.postprocessing import ClassPrediction
from qat.runs.recipe import Recipe
from qat.tasks.classification.metrics import ClassificationScores
from qat.tasks.classification.quality_checks import find_problems

BALANCED_TARGETS = [0, 1] * 50
BASELINE_MESSAGE = "no better than the majority-class baseline"


def find_problems_in_predictions(targets, int8_classes, float_classes, recipe):
    predictions = [ClassPrediction(class_index, 10_000, True) for class_index in int8_classes]
    scores = ClassificationScores(["a", "b"], [], np.array(targets), predictions, {"float": np.array(float_classes)})
    return find_problems(scores, scores, Counter(a=450, b=6), recipe)


def create_predictions(correct_percent):
    """Return predictions for BALANCED_TARGETS, of which the first `correct_percent` out of 100 are correct."""
    return BALANCED_TARGETS[:correct_percent] + [1 - target for target in BALANCED_TARGETS[correct_percent:]]


@pytest.mark.parametrize(
    ("targets", "int8_classes", "float_classes", "message"),
    [
        ([0] * 90 + [1], [0] * 91, [0] * 91, "always predicts 'a'. It was trained on 450 images of 'a' and 6 of 'b'"),
        (BALANCED_TARGETS, create_predictions(30), create_predictions(70), "from 70.0% to 30.0%. Try more --bits"),
        (BALANCED_TARGETS, [0, 0, 1, 1] * 25, [0, 0, 1, 1] * 25, BASELINE_MESSAGE),
        (BALANCED_TARGETS, create_predictions(54), create_predictions(54), BASELINE_MESSAGE),
    ],
    ids=["constant", "quantization drop", "chance", "insignificant gain"],
)
def test_unusable_model_is_reported_with_a_hint(targets, int8_classes, float_classes, message):
    (problem,) = find_problems_in_predictions(targets, int8_classes, float_classes, Recipe(bits=2))
    assert message in problem


@pytest.mark.parametrize(
    ("targets", "int8_classes"),
    [([0, 1] * 2, [0, 1] * 2), ([0, 1] * 5, [0, 1] * 4 + [1, 1])],
    ids=["no errors", "insignificant drop"],
)
def test_accurate_model_on_a_small_split_has_no_problems(targets, int8_classes):
    assert find_problems_in_predictions(targets, int8_classes, targets, Recipe(bits=2)) == []


def test_hint_names_the_epoch_count_if_float_training_was_skipped():
    (problem,) = find_problems_in_predictions(BALANCED_TARGETS, [0] * 100, [0] * 100, Recipe(epochs=0))
    assert "--epochs 0" in problem
