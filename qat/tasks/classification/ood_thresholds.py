"""Selects the threshold of each score of the out-of-distribution (OOD) head. An image below a threshold is rejected."""

import numpy as np
import torch
from torch import Tensor

# Each constant is the largest fraction of some in-distribution images that may be rejected.
# By all scores together: of the cross-validated training images and the validation images, as one set.
MAX_REJECTED_FRACTION = 0.03
# By all scores together: of the validation images, and of those from any one data source. These two limits take effect
# if the validation images differ from the training images.
MAX_VAL_REJECTED_FRACTION, MAX_SOURCE_REJECTED_FRACTION = 0.04, 0.08
# By the similarity score: of the augmented training images. This keeps a margin for changes of lighting and camera.
MAX_VIEW_REJECTED_FRACTION = 0.12
# By the outlier score: of the validation images, without and with `--unknown` images. By the blank score: the former.
MAX_GENERIC_REJECTED_FRACTION, MAX_UNKNOWN_REJECTED_FRACTION = 0.01, 0.02
# The outlier threshold's distance below the lowest score of a small validation split, in standard deviations.
# It grows for fewer than MIN_IMAGE_COUNT_FOR_REJECTION images, whose standard deviation may also be near 0.
SMALL_SPLIT_MARGIN, MIN_LOG_ODDS_STD = 0.5, 1.0
# In a set of at least this many images, one image may be rejected even if that exceeds the fraction. This keeps a
# single atypical image from setting the threshold.
MIN_IMAGE_COUNT_FOR_REJECTION = 20


def select_outlier_threshold(val_log_odds: Tensor, sources: list[str], has_unknown_images: bool) -> float:
    """Return a threshold on the outlier score. `sources` names the source of each validation image.

    A positive threshold is halved, to leave a margin below the lowest accepted score.
    """
    if has_unknown_images:
        threshold = _find_val_threshold(val_log_odds, sources, MAX_UNKNOWN_REJECTED_FRACTION)
    else:
        threshold = _find_conservative_threshold(val_log_odds, sources)
    return min(threshold, threshold / 2)


def select_blank_threshold(val_log_odds: Tensor, sources: list[str]) -> float:
    """Return 0, the blank score's decision boundary, or a lower threshold if the validation images look blank."""
    return min(0.0, _find_val_threshold(val_log_odds, sources, MAX_GENERIC_REJECTED_FRACTION))


def select_similarity_threshold(
    train_scores: Tensor, view_scores: Tensor, val_scores: Tensor, sources: list[str], is_val_rejected: Tensor
) -> float:
    """Return a threshold on the similarity score. `train_scores` and `view_scores` must be cross-validated.

    `is_val_rejected` marks the validation images that another score rejects. They count toward the limits.
    """
    val_scores = val_scores.masked_fill(is_val_rejected, -torch.inf)
    scores = torch.cat([train_scores, val_scores])
    # The other scores are fitted to the training images, so their rejections there are estimated from validation.
    other_rejected_count = round(float(is_val_rejected.float().mean()) * len(train_scores))
    # A new image scores below the k-th lowest of n scores with probability k / (n + 1).
    rejected_count = int(MAX_REJECTED_FRACTION * (len(scores) + 1)) - 1 - other_rejected_count
    return min(
        _find_lowest_accepted_score(scores, rejected_count),
        _find_lowest_accepted_score(view_scores, int(MAX_VIEW_REJECTED_FRACTION * len(view_scores))),
        _find_val_threshold(val_scores, sources, MAX_VAL_REJECTED_FRACTION),
    )


def _find_conservative_threshold(val_scores: Tensor, sources: list[str]) -> float:
    """Return a threshold that rejects few new images, which leaves most of the limit to the similarity score."""
    if MAX_GENERIC_REJECTED_FRACTION * len(val_scores) >= 1:
        return _find_val_threshold(val_scores, sources, MAX_GENERIC_REJECTED_FRACTION)
    # Too many new images would score below the minimum of so few scores.
    margin = SMALL_SPLIT_MARGIN * max(1, MIN_IMAGE_COUNT_FOR_REJECTION / len(val_scores))
    return float(val_scores.min() - margin * val_scores.std(correction=0).clamp(min=MIN_LOG_ODDS_STD))


def _find_val_threshold(scores: Tensor, sources: list[str], max_rejected_fraction: float) -> float:
    """Return the highest threshold within `max_rejected_fraction` overall, and within the limit for each source."""
    source_names = np.array(sources)
    limits = [(scores[source_names == source], MAX_SOURCE_REJECTED_FRACTION) for source in set(sources)]
    return min(
        _find_lowest_accepted_score(subset, _count_allowed_rejections(len(subset), fraction))
        for subset, fraction in [(scores, max_rejected_fraction), *limits]
    )


def _count_allowed_rejections(image_count: int, max_rejected_fraction: float) -> int:
    return max(int(max_rejected_fraction * image_count), 1) if image_count >= MIN_IMAGE_COUNT_FOR_REJECTION else 0


def _find_lowest_accepted_score(scores: Tensor, rejected_count: int) -> float:
    """Return the lowest score after `rejected_count` rejections. A score of -inf is rejected in any case."""
    return float(scores.sort().values[max(rejected_count, int(scores.isneginf().sum()))])
