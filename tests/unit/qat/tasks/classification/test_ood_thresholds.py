"""Tests the thresholds of the out-of-distribution head's scores."""

import pytest
import torch

from qat.tasks.classification.ood_thresholds import (
    select_blank_threshold,
    select_outlier_threshold,
    select_similarity_threshold,
)

HIGH_SCORES = torch.full((300,), 100.0)


def select_threshold(train_scores, val_scores, view_scores=HIGH_SCORES, sources=None, is_val_rejected=None):
    is_val_rejected = torch.zeros(len(val_scores), dtype=torch.bool) if is_val_rejected is None else is_val_rejected
    sources = sources or ["data"] * len(val_scores)
    return select_similarity_threshold(train_scores, view_scores, val_scores, sources, is_val_rejected)


@pytest.mark.parametrize("score_name", ["outlier", "outlier with unknown images", "similarity"])
def test_few_atypical_images_of_one_source_do_not_set_the_threshold(score_name):
    field_scores = torch.cat([torch.tensor([-9.0, -8, -7]), torch.linspace(-1, 4, 47)])
    scores, sources = torch.cat([torch.linspace(5, 9, 450), field_scores]), ["lab"] * 450 + ["field"] * 50
    if score_name == "similarity":
        threshold = select_threshold(HIGH_SCORES, scores, sources=sources)
    else:
        threshold = select_outlier_threshold(scores, sources, has_unknown_images="unknown" in score_name)
    assert threshold > -2
    assert (field_scores >= threshold).float().mean() >= 0.9


def test_similarity_threshold_accepts_97_percent_of_new_images_with_a_small_validation_split():
    torch.manual_seed(0)
    # The scores are uniform in 0..1, so a threshold equals the fraction of new images that it rejects.
    thresholds = torch.tensor([select_threshold(torch.rand(250), torch.rand(10)) for _ in range(200)])
    assert 0.02 < thresholds.mean() < 0.03


def test_similarity_threshold_follows_validation_images_that_score_below_the_training_images():
    assert select_threshold(HIGH_SCORES, torch.arange(30.0)) == 1


def test_similarity_threshold_accepts_most_augmented_images():
    assert select_threshold(HIGH_SCORES, HIGH_SCORES, view_scores=torch.arange(100.0)) == 12


@pytest.mark.parametrize(("other_rejected_count", "expected_threshold"), [(0, 4), (1, 3), (3, 0), (6, 0)])
def test_images_that_another_score_rejects_count_toward_the_limit(other_rejected_count, expected_threshold):
    val_scores = torch.arange(100.0)
    is_val_rejected = val_scores >= 100 - other_rejected_count
    assert select_threshold(HIGH_SCORES, val_scores, is_val_rejected=is_val_rejected) == expected_threshold


@pytest.mark.parametrize("val_count", [1, 5, 50])
def test_outlier_threshold_of_a_small_validation_split_rejects_at_most_1_percent_of_new_images(val_count):
    torch.manual_seed(0)
    thresholds = [select_outlier_threshold(torch.randn(val_count), ["data"] * val_count, False) for _ in range(200)]
    assert torch.special.ndtr(torch.tensor(thresholds)).mean() < 0.01


def test_blank_threshold_is_lowered_only_if_validation_images_look_blank():
    assert select_blank_threshold(torch.linspace(3, 9, 30), ["data"] * 30) == 0
    assert select_blank_threshold(torch.tensor([-2.0] * 10 + [9.0] * 20), ["data"] * 30) == -2
