"""Tests that a short fine-tuning run does not make a pretrained network worse."""

import copy
from functools import cache
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.nn import functional

from firmware_gen.datasets.sources import list_source_images
from qat.data.batches import normalize_pixels
from qat.data.dataset import open_dataset, prepare_dataset
from qat.layers import BatchNorm, Conv
from qat.runs.directory import RunDirectory, RunSettings
from qat.runs.recipe import Recipe, make_recipe, merge_settings, read_settings
from qat.runs.weights import load_tensors
from qat.training import float_training
from qat.training.batch_norm_statistics import recalibrate_batch_norms, reparameterize_batch_norms
from qat.training.trainer import BaseTrainer
from tests.support.images import write_images
from tests.support.training import (
    assert_identical_weights,
    compute_accuracy,
    interrupt_after_epoch,
    run_float_training,
)

SIZE, LABELS = 12, ("red", "green", "blue", "cyan", "grey")
MODEL = f"{__name__}:build_pretrained_network"


@cache
def get_pretrained_network():
    """Return the network that all tests share. The `dataset` fixture pretrains it in place."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 16, 3, bias=False), nn.BatchNorm2d(16, eps=1e-12), nn.ReLU()]
    layers += [nn.Conv2d(16, 16, 3, bias=False), nn.BatchNorm2d(16, eps=1e-12), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, len(LABELS)))


def build_pretrained_network(_class_count):
    return copy.deepcopy(get_pretrained_network())


def read_all_images(split):
    return normalize_pixels(split.read_pixels(torch.arange(len(split))))


def read_history(run):
    return load_tensors(run.float_weights)[1]["history"]


def create_run(directory, preset="pretrained", init=None, **settings):
    settings = {"model": MODEL, "size": SIZE, "normalize": "128,128"} | settings
    run = RunDirectory(directory)
    run.write_settings(RunSettings(make_recipe(merge_settings(read_settings(preset), settings)), ("images",), init, {}))
    return run


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    root = tmp_path_factory.mktemp("fine-tuning")
    for seed, split in enumerate(("train", "val", "test")):
        write_images(root / "images" / split, LABELS, count=8, size=SIZE, seed=seed)
    run = create_run(root / "run")
    prepare_dataset(run, run.directory, list_source_images([str(root / "images")]))
    dataset, network = open_dataset(run), get_pretrained_network()
    optimizer, images = torch.optim.Adam(network.parameters(), 0.01), read_all_images(dataset.train).permute(0, 3, 1, 2)
    for _ in range(60):
        functional.cross_entropy(network(images), dataset.train.class_indices).backward()
        optimizer.step()
        optimizer.zero_grad()
    # Shrink the weights without changing the function, as weight decay does in a long run.
    for convolution, norm in (network[:2], network[3:5]):
        convolution.weight.data *= 0.01
        norm.running_mean *= 0.01
        norm.running_var *= 0.01**2
    return dataset


@pytest.mark.parametrize("epochs", [2, 10])
def test_short_fine_tuning_keeps_the_accuracy_of_a_pretrained_network(epochs, dataset, tmp_path):
    initial_network = run_float_training(create_run(tmp_path / "initial", epochs=0), dataset)
    run_float_training(run := create_run(tmp_path / "fine-tuned", epochs=epochs), dataset)
    assert read_history(run)[-1]["val_top1"] >= compute_accuracy(initial_network, dataset.val) > 0.9


def test_final_batch_norm_statistics_come_from_unaugmented_images(dataset, tmp_path):
    run_float_training(init_run := create_run(tmp_path / "init", epochs=0), dataset)
    init_run.tflite.touch()
    run = create_run(tmp_path / "run", "fine-tune", str(init_run.directory), epochs=3, learning_rate=1e-4)
    convolution, norm = run_float_training(run, dataset).network[:2]
    outputs = convolution(read_all_images(dataset.train).permute(0, 3, 1, 2))
    assert not torch.equal(convolution.weight, get_pretrained_network()[0].weight)
    assert torch.allclose(norm.running_var, outputs.var((0, 2, 3), correction=0), rtol=1e-3, atol=0)


def test_fine_tuning_that_loses_val_accuracy_is_discarded(dataset, tmp_path, monkeypatch):
    def corrupt_one_class(trainer, *_arguments):
        trainer.network.network[-1].bias.data[0] = -100
        return torch.zeros(())

    monkeypatch.setattr(BaseTrainer, "train_step", corrupt_one_class)
    # Use only 20 validation images, so that the confidence intervals of 100% and 80% accuracy overlap.
    monkeypatch.setattr(dataset.val, "cache_indices", dataset.val.cache_indices[::2])
    monkeypatch.setattr(dataset.val, "class_indices", dataset.val.class_indices[::2])
    network = run_float_training(run := create_run(tmp_path / "run", epochs=1), dataset)
    first_epoch, last_epoch = read_history(run)
    assert compute_accuracy(network, dataset.val) == first_epoch["val_top1"] > last_epoch["val_top1"]


def test_resumed_fine_tuning_ends_with_identical_weights(dataset, tmp_path):
    expected_weights = run_float_training(create_run(tmp_path / "uninterrupted", epochs=3), dataset).state_dict()
    run = create_run(tmp_path / "resumed", epochs=3)
    with interrupt_after_epoch("float", 1):
        run_float_training(run, dataset)
    assert_identical_weights(run_float_training(run, dataset).state_dict(), expected_weights)


def test_reparameterized_batch_norms_keep_the_function_in_both_modes(dataset):
    torch.manual_seed(0)
    network = nn.Sequential(Conv(3, 4), BatchNorm(4), nn.ReLU(), nn.Flatten(), nn.BatchNorm1d(4 * SIZE**2)).eval()
    images = read_all_images(dataset.train)
    expected = network(images)
    assert not torch.allclose(copy.deepcopy(network).train()(images), expected, atol=0.1)
    reparameterize_batch_norms(network, dataset.train, Recipe(batch_size=5))
    assert torch.allclose(network.eval()(images), expected, atol=1e-4)
    assert torch.allclose(network.train()(images), expected, atol=1e-3)


def test_frozen_batch_norm_is_not_recalibrated(dataset):
    network = nn.Sequential(BatchNorm(3), BatchNorm(3))
    network[0].eval().train = lambda _mode: None
    recalibrate_batch_norms(network, dataset.train, Recipe())
    assert [bool(norm.running_mean.any()) for norm in network] == [False, True]


@pytest.mark.parametrize(("init_epochs", "expected_call_count"), [(0, 1), (1, 0)])
def test_weights_of_an_init_run_are_hardened_once(init_epochs, expected_call_count, dataset, tmp_path, monkeypatch):
    init_run = create_run(tmp_path / "init", epochs=init_epochs)
    run_float_training(init_run, dataset)
    init_run.tflite.touch()
    monkeypatch.setattr(float_training, "clamp_batch_norm_weights", clamp_weights := Mock())
    run_float_training(create_run(tmp_path / "run", init=str(init_run.directory), epochs=1), dataset)
    assert clamp_weights.call_count == expected_call_count
