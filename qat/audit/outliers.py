"""Finds images that resemble no other image in the dataset, such as blank frames or images of another subject."""

import numpy as np

from firmware_gen.utils.arrays import Array
from qat.audit.distances import split_into_chunks

NEIGHBOR_COUNT = 5
# Blank frames differ only in noise, so they are not duplicates, but as neighbors they would hide each other. Neighbors
# within MIN_RELATIVE_DISTANCE times the class's median are skipped, up to MAX_CLUSTER_FRACTION of the landmarks.
MIN_RELATIVE_DISTANCE, MAX_CLUSTER_FRACTION = 0.5, 0.1
# A class with fewer images is compared with the whole dataset instead of with itself.
MIN_CLASS_SIZE = 5
# An outlier's score exceeds MIN_OUTLIER_SCORE, and its logarithm is MIN_Z_SCORE standard deviations above the median.
MIN_OUTLIER_SCORE, MIN_Z_SCORE = 1.5, 3.0
# The ratio of a normal distribution's standard deviation to its median absolute deviation.
MAD_TO_STANDARD_DEVIATION = 1.4826
MIN_SQUARED_DISTANCE = 1e-4


def find_outliers(distances: Array, class_indices: Array, fold_ids: Array) -> dict[int, float]:
    """Return the score of each outlier by its row in the landmark `distances`, in descending order of score.

    A score is the image's distance to its nearest neighbors in other folds, divided by the median of its class.
    """
    # One landmark represents each fold, so that the copies of an outlier count as one neighbor.
    landmark_folds, landmark_indices = np.unique(fold_ids[: distances.shape[1]], return_index=True)
    if len(landmark_folds) <= NEIGHBOR_COUNT:
        return {}
    max_skipped_count = int(MAX_CLUSTER_FRACTION * len(landmark_folds))

    def compute_chunk_distances(indices: Array, min_distances: Array) -> Array:
        rows = np.where(fold_ids[indices, None] == landmark_folds, np.inf, distances[indices][:, landmark_indices])
        nearest = np.sort(rows)[:, : max_skipped_count + NEIGHBOR_COUNT]
        skipped_counts = (nearest[:, :max_skipped_count] < min_distances[indices, None] ** 2).sum(1, keepdims=True)
        neighbors = np.take_along_axis(nearest, skipped_counts + np.arange(NEIGHBOR_COUNT), 1)
        return np.asarray(np.sqrt(neighbors.mean(1) + MIN_SQUARED_DISTANCE))

    def compute_neighbor_distances(min_distances: Array) -> Array:
        """Return each image's RMS distance to the nearest neighbors that are at least its `min_distances` away."""
        chunks = split_into_chunks(np.arange(len(distances)))
        return np.concatenate([compute_chunk_distances(chunk, min_distances) for chunk in chunks])

    medians = _compute_class_medians(compute_neighbor_distances(np.zeros(len(distances))), class_indices)
    scores = compute_neighbor_distances(MIN_RELATIVE_DISTANCE * medians) / medians
    log_deviation = MAD_TO_STANDARD_DEVIATION * np.median(np.abs(np.log(scores)))
    outlier_indices = np.flatnonzero(scores > max(MIN_OUTLIER_SCORE, np.exp(MIN_Z_SCORE * log_deviation)))
    return {index: float(scores[index]) for index in sorted(outlier_indices.tolist(), key=lambda index: -scores[index])}


def _compute_class_medians(values: Array, class_indices: Array) -> Array:
    """Return, for each image, the median of `values` in its class. A small class gets the median of all `values`."""
    values_by_class = np.split(values[np.argsort(class_indices)], np.bincount(class_indices).cumsum()[:-1])
    dataset_median = np.median(values)
    medians = [np.median(subset) if len(subset) >= MIN_CLASS_SIZE else dataset_median for subset in values_by_class]
    return np.asarray(np.array(medians)[class_indices])
