"""The entry point of `qat quantize`. It rejects an invalid request before PyTorch is imported."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from firmware_gen.model.labels import read_labels
from firmware_gen.model.pixel_input import parse_normalization
from firmware_gen.utils.errors import InputError
from qat.models import ARCHITECTURES
from qat.models.catalog import is_custom_network, is_onnx_network, is_timm_network
from qat.models.export_hints import find_export_hint
from qat.pipeline.lifecycle import lock_output_directory
from qat.pipeline.output_paths import require_distinct_outputs
from qat.pipeline.request import TrainingRequest
from qat.runs.directory import TIMM_CONFIG, TIMM_WEIGHTS, RunDirectory
from qat.runs.recipe import NONE, make_recipe

DEFAULT_MIN_AGREEMENT = 0.9
# The recipe fields that apply without training.
QUANTIZATION_SETTINGS = ("model", "normalize", "input_layout", "size", "grayscale", "resize", "bits", "seed")
MODEL_CHOICES = "an .onnx file, timm/NAME, a timm directory or package.module:function"


def run_quantization(
    request: TrainingRequest, labels: str | Path | Sequence[str] | None, min_agreement: float | None
) -> RunDirectory:
    """Quantize the network of `request` with its "calibration" images, and return the finished run."""
    min_agreement = DEFAULT_MIN_AGREEMENT if min_agreement is None else min_agreement
    if not 0 <= min_agreement <= 1:
        raise InputError(f"--min-agreement must be a fraction from 0 to 1, not {min_agreement}.")
    if unsupported_names := sorted(request.settings.keys() - set(QUANTIZATION_SETTINGS)):
        raise InputError(
            f"Quantization does not support the setting {unsupported_names[0]!r}. "
            f"It supports: {', '.join(QUANTIZATION_SETTINGS[1:])}."
        )
    _require_importable_network(request.settings["model"], request.explicit_settings["model"])
    recipe = make_recipe(request.explicit_settings)
    parse_normalization(recipe.normalize)
    class_names = read_labels(labels) if isinstance(labels, str | Path) else labels
    for name in class_names or ():
        if not (isinstance(name, str) and name.strip()):
            raise InputError(f"Each class name in --labels must be a non-empty string, not {name!r}.")
    from firmware_gen.deployment import load_board  # Imports the compiler.
    from qat.data.calibration_images import select_image_paths  # Imports SciPy.

    board_name = request.resolved_board
    board = load_board(board_name) if board_name and board_name != NONE else None
    with ExitStack() as exit_stack:
        run = lock_output_directory(request, RunDirectory, exit_stack)
        if Path(recipe.model).is_absolute() and Path(recipe.model).is_relative_to(run.directory.resolve()):
            raise InputError(f"{recipe.model} is inside the output directory {run.directory}. Use a different --out.")
        image_paths = select_image_paths(request.resolved_unlabeled_sources.get("calibration", ()), recipe.seed)
        from qat.pipeline.post_training import quantize_into_run  # Imports PyTorch.

        quantize_into_run(request, run, class_names, image_paths, board, min_agreement)
    return run


def require_safe_json_path(
    json_path: Path, model: str, input_paths: Sequence[str | Path | None], output_directory: Path | None
) -> None:
    """Raise InputError if `json_path` would replace a file of `model`, one of `input_paths`, or a file of the run."""
    # A timm network is a directory, and an ONNX file can keep its weights in MODEL.data.
    model_paths = [Path(model), Path(f"{model}.data"), *(Path(model, name) for name in (TIMM_CONFIG, *TIMM_WEIGHTS))]
    require_distinct_outputs({"--json": json_path}, [*model_paths, *input_paths])
    if output_directory and RunDirectory(output_directory).is_reserved_path(json_path):
        raise InputError(f"--json {json_path} would overwrite the run in {output_directory}. Choose another name.")


def _require_importable_network(name: str, resolved_name: str) -> None:
    if hint := find_export_hint(name):
        raise InputError(hint)
    if name in ARCHITECTURES:
        raise InputError(f"{name} is an untrained architecture. Train it with `qat train`, or pass {MODEL_CHOICES}.")
    if RunDirectory(Path(name)).is_started:
        raise InputError(
            f"{name} is a run, which is already quantized. To change its bit width, use `qat train --init` with --bits."
        )
    if is_onnx_network(name) and not Path(name).is_file():
        raise InputError(f"{name} is not a file.")
    if not any(is_kind(resolved_name) for is_kind in (is_onnx_network, is_timm_network, is_custom_network)):
        raise InputError(f"There is no network named {name!r}. MODEL must be {MODEL_CHOICES}.")
