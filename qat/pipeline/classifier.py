"""Loads the integer model for the commands that classify images."""

from dataclasses import dataclass
from pathlib import Path

from firmware_gen.model.labels import read_labels
from firmware_gen.model.model import Model
from firmware_gen.storage.model_files import ModelFiles


@dataclass(frozen=True)
class ModelOverrides:
    """The values of --labels, --normalize and --resize, which describe a third-party model."""

    labels: str | Path | None = None
    normalize: str | None = None
    resize: str | None = None


def load_classifier(files: ModelFiles, overrides: ModelOverrides) -> Model:
    """Load the .tflite model of `files`, and reject it if it is not a classifier."""
    labels = read_labels(overrides.labels) if overrides.labels else None
    model = Model.load(files.tflite, overrides.normalize, labels, overrides.resize)
    model.postprocessor.require_classifier("Evaluating or classifying images")
    return model
