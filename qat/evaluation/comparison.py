"""The result of `qat compare`: two models' predictions for the same images. A is the baseline, and B the candidate."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from firmware_gen.datasets.comparison_split import ComparisonSplit
from firmware_gen.datasets.evaluation_split import TrainingMatches
from firmware_gen.imaging.frame_spec import FrameSpec
from firmware_gen.model.model import Model
from firmware_gen.tasks.confidence_intervals import compute_accuracy_drop
from firmware_gen.utils.arrays import Array
from qat.evaluation.image_rows import describe_image, describe_prediction
from qat.evaluation.resources import BoardResources
from qat.evaluation.significance import SIGNIFICANCE_LEVEL, compute_mcnemar_p_value
from qat.tasks.classification.metrics import ClassificationScores


@dataclass(frozen=True)
class ComparedModel:
    # The MODEL argument.
    name: str
    model: Model
    scores: ClassificationScores
    training_matches: TrainingMatches
    resources: BoardResources

    def to_json(self, common_labels: Sequence[str]) -> dict[str, Any]:
        scores, input_spec = self.scores, self.model.require_pixel_input().spec
        is_other_class = ~np.isin(scores.labels, common_labels)
        is_accepted = scores.is_accepted
        return {
            "model": self.name,
            "input": {
                "width": input_spec.width,
                "height": input_spec.height,
                "channels": input_spec.channels,
                "resize": input_spec.resize_mode.value,
            },
            **scores.compute_accuracy().overall.to_json(),
            "accepted": float(is_accepted.mean()),
            "accepted_precision": float(scores.is_correct[is_accepted].mean()) if is_accepted.any() else None,
            "has_training_record": self.training_matches.is_complete,
            "seen_images": sum(self.training_matches.seen_mask),
            "other_classes": [label for label, is_other in zip(scores.labels, is_other_class, strict=True) if is_other],
            "other_class_predictions": int(is_other_class[scores.predicted_classes].sum()),
            "tflite_bytes": len(self.model.content),
            **asdict(self.resources),
        }


@dataclass(frozen=True)
class Comparison:
    a: ComparedModel
    b: ComparedModel
    split: ComparisonSplit
    common_labels: Sequence[str]
    # The board of `ComparedModel.resources`, or None if the models were not built.
    board_name: str | None
    # The camera frames whose preprocessing `ComparedModel.resources` includes, if any.
    frame: FrameSpec | None

    @cached_property
    def is_fixed(self) -> Array:
        """For each image, whether A is wrong and B is right."""
        return np.asarray(~self.a.scores.is_correct & self.b.scores.is_correct)

    @cached_property
    def is_regressed(self) -> Array:
        """For each image, whether A is right and B is wrong."""
        return np.asarray(self.a.scores.is_correct & ~self.b.scores.is_correct)

    @cached_property
    def fixed_indices(self) -> list[int]:
        return _sort_by_confidence(self.is_fixed, self.a.scores)

    @cached_property
    def regressed_indices(self) -> list[int]:
        return _sort_by_confidence(self.is_regressed, self.b.scores)

    def to_json(self) -> dict[str, Any]:
        """Return the content of `qat compare --json`."""
        split = self.split
        # The drop from B to A is the gain from A to B.
        change = compute_accuracy_drop(self.b.scores.is_correct.tolist(), self.a.scores.is_correct.tolist())
        p_value = compute_mcnemar_p_value(len(self.fixed_indices), len(self.regressed_indices))
        return {
            "a": self.a.to_json(self.common_labels),
            "b": self.b.to_json(self.common_labels),
            "board": self.board_name,
            "frame": asdict(self.frame) if self.frame else None,
            "images": len(split.images),
            "seen_images": split.seen_count,
            "missing_images": split.missing_count,
            "conflicting_images": split.conflicting_count,
            "other_class_images": split.counts_by_other_class,
            "common_classes": list(self.common_labels),
            "top1_change": change.value,
            "top1_change_interval": [change.lower_bound, change.upper_bound],
            "p_value": p_value,
            "significant": p_value < SIGNIFICANCE_LEVEL,
            "classes": self._compare_groups([image.label for image in split.images], self.common_labels),
            "sources": self._compare_groups([image.source for image in split.images]),
            "fixed": list(map(self._describe_change, self.fixed_indices)),
            "regressed": list(map(self._describe_change, self.regressed_indices)),
        }

    def _compare_groups(self, image_groups: Sequence[str], order: Sequence[str] = ()) -> dict[str, dict[str, Any]]:
        """Return both top-1 accuracies in each non-empty group. `image_groups` names the group of each image."""
        index_by_group = {group: index for index, group in enumerate(dict.fromkeys([*order, *image_groups]))}
        group_indices = np.array([index_by_group[group] for group in image_groups])
        image_counts, a_counts, b_counts, fixed_counts, regressed_counts = (
            np.bincount(group_indices[mask], minlength=len(index_by_group)).tolist()
            for mask in (..., self.a.scores.is_correct, self.b.scores.is_correct, self.is_fixed, self.is_regressed)
        )
        return {
            group: {
                "images": image_counts[index],
                "a_top1": a_counts[index] / image_counts[index],
                "b_top1": b_counts[index] / image_counts[index],
                "top1_change": (b_counts[index] - a_counts[index]) / image_counts[index],
                "fixed": fixed_counts[index],
                "regressed": regressed_counts[index],
            }
            for group, index in index_by_group.items()
            if image_counts[index]
        }

    def _describe_change(self, index: int) -> dict[str, Any]:
        return describe_image(self.split.images[index]) | {
            "a": describe_prediction(self.a.scores, index),
            "b": describe_prediction(self.b.scores, index),
        }


def _sort_by_confidence(mask: Array, wrong_scores: ClassificationScores) -> list[int]:
    """Return the indices that `mask` selects, with the most confident errors of `wrong_scores` first."""
    return sorted(np.flatnonzero(mask).tolist(), key=lambda index: -wrong_scores.top_probabilities[index])
