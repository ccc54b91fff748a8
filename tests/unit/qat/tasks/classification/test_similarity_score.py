"""Tests the regression that estimates an image's similarity to its nearest training images."""

import torch

from qat.tasks.classification.similarity_score import Samples, fit_similarity_score


def fit_score(inliers, outliers, early_inliers, early_outliers):
    """Fit on 8 identical views of each inlier. `inliers` and `outliers` are reference features.

    `outliers` also serve as the generic features.
    """
    originals = Samples(early_inliers, inliers, torch.arange(len(inliers)))
    views = Samples(*(torch.cat([tensor] * 8) for tensor in originals))
    synthetic = Samples(early_outliers, outliers, torch.full([len(outliers)], -1))
    return fit_similarity_score(originals, views, synthetic, outliers)


def test_score_ranks_new_inliers_above_outliers_despite_a_constant_channel():
    torch.manual_seed(0)
    inliers, outliers = torch.randn(80, 16) + 2, torch.randn(400, 16)
    projection = torch.randn(16, 24) * (torch.arange(24) > 0)
    score, _, _ = fit_score(inliers[:40], outliers[:200], inliers[:40] @ projection, outliers[:200] @ projection)
    inlier_scores, outlier_scores = (rows @ projection @ score.weight for rows in (inliers[40:], outliers[200:]))
    assert inlier_scores.min() > outlier_scores.max()


def test_high_variance_channel_does_not_dominate_the_similarity():
    torch.manual_seed(0)
    # Channel 0 has 10 times the standard deviation of the others. The inliers are offset in every channel.
    channel_stds = torch.tensor([10.0] + [1.0] * 63)
    inliers, outliers = (torch.randn(80, 64) + 1) * channel_stds, torch.randn(800, 64) * channel_stds
    score, _, _ = fit_score(inliers[:40], outliers[:400], inliers[:40], outliers[:400])
    standardized_weights = score.weight * channel_stds
    assert standardized_weights[0] < standardized_weights[1:].sum() / 8


def test_cross_validated_scores_do_not_benefit_from_memorized_images():
    torch.manual_seed(0)
    # The early features are noise with more channels than images, so the regression can only memorize.
    early_inliers = torch.randn(20, 200)
    score, original_scores, view_scores = fit_score(
        torch.randn(20, 16) + 2, torch.randn(100, 16), early_inliers, torch.randn(100, 200)
    )
    assert original_scores.mean() < (early_inliers @ score.weight + score.bias).mean() - 5
    torch.testing.assert_close(view_scores, original_scores.repeat(8))
