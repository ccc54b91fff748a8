"""Replaces the shipped model `tomato` with a finished run, if the run is more accurate.

`tomato` is the tomato leaf classifier that is installed with the package, and a run is the output of `qat train`.
Both models are scored on the run's validation split.
"""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import typer

from firmware_gen.backends.native.host_engine import IntegerModelRunner
from firmware_gen.datasets.manifest import read_manifest
from firmware_gen.model.model import Model
from firmware_gen.storage.files import read_record
from firmware_gen.storage.model_files import DEFAULT_MODEL, SHIPPED_DIRECTORY
from qat.evaluation.scoring import score_images
from qat.runs.directory import UNLABELED_ROLES, RunDirectory


def main(run_directory: Path) -> None:
    run, shipped = RunDirectory(run_directory), RunDirectory(SHIPPED_DIRECTORY / DEFAULT_MODEL)
    val_images = [image for image in read_manifest(run.manifest) if image.split == "val"]
    run_top1 = read_record(run.metrics)["val"]["int8_top1"]
    shipped_runner = IntegerModelRunner(Model.load(shipped.tflite), len(val_images))
    shipped_top1 = score_images(shipped_runner, None, val_images).compute_accuracy().overall.int8_top1
    if run_top1 <= shipped_top1:
        raise SystemExit(f"Not replaced: val top-1 is {run_top1:.2%} for the run, and {shipped_top1:.2%} for `tomato`.")
    # Absolute paths are specific to this computer, so only their last components are stored.
    # UNLABELED_ROLES names the settings that list datasets of unlabeled images.
    source_names: dict[str, Any] = {
        role: tuple(Path(path).name for path in getattr(run.settings, role)) for role in ("data", *UNLABELED_ROLES)
    }
    init_name = run.settings.init and Path(run.settings.init).name
    shipped.write_settings(replace(run.settings, init=init_name, **source_names))
    for path in (run.tflite, run.float_onnx, run.float_weights, run.metrics, run.leakage_index):
        shutil.copyfile(path, shipped.directory / path.name)
    print(f"Replaced: val top-1 rose from {shipped_top1:.2%} to {run_top1:.2%}. Update {shipped.directory}/README.md.")


if __name__ == "__main__":
    typer.run(main)
