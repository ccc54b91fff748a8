"""The steps of `qat eval`. PyTorch is imported only to write an HTML report."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from firmware_gen.datasets.evaluation_split import select_evaluation_split, select_training_split
from firmware_gen.datasets.leakage_index import SPLITS, TRAINING_SPLITS
from firmware_gen.deployment import IntegerModelRunner
from firmware_gen.imaging.preprocessing import Pixels
from firmware_gen.model.float_model import FloatModel
from firmware_gen.report.csv_file import write_csv
from firmware_gen.storage.files import write_json
from firmware_gen.storage.model_files import ModelFiles, find_model
from firmware_gen.utils.errors import InputError, MissingToolError
from qat.data.augmentation.corruptions import CORRUPTIONS
from qat.evaluation.image_rows import list_image_rows
from qat.evaluation.metrics import EvaluationMetrics
from qat.evaluation.scoring import evaluate_corruptions, score_images
from qat.pipeline.classifier import ModelOverrides, load_classifier
from qat.pipeline.output_paths import list_model_paths, list_run_sources, require_distinct_outputs
from qat.runs.source_run import find_source_run

if TYPE_CHECKING:
    from torch import nn

    from qat.runs.directory import RunDirectory


def run_evaluation(
    model_name: str | Path | None,
    sources: Sequence[str | Path],
    *,
    split_name: str,
    label_map: str | Path | None,
    overrides: ModelOverrides,
    float_model_path: str | Path | None,
    report_path: str | Path | None,
    csv_path: str | Path | None,
    json_path: Path | None = None,
) -> EvaluationMetrics:
    """Evaluate a model on the split `split_name` of `sources`, or else of its run, and write the requested files."""
    if split_name not in SPLITS:
        raise InputError(f"split must be one of {', '.join(SPLITS)}, not {split_name!r}.")
    files = find_model(model_name)
    if float_model_path:
        files.set_float_model(float_model_path)
    require_distinct_outputs(
        {"--json": json_path, "--csv": csv_path, "--html": report_path},
        [label_map, overrides.labels, *list_model_paths(files)],
        [*sources, *list_run_sources(files)],
    )
    model = load_classifier(files, overrides)
    float_model = FloatModel(files.float_onnx, model) if files.float_onnx in files.list_sidecar_files() else None
    if split_name in TRAINING_SPLITS:
        split = select_training_split(files, split_name, sources, label_map, model.create_image_cache())
    else:
        split = select_evaluation_split(files, sources, label_map, model.create_image_cache())
    runner = IntegerModelRunner(model, len(split.images) * (1 + len(CORRUPTIONS) if report_path else 1))
    scores = score_images(runner, float_model, split.images)

    def read_image(index: int) -> Pixels:
        return model.load_image(split.images[index].path, use_cache=True)

    metrics = EvaluationMetrics(
        split=scores.compute_metrics(),
        excluded_image_count=split.excluded_count,
        corruptions=evaluate_corruptions(runner, scores, read_image) if report_path else None,
        split_name=split_name,
        is_held_out=split.is_held_out,
        image_rows=list_image_rows(scores, split.is_held_out),
    )
    record = metrics.to_json()
    if json_path:
        write_json(json_path, record)
    if csv_path:
        write_csv(Path(csv_path), list(metrics.image_rows[0]), metrics.image_rows)
    if report_path:
        from qat.report.run_report import write_run_report

        run, network = _load_source_run(files)
        title = files.display_name + (f": {split_name} split, not held out" if split.is_held_out is False else "")
        write_run_report(Path(report_path), title, model, scores, record, read_image, run, network)
    return metrics


def _load_source_run(files: ModelFiles) -> tuple[RunDirectory | None, nn.Module | None]:
    """Return the run that produced `files`, and its float network. Each is None if it is not available."""
    from qat.models.catalog import is_custom_network
    from qat.training.float_training import load_float_network

    run = find_source_run(files)
    if not (run and run.float_weights.exists()):
        return None, None
    # A run may be untrusted, so a custom Python module named in its settings is never imported here.
    # MissingToolError is suppressed so that evaluation works without timm.
    if not is_custom_network(run.settings.recipe.model):
        with suppress(MissingToolError):
            return run, load_float_network(run)
    return run, None
