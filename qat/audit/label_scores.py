"""Estimates the probability that each image's label is wrong, from out-of-fold predictions."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import softmax

from firmware_gen.utils.arrays import Array
from qat.audit.distances import MAX_LANDMARK_COUNT, split_into_chunks
from qat.audit.kernel_ridge import predict_out_of_fold

# The prior probability that a label is wrong. A wrong label is assumed to be any other class with equal probability.
LABEL_ERROR_RATE = 0.05
# A label whose score exceeds this is probably wrong.
SUSPECT_SCORE = 0.5
# The range of the natural logarithm of the factor that converts the regression's predictions to logits.
LOG_SCALE_BOUNDS = (0.0, 5.0)


class LabelScores(NamedTuple):
    # The posterior probability that the label is wrong.
    scores: Array
    predicted_indices: Array
    # For each class, the number of folds that contain it.
    fold_counts: Array


def score_labels(distances: Array, class_indices: Array, fold_ids: Array, duplicate_ids: Array) -> LabelScores:
    """Score the label of each row of the landmark `distances`. The other arrays have one entry per row."""
    image_count, class_count = len(class_indices), class_indices.max() + 1
    fold_counts = np.bincount(np.unique(np.stack([class_indices, fold_ids]), axis=1)[0])
    if class_count == 1:
        return LabelScores(np.zeros(image_count), class_indices, fold_counts)
    predictions = predict_out_of_fold(
        distances, class_indices, _compute_weights(class_indices, duplicate_ids), fold_ids
    )
    # A regression cannot recognize a class from few examples, so this fraction of each prediction is replaced by the
    # uniform distribution. In a class with one fold, every score is then LABEL_ERROR_RATE.
    uniform_fractions = 1 / fold_counts[class_indices] ** 2
    # How many times more probable a label is if it names the true class than if it names another.
    likelihood_ratio = (1 - LABEL_ERROR_RATE) * (class_count - 1) / LABEL_ERROR_RATE

    def compute_probabilities(indices: Array, log_scale: float) -> Array:
        probabilities = softmax(np.exp(log_scale) * predictions[indices].astype(np.float64), axis=1)
        return np.asarray(probabilities + uniform_fractions[indices, None] * (1 / class_count - probabilities))

    def compute_label_probabilities(indices: Array, log_scale: float) -> Array:
        return np.asarray(compute_probabilities(indices, log_scale)[np.arange(len(indices)), class_indices[indices]])

    def compute_loss(log_scale: float) -> float:
        """Return the negative log-likelihood of an evenly spaced sample of the labels, up to a constant."""
        sample_indices = np.arange(0, image_count, 1 + image_count // MAX_LANDMARK_COUNT)
        return -float(np.log1p((likelihood_ratio - 1) * compute_label_probabilities(sample_indices, log_scale)).sum())

    log_scale = minimize_scalar(compute_loss, bounds=LOG_SCALE_BOUNDS).x
    chunks = split_into_chunks(np.arange(image_count))
    label_probabilities = np.concatenate([compute_label_probabilities(chunk, log_scale) for chunk in chunks])
    scores = (1 - label_probabilities) / (1 + (likelihood_ratio - 1) * label_probabilities)
    # If one fold holds every image, the regression has no data to predict from.
    predicted_indices = class_indices.copy() if (fold_ids == fold_ids[0]).all() else predictions.argmax(1)
    # Duplicates have one true class, so each label of a conflicting set is evidence about all its images.
    for indices in _find_conflicting_sets(class_indices, duplicate_ids):
        label_counts = np.bincount(class_indices[indices], minlength=class_count)
        log_priors = np.log(compute_probabilities(indices, log_scale).mean(0))
        posteriors = softmax(log_priors + label_counts * np.log(likelihood_ratio))
        scores[indices], predicted_indices[indices] = 1 - posteriors[class_indices[indices]], posteriors.argmax()
    # Rounding keeps an exact tie between two labels from exceeding SUSPECT_SCORE.
    return LabelScores(scores.round(9), predicted_indices, fold_counts)


def _find_conflicting_sets(class_indices: Array, duplicate_ids: Array) -> list[Array]:
    """Return the image indices of each set of duplicates that has more than one label."""
    order = np.argsort(duplicate_ids, kind="stable")
    duplicate_sets = np.split(order, 1 + np.flatnonzero(np.diff(duplicate_ids[order])))
    return [indices for indices in duplicate_sets if len(set(class_indices[indices].tolist())) > 1]


def _compute_weights(class_indices: Array, duplicate_ids: Array) -> Array:
    """Return sample weights that count a set of duplicates once, and partly balance the classes."""
    weights = 1 / np.bincount(duplicate_ids)[duplicate_ids]
    class_weights = np.bincount(class_indices, weights)
    return np.asarray(weights * np.sqrt(class_weights.mean() / class_weights)[class_indices])
