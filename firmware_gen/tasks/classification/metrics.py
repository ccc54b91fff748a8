"""Classification metrics: top-1 accuracy, per-class precision, recall and F1, and the confusion matrix.

The definitions match scikit-learn's. Importing scikit-learn would slow every `firmware_gen verify` by one second.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from firmware_gen.tasks.classification.baseline import BaselineComparison
from firmware_gen.tasks.confidence_intervals import compute_wilson_interval
from firmware_gen.utils.arrays import Array


@dataclass(frozen=True)
class PrecisionRecallF1:
    precision: float
    recall: float
    f1: float


class ConfusionCell(NamedTuple):
    true_label: str
    predicted_label: str
    image_count: int


@dataclass(frozen=True)
class ClassMetrics:
    """Metrics for each class that occurs in the targets or in the predictions, and their averages."""

    image_counts: dict[str, int]
    by_label: dict[str, PrecisionRecallF1]
    macro_average: PrecisionRecallF1
    # Weighted by `image_counts`.
    weighted_average: PrecisionRecallF1
    # The nonzero cells of the confusion matrix, in row-major order.
    confusion: list[ConfusionCell]

    def to_json(self) -> dict[str, Any]:
        """Return these metrics in the form that is stored in metrics.json and passed to the HTML reports."""
        return {
            "classes": {
                label: {"images": self.image_counts[label], **asdict(scores)} for label, scores in self.by_label.items()
            },
            "macro": asdict(self.macro_average),
            "weighted": asdict(self.weighted_average),
            "confusion": [list(cell) for cell in self.confusion],
        }


@dataclass(frozen=True)
class ClassificationMetrics:
    """The metrics of one model on one set of images. `targets` and `predicted` hold a class index per image."""

    labels: Sequence[str]
    targets: Array
    predicted: Array

    @property
    def image_count(self) -> int:
        return len(self.targets)

    @cached_property
    def is_correct(self) -> Array:
        return np.asarray(self.predicted == self.targets)

    @property
    def top1(self) -> float:
        return float(self.is_correct.mean())

    @property
    def top1_interval(self) -> tuple[float, float]:
        """The 95% confidence interval of `top1`."""
        return compute_wilson_interval(int(self.is_correct.sum()), self.image_count)

    @cached_property
    def baseline(self) -> BaselineComparison:
        return BaselineComparison.from_predictions(self.targets, self.predicted, len(self.labels))

    @cached_property
    def per_class(self) -> ClassMetrics:
        return compute_class_metrics(self.labels, self.targets, self.predicted)


def compute_class_metrics(labels: Sequence[str], targets: Array, predicted: Array) -> ClassMetrics:
    """Return the per-class metrics of `predicted` against `targets`, which both hold indices into `labels`."""
    target_counts, predicted_counts, correct_counts = (
        np.bincount(indices, minlength=len(labels)) for indices in (targets, predicted, targets[targets == predicted])
    )
    precision = correct_counts / predicted_counts.clip(1)
    recall = correct_counts / target_counts.clip(1)
    f1 = 2 * correct_counts / (target_counts + predicted_counts).clip(1)
    present_classes = np.flatnonzero(target_counts + predicted_counts).tolist()

    def reduce_scores(reduce: Callable[[Array], Any]) -> PrecisionRecallF1:
        return PrecisionRecallF1(*(float(reduce(scores)) for scores in (precision, recall, f1)))

    pair_counts = Counter(zip(targets.tolist(), predicted.tolist(), strict=True))
    return ClassMetrics(
        image_counts={labels[index]: int(target_counts[index]) for index in present_classes},
        by_label={labels[index]: reduce_scores(itemgetter(index)) for index in present_classes},
        macro_average=reduce_scores(lambda scores: scores[present_classes].mean()),
        weighted_average=reduce_scores(lambda scores: np.average(scores, weights=target_counts)),
        confusion=[
            ConfusionCell(labels[true_index], labels[predicted_index], count)
            for (true_index, predicted_index), count in sorted(pair_counts.items())
        ],
    )
