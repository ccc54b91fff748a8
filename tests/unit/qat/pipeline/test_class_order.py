"""Tests how the outputs of a pretrained classifier are matched to the dataset's classes.

The "color" helpers use a dataset of red, green and blue images, and a network that classifies them in that order.
`initialize_run_on_color_dataset` sets up a training run on that dataset, whose default class order is alphabetical.
"""

import numpy as np
import pytest

from firmware_gen.utils.errors import InputError
from qat import api
from qat.data.dataset import open_dataset
from qat.pipeline.class_order import find_better_order
from tests.support.training import (
    COLOR_LABELS,
    COLOR_MODEL,
    compute_accuracy,
    initialize_run_on_color_dataset,
    run_float_training,
    write_color_images,
    write_color_onnx,
)


def test_unspecified_class_order_is_rejected_if_another_order_is_better(tmp_path):
    for model in (write_color_onnx(tmp_path), COLOR_MODEL):
        with pytest.raises(InputError, match=r"33.3% top-1.*'red', 'green', 'blue' gives 100.0%.*--labels"):
            initialize_run_on_color_dataset(tmp_path, model=model, normalize="0:1")
        assert not (tmp_path / "run").exists()


def test_labels_option_overrides_the_metadata(tmp_path):
    model = write_color_onnx(tmp_path, names='["blue", "green", "red"]')
    run = initialize_run_on_color_dataset(tmp_path, model=model, normalize="0:1", labels=COLOR_LABELS)
    assert compute_accuracy(run_float_training(run), open_dataset(run).val) == 1


def test_labels_file_must_name_each_class_once(tmp_path):
    (tmp_path / "labels.txt").write_text("red\nred\ncyan\ngreen\n")
    with pytest.raises(InputError, match=r"Missing: 'blue'\. Not in --data: 'cyan'\. Repeated: 'red'"):
        api.train(write_color_images(tmp_path / "images"), labels=tmp_path / "labels.txt", out=tmp_path / "run")


def test_classifier_for_other_classes_is_refitted(tmp_path):
    model = write_color_onnx(tmp_path, names='["cat", "dog", "fox"]')
    run = initialize_run_on_color_dataset(tmp_path, model=model, normalize="0:1")
    assert compute_accuracy(run_float_training(run), open_dataset(run).val) == 1


def test_order_check_finds_one_swap_and_has_few_false_positives():
    rng, targets = np.random.default_rng(0), np.repeat(np.arange(20), 20)
    noisy_predictions = np.where(rng.random(len(targets)) < 0.8, targets, rng.integers(20, size=len(targets)))
    swapped_order = np.array([1, 0, *range(2, 20)])
    assert find_better_order(noisy_predictions, targets, 20) is None
    assert find_better_order(swapped_order[noisy_predictions], targets, 20).tolist() == swapped_order.tolist()
    false_positives = [find_better_order(rng.permutation(targets), targets, 20) is not None for _ in range(200)]
    assert np.mean(false_positives) < 0.05


def test_order_is_found_for_low_accuracy_but_not_if_several_classes_share_an_output():
    rng, targets = np.random.default_rng(0), np.repeat(np.arange(5), 40)
    weak_predictions = np.where(rng.random(len(targets)) < 0.35, targets, rng.integers(5, size=len(targets)))
    assert find_better_order((weak_predictions + 1) % 5, targets, 5).tolist() == [4, 0, 1, 2, 3]
    assert find_better_order(np.array([1, 2, 3, 1, 1])[targets], targets, 5) is None
