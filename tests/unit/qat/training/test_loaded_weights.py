"""Tests the detection of pretrained weights, and the normalization and class names that go with them.

The `color` functions use a dataset of red, green and blue images. `build_color_network` returns a pretrained classifier
for that dataset, and `initialize_run_on_color_dataset` creates a training run on it.
"""

import json

import numpy as np
import pytest
import torch
from torch import nn

from firmware_gen.utils.errors import InputError
from qat import api
from qat.data.dataset import open_dataset
from qat.runs.recipe import Recipe
from qat.training.loaded_weights import LoadedWeights, detect_loaded_weights, read_metadata_labels
from tests.support.training import (
    COLOR_IMAGE_SIZE,
    COLOR_LABELS,
    build_color_network,
    compute_accuracy,
    initialize_run_on_color_dataset,
    run_float_training,
    write_color_images,
    write_color_onnx,
)


def build_random_network(class_count):
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, class_count)
    return nn.Sequential(*layers)


def build_seeded_network(class_count):
    torch.manual_seed(7)
    network = build_random_network(class_count)
    nn.init.orthogonal_(network[0].weight)
    return network


def build_and_run_network(class_count):
    """Return an untrained network whose BatchNorm statistics were changed by one forward pass."""
    network = build_random_network(class_count)
    network(torch.zeros(2, 3, COLOR_IMAGE_SIZE, COLOR_IMAGE_SIZE))
    return network


def build_sobel_filter_network(class_count):
    network = build_random_network(class_count)
    network[0].weight.data[:] = torch.tensor([[1.0, 0, -1], [2, 0, -2], [1, 0, -1]])
    return network


def build_pretrained_backbone(class_count):
    """Return a network whose convolution has fixed weights, as if loaded from a file. Its classifier is random."""
    network = build_random_network(class_count)
    network[0].weight.data[:] = torch.from_numpy(np.random.default_rng(0).normal(size=(8, 3, 3, 3)))
    nn.init.zeros_(network[0].bias)
    return network


def get_model_name(builder):
    return f"{builder.__module__}:{builder.__name__}"


@pytest.mark.parametrize(
    ("builder", "expected"),
    [
        (build_random_network, LoadedWeights(is_pretrained=False, has_classifier=False)),
        (build_seeded_network, LoadedWeights(is_pretrained=False, has_classifier=False)),
        (build_and_run_network, LoadedWeights(is_pretrained=False, has_classifier=False)),
        (build_sobel_filter_network, LoadedWeights(is_pretrained=False, has_classifier=False)),
        (build_pretrained_backbone, LoadedWeights(is_pretrained=True, has_classifier=False)),
        (build_color_network, LoadedWeights(is_pretrained=True, has_classifier=True)),
    ],
)
def test_loaded_weights_are_distinguished_from_initialized_ones(builder, expected):
    assert detect_loaded_weights(Recipe(model=get_model_name(builder), size=COLOR_IMAGE_SIZE), 3) == expected


@pytest.mark.parametrize("command", [api.train, api.pretrain])
def test_pretrained_weights_require_an_input_normalization(command, tmp_path):
    data, settings = write_color_images(tmp_path / "images"), {"size": COLOR_IMAGE_SIZE, "epochs": 0}
    for model in (write_color_onnx(tmp_path), get_model_name(build_pretrained_backbone)):
        with pytest.raises(InputError, match=r"does not specify their input normalization.*--normalize"):
            command(data, model=model, out=tmp_path / "run", teacher=str(tmp_path), **settings)
        assert not (tmp_path / "run").exists()


def test_input_normalization_is_read_from_onnx_metadata(tmp_path):
    metadata = {"Image.NominalPixelRange": "Normalized_0_1", "names": json.dumps(COLOR_LABELS)}
    run = initialize_run_on_color_dataset(tmp_path, model=write_color_onnx(tmp_path, **metadata))
    assert run.settings.recipe.normalize == "0:1"


def test_random_classifier_on_a_pretrained_backbone_is_fitted(tmp_path):
    run = initialize_run_on_color_dataset(tmp_path, model=get_model_name(build_pretrained_backbone), normalize="0:1")
    assert compute_accuracy(run_float_training(run), open_dataset(run).val) == 1


@pytest.mark.parametrize(
    ("names", "expected"),
    [(["cat"], ["dog", "cat"]), (["LABEL_0", "LABEL_1"], None), (["cat", "dog", "fox"], None)],
)
def test_metadata_labels_are_matched_to_two_classes(names, expected, tmp_path):
    assert read_metadata_labels(write_color_onnx(tmp_path, names=json.dumps(names)), ["cat", "dog"]) == expected
