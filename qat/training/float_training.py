"""Initializes, trains, saves and loads the float network of a run."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn

from qat.data.batches import DatasetSplit, normalize_pixels, split_into_batches
from qat.distributed import DistributedContext
from qat.layers import update_bn_statistics
from qat.models import build_network
from qat.models.stored_runs import load_recipe
from qat.runs.directory import BackboneDirectory, RunDirectory
from qat.runs.init_checkpoint import find_init_checkpoint, load_init_weights
from qat.runs.recipe import Recipe
from qat.runs.weights import load_tensors
from qat.tasks.base import Task
from qat.training.batch_norm_statistics import recalibrate_batch_norms, reparameterize_batch_norms
from qat.training.distillation.offline import OfflineDistillationTrainer
from qat.training.distillation.online import OnlineDistillationTrainer
from qat.training.loaded_weights import detect_loaded_weights, read_metadata_labels
from qat.training.phases import (
    FROM_BACKBONE_BUDGET,
    FROM_PRETRAINED_BUDGET,
    FROM_RUN_BUDGET,
    FROM_SCRATCH_BUDGET,
    DefaultEpochCount,
    Phase,
    create_float_phase,
)
from qat.training.pruning import ConsumerGroup, find_prunable_layers, mask_pruned_gradients, prune_channels
from qat.training.quantization_noise import clamp_batch_norm_weights, inject_quantization_noise
from qat.training.supervised import SupervisedTrainer
from qat.training.trainer import save_with_history

# The number of training images that initialize the BatchNorm statistics, and that rank the channels for pruning.
BATCH_NORM_IMAGE_COUNT, PRUNING_IMAGE_COUNT = 16, 256


def train_float_network(run: RunDirectory, task: Task, context: DistributedContext) -> nn.Module:
    """Return the trained float network of `run` in evaluation mode. Load its weights if they are already saved."""
    if context.run_on_main_process(run.float_weights.exists):
        return load_float_network(run).to(context.device)
    labels, train_split = task.dataset.labels, task.dataset.train
    recipe = run.resolve_network_copy(load_recipe(run, len(labels)))
    torch.manual_seed(recipe.seed)
    network = task.build_network(recipe)
    budget = _initialize_weights(network, run, recipe, task)
    is_fine_tuning = budget in (FROM_RUN_BUDGET, FROM_PRETRAINED_BUDGET)
    if is_fine_tuning:
        task.fit_head(network, context.device)
    else:
        update_bn_statistics(network, _read_evenly_spaced_images(train_split, BATCH_NORM_IMAGE_COUNT))
    pruned_groups = _prune_network(network, recipe, task, context.device) if recipe.keep_channels < 1 else []
    phase = create_float_phase(recipe, len(train_split), budget, is_fine_tuning=is_fine_tuning)
    if is_fine_tuning and phase.epochs:
        reparameterize_batch_norms(network.to(context.device), train_split, recipe)
    # `hardening` prepares the network for int8. During training, it injects quantization noise.
    with (
        inject_quantization_noise(network) if recipe.hardening else nullcontext(),
        mask_pruned_gradients(pruned_groups),
    ):
        history = _create_trainer(network, phase, run, task, context).fit(run.get_checkpoint_path("float"))
    if context.is_main_process:
        save_with_history(run.float_weights, network.state_dict(), history, labels=labels)
    return network.eval()


def load_float_network(run: RunDirectory) -> nn.Module:
    weights, metadata = load_tensors(run.float_weights)
    network = build_network(run.resolve_network_copy(load_recipe(run)), len(metadata["labels"]))
    network.load_state_dict(weights)
    return network.eval()


def _initialize_weights(network: nn.Module, run: RunDirectory, recipe: Recipe, task: Task) -> DefaultEpochCount:
    """Load or adapt the initial weights of `network`, and return the rule for its default number of epochs."""
    labels, train_split = task.dataset.labels, task.dataset.train
    if run.settings.init:
        init_checkpoint = find_init_checkpoint(run.settings.init)
        load_init_weights(init_checkpoint, network, labels)
        if isinstance(init_checkpoint, BackboneDirectory):
            return FROM_BACKBONE_BUDGET
        # A run that only quantized a pretrained network has not hardened it.
        if init_checkpoint.settings.recipe.epochs == 0 and not init_checkpoint.settings.init:
            _harden_weights(network, recipe, train_split)
        return FROM_RUN_BUDGET
    loaded_weights = detect_loaded_weights(recipe, len(labels))
    if not loaded_weights.is_pretrained:
        return FROM_SCRATCH_BUDGET
    pretrained_labels = recipe.labels or read_metadata_labels(recipe.model, labels) or labels
    if not loaded_weights.has_classifier or sorted(pretrained_labels) != sorted(labels):
        task.reset_head(network)
    _harden_weights(network, recipe, train_split)
    return FROM_PRETRAINED_BUDGET


def _harden_weights(network: nn.Module, recipe: Recipe, train_split: DatasetSplit) -> None:
    """Clamp the BatchNorm weights of a pretrained network for int8, if `recipe` has `hardening` and float training."""
    if recipe.epochs != 0 and recipe.hardening:
        # Clamping assumes that each BatchNorm weight is its channel's standard deviation on the training images.
        reparameterize_batch_norms(network, train_split, recipe)
        clamp_batch_norm_weights(network, recipe.input_spec)
        recalibrate_batch_norms(network, train_split, recipe)


def _prune_network(network: nn.Module, recipe: Recipe, task: Task, device: torch.device) -> list[ConsumerGroup]:
    # The saliency of the last layer's channels depends on the head's weights, so the head is fitted first.
    task.fit_head(network, device)
    groups = find_prunable_layers(network, recipe.input_spec)
    images = _read_evenly_spaced_images(task.dataset.train, PRUNING_IMAGE_COUNT)
    index_batches = split_into_batches(torch.arange(len(images)), recipe.input_spec)
    batches = (images[batch_indices].to(device) for batch_indices in index_batches)
    prune_channels(network.to(device), groups, recipe.keep_channels, batches)
    return groups


def _create_trainer(
    network: nn.Module, phase: Phase, run: RunDirectory, task: Task, context: DistributedContext
) -> SupervisedTrainer:
    recipe = run.settings.recipe
    if recipe.teacher_epochs and phase.epochs:
        return OnlineDistillationTrainer(network, phase, run, task, context)
    if recipe.teacher and phase.epochs:
        return OfflineDistillationTrainer(network, phase, run, task, context)
    return SupervisedTrainer(network, phase, recipe, task, context)


def _read_evenly_spaced_images(split: DatasetSplit, image_count: int) -> Tensor:
    return normalize_pixels(split.read_pixels(torch.linspace(0, len(split) - 1, image_count).long()))
