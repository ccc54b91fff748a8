"""The selection of per-class thresholds, their metrics, and their storage in a model."""

import json

import numpy as np
import pytest

from firmware_gen.model.model import Model
from firmware_gen.tasks.classification.postprocessing import ClassPrediction
from firmware_gen.tasks.classification.threshold_metrics import ThresholdMetrics
from firmware_gen.tasks.classification.thresholds import (
    METADATA_KEY,
    UNREACHABLE_THRESHOLD,
    ClassThresholds,
    select_thresholds,
)
from firmware_gen.tflite.reader import read_tflite
from firmware_gen.tflite.writer import write_tflite
from firmware_gen.utils.errors import InputError
from tests.support.small_models import build_small_model

THRESHOLDS = ClassThresholds(0.9, (0, 5000, 10_000, UNREACHABLE_THRESHOLD), (9, 5, 4, 0))


@pytest.mark.parametrize(
    ("correct", "wrong", "expected_threshold", "expected_status"),
    [
        pytest.param([6000] * 9, [6000], 6000, "reached", id="exactly the precision"),
        pytest.param([6000] * 8, [6000], 9000, "few_images", id="a tie is not split"),
        pytest.param([7000] * 5 + [6000], [6000], 7000, "reached", id="a tie with an error is rejected"),
        pytest.param([5000] * 9, [9900], 5000, "reached", id="precision is not monotonic"),
        pytest.param([9500] * 5, [9500], UNREACHABLE_THRESHOLD, "unreachable", id="confident errors"),
        pytest.param([9800] * 5, [9500], 9800, "reached", id="above the precision"),
        pytest.param([5000] * 4, [], 9000, "few_images", id="four images"),
        pytest.param([], [], 9000, "few_images", id="no images"),
    ],
)
def test_threshold_and_status_of_one_class(correct, wrong, expected_threshold, expected_status):
    predictions = [ClassPrediction(0, probability, True) for probability in correct + wrong]
    # Out-of-distribution errors must not affect the result.
    predictions += [ClassPrediction(0, 10_000, False)] * 3
    selected = select_thresholds(predictions, [0] * len(correct) + [1] * (len(wrong) + 3), 2, 0.9)
    assert (selected.thresholds[0], selected.get_status(0)) == (expected_threshold, expected_status)


@pytest.mark.parametrize("percent", [55, 70, 90, 100])
def test_selection_meets_the_precision_with_the_highest_coverage(percent):
    rng, statuses = np.random.default_rng(percent), set()
    for _ in range(60):
        image_count = rng.integers(0, 60)
        # Few distinct probabilities, so that ties are frequent.
        probabilities, predicted = rng.integers(8, 21, image_count) * 500, rng.integers(0, 3, image_count)
        targets = np.where(rng.random(image_count) < probabilities / 11_000, predicted, 3)
        predictions = list(map(ClassPrediction, predicted.tolist(), probabilities.tolist(), strict=True))
        selected = select_thresholds(predictions, targets.tolist(), 4, percent / 100)
        is_accepted = np.array([item.apply_thresholds(selected.thresholds).is_accepted for item in predictions], bool)
        for class_index in range(4):
            # An exhaustive search. Each row is the mask of the images that one threshold accepts.
            candidates = np.arange(0, 10_001, 500)
            masks = (probabilities >= candidates[:, None]) & (predicted == class_index)
            counts, correct_counts = masks.sum(1), (masks & (targets == class_index)).sum(1)
            is_valid = (100 * correct_counts >= percent * counts) & ((counts >= 5) | (candidates >= 100 * percent))
            accepted_targets = targets[is_accepted & (predicted == class_index)]
            assert len(accepted_targets) == selected.val_accepted_counts[class_index] == counts[is_valid].max(initial=0)
            assert 100 * (accepted_targets == class_index).sum() >= percent * len(accepted_targets)
            statuses.add(selected.get_status(class_index))
    assert statuses == {"reached", "few_images", "unreachable"}


@pytest.mark.parametrize("min_precision", [0, -1, 90, float("nan")])
def test_invalid_precision_is_rejected(min_precision):
    with pytest.raises(InputError, match="at most 1"):
        select_thresholds([], [], 2, min_precision)


def test_metrics_count_by_predicted_class():
    targets, predicted, is_accepted = np.array([[0, 1, 0, 1, 3], [0, 0, 0, 1, 3], [1, 1, 0, 1, 0]])
    record = ThresholdMetrics.from_predictions("abcd", THRESHOLDS, targets, predicted, is_accepted == 1).to_json()
    assert (record["coverage"], record["precision"]) == (3 / 5, 2 / 3)
    assert [
        [row[key] for key in ("threshold", "status", "coverage", "precision")] for row in record["classes"].values()
    ] == [
        [0, "reached", 2 / 3, 1 / 2],
        [0.5, "reached", 1, 1],
        [1, "few_images", None, None],
        [None, "unreachable", 0, None],
    ]


def test_thresholds_are_stored_in_the_model_and_can_be_removed():
    model = build_small_model()
    updated_model = Model(model.replace_thresholds(THRESHOLDS).content)
    assert (model.thresholds, updated_model.thresholds) == (None, THRESHOLDS)
    assert updated_model.replace_thresholds(None).content == model.content


@pytest.mark.parametrize(
    "change",
    [{"thresholds": [0]}, {"thresholds": [0, 0, 0, 10_002]}, {"thresholds": [0, 0, 0, "1"]}, {"min_precision": 2}],
)
def test_invalid_stored_thresholds_are_rejected(change):
    graph = read_tflite(build_small_model().replace_thresholds(THRESHOLDS).content)
    graph.metadata[METADATA_KEY] = json.dumps(json.loads(graph.metadata[METADATA_KEY]) | change).encode()
    with pytest.raises(InputError, match="cannot be used: its thresholds"):
        Model(write_tflite(graph))
