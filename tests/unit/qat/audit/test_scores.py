"""The distances, the regression, the label scores and the outlier scores, on synthetic features."""

import tempfile

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.kernel_ridge import KernelRidge

from qat.audit import distances as distances_module
from qat.audit.distances import compute_landmark_distances, order_landmarks_first
from qat.audit.kernel_ridge import KERNEL_GAMMA, L2_PENALTY, predict_out_of_fold
from qat.audit.label_scores import LABEL_ERROR_RATE, SUSPECT_SCORE, score_labels
from qat.audit.outliers import find_outliers


def make_clusters(class_indices, separation=1.0):
    generator = np.random.default_rng(0)
    centers = separation * generator.normal(size=(max(class_indices) + 1, 32))
    return centers[class_indices] + generator.normal(size=(len(class_indices), 32))


def compute_distances(features):
    with tempfile.TemporaryFile() as file:
        return compute_landmark_distances(np.array_split(features, 7), file).copy()


def test_distances_are_to_a_bounded_number_of_landmarks(monkeypatch):
    monkeypatch.setattr(distances_module, "MAX_LANDMARK_COUNT", 40)
    features = make_clusters(np.arange(1200) % 3) * np.arange(1, 33)
    standardized = features / features[:40].std(0)
    expected = cdist(standardized, standardized[:40], "sqeuclidean") / 32
    np.testing.assert_allclose(compute_distances(features), expected, rtol=1e-3, atol=1e-4)


def test_first_landmarks_include_every_class():
    labels = ["common"] * 500 + ["rare", "scarce"]
    order = order_landmarks_first(labels)
    assert sorted(order) == list(range(502))
    assert {labels[index] for index in order[:3]} == {"common", "rare", "scarce"}


def test_closed_form_equals_refitting_without_each_fold():
    generator, class_indices = np.random.default_rng(1), np.arange(60) % 3
    distances = compute_distances(make_clusters(class_indices))
    weights, fold_ids = generator.uniform(0.2, 2, 60), generator.integers(0, 30, 60)
    predictions = predict_out_of_fold(distances, class_indices, weights, fold_ids)
    kernel = np.exp(-KERNEL_GAMMA * distances)
    for fold_id in set(fold_ids):
        is_fitted = fold_ids != fold_id
        regression = KernelRidge(alpha=L2_PENALTY, kernel="precomputed")
        regression.fit(kernel[is_fitted][:, is_fitted], np.eye(3)[class_indices[is_fitted]], weights[is_fitted])
        expected = regression.predict(kernel[~is_fitted][:, is_fitted])
        np.testing.assert_allclose(predictions[~is_fitted], expected, atol=0.01)


@pytest.mark.parametrize("fold_size", [1, 10, 50], ids=["one image", "small fold", "more images than landmarks"])
def test_fold_labels_do_not_affect_fold_predictions(fold_size, monkeypatch):
    monkeypatch.setattr(distances_module, "MAX_LANDMARK_COUNT", 30)
    class_indices, fold_ids = np.arange(150) % 3, np.arange(150).clip(fold_size - 1)
    distances = compute_distances(make_clusters(class_indices))
    changed_indices = np.where(fold_ids == fold_ids[0], (class_indices + 1) % 3, class_indices)
    original, changed = (
        predict_out_of_fold(distances, indices, np.ones(150), fold_ids) for indices in (class_indices, changed_indices)
    )
    np.testing.assert_allclose(changed[:fold_size], original[:fold_size], atol=1e-3)
    assert np.abs(changed[fold_size:] - original[fold_size:]).max() > 0.02
    assert (original.argmax(1) == class_indices).mean() > 0.95


def test_flipped_labels_are_marked_among_more_images_than_landmarks(monkeypatch):
    monkeypatch.setattr(distances_module, "MAX_LANDMARK_COUNT", 64)
    true_indices, ids = np.arange(1200) % 4, np.arange(1200)
    is_flipped = ids % 21 == 0
    result = score_labels(compute_distances(make_clusters(true_indices, 2)), (true_indices + is_flipped) % 4, ids, ids)
    np.testing.assert_array_equal(result.scores > SUSPECT_SCORE, is_flipped)
    np.testing.assert_array_equal(result.predicted_indices, true_indices)


def test_uninformative_features_mark_no_label():
    class_indices, ids = np.arange(200) % 4, np.arange(200)
    scores = score_labels(compute_distances(make_clusters(class_indices, 0)), class_indices, ids, ids).scores
    assert scores.max() < SUSPECT_SCORE


def test_tiny_classes_are_not_marked():
    # The images of the classes 2 and 3 are indistinguishable from those of class 0.
    class_indices, ids = np.array([0, 1] * 30 + [2, 3, 3]), np.arange(63)
    result = score_labels(compute_distances(make_clusters(class_indices * (ids < 60))), class_indices, ids, ids)
    assert result.fold_counts.tolist() == [30, 30, 1, 2]
    assert result.scores[60] == pytest.approx(LABEL_ERROR_RATE)
    assert result.scores.max() < SUSPECT_SCORE


def test_minority_label_of_duplicates_is_marked_despite_uninformative_features():
    class_indices, duplicate_ids = np.array([1, 0, 1] + [0, 1] * 30), np.arange(63).clip(2)
    distances = compute_distances(make_clusters(class_indices, 0)[duplicate_ids])
    result = score_labels(distances, class_indices, duplicate_ids, duplicate_ids)
    assert np.flatnonzero(result.scores > SUSPECT_SCORE).tolist() == [1]
    assert result.predicted_indices[1] == 1


def test_copies_of_an_outlier_do_not_hide_it():
    class_indices, fold_ids = np.arange(100) % 2, np.arange(100).clip(9)
    features = make_clusters(class_indices)
    assert find_outliers(compute_distances(features), class_indices, fold_ids) == {}
    features[:10] = 10
    assert sorted(find_outliers(compute_distances(features), class_indices, fold_ids)) == list(range(10))


@pytest.mark.parametrize(
    ("cluster_size", "cluster_class_index", "expected_count"),
    [(8, 0, 8), (30, 0, 0), (8, 2, 0)],
    ids=["few images", "common images", "separate class"],
)
def test_nearly_identical_images_are_outliers_only_if_rare(cluster_size, cluster_class_index, expected_count):
    class_indices, ids = np.arange(150) % 2, np.arange(150)
    features = make_clusters(class_indices)
    features[:cluster_size], class_indices[:cluster_size] = 10 + features[:cluster_size] / 20, cluster_class_index
    assert sorted(find_outliers(compute_distances(features), class_indices, ids)) == list(range(expected_count))


def test_class_with_more_variation_has_no_outliers():
    class_indices, ids = (np.arange(100) < 15).astype(int), np.arange(100)
    features = make_clusters(class_indices, 0) * (1 + 4 * class_indices[:, None])
    assert find_outliers(compute_distances(features), class_indices, ids) == {}
