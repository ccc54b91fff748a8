"""Resolves the settings and the class names of the network that `qat quantize` imports, and checks that it is trained.

There are no labels that could reveal a wrong input size, normalization or class order, so none of them is guessed.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from firmware_gen.datasets.image_record import normalize_label
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.terminal import print_status
from qat.layers import InputSizeError
from qat.models import find_architecture
from qat.models.catalog import is_custom_network, is_onnx_network, is_timm_network
from qat.models.from_onnx import read_onnx_labels
from qat.models.from_onnx.source import load_model
from qat.models.from_timm import read_timm_config, read_timm_labels
from qat.pipeline.request import TrainingRequest
from qat.pipeline.settings import adjust_for_loaded_weights, adopt_module_channels, resolve_training_settings
from qat.preflight.exportable import require_exportable
from qat.runs.directory import RunDirectory, RunSettings

IMAGENET_CLASS_COUNT = 1000
# Matches the timm tag of weights whose last training set was ImageNet-1k, such as "lamb_in1k" or "in22k_ft_in1k_384".
IMAGENET_TAG = re.compile(r"(.*_)?in1k(_\d+)?")
LABELS_HINT = "Pass --labels FILE, with one class name per line in the order of the network's outputs."


def resolve_trained_network(request: TrainingRequest, run: RunDirectory, labels: Sequence[str] | None) -> RunSettings:
    """Return the settings of a run that keeps the network's weights. `recipe.labels` has the class names."""
    model = request.explicit_settings["model"]
    architecture = find_architecture(model)
    if not (is_custom_network(model) or architecture.is_pretrained()):
        raise InputError(f"{model} has no weights file, so the network is untrained. Train it with `qat train`.")
    has_size = architecture.has_fixed_size() if is_onnx_network(model) else is_timm_network(model)
    if not (has_size or "size" in request.settings):
        raise InputError(f"{model} does not specify its input size. Set --size to the size that it was trained at.")
    class_names = _resolve_labels(model, labels)
    # Without `data`, the settings would be those for the built-in dataset.
    request = replace(request, data=request.unlabeled_sources["calibration"])
    settings = adopt_module_channels(request, resolve_training_settings(request, run), len(class_names))
    try:
        settings, loaded_weights = adjust_for_loaded_weights(request, settings, len(class_names))
    except InputSizeError:
        # `require_exportable` raises the same error, but adds a hint about the input size or layout to use.
        require_exportable(settings.recipe, class_names)
        raise
    if not loaded_weights.is_pretrained:
        raise InputError(
            f"{model} is untrained: its weights change with the random seed. Load the trained weights in that function."
        )
    if not loaded_weights.has_classifier:
        raise InputError(
            f"{model} has no trained classifier for {len(class_names):,} classes. --labels must name each of its "
            "outputs. To fit a new classifier, use `qat train` with labeled images."
        )
    recipe = settings.recipe.model_copy(update={"labels": tuple(class_names), "epochs": 0, "qat_epochs": 0})
    return replace(settings, recipe=recipe, data=())


def _resolve_labels(model: str, requested_labels: Sequence[str] | None) -> list[str]:
    """Return one distinct name for each class, from `requested_labels` or else from the metadata of `model`."""
    declared_labels = _read_declared_labels(model)
    if requested_labels is not None:
        labels = list(requested_labels)
        if declared_labels and labels != declared_labels and sorted(labels) == sorted(declared_labels):
            print_status(f"Warning: --labels has another order than the metadata of {model}. Using that of --labels.")
    elif declared_labels and len(declared_labels) > 1:
        labels = declared_labels
        print_status(f"Class names, from the metadata of {model}: {', '.join(labels[:3])}{', ...' * (len(labels) > 3)}")
    else:
        raise InputError(f"{model} does not name its classes. {LABELS_HINT}")
    # A single output is the logit of the second of two classes.
    output_count = _read_output_count(model)
    if len(labels) < 2 or (output_count and len(labels) != max(output_count, 2)):
        expected_count = f"{max(output_count, 2):,}" if output_count else "at least 2"
        raise InputError(f"{model} has {expected_count} classes, but there are {len(labels):,} names. {LABELS_HINT}")
    return _make_names_distinct(list(map(normalize_label, labels)))


def _read_declared_labels(model: str) -> list[str] | None:
    if is_onnx_network(model):
        return read_onnx_labels(model)
    if not is_timm_network(model):
        return None
    config = read_timm_config(model)
    if labels := read_timm_labels(model):
        return labels
    # A fine-tuned copy in a local directory keeps the tag of its initial weights, so only a Hub name is trusted.
    is_imagenet = model.startswith("timm/") and IMAGENET_TAG.fullmatch(str(config.get("tag")))
    if not (is_imagenet and config.get("num_classes") == IMAGENET_CLASS_COUNT):
        return None
    from timm.data.imagenet_info import ImageNetInfo

    return [description.partition(",")[0] for description in ImageNetInfo().label_descriptions()]


def _read_output_count(model: str) -> int | None:
    """Return the number of outputs that the files of `model` declare, or None if they declare none."""
    if is_onnx_network(model):
        outputs = load_model(model).graph.output
        lengths = [dimension.dim_value for dimension in outputs[0].type.tensor_type.shape.dim[1:]]
        return math.prod(lengths) if len(outputs) == 1 and lengths and min(lengths) > 0 else None
    return read_timm_config(model).get("num_classes") if is_timm_network(model) else None


def _make_names_distinct(labels: list[str]) -> list[str]:
    """Append the output index to each repeated name. ImageNet's list, for example, has "crane" twice."""
    counts = Counter(labels)
    names = [f"{label} ({index})" if counts[label] > 1 else label for index, label in enumerate(labels)]
    if renamed := [name for name, label in zip(names, labels, strict=True) if name != label]:
        print_status(f"Repeated class names get their output index: {len(renamed):,}, such as {renamed[0]!r}.")
    if len(set(names)) < len(names):
        raise InputError("The class names must be distinct.")
    return names
