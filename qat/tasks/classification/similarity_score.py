"""Fits the similarity score: a linear estimate of how closely an image resembles its nearest training images.

Nearest neighbors in the pretrained reference backbone's feature space detect outliers well, but the device runs neither
that backbone nor a neighbor search. A ridge regression therefore predicts the result from the network's early features.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from qat.tasks.classification.ood_head import LinearScore

NEIGHBOR_COUNT = 3
# The whitening adds this multiple of the mean variance to the covariance's diagonal, to limit the weight of noise.
WHITENING_SHRINKAGE = 1.0
FOLD_COUNT = 5
# The ridge regularization, for standardized features.
RIDGE_PENALTY = 0.003
# This fraction of the mean standard deviation is added to each channel's, which limits a constant channel's weight.
STD_FLOOR_FRACTION = 0.05
# The standard deviation of the regression's targets. It sets the score's resolution in int8.
TARGET_STD = 8.0


class Samples(NamedTuple):
    """The [images, channels] features of the same images, from the trained network and from the reference backbone."""

    early_features: Tensor
    reference_features: Tensor
    # The index of the training image that each row shows, or -1 for a synthetic image.
    image_indices: Tensor


def fit_similarity_score(
    originals: Samples, views: Samples, outliers: Samples, generic_features: Tensor
) -> tuple[LinearScore, Tensor, Tensor]:
    """Return the score, and its cross-validated values for `originals` and for `views`.

    `originals` are distinct training images, `views` are augmented training images, and `outliers` are synthetic.
    `generic_features` are the reference features of generic images. They define the whitening for cosine similarity.
    """
    samples = Samples(*map(torch.cat, zip(views, outliers, strict=True)))
    similarities = _compute_neighbor_similarities(samples, originals, generic_features)
    targets = similarities * TARGET_STD / (similarities.std() + 1e-6)
    original_scores, view_scores = torch.empty(len(originals.image_indices)), torch.empty(len(views.image_indices))
    # All views of an image are in one fold, so each score comes from a regression that has not seen its image.
    for fold_index in range(FOLD_COUNT):
        is_fitted = (samples.image_indices < 0) | (samples.image_indices % FOLD_COUNT != fold_index)
        weight, bias = _fit_ridge_regression(samples.early_features[is_fitted], targets[is_fitted])
        for inliers, scores in ((originals, original_scores), (views, view_scores)):
            is_held_out = inliers.image_indices % FOLD_COUNT == fold_index
            scores[is_held_out] = inliers.early_features[is_held_out] @ weight + bias
    weight, bias = _fit_ridge_regression(samples.early_features, targets)
    return LinearScore(weight, bias, originals.early_features.mean(0)), original_scores, view_scores


def _compute_neighbor_similarities(samples: Samples, neighbors: Samples, generic_features: Tensor) -> Tensor:
    """Return each sample's mean cosine similarity to its nearest `neighbors`, apart from its own source image."""
    # Without whitening, the few directions in which all images vary most would dominate the similarity.
    variances, directions = torch.linalg.eigh(generic_features.T.cov())
    center = generic_features.mean(0)
    whitening = directions / (variances + WHITENING_SHRINKAGE * variances.mean()).sqrt()
    queries, keys = (
        functional.normalize((rows.reference_features - center) @ whitening) for rows in (samples, neighbors)
    )
    is_same_image = samples.image_indices[:, None] == neighbors.image_indices
    similarities = (queries @ keys.T).masked_fill(is_same_image, -1)
    return similarities.topk(max(1, min(NEIGHBOR_COUNT, len(keys) - 1))).values.mean(1)


def _fit_ridge_regression(features: Tensor, targets: Tensor) -> tuple[Tensor, float]:
    """Return the weight and the bias that predict `targets` from `features`."""
    features, targets = features.double(), targets.double()
    std, mean = torch.std_mean(features, 0)
    scale = std + STD_FLOOR_FRACTION * std.mean() + 1e-6
    standardized = (features - mean) / scale
    gram_matrix = standardized.T @ standardized + RIDGE_PENALTY * len(features) * torch.eye(len(scale))
    weight = torch.linalg.solve(gram_matrix, standardized.T @ (targets - targets.mean())) / scale
    return weight.float(), float(targets.mean() - weight @ mean)
