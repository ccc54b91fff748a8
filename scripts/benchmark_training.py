"""Compares training throughput with stock Brevitas. With --memory, measures peak memory at two dataset sizes."""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import typer
from brevitas import nn as qnn
from brevitas.quant import Int8ActPerTensorFloat, Int8WeightPerChannelFloat
from torch import Tensor, nn

from firmware_gen.datasets.layouts import list_directory_images
from qat.data.batches import DatasetSplit, normalize_pixels
from qat.data.dataset import Dataset
from qat.data.pixel_cache import PixelCache
from qat.distributed import DistributedContext, open_distributed_context
from qat.layers import Conv, to_channels_first, to_channels_last, update_bn_statistics
from qat.models import build_network
from qat.quantization.calibration import calibrate_network
from qat.quantization.network import QuantizedNetwork
from qat.runs.recipe import Recipe
from qat.tasks.classification.task import ClassificationTask
from qat.training.loader import RawBatch
from qat.training.phases import create_float_phase, create_qat_phase
from qat.training.supervised import SupervisedTrainer

WARMUP_STEP_COUNT, MEASURED_STEP_COUNT = 2, 8
FLOAT, QAT, STOCK_BREVITAS = "Float", "QAT", "Stock Brevitas"
DISTILLED_QAT = "QAT with distillation from the float model (the default)"
# Stock Brevitas collects percentile statistics for 300 steps. One step lets it reach its steady state during warm-up.
STOCK_ACTIVATION_QUANTIZER = Int8ActPerTensorFloat.let(collect_stats_steps=1)


class ChannelsLastQuantConv(qnn.QuantConv2d):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Tensor:
        return to_channels_last(super().forward(to_channels_first(x)))


def convert_to_stock_brevitas(module: nn.Module) -> nn.Module:
    """Add stock quantizers to each convolution, linear layer and SiLU, in place.

    A deployable graph needs more quantizers than these, so this baseline underestimates the cost of stock Brevitas.
    """
    quantizers = {"weight_quant": Int8WeightPerChannelFloat, "output_quant": STOCK_ACTIVATION_QUANTIZER}
    replacement: nn.Module
    for name, layer in module.named_children():
        if isinstance(layer, Conv):
            channels = layer.in_channels, layer.out_channels
            geometry = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups
            replacement = ChannelsLastQuantConv(*channels, *geometry, bias=layer.bias is not None, **quantizers)
        elif isinstance(layer, nn.Linear):
            replacement = qnn.QuantLinear(layer.in_features, layer.out_features, layer.bias is not None, **quantizers)
        elif isinstance(layer, nn.SiLU):
            replacement = nn.Sequential(layer, qnn.QuantIdentity(STOCK_ACTIVATION_QUANTIZER))
        else:
            replacement = convert_to_stock_brevitas(layer)
        setattr(module, name, replacement)
    return module


def cache_training_subset(root: Path, recipe: Recipe, image_count: int, cache_path: Path) -> Dataset:
    """Select at least `image_count` evenly spaced training images. Return a dataset that uses them for every split."""
    images = [image for image in list_directory_images(root) if image.split == "train"]
    images = images[:: len(images) // image_count]
    labels, cache = sorted({image.label for image in images}), PixelCache(cache_path, recipe.input_spec)
    cache.write_images([image.path for image in images])
    split = DatasetSplit("train", images, labels, cache)
    return Dataset(labels, split, split, split)


def create_trainers(recipe: Recipe, dataset: Dataset, context: DistributedContext) -> dict[str, SupervisedTrainer]:
    """Return a trainer for each row of the table, by the row's title."""
    sample_count, class_count = len(dataset.train), len(dataset.labels)
    float_phase, qat_phase = create_float_phase(recipe, sample_count), create_qat_phase(recipe, sample_count)

    def create_trainer(network: nn.Module, teacher: nn.Module | None = None, is_qat: bool = True) -> SupervisedTrainer:
        phase = qat_phase if is_qat else float_phase
        return SupervisedTrainer(network.train(), phase, recipe, ClassificationTask(dataset, recipe), context, teacher)

    float_network = build_network(recipe, class_count)
    trainers = {FLOAT: create_trainer(build_network(recipe, class_count), is_qat=False)}
    calibration_images = normalize_pixels(dataset.train.read_pixels(torch.arange(recipe.batch_size)))
    update_bn_statistics(float_network, calibration_images)
    float_network, calibration_images = float_network.to(context.device), calibration_images.to(context.device)
    for title in (QAT, DISTILLED_QAT):
        network = QuantizedNetwork(float_network, recipe.input_spec, 8).to(context.device)
        calibrate_network(network, lambda: [calibration_images], context)
        trainers[title] = create_trainer(network, float_network.eval() if title == DISTILLED_QAT else None)
    trainers[STOCK_BREVITAS] = create_trainer(convert_to_stock_brevitas(build_network(recipe, class_count)))
    return trainers


def measure_step_seconds(trainer: SupervisedTrainer, run_step: Callable[[RawBatch], object]) -> float:
    """Return the mean time to read a batch and pass it to `run_step`, after some warm-up steps."""
    raw_batches, device = trainer.iterate_raw_batches(1), trainer.context.device

    def time_steps(step_count: int) -> float:
        start_time = time.perf_counter()
        for raw_batch in itertools.islice(raw_batches, step_count):
            run_step(raw_batch)
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start_time) / step_count

    time_steps(WARMUP_STEP_COUNT)
    return time_steps(MEASURED_STEP_COUNT)


def print_throughput(root: Path, size: int, batch_size: int, temporary_directory: Path) -> None:
    recipe = Recipe(size=size, batch_size=batch_size)
    with open_distributed_context() as context:
        image_count = batch_size * (WARMUP_STEP_COUNT + MEASURED_STEP_COUNT)
        dataset = cache_training_subset(root, recipe, image_count, temporary_directory / "pixels")
        trainers = create_trainers(recipe, dataset, context)
        seconds = {
            title: measure_step_seconds(
                trainer, partial(trainer.run_step, trainer.network, input_spec=recipe.input_spec)
            )
            for title, trainer in trainers.items()
        }
        input_seconds = measure_step_seconds(
            trainers[FLOAT], lambda raw_batch: trainers[FLOAT].prepare_batch(raw_batch, recipe.input_spec)
        )
    configuration = f"UtVAA-Tiny, {size} px, batch size {batch_size}, {context}, {torch.get_num_threads()} thread(s)"
    print(f"| {configuration} | Images per second | Speedup over stock Brevitas |")
    print("|---|---:|---:|")
    for title in trainers:
        print(f"| {title} | {batch_size / seconds[title]:.1f} | {seconds[STOCK_BREVITAS] / seconds[title]:.2f}x |")
    if context.device.type == "cpu":
        print(f"\nLoading and augmenting images takes {input_seconds / seconds[FLOAT]:.1%} of a float step.")


def print_peak_memory(root: Path, stride: int, size: int, temporary_directory: Path) -> None:
    """Print the peak resident memory of a complete `qat train` on every `stride`-th image in `root`."""
    images, subset = list_directory_images(root)[::stride], temporary_directory / f"stride-{stride}"
    for index, image in enumerate(images):
        link = subset / str(image.split) / image.label / f"{index}{image.path.suffix}"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(image.path.resolve())
    arguments = ["--data", str(subset), f"--size={size}", "--epochs=1", "--qat-epochs=1", "--out", f"{subset}-run"]
    with subprocess.Popen([sys.executable, "-m", "qat", "train", *arguments], stdout=subprocess.DEVNULL) as process:
        _, wait_status, usage = os.wait4(process.pid, 0)
    if wait_status:
        raise SystemExit(f"`qat train` failed with exit status {os.waitstatus_to_exitcode(wait_status)}.")
    print(f"{len(images):,} images: peak memory {usage.ru_maxrss / 1024:.0f} MiB", flush=True)


def main(data: Path, size: int = 256, batch: int = 16, memory: bool = False) -> None:
    """DATA is a dataset with train, val and test directories."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        if memory:
            for stride in (10, 1):
                print_peak_memory(data, stride, size, Path(temporary_directory))
        else:
            print_throughput(data, size, batch, Path(temporary_directory))


if __name__ == "__main__":
    typer.run(main)
