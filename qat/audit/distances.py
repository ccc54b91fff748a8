"""Computes the distance from each image to a bounded sample of the images, the landmarks.

Both the label scores and the outlier scores need only these distances, so their cost is linear in the image count.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import IO

import numpy as np

from firmware_gen.utils.arrays import Array

MAX_LANDMARK_COUNT = 2048
# The number of rows of a distance matrix that are processed at a time.
CHUNK_ROW_COUNT = 512
# Standardized features are clipped to this magnitude, so that a rarely active channel cannot dominate a distance.
MAX_Z_SCORE = 6.0
MIN_STANDARD_DEVIATION = 1e-4


def order_landmarks_first(labels: Sequence[str]) -> list[int]:
    """Return a seeded random permutation of the indices of `labels` that takes one image from each class in turn."""
    class_counts, rank_by_index = Counter[str](), dict[int, int]()
    for index in np.random.default_rng(0).permutation(len(labels)).tolist():
        class_counts[labels[index]] += 1
        rank_by_index[index] = class_counts[labels[index]]
    return sorted(rank_by_index, key=rank_by_index.__getitem__)


def compute_landmark_distances(feature_batches: Iterable[Array], file: IO[bytes]) -> Array:
    """Return the [images, landmarks] squared distances between standardized features, memory-mapped from `file`.

    The landmarks are the first MAX_LANDMARK_COUNT images. The distances are scaled to a mean of about 2.
    `feature_batches` must not be empty.
    """
    chunks = _concatenate_batches(iter(feature_batches))
    landmarks = next(chunks)
    mean, deviation = landmarks.mean(0), landmarks.std(0) + MIN_STANDARD_DEVIATION

    def standardize_in_place(features: Array) -> Array:
        features -= mean
        features /= deviation * landmarks.shape[1] ** 0.5
        limit = MAX_Z_SCORE / landmarks.shape[1] ** 0.5
        return features.clip(-limit, limit, out=features)

    landmark_norms = np.einsum("ij,ij->i", standardize_in_place(landmarks), landmarks)
    for features in chain([landmarks], map(standardize_in_place, chunks)):
        distances = np.einsum("ij,ij->i", features, features)[:, None] + landmark_norms - 2 * (features @ landmarks.T)
        file.write(distances.clip(0).astype(np.float32).data)
    file.flush()
    return np.asarray(np.memmap(file, np.float32, "r")).reshape(-1, len(landmarks))


def split_into_chunks(indices: Array, chunk_length: int = CHUNK_ROW_COUNT) -> Iterator[Array]:
    return (indices[start : start + chunk_length] for start in range(0, len(indices), chunk_length))


def _concatenate_batches(batches: Iterator[Array]) -> Iterator[Array]:
    """Yield the rows of `batches` as one array of MAX_LANDMARK_COUNT rows, and then arrays of CHUNK_ROW_COUNT rows."""
    rows, row_count = chain.from_iterable(batches), MAX_LANDMARK_COUNT
    while len(chunk := np.array(list(islice(rows, row_count)), np.float32)):
        yield chunk
        row_count = CHUNK_ROW_COUNT
