"""Per-class and averaged classification metrics, compared with scikit-learn."""

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

from firmware_gen.tasks.classification.metrics import compute_class_metrics


@pytest.mark.parametrize("seed", range(5))
def test_class_metrics_match_scikit_learn(seed):
    rng, labels = np.random.default_rng(seed), list("abcdefgh")
    targets = rng.integers(0, 6, 60)
    predictions = np.where(rng.random(60) < 0.6, targets, rng.integers(1, 7, 60)).clip(1)
    metrics = compute_class_metrics(labels, targets, predictions).to_json()
    for average in (None, "macro", "weighted"):
        expected = precision_recall_fscore_support(targets, predictions, average=average, zero_division=0)
        rows = [metrics[average]] if average else metrics["classes"].values()
        for name, expected_values in zip(("precision", "recall", "f1"), expected, strict=False):
            assert [row[name] for row in rows] == pytest.approx(np.atleast_1d(expected_values))
    matrix = confusion_matrix(targets, predictions, labels=range(8))
    assert metrics["confusion"] == [
        [labels[row], labels[column], matrix[row, column]] for row, column in np.argwhere(matrix)
    ]
