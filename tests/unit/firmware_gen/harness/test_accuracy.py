"""`firmware_gen verify` compares the device's accuracy with the float model's, --min-accuracy and a baseline.

The baseline always predicts the majority class. The drop is the float model's accuracy minus the device's.
"""

from functools import cache

import numpy as np
import pytest

from firmware_gen.harness.accuracy import Top1Predictions, check_accuracy, compute_accuracy_metrics
from firmware_gen.harness.limits import Limits
from firmware_gen.utils.errors import InputError
from tests.support.small_models import build_small_model


@cache
def get_task(class_count):
    return build_small_model(labels=list(map(str, range(class_count)))).task


def compute_metrics(true_classes, float_classes, device_classes):
    predictions = list(map(Top1Predictions, true_classes, float_classes, device_classes, strict=True))
    return compute_accuracy_metrics(get_task(max(true_classes) + 1), predictions)


def compute_binary_metrics(image_count, lost_count, gained_count):
    """Return metrics for two classes.

    `lost_count` images are misclassified by the device but not by the float model. `gained_count` is the reverse.
    """
    indices = np.arange(image_count)
    true_classes = indices % 2
    is_float_wrong, is_device_wrong = indices >= image_count - gained_count, indices < lost_count
    return compute_metrics(true_classes, true_classes ^ is_float_wrong, true_classes ^ is_device_wrong)


@pytest.mark.parametrize(
    ("image_count", "lost_count", "gained_count", "expected"),
    [
        (10, 1, 0, True),
        (20, 5, 0, False),
        (50, 2, 0, False),
        (100, 2, 0, True),
        (100, 3, 0, False),
        (100, 9, 4, False),
        (2000, 66, 45, True),
        (2000, 67, 45, False),
    ],
)
def test_drop_fails_if_it_exceeds_the_limit_by_more_than_one_image(image_count, lost_count, gained_count, expected):
    metrics = compute_binary_metrics(image_count, lost_count, gained_count)
    assert check_accuracy(metrics, Limits(max_drop_points=1.0)).passed == expected
    assert metrics.drop.value == (lost_count - gained_count) / image_count


@pytest.mark.parametrize(("min_percent", "expected"), [(71, True), (71.5, False)])
def test_min_accuracy_is_an_inclusive_percentage(min_percent, expected):
    metrics = compute_binary_metrics(100, 29, 29)
    assert check_accuracy(metrics, Limits(min_accuracy_percent=min_percent)).passed is expected


@pytest.mark.parametrize(
    "limits", [{"min_accuracy_percent": 0.9}, {"min_accuracy_percent": 101}, {"max_latency_ms": float("nan")}]
)
def test_invalid_limit_is_rejected(limits):
    with pytest.raises(InputError):
        Limits(**limits)


@pytest.mark.parametrize("device_classes", [[0] * 20, [1, 0] * 10], ids=["constant", "always wrong"])
@pytest.mark.parametrize("has_float_model", [True, False])
def test_model_at_or_below_the_baseline_fails_even_if_the_drop_is_zero(device_classes, has_float_model):
    metrics = compute_metrics([0, 1] * 10, device_classes if has_float_model else [None] * 20, device_classes)
    assert check_accuracy(metrics, Limits()).passed is False


def test_insignificant_margin_over_the_baseline_fails():
    true_classes = np.arange(600) % 10
    predicted_classes = np.where(np.arange(600) < 76, true_classes, (true_classes + 1) % 10)
    check = check_accuracy(compute_metrics(true_classes, predicted_classes, predicted_classes), Limits())
    assert check.passed is False and "no better than the majority-class baseline" in check.detail


def test_two_images_are_inconclusive():
    check = check_accuracy(compute_binary_metrics(2, 0, 0), Limits())
    assert check.passed is None and "too few images to tell" in check.detail


@pytest.mark.parametrize(
    ("lost_count", "expected_text"),
    [
        (0, "within --max-drop 1. "),
        (1, "within --max-drop 1 plus a tolerance of one image, 2.67 points"),
        (2, "over --max-drop 1 plus a tolerance of one image, 2.67 points"),
    ],
)
def test_detail_mentions_the_tolerance_only_if_the_drop_exceeds_the_limit(lost_count, expected_text):
    assert expected_text in check_accuracy(compute_binary_metrics(60, lost_count, 0), Limits()).detail
