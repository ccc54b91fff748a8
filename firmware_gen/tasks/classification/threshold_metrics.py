"""The precision and the coverage that a model's per-class thresholds give on a set of labeled images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from firmware_gen.tasks.classification.postprocessing import PROBABILITY_ONE
from firmware_gen.tasks.classification.thresholds import UNREACHABLE_THRESHOLD, ClassThresholds
from firmware_gen.tasks.confidence_intervals import compute_wilson_interval
from firmware_gen.utils.arrays import Array


@dataclass(frozen=True)
class AcceptanceCounts:
    """The number of predictions, of those that are accepted, and of those that are accepted and correct."""

    predicted_count: int
    accepted_count: int
    correct_count: int

    @property
    def coverage(self) -> float | None:
        return self.accepted_count / self.predicted_count if self.predicted_count else None

    @property
    def precision(self) -> float | None:
        return self.correct_count / self.accepted_count if self.accepted_count else None

    def to_json(self) -> dict[str, Any]:
        interval = compute_wilson_interval(self.correct_count, self.accepted_count) if self.accepted_count else None
        return {
            "predicted": self.predicted_count,
            "accepted": self.accepted_count,
            "coverage": self.coverage,
            "precision": self.precision,
            "precision_interval": interval and list(interval),
        }


@dataclass(frozen=True)
class ThresholdMetrics:
    labels: Sequence[str]
    thresholds: ClassThresholds
    overall: AcceptanceCounts
    # By predicted class, in index order.
    by_class: Sequence[AcceptanceCounts]

    @classmethod
    def from_predictions(
        cls, labels: Sequence[str], thresholds: ClassThresholds, targets: Array, predicted: Array, is_accepted: Array
    ) -> Self:
        """`targets` and `predicted` hold a class index per image, and `is_accepted` holds a bool per image."""
        masks = np.ones_like(is_accepted), is_accepted, is_accepted & (predicted == targets)
        # A faulty device can report a class index that does not exist.
        is_valid = (predicted >= 0) & (predicted < len(labels))
        class_counts = (np.bincount(predicted[mask & is_valid], minlength=len(labels)).tolist() for mask in masks)
        overall = AcceptanceCounts(*(int(mask.sum()) for mask in masks))
        return cls(labels, thresholds, overall, list(map(AcceptanceCounts, *class_counts, strict=True)))

    def get_threshold(self, class_index: int) -> float | None:
        """Return the class's threshold as a probability, or None if the class is never accepted."""
        threshold = self.thresholds.thresholds[class_index]
        return None if threshold == UNREACHABLE_THRESHOLD else threshold / PROBABILITY_ONE

    def to_json(self) -> dict[str, Any]:
        """Return the value of the key "thresholds" in metrics.json, `qat eval --json` and `verify --json`."""
        classes = {
            label: {"threshold": self.get_threshold(index), "status": self.thresholds.get_status(index)}
            | self.by_class[index].to_json()
            for index, label in enumerate(self.labels)
        }
        return {"min_precision": self.thresholds.min_precision, **self.overall.to_json(), "classes": classes}
