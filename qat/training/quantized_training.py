"""Quantizes a float network: post-training calibration, followed by quantization-aware training (QAT)."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from firmware_gen.utils.terminal import print_status
from qat.data.batches import DatasetSplit, normalize_pixels
from qat.distributed import DistributedContext
from qat.quantization.calibration import calibrate_network
from qat.quantization.network import QuantizedNetwork
from qat.runs.directory import RunDirectory
from qat.runs.recipe import Recipe
from qat.runs.weights import load_tensors, select_by_prefix
from qat.tasks.base import Task
from qat.training.phases import create_qat_phase
from qat.training.supervised import SupervisedTrainer
from qat.training.trainer import save_with_history

MAX_CALIBRATION_IMAGES = 384


def calibrate_quantized_network(
    float_network: nn.Module, recipe: Recipe, train_split: DatasetSplit, context: DistributedContext
) -> QuantizedNetwork:
    """Return the post-training quantization of `float_network`, calibrated on unaugmented training images."""
    network = QuantizedNetwork(float_network, recipe.input_spec, recipe.bits).to(context.device)
    epoch_indices = train_split.sample_epoch(recipe.balance, torch.Generator().manual_seed(recipe.seed))
    # If there are more processes than images, images are repeated, up to a total of MAX_CALIBRATION_IMAGES.
    image_count = min(MAX_CALIBRATION_IMAGES, max(len(epoch_indices), context.world_size))
    local_indices = context.get_local_shard(epoch_indices[torch.arange(image_count) % len(epoch_indices)])

    def iterate_batches() -> Iterator[Tensor]:
        for batch_indices in train_split.split_into_batches(local_indices):
            yield normalize_pixels(train_split.read_pixels(batch_indices).to(context.device))

    calibrate_network(network, iterate_batches, context)
    return network


def train_quantized_network(
    network: QuantizedNetwork, float_network: nn.Module, run: RunDirectory, task: Task, context: DistributedContext
) -> None:
    """Fine-tune `network` with `float_network` as its teacher, and save its weights in `run`."""
    recipe, checkpoint_path = run.settings.recipe, run.get_checkpoint_path("qat")
    phase = create_qat_phase(recipe, len(task.dataset.train))
    trainer = SupervisedTrainer(network, phase, recipe, task, context, float_network)
    context.run_on_main_process(lambda: _remove_incompatible_checkpoint(checkpoint_path, network))
    history = trainer.fit(checkpoint_path)
    if context.is_main_process:
        save_with_history(run.quantized_weights, network.state_dict(), history, labels=task.dataset.labels)


def _remove_incompatible_checkpoint(checkpoint_path: Path, network: QuantizedNetwork) -> None:
    """Delete the checkpoint if its tensors do not match those of `network`.

    Another version of this package may have lowered the same float network to a different quantized graph.
    """
    if checkpoint_path.exists():
        stored_shapes, expected_shapes = (
            {name: tensor.shape for name, tensor in tensors.items()}
            for tensors in (select_by_prefix("network", load_tensors(checkpoint_path)[0]), network.state_dict())
        )
        if stored_shapes != expected_shapes:
            print_status(
                "The QAT checkpoint was saved by another version of qat, with different layers. "
                "QAT starts again from the float model."
            )
            checkpoint_path.unlink()
