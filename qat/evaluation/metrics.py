"""The results of `qat eval` and `qat train`. Each `to_json` method returns the documented JSON keys."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from qat.tasks.classification.metrics import SplitAccuracy, SplitMetrics


@dataclass(frozen=True)
class CorruptionMetrics:
    """The integer model's top-1 accuracy on one random subset of images, without and with each camera corruption."""

    image_count: int
    clean_top1: float
    top1_by_corruption: Mapping[str, float]

    def to_json(self) -> dict[str, Any]:
        return {"images": self.image_count, "clean": self.clean_top1, **self.top1_by_corruption}


@dataclass(frozen=True)
class EvaluationMetrics:
    """The content of `qat eval --json`."""

    split: SplitMetrics
    # The number of images that were excluded because the model has been trained on them.
    excluded_image_count: int
    # Measured only for an HTML report.
    corruptions: CorruptionMetrics | None
    # The value of --split.
    split_name: str
    # False for a train or val split. None if the model has no record of its training images.
    is_held_out: bool | None
    image_rows: Sequence[Mapping[str, Any]]

    @property
    def split_warning(self) -> str | None:
        """Why the results must not be read as held-out results, or None if they are."""
        if self.is_held_out is None:
            return (
                "The model has no record of its training images, so they could not be excluded. These results are "
                "held out only if it was not trained on these images."
            )
        if self.is_held_out:
            return None
        return (
            f"These results are for the {self.split_name} split, and are NOT held out. Images that the model was "
            "trained or validated on overestimate its accuracy on new images."
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "split": self.split_name,
            "held_out": self.is_held_out,
            "split_warning": self.split_warning,
            **self.split.to_json(),
            "seen_images": self.excluded_image_count,
            **({"camera": self.corruptions.to_json()} if self.corruptions else {}),
            "predictions": list(self.image_rows),
        }


@dataclass(frozen=True, kw_only=True)
class RunMetrics:
    """The content of a run's metrics.json."""

    test: SplitMetrics
    corruptions: CorruptionMetrics
    # The fraction of test images for which Brevitas's simulation and the integer model predict the same class.
    simulation_agreement: float
    val: SplitAccuracy
    parameter_count: int
    tflite_bytes: int
    labels: Sequence[str]
    # The classes that have no test image.
    untested_labels: Sequence[str]
    # The reasons why the model is unusable or exceeds its latency or flash limit.
    problems: Sequence[str]
    # The limits and the measured usage, for a run with `--max-latency-ms` or `--max-flash`.
    budget: Mapping[str, Any] | None

    def to_json(self) -> dict[str, Any]:
        return {
            **self.test.to_json(),
            "camera": self.corruptions.to_json(),
            "simulation_agreement": self.simulation_agreement,
            "val": self.val.to_json(),
            "parameters": self.parameter_count,
            "tflite_bytes": self.tflite_bytes,
            "labels": list(self.labels),
            "untested_classes": list(self.untested_labels),
            "problems": list(self.problems),
            **({"budget": dict(self.budget)} if self.budget else {}),
        }
