"""A classifier's predictions for a set of images, and the metrics that are computed from them.

Each `to_json` method returns the documented keys of metrics.json and `qat eval --json`. PyTorch is not imported.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from firmware_gen.datasets.image_record import ImageRecord
from firmware_gen.model.model import Model
from firmware_gen.tasks.classification.baseline import BaselineComparison
from firmware_gen.tasks.classification.metrics import ClassificationMetrics, ClassMetrics
from firmware_gen.tasks.classification.postprocessing import ClassPrediction
from firmware_gen.tasks.classification.threshold_metrics import ThresholdMetrics
from firmware_gen.tasks.classification.thresholds import ClassThresholds, select_thresholds
from firmware_gen.tasks.confidence_intervals import compute_wilson_interval
from firmware_gen.utils.arrays import Array

CONFIDENCE_THRESHOLDS = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)


@dataclass(frozen=True)
class Accuracy:
    image_count: int
    # The top-1 accuracy of other forms of the model, by name: "float", "calibrated" (the integer model before
    # quantization-aware training) or "simulated" (the fake-quantized PyTorch model).
    variant_top1: Mapping[str, float]
    int8_top1: float
    # The 95% confidence interval of `int8_top1`.
    int8_top1_interval: tuple[float, float]
    # The fraction of images that the out-of-distribution (OOD) head accepts. None for a model without that head.
    in_distribution_fraction: float | None

    def to_json(self) -> dict[str, Any]:
        return {
            "images": self.image_count,
            **{f"{name}_top1": top1 for name, top1 in self.variant_top1.items()},
            "int8_top1": self.int8_top1,
            "int8_top1_interval": list(self.int8_top1_interval),
            # "known" means in-distribution.
            "known": self.in_distribution_fraction,
        }


@dataclass(frozen=True)
class SplitAccuracy:
    overall: Accuracy
    # The accuracy on the images of each `--data` argument.
    by_source: Mapping[str, Accuracy]
    # None for a model without per-class thresholds.
    thresholds: ThresholdMetrics | None = None

    def to_json(self) -> dict[str, Any]:
        sources = {source: accuracy.to_json() for source, accuracy in self.by_source.items()}
        thresholds = {"thresholds": self.thresholds.to_json()} if self.thresholds else {}
        return self.overall.to_json() | {"sources": sources} | thresholds


@dataclass(frozen=True)
class Coverage:
    """The result of accepting only in-distribution predictions with a probability of at least `min_probability`.

    The model's per-class thresholds are not applied.
    """

    min_probability: float
    accepted_fraction: float
    # The accuracy on the accepted images. None if no image is accepted.
    precision: float | None

    def to_json(self) -> dict[str, float | None]:
        # The key names are part of the stored format. "answered" is the coverage.
        return {
            "least_probability": self.min_probability,
            "answered": self.accepted_fraction,
            "precision": self.precision,
        }


@dataclass(frozen=True)
class SplitMetrics:
    """All classification metrics of one dataset split."""

    accuracy: SplitAccuracy
    baseline: BaselineComparison
    # The fraction of images for which the float and the integer model predict the same class.
    float_agreement: float | None
    coverages: Sequence[Coverage]
    per_class: ClassMetrics

    def to_json(self) -> dict[str, Any]:
        return {
            # `self.accuracy.to_json()` overrides this None if there is a float model.
            "float_top1": None,
            **self.accuracy.to_json(),
            # "constant" is the baseline that always predicts the most frequent class.
            "constant_top1": self.baseline.constant_top1,
            "beats_constant": self.baseline.beats_baseline,
            "constant_comparison": self.baseline.format_explanation(),
            "agreement": self.float_agreement,
            # The coverage and the precision at each confidence threshold.
            "answering": [coverage.to_json() for coverage in self.coverages],
            **self.per_class.to_json(),
        }


@dataclass(frozen=True)
class ClassificationScores:
    """The true and the predicted class of each of `images`."""

    labels: Sequence[str]
    images: Sequence[ImageRecord]
    # The true class indices.
    targets: Array
    # The integer model's predictions.
    predictions: Sequence[ClassPrediction]
    # The class indices that other forms of the model predict, by name: "float", "calibrated" or "simulated".
    variant_classes: Mapping[str, Array]
    # The thresholds that `predictions` have been compared with.
    thresholds: ClassThresholds | None = None

    @classmethod
    def from_outputs(
        cls, model: Model, images: Sequence[ImageRecord], outputs: Iterable[bytes], variant_classes: Mapping[str, Array]
    ) -> Self:
        """Postprocess the raw `outputs` of `model`, one for each of `images`."""
        targets, predictions = model.encode_targets(images), list(map(model.postprocess, outputs))
        return cls(model.labels or [], images, targets, predictions, variant_classes, model.thresholds)

    def select_thresholds(self, min_precision: float) -> ClassThresholds:
        """Return the per-class thresholds that give `min_precision` on these images, which must not be test images."""
        return select_thresholds(self.predictions, self.targets.tolist(), len(self.labels), min_precision)

    def apply_thresholds(self, thresholds: ClassThresholds) -> Self:
        """Return the scores that the same model would give if it had `thresholds`."""
        predictions = [prediction.apply_thresholds(thresholds.thresholds) for prediction in self.predictions]
        return replace(self, predictions=predictions, thresholds=thresholds)

    @cached_property
    def predicted_classes(self) -> Array:
        return np.array([prediction.index for prediction in self.predictions])

    @cached_property
    def is_correct(self) -> Array:
        return np.asarray(self.predicted_classes == self.targets)

    @cached_property
    def top_probabilities(self) -> Array:
        """The probability of each predicted class, or 0 if the model gives no probabilities."""
        return np.array([prediction.probability or 0.0 for prediction in self.predictions])

    @cached_property
    def is_in_distribution(self) -> Array:
        """False for the images that the OOD head rejects. All True for a model without that head."""
        return np.array([prediction.is_in_distribution is not False for prediction in self.predictions])

    @cached_property
    def is_accepted(self) -> Array:
        """True for the in-distribution images whose probability reaches any threshold of the predicted class."""
        return np.array([prediction.is_accepted for prediction in self.predictions])

    @cached_property
    def int8_metrics(self) -> ClassificationMetrics:
        return ClassificationMetrics(self.labels, self.targets, self.predicted_classes)

    def compute_metrics(self) -> SplitMetrics:
        return SplitMetrics(
            self.compute_accuracy(),
            self.int8_metrics.baseline,
            self.compute_agreement("float") if "float" in self.variant_classes else None,
            list(map(self.compute_coverage, CONFIDENCE_THRESHOLDS)),
            self.int8_metrics.per_class,
        )

    def compute_accuracy(self) -> SplitAccuracy:
        sources = np.array([image.source for image in self.images])
        by_source = {
            source: self._compute_subset_accuracy(sources == source) for source in dict.fromkeys(sources.tolist())
        }
        overall = self._compute_subset_accuracy(np.ones(len(self.images), bool))
        return SplitAccuracy(overall, by_source, self.compute_threshold_metrics())

    def compute_threshold_metrics(self) -> ThresholdMetrics | None:
        if not self.thresholds:
            return None
        return ThresholdMetrics.from_predictions(
            self.labels, self.thresholds, self.targets, self.predicted_classes, self.is_accepted
        )

    def compute_agreement(self, variant_name: str) -> float:
        """Return the fraction of images for which the named variant and the integer model predict the same class."""
        return float((self.variant_classes[variant_name] == self.predicted_classes).mean())

    def compute_coverage(self, min_probability: float) -> Coverage:
        is_accepted = self.is_in_distribution & (self.top_probabilities >= min_probability)
        precision = float(self.is_correct[is_accepted].mean()) if is_accepted.any() else None
        return Coverage(min_probability, float(is_accepted.mean()), precision)

    def _compute_subset_accuracy(self, mask: Array) -> Accuracy:
        image_count, correct_count = int(mask.sum()), int(self.is_correct[mask].sum())
        has_ood_head = self.predictions[0].is_in_distribution is not None
        return Accuracy(
            image_count,
            {name: float((classes == self.targets)[mask].mean()) for name, classes in self.variant_classes.items()},
            correct_count / image_count,
            compute_wilson_interval(correct_count, image_count),
            float(self.is_in_distribution[mask].mean()) if has_ood_head else None,
        )
