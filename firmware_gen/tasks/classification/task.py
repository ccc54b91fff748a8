"""The `Task` implementation for image classification."""

from collections.abc import Sequence
from typing import override

import numpy as np

from firmware_gen.datasets.image_record import ImageRecord
from firmware_gen.tasks.base import Task
from firmware_gen.tasks.classification.metrics import ClassificationMetrics
from firmware_gen.tasks.classification.postprocessing import ClassPrediction, Postprocessor
from firmware_gen.utils.arrays import Array
from firmware_gen.utils.errors import InputError

MAX_LABELS_IN_ERROR = 40


class ClassificationTask(Task[ClassPrediction, ClassificationMetrics]):
    name = "classify"

    def __init__(self, labels: list[str] | None, postprocessor: Postprocessor) -> None:
        super().__init__(labels)
        self.postprocessor = postprocessor

    @override
    def encode_targets(self, records: Sequence[ImageRecord]) -> Array:
        return encode_class_targets(self.labels or (), records)

    @override
    def postprocess(self, outputs: list[Array]) -> ClassPrediction:
        return self.postprocessor.predict_class(outputs)

    @override
    def compute_metrics(self, targets: Array, predictions: Sequence[ClassPrediction]) -> ClassificationMetrics:
        class_indices = np.array([prediction.index for prediction in predictions])
        return ClassificationMetrics(self.labels or (), targets, class_indices)


def encode_class_targets(labels: Sequence[str], records: Sequence[ImageRecord]) -> Array:
    """Return the index in `labels` of each record's label. Classes are matched by name, never by directory order."""
    index_by_label = {label: index for index, label in enumerate(labels)}
    if unknown_labels := sorted({record.label for record in records} - set(index_by_label)):
        shown_labels = ", ".join([*index_by_label][:MAX_LABELS_IN_ERROR])
        if len(index_by_label) > MAX_LABELS_IN_ERROR:
            shown_labels += ", ..."
        hint = f"Its classes are {shown_labels}" if labels else "It contains no class names: pass them with --labels"
        raise InputError(f"The model has no class named {', '.join(unknown_labels)}. {hint}.")
    return np.array([index_by_label[record.label] for record in records])
