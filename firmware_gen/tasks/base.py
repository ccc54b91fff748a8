"""The inference and evaluation interface of a learning task, such as classification."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from firmware_gen.datasets.image_record import ImageRecord
from firmware_gen.utils.arrays import Array


class Task[Prediction, Metrics](ABC):
    """Defines what a model predicts for one image, and how its predictions are scored.

    The training half of a task (its head and loss) needs PyTorch, and is in `qat.tasks`.
    """

    name: ClassVar[str]

    def __init__(self, labels: list[str] | None) -> None:
        # The class names in index order, or None if they are not known.
        self.labels = labels

    @abstractmethod
    def encode_targets(self, records: Sequence[ImageRecord]) -> Array:
        """Return the ground truth of `records`, with one entry per record along axis 0."""

    @abstractmethod
    def postprocess(self, outputs: list[Array]) -> Prediction:
        """Return the prediction for one image from the model's flattened output tensors."""

    @abstractmethod
    def compute_metrics(self, targets: Array, predictions: Sequence[Prediction]) -> Metrics:
        """Score `predictions` against `targets`, which is a result of `encode_targets`."""
