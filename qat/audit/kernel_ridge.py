"""Kernel ridge regression whose out-of-fold predictions have a closed form, for any number of folds.

A Gaussian kernel behaves like a linear probe between distant images, and like nearest neighbors between close ones.
The kernel is approximated from the landmarks (the Nystrom method), which is exact if every image is a landmark.
"""

from collections.abc import Iterator

import numpy as np
from scipy.linalg import cholesky, solve, solve_triangular

from firmware_gen.utils.arrays import Array
from qat.audit.distances import CHUNK_ROW_COUNT, split_into_chunks

# The kernel is exp(-KERNEL_GAMMA * squared distance).
KERNEL_GAMMA = 0.25
L2_PENALTY = 0.1
# Added to the diagonal of the landmarks' kernel matrix, which is singular if two landmarks are identical.
JITTER = 1e-3


def predict_out_of_fold(distances: Array, class_indices: Array, weights: Array, fold_ids: Array) -> Array:
    """Return [images, classes] predictions, each from a regression on the one-hot labels of all other folds.

    `distances` is a result of `compute_landmark_distances`. The other arrays have one entry per image.
    """
    (image_count, landmark_count), class_count = distances.shape, class_indices.max() + 1
    identity = np.eye(landmark_count, dtype=np.float32)
    whitening = _compute_whitening(np.exp(-KERNEL_GAMMA * distances[:landmark_count]) + JITTER * identity)

    def encode_targets(indices: Array) -> Array:
        return np.asarray(class_indices[indices][..., None] == np.arange(class_count), np.float32)

    def compute_features(indices: Array, projection: Array) -> Array:
        return np.asarray(np.exp(-KERNEL_GAMMA * distances[indices]) @ projection)

    def accumulate_normal_equations(indices: Array) -> tuple[Array, Array]:
        gram, moments = np.zeros(identity.shape), np.zeros((landmark_count, class_count))
        for chunk in split_into_chunks(indices):
            root_weights = np.sqrt(weights[chunk, None], dtype=np.float32)
            features = compute_features(chunk, whitening) * root_weights
            gram += features.T @ features
            moments += features.T @ (encode_targets(chunk) * root_weights)
        return gram, moments

    gram, moments = accumulate_normal_equations(np.arange(image_count))
    gram += L2_PENALTY * identity
    # After this projection the Gram matrix is the identity, so the hat matrix is a product of the features.
    gram_whitening = _compute_whitening(gram)
    projection, coefficients = whitening @ gram_whitening, (gram_whitening.T @ moments).astype(np.float32)
    predictions = np.empty((image_count, class_count), np.float32)
    for folds in _batch_equal_sized_folds(fold_ids):
        if folds.shape[1] > landmark_count:
            # Refitting without the fold solves a smaller system than correcting its residuals does.
            fold_gram, fold_moments = accumulate_normal_equations(folds[0])
            fold_coefficients = whitening @ solve(gram - fold_gram, moments - fold_moments)
            for chunk in split_into_chunks(folds[0]):
                predictions[chunk] = compute_features(chunk, fold_coefficients)
        else:
            features = compute_features(folds.ravel(), projection).reshape(*folds.shape, -1)
            hat_matrices = features @ features.mT * weights[folds][:, None]
            targets = encode_targets(folds)
            residuals = targets - features @ coefficients
            predictions[folds] = targets - np.linalg.solve(np.eye(folds.shape[1]) - hat_matrices, residuals)
    return predictions


def _compute_whitening(matrix: Array) -> Array:
    """Return the float32 matrix W for which W.T @ `matrix` @ W is the identity. `matrix` must be positive definite."""
    factor = cholesky(matrix.astype(np.float64))
    return np.asarray(solve_triangular(factor, np.eye(len(matrix))), np.float32)


def _batch_equal_sized_folds(fold_ids: Array) -> Iterator[Array]:
    """Yield [folds, fold size] arrays of image indices. Each has one fold, or at most CHUNK_ROW_COUNT indices."""
    _, fold_indices, fold_sizes = np.unique(fold_ids, return_inverse=True, return_counts=True)
    order = np.argsort(fold_indices, kind="stable")
    sizes = fold_sizes[fold_indices[order]]
    for size in np.unique(fold_sizes).tolist():
        yield from split_into_chunks(order[sizes == size].reshape(-1, size), max(1, CHUNK_ROW_COUNT // size))
