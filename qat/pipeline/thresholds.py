"""The steps of `qat thresholds`, which changes a finished run's per-class thresholds. PyTorch is not imported."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from firmware_gen.deployment import IntegerModelRunner
from firmware_gen.model.model import Model
from firmware_gen.storage.atomic_replace import replace_files
from firmware_gen.storage.files import read_record, write_bytes, write_json, write_record
from firmware_gen.storage.model_files import SHIPPED_DIRECTORY, find_model
from firmware_gen.tasks.classification.threshold_metrics import ThresholdMetrics
from firmware_gen.tasks.classification.thresholds import validate_min_precision
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.temporary_directories import create_temporary_directory
from firmware_gen.utils.terminal import print_status
from qat.evaluation.scoring import score_images
from qat.pipeline.output_paths import list_model_paths, require_distinct_outputs
from qat.pipeline.threshold_images import ThresholdImages, read_run_images, select_source_images
from qat.report.threshold_update import write_updated_report
from qat.runs.directory import RunDirectory, RunInUseError


@dataclass(frozen=True)
class ThresholdResult:
    """The content of `qat thresholds --json`. A split's metrics are None without thresholds or without its images."""

    val: ThresholdMetrics | None = None
    test: ThresholdMetrics | None = None

    def to_json(self) -> dict[str, Any]:
        return {"val": self.val and self.val.to_json(), "test": self.test and self.test.to_json()}


def update_run_thresholds(
    run_name: str | Path | None,
    min_precision: float | None,
    sources: Sequence[str | Path] = (),
    label_map: str | Path | None = None,
    json_path: Path | None = None,
) -> ThresholdResult:
    """Select thresholds on `sources`, or else on the run's val split. `min_precision=None` removes the thresholds.

    The run's model, metrics, settings and report are replaced together, or not at all.
    """
    if min_precision is not None:
        validate_min_precision(min_precision)
    elif sources:
        raise InputError("--data needs --min-precision.")
    if label_map and not sources:
        raise InputError("--label-map renames the classes of --data, so it needs --data.")
    run = _find_finished_run(run_name)
    require_distinct_outputs({"--json": json_path}, [*list_model_paths(run), run.report, *sources, label_map])
    with ExitStack() as exit_stack:
        try:
            exit_stack.callback(run.acquire_lock().release)
        except RunInUseError as error:
            raise InputError(f"Another command is writing to {run.directory}. Wait until it finishes.") from error
        staged_run = RunDirectory(exit_stack.enter_context(create_temporary_directory()))
        model, result = Model.load(run.tflite), ThresholdResult()
        if min_precision is not None:
            cache = model.create_image_cache()
            images = select_source_images(run, sources, label_map, cache) if sources else read_run_images(run)
            result = _fit_thresholds(model, images, min_precision)
            if images.leakage_index:
                images.leakage_index.write(staged_run.leakage_index)
        # This precedes the replacement, so that an unwritable `json_path` leaves the run unchanged.
        if json_path:
            write_json(json_path, result.to_json())
        if not (result.val or model.thresholds):
            print_status(f"{run.directory} has no thresholds, so it is unchanged.")
            return result
        thresholds = result.val.thresholds if result.val else None
        _stage_run_files(run, staged_run, model.replace_thresholds(thresholds), result)
        staged_names = sorted(path.name for path in staged_run.directory.iterdir())
        replace_files(run.directory, staged_run.directory, dict.fromkeys(staged_names), {})
    print_status(f"Updated {run.directory}. Generate its firmware again to apply the change.")
    return result


def _find_finished_run(name: str | Path | None) -> RunDirectory:
    files = find_model(name)
    run = RunDirectory(files.directory)
    if run.directory.resolve().is_relative_to(SHIPPED_DIRECTORY.resolve()):
        raise InputError(
            f"{files.display_name} is installed with this package, so it is not modified. Copy the directory "
            f"{run.directory}, and pass the copy with --data."
        )
    if files.tflite != run.tflite or not run.is_started:
        raise InputError(f"{name or run.directory} is not a run. Pass the directory of `qat train` or `qat quantize`.")
    if not run.is_finished:
        raise InputError(f"{run.directory} is an unfinished run. Finish it with `qat train --resume`.")
    return run


def _fit_thresholds(model: Model, images: ThresholdImages, min_precision: float) -> ThresholdResult:
    """Select thresholds on the val images, and return their metrics on both splits."""
    runner = IntegerModelRunner(model, len(images.val) + len(images.test))
    val_scores = score_images(runner, None, images.val)
    thresholds = val_scores.select_thresholds(min_precision)
    test_scores = score_images(runner, None, images.test) if images.test else None
    return ThresholdResult(
        val_scores.apply_thresholds(thresholds).compute_threshold_metrics(),
        test_scores.apply_thresholds(thresholds).compute_threshold_metrics() if test_scores else None,
    )


def _stage_run_files(run: RunDirectory, staged_run: RunDirectory, model: Model, result: ThresholdResult) -> None:
    """Write the files of `run` that depend on the thresholds to `staged_run`."""
    write_bytes(staged_run.tflite, model.content)
    settings = read_record(run.settings_file)
    settings["recipe"]["min_precision"] = model.thresholds and model.thresholds.min_precision
    write_record(staged_run.settings_file, settings)
    metrics, metrics_by_split = read_record(run.metrics), result.to_json()
    metrics["tflite_bytes"] = len(model.content)
    val_metrics = metrics.pop("val", None) or {}
    # The top-level keys of metrics.json describe the test split.
    for split, record in (("val", val_metrics), ("test", metrics)):
        record.pop("thresholds", None)
        if metrics_by_split[split]:
            record["thresholds"] = metrics_by_split[split]
    if val_metrics:
        metrics["val"] = val_metrics
    write_record(staged_run.metrics, metrics)
    if run.report.exists():
        write_updated_report(run.report, staged_run.report, metrics_by_split)
