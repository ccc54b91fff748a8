"""Small networks, teachers and partial training runs, for tests of the training pipeline."""

import warnings
from contextlib import contextmanager
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch import nn

from qat import api
from qat.data.dataset import open_dataset
from qat.distributed import DistributedContext
from qat.pipeline import train as train_pipeline
from qat.pipeline.request import TrainingRequest
from qat.runs.directory import RunDirectory
from qat.tasks.base import predict_split
from qat.tasks.classification.task import ClassificationTask
from qat.training.float_training import train_float_network
from qat.training.trainer import BaseTrainer

CPU_CONTEXT = DistributedContext(torch.device("cpu"))
TINY_MODEL = f"{__name__}:build_tiny_network"
COLOR_MODEL = f"{__name__}:build_color_network"
COLOR_LABELS = ["red", "green", "blue"]
COLOR_IMAGE_SIZE = 8


def build_tiny_network(class_count):
    """Return a CNN with two convolutions and dropout, for tests of training itself, such as resuming a run.

    The classifier's weights start at zero, so the untrained network always predicts the same class.
    """
    layers = [nn.Conv2d(3, 16, 3, 2), nn.BatchNorm2d(16), nn.SiLU(), nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32)]
    classifier = nn.Linear(32, class_count)
    nn.init.zeros_(classifier.weight)
    return nn.Sequential(*layers, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), classifier)


def build_color_network(_class_count=3):
    """Return a pretrained classifier for COLOR_LABELS: logit i is proportional to the mean of input channel i."""
    network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))
    network[2].load_state_dict({"weight": 8 * torch.eye(3), "bias": torch.zeros(3)})
    return network


def write_color_images(root):
    """Write 12 images for each of COLOR_LABELS, in which that color's channel is the brightest, and return `root`."""
    rng = np.random.default_rng(0)
    for channel, label in enumerate(COLOR_LABELS):
        (root / label).mkdir(parents=True)
        for index in range(12):
            pixels = rng.integers(0, 128, (COLOR_IMAGE_SIZE, COLOR_IMAGE_SIZE, 3)) + 120 * np.eye(3)[channel]
            Image.fromarray(pixels.astype(np.uint8)).save(root / label / f"{index}.png")
    return root


def export_onnx_file(network, path, size, opset=17):
    """Export `network`, which takes NCHW images of `size` pixels, and return `path` as a string."""
    with warnings.catch_warnings(action="ignore"):
        example = torch.zeros(1, 3, size, size)
        torch.onnx.export(network, (example,), path, opset_version=opset, dynamo=False, input_names=["image"])
    return str(path)


def write_color_onnx(directory, **metadata):
    """Export `build_color_network()` into `directory` with the ONNX `metadata`, and return the file's path."""
    path = export_onnx_file(build_color_network(), directory / "net.onnx", COLOR_IMAGE_SIZE)
    model = onnx.load(path)
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, path)
    return path


def write_teacher(directory, architecture):
    """Save a tiny, randomly initialized "resnet" or "dino" teacher in `directory`, and return its path."""
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    if architecture == "resnet":
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic")
    else:
        config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=1, image_size=112)
    transformers.AutoModel.from_config(config).save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text('{"image_mean": [0.5, 0.5, 0.5]}')
    return str(directory)


def initialize_run_on_color_dataset(tmp_path, **settings):
    """Initialize a training run of 0 epochs on the dataset of `write_color_images`. Skip the slow export checks."""
    image_directory, run = tmp_path / "images", RunDirectory(tmp_path / "run")
    if not image_directory.exists():
        write_color_images(image_directory)
    request = TrainingRequest((image_directory,), settings={"size": COLOR_IMAGE_SIZE, "epochs": 0} | settings)
    with pytest.MonkeyPatch.context() as patch:
        for function_name in ("require_exportable", "require_export_matches_network"):
            patch.setattr(train_pipeline, function_name, Mock())
        train_pipeline.initialize_run(request, run)
    return run


def run_float_training(run, dataset=None):
    """Run only the float training of `run`, on `dataset` or on its own dataset, and return the network."""
    task = ClassificationTask(dataset or open_dataset(run), run.settings.recipe)
    return train_float_network(run, task, CPU_CONTEXT)


def compute_accuracy(network, split):
    predicted_classes = predict_split(network, split, CPU_CONTEXT.device).argmax(1)
    return int((predicted_classes == split.class_indices).sum()) / len(split)


def train_until(function_name, data=(), *, out, **options):
    """Call `api.train`, interrupt it when it reaches `function_name`, and return the unfinished run."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(train_pipeline, function_name, Mock(side_effect=KeyboardInterrupt))
        api.train(data, out=out, **options)
    return RunDirectory(out)


def train_until_calibration(data=(), **options):
    """Call `api.train`, and return its run as soon as the float weights are saved."""
    return train_until("calibrate_quantized_network", data, **options)


class TrainingInterruptedError(Exception):
    pass


@contextmanager
def interrupt_after_epoch(phase_name, epoch_number):
    """Interrupt the training in the block as soon as it has saved the checkpoint of that epoch."""
    save_checkpoint = BaseTrainer._save_checkpoint

    def save_and_interrupt(trainer, path):
        save_checkpoint(trainer, path)
        if (trainer.phase.name, trainer.history[-1].number) == (phase_name, epoch_number):
            raise TrainingInterruptedError

    with pytest.MonkeyPatch.context() as patch, pytest.raises(TrainingInterruptedError):
        patch.setattr(BaseTrainer, "_save_checkpoint", save_and_interrupt)
        yield


def assert_identical_weights(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
