"""Classification through the `Task` interface."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from firmware_gen.model.model import Model
from firmware_gen.utils.errors import InputError
from tests.support.color_classifier import COLOR_LABELS, build_color_tflite


def make_records(*labels):
    return [SimpleNamespace(path=Path(f"{index}.png"), label=label) for index, label in enumerate(labels)]


def test_labels_are_mapped_to_class_indices_by_name_and_scored():
    task = Model(build_color_tflite(), labels=COLOR_LABELS).task
    targets = task.encode_targets(make_records("blue", "red", "red", "green"))
    predictions = [task.postprocess([scores]) for scores in np.eye(3, dtype=np.int8)[[2, 0, 1, 1]]]
    metrics = task.compute_metrics(targets, predictions)
    assert targets.tolist() == [2, 0, 0, 1]
    assert (metrics.image_count, metrics.top1, metrics.baseline.constant_top1) == (4, 0.75, 0.5)
    assert metrics.per_class.by_label["red"].recall == 0.5


@pytest.mark.parametrize(("labels", "hint"), [(COLOR_LABELS, "Its classes are red, green, blue"), (None, "--labels")])
def test_unknown_label_is_rejected_with_a_hint(labels, hint):
    with pytest.raises(InputError, match=f"no class named purple.*{hint}"):
        Model(build_color_tflite(), labels=labels).task.encode_targets(make_records("purple"))
