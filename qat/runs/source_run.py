"""Finds the run that exported a model."""

from firmware_gen.storage.model_files import ModelFiles
from qat.runs.directory import RunDirectory


def find_source_run(files: ModelFiles) -> RunDirectory | None:
    """Return the run whose model.tflite is `files.tflite`, or None if the file does not belong to a run."""
    run = RunDirectory(files.directory)
    return run if run.tflite == files.tflite and run.is_started else None
