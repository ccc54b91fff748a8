"""Tests temperature scaling."""

import pytest
import torch

from qat.tasks.classification.confidence import fit_temperature

CLASS_INDICES = torch.arange(10) % 2
ONE_HOT_LOGITS = torch.eye(2)[CLASS_INDICES]


def compute_calibrated_probability(logits):
    return (logits / fit_temperature(logits, CLASS_INDICES)).softmax(1).max()


@pytest.mark.parametrize("temperature", [0.4, 1.0, 3.0])
def test_fit_recovers_the_temperature_that_generated_the_labels(temperature):
    torch.manual_seed(0)
    logits = 2 * torch.randn(5000, 5)
    class_indices = torch.multinomial((logits / temperature).softmax(1), 1)[:, 0]
    assert fit_temperature(logits, class_indices) == pytest.approx(temperature, rel=0.08)


def test_small_split_without_errors_does_not_give_a_probability_of_one():
    assert 0.9 < compute_calibrated_probability(3 * ONE_HOT_LOGITS) < 0.98


@pytest.mark.parametrize("margin", [0.02, 100])
def test_calibrated_probability_does_not_depend_on_the_scale_of_the_logits(margin):
    assert compute_calibrated_probability(margin * ONE_HOT_LOGITS) == pytest.approx(1 - 1 / 24, abs=0.01)


def test_pretrained_model_keeps_temperature_1_unless_validation_has_errors():
    logits = 7 * ONE_HOT_LOGITS
    assert fit_temperature(logits, CLASS_INDICES, is_pretrained=True) == 1
    assert fit_temperature(logits, CLASS_INDICES.sort().values, is_pretrained=True) > 5


def test_classes_with_very_low_logits_do_not_lower_the_calibrated_top1_probability():
    logits = torch.cat([ONE_HOT_LOGITS, torch.full((len(CLASS_INDICES), 3), -20.0)], 1)
    assert compute_calibrated_probability(logits) > 0.9
