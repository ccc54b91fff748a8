"""The steps of `qat compare`. PyTorch is not imported."""

from collections.abc import Mapping, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any

from firmware_gen.datasets.comparison_split import select_comparison_split
from firmware_gen.deployment import Board, IntegerModelRunner, load_board, read_source_run
from firmware_gen.model.model import Model
from firmware_gen.storage.files import write_json
from firmware_gen.storage.model_files import ModelFiles, find_model
from firmware_gen.tflite.metadata import read_metadata
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.terminal import print_status
from qat.evaluation.comparison import ComparedModel, Comparison
from qat.evaluation.resources import BoardResources, measure_resources
from qat.evaluation.scoring import score_images
from qat.pipeline.classifier import ModelOverrides, load_classifier
from qat.pipeline.output_paths import list_model_paths, list_run_sources, require_distinct_outputs
from qat.report.comparison_report import write_comparison_report
from qat.runs.recipe import NONE
from qat.runs.source_run import find_source_run

# It has a cycle model, and enough RAM and flash that memory rarely limits a model's speed.
DEFAULT_BOARD = "nucleo-h743zi"


def run_comparison(
    model_names: tuple[str | Path, str | Path],
    sources: Sequence[str | Path],
    *,
    label_map: str | Path | None,
    board_name: str | Path | None,
    override_values: Mapping[str, Sequence[Any]],
    report_path: str | Path | None = None,
    json_path: Path | None = None,
) -> dict[str, Any]:
    """Compare two models on `sources`, or else on their test splits, and return the content of --json.

    `override_values` maps each field of `ModelOverrides` to no value, one value for all third-party models, or one
    value for each model.
    """
    if label_map and not sources:
        raise InputError("--label-map renames the classes of --data, so it needs --data.")
    model_files = [find_model(name) for name in model_names]
    model_paths = [path for files in model_files for path in list_model_paths(files)]
    input_paths = [label_map, board_name, *override_values["labels"], *model_paths]
    datasets = [*sources, *(source for files in model_files for source in list_run_sources(files))]
    require_distinct_outputs({"--json": json_path, "--html": report_path}, input_paths, datasets)
    models = _load_models(model_files, override_values)
    common_labels = _find_common_labels(model_names, models)
    board = _select_board(board_name, model_files)
    # Both models get the same camera, so that their totals are comparable.
    frame = (
        next(filter(None, (read_source_run(files).frame for files in reversed(model_files))), None) if board else None
    )
    caches = [model.create_image_cache() for model in models]
    split = select_comparison_split(model_files, common_labels, sources, label_map, caches)
    a, b = (
        ComparedModel(
            str(name),
            model,
            score_images(IntegerModelRunner(model, len(split.images)), None, split.images),
            matches,
            measure_resources(files, model, board, frame) if board else BoardResources(),
        )
        for name, files, model, matches in zip(model_names, model_files, models, split.training_matches, strict=True)
    )
    record = Comparison(a, b, split, common_labels, board.name if board else None, frame).to_json()
    if json_path:
        write_json(json_path, record)
    if report_path:
        write_comparison_report(Path(report_path), record, models)
    return record


def _load_models(model_files: Sequence[ModelFiles], override_values: Mapping[str, Sequence[Any]]) -> list[Model]:
    models = [load_classifier(files, ModelOverrides()) for files in model_files]
    third_party_indices = [index for index, model in enumerate(models) if read_metadata(model.graph) is None]
    overrides: list[dict[str, Any]] = [{} for _ in models]
    for name, values in override_values.items():
        if len(values) > len(models):
            raise InputError(f"--{name} is given {len(values)} times. Give it once, or once for each model.")
        is_shared = len(values) == 1
        if is_shared and not third_party_indices:
            raise InputError(f"--{name} describes a third-party model, but both models come from `qat`.")
        for index, value in zip(third_party_indices, repeat(values[0])) if is_shared else enumerate(values):
            overrides[index][name] = value
    return [
        load_classifier(files, ModelOverrides(**fields)) if fields else model
        for files, model, fields in zip(model_files, models, overrides, strict=True)
    ]


def _find_common_labels(model_names: Sequence[str | Path], models: Sequence[Model]) -> list[str]:
    """Return the class names that both `models` have, in the first model's order."""
    for name, model in zip(model_names, models, strict=True):
        if not model.labels:
            raise InputError(f"{name} contains no class names. Pass them with --labels.")
    a_labels, b_labels = (model.labels or [] for model in models)
    if not (common_labels := set(a_labels) & set(b_labels)):
        raise InputError(
            f"The models have no class in common. {model_names[0]} has classes such as {', '.join(a_labels[:5])}, and "
            f"{model_names[1]} has {', '.join(b_labels[:5])}. To rename the classes, pass --labels for each model."
        )
    return sorted(common_labels, key=a_labels.index)


def _select_board(board_name: str | Path | None, model_files: Sequence[ModelFiles]) -> Board | None:
    """Return the board `board_name`, or else the one that B or A was trained for, or else DEFAULT_BOARD."""
    if board_name:
        return None if board_name == NONE else load_board(board_name)
    for files in reversed(model_files):
        if (run := find_source_run(files)) and run.settings.board:
            try:
                board = load_board(run.settings.board)
            except InputError as error:
                print_status(f"The board of {files.display_name} cannot be used: {error}")
            else:
                print_status(f"Using {board.name}, the board of {files.display_name}. --board selects another.")
                return board
    print_status(f"Using the board {DEFAULT_BOARD}. --board selects another.")
    return load_board(DEFAULT_BOARD)
