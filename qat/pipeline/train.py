"""The steps of `qat train`: validate the request, train in float, calibrate, run QAT, export and evaluate."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from firmware_gen.deployment import load_board
from firmware_gen.utils.terminal import print_status
from qat.data.dataset import list_run_images, open_dataset, prepare_dataset
from qat.distributed import DistributedContext
from qat.export.tflite import export_tflite_model
from qat.layers import InputSizeError
from qat.models import ARCHITECTURES, copy_network_files
from qat.pipeline.class_order import require_best_class_order, resolve_class_order
from qat.pipeline.default_size import limit_default_size
from qat.pipeline.lifecycle import run_pipeline
from qat.pipeline.request import TrainingRequest
from qat.pipeline.results import write_results
from qat.pipeline.settings import (
    adjust_for_loaded_weights,
    adopt_module_channels,
    resolve_network_source,
    resolve_training_settings,
)
from qat.preflight.board_fit import require_board_fit
from qat.preflight.budget import has_budget, search_within_budget, warn_about_unpacked_bits
from qat.preflight.exportable import require_export_matches_network, require_exportable
from qat.runs.directory import RunDirectory, RunSettings
from qat.runs.recipe import Recipe
from qat.tasks.classification.task import ClassificationTask
from qat.training.float_training import train_float_network
from qat.training.quantized_training import calibrate_quantized_network, train_quantized_network

# The classes of the built-in digits dataset, which is used if there is no --data.
BUILT_IN_LABELS = list("0123456789")


def run_training(request: TrainingRequest) -> RunDirectory:
    execute = partial(_train_model, write_report=request.write_report)
    return run_pipeline(request, RunDirectory, initialize=initialize_run, restore=_restore_run, execute=execute)


def initialize_run(request: TrainingRequest, run: RunDirectory) -> None:
    """Write the settings and the dataset of a new run. All validation happens before an existing run is replaced."""
    settings = resolve_training_settings(request, run)
    images = list_run_images(settings)
    labels = sorted({image.label for image in images}) or BUILT_IN_LABELS
    settings = adopt_module_channels(request, settings, len(labels))
    try:
        settings, loaded_weights = adjust_for_loaded_weights(request, settings, len(labels))
    except InputSizeError:
        # `require_exportable` raises the same error, but adds a hint about the input size or layout to use.
        require_exportable(settings.recipe, labels)
        raise
    settings = limit_default_size(request, settings, images, loaded_weights)
    settings, needs_order_check = resolve_class_order(settings, labels, loaded_weights)
    recipe = resolve_network_source(settings)
    if recipe.model not in ARCHITECTURES:
        require_exportable(recipe, labels)
        require_export_matches_network(recipe, len(labels))
    warn_about_unpacked_bits(recipe.bits)
    if has_budget(recipe):
        settings = _shrink_to_budget(request, settings, recipe, labels)
    elif settings.board:
        require_board_fit(recipe, labels, load_board(settings.board))
    with run.stage_replacement(settings) as staged_run:
        copy_network_files(recipe.model, staged_run, not request.explicit_init)
        prepare_dataset(staged_run, run.directory, images)
        if needs_order_check:
            require_best_class_order(staged_run)


def _restore_run(run: RunDirectory) -> None:
    prepare_dataset(run, run.directory)


def _shrink_to_budget(
    request: TrainingRequest, settings: RunSettings, recipe: Recipe, labels: list[str]
) -> RunSettings:
    """Return `settings` with a recipe that meets its budget. Explicit settings are not changed."""
    assert settings.board
    fixed_names = set(request.explicit_settings)
    if settings.init and recipe.model not in ARCHITECTURES:
        # The trained weights of an imported network may depend on its input size.
        fixed_names.add("size")
    selected_recipe = search_within_budget(recipe, labels, load_board(settings.board), fixed_names)
    return replace(settings, recipe=selected_recipe.model_copy(update={"model": settings.recipe.model}))


def _train_model(run: RunDirectory, context: DistributedContext, write_report: bool) -> None:
    recipe = run.settings.recipe
    print_status(f"Training into {run.directory}, from {_describe_initialization(run.settings)}, on {context}.")
    dataset = open_dataset(run)
    split_sizes = f"{len(dataset.train):,} train, {len(dataset.val):,} val and {len(dataset.test):,} test images"
    print_status(f"{len(dataset.labels)} classes: {split_sizes}.")
    task = ClassificationTask(dataset, recipe)
    float_network = train_float_network(run, task, context)
    print_status(f"Calibrating, with {recipe.bits}-bit weights.")
    network = calibrate_quantized_network(float_network, recipe, dataset.train, context)
    calibrated_model = export_tflite_model(network, dataset.labels)
    train_quantized_network(network, float_network, run, task, context)
    context.run_on_main_process(
        lambda: write_results(run, task, float_network, network, calibrated_model, context.device, write_report)
    )


def _describe_initialization(settings: RunSettings) -> str:
    if settings.init:
        return Path(settings.init).name
    return "scratch" if settings.recipe.model in ARCHITECTURES else settings.recipe.model
