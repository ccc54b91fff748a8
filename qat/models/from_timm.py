"""Imports a timm network: `timm/NAME` on the Hugging Face Hub, or a directory with its config.json and weights."""

import json
import shutil
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn

from firmware_gen.utils.errors import InputError, MissingToolError
from firmware_gen.utils.install_hints import format_pip_command
from qat.layers import convert_stem_weight
from qat.models.adaptation import InputScaling, adapt_network, compute_input_scaling, require_convertible_channels
from qat.models.catalog import HUB_PREFIX
from qat.runs.directory import TIMM_CONFIG, TIMM_WEIGHTS, RunDirectory
from qat.runs.recipe import Recipe

# The input size, in pixels, of a network whose config has no `input_size`.
DEFAULT_INPUT_SIZE = 224


def build_timm_network(name: str, recipe: Recipe, class_count: int) -> nn.Module:
    """Build the network, with its pretrained weights if it has any.

    The pretrained classifier is kept only if it has `class_count` outputs.
    """
    timm, directory = _import_timm(), _get_model_directory(name)
    config = read_timm_config(name)
    options = {"img_size": recipe.input_spec.shape[:2]} if has_fixed_timm_size(name) else {}
    channel_count = 1 if is_timm_grayscale(name) else 3
    require_convertible_channels(name, channel_count, recipe.input_spec)
    is_pretrained = has_timm_weights(name)
    try:
        network: Any = timm.create_model(
            f"local-dir:{directory}",
            pretrained=is_pretrained,
            num_classes=class_count,
            in_chans=channel_count,
            **options,
        )
    except Exception as error:  # timm and its checkpoint loaders raise many exception types.
        raise InputError(f"timm cannot load {name}: {type(error).__name__}: {error}") from error
    has_new_classifier = is_pretrained and config.get("num_classes") != class_count
    if has_new_classifier and isinstance(classifier := network.get_classifier(), nn.Module):
        # The first gradients from a randomly initialized classifier would degrade the pretrained features.
        for parameter in classifier.parameters():
            nn.init.zeros_(parameter)
    scaling = compute_input_scaling(network, recipe, channel_count)
    if stem_layers := _find_stem_convolutions(network, channel_count):
        _fold_input_into_stem(stem_layers, scaling, recipe.input_spec.channels)
        scaling, channel_count = None, recipe.input_spec.channels
    return adapt_network(network, recipe.input_spec, scaling, channels_first=True, channel_count=channel_count)


def read_timm_config(name: str) -> dict[str, Any]:
    """Return the network's config, with the entries of its `pretrained_cfg` merged into the top level."""
    directory = _get_model_directory(name)
    try:
        config = json.loads((directory / TIMM_CONFIG).read_text(encoding="utf-8"))
        return {**config.get("pretrained_cfg", {}), **config, "architecture": config["architecture"]}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{directory} is not a timm network: it needs a {TIMM_CONFIG} with the key 'architecture'. "
            "To start from a run or a backbone, use --init."
        ) from error


def read_timm_input_size(name: str) -> tuple[int, int]:
    """Return the (width, height) of the image in the network's config, in pixels."""
    _, height, width = _read_input_shape(name)
    return width, height


def is_timm_grayscale(name: str) -> bool:
    return _read_input_shape(name)[0] == 1


def has_fixed_timm_size(name: str) -> bool:
    return bool(read_timm_config(name).get("fixed_input_size"))


def read_timm_labels(name: str) -> list[str] | None:
    """Return the `label_names` of the network's config in output order, or None if it has none."""
    labels = read_timm_config(name).get("label_names")
    if isinstance(labels, dict):
        labels = [labels.get(str(index)) for index in range(len(labels))]
    return labels if isinstance(labels, list) and labels and all(isinstance(label, str) for label in labels) else None


def has_timm_weights(name: str) -> bool:
    return any((_get_model_directory(name) / file_name).exists() for file_name in TIMM_WEIGHTS)


def copy_timm_files(name: str, run: RunDirectory, include_weights: bool) -> None:
    """Copy the network's config into `run`. With `include_weights`, also copy the first `TIMM_WEIGHTS` file found."""
    directory = _get_model_directory(name)
    run.timm_config.parent.mkdir()
    weight_files = [file_name for file_name in TIMM_WEIGHTS if include_weights and (directory / file_name).exists()]
    for file_name in (TIMM_CONFIG, *weight_files[:1]):
        shutil.copyfile(directory / file_name, run.timm_config.with_name(file_name))


def _read_input_shape(name: str) -> list[int]:
    """Return the [channels, height, width] in the network's config."""
    shape = read_timm_config(name).get("input_size", [3, DEFAULT_INPUT_SIZE, DEFAULT_INPUT_SIZE])
    if not (isinstance(shape, list) and len(shape) == 3 and all(isinstance(length, int) for length in shape)):
        raise InputError(
            f"The `input_size` in the {TIMM_CONFIG} of {name} is {shape!r}, not [channels, height, width]."
        )
    return shape


def _import_timm() -> Any:
    try:
        import timm
    except ImportError as error:
        raise MissingToolError(f"This network needs the timm package: {format_pip_command('timm')}") from error
    except RuntimeError as error:
        raise MissingToolError(
            f"timm cannot be imported: {error}. Install torch and torchvision together, so that their builds match."
        ) from error
    return timm


def _get_model_directory(name: str) -> Path:
    return _download_model(name) if name.startswith(HUB_PREFIX) else Path(name)


@cache
def _download_model(name: str) -> Path:
    """Download the config and the weights to the Hugging Face cache, and return their directory."""
    timm = _import_timm()
    from huggingface_hub import hf_hub_download

    model_name = name.removeprefix(HUB_PREFIX)
    # A pretrained tag is a suffix such as `.a1_in1k`. A name that has no tag selects timm's default weights.
    if "." not in model_name and timm.is_model(model_name):
        name = getattr(timm.get_pretrained_cfg(model_name), "hf_hub_id", None) or name
    try:
        config_path, _ = (hf_hub_download(name.rstrip("/"), file_name) for file_name in (TIMM_CONFIG, TIMM_WEIGHTS[0]))
    except Exception as error:  # huggingface_hub raises its own exception types and those of its HTTP library.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{name} cannot be downloaded from the Hugging Face Hub. Check the name, or pass a directory that contains "
            f"its {TIMM_CONFIG} and {TIMM_WEIGHTS[0]}. {type(error).__name__}: {cause}"
        ) from error
    return Path(config_path).parent


def _find_stem_convolutions(network: Any, channel_count: int) -> list[Any]:
    """Return the convolutions that read the image, or [] unless `_fold_input_into_stem` supports all of them."""
    names = network.pretrained_cfg.get("first_conv") or ()
    layers = [network.get_submodule(name) for name in ([names] if isinstance(names, str) else names)]
    foldable_types = nn.Conv2d, _import_timm().layers.Conv2dSame
    is_foldable = all(type(layer) in foldable_types and layer.weight.shape[1] == channel_count for layer in layers)
    return layers if is_foldable else []


@torch.no_grad()
def _fold_input_into_stem(layers: list[Any], scaling: InputScaling | None, channel_count: int) -> None:
    """Fold the input normalization `scaling` into the convolutions `layers`, and give them `channel_count` inputs.

    Folding saves the device one pass over the image. As a side effect, those convolutions' zero padding then represents
    mid-gray instead of the normalization's mean color.
    """
    for layer in layers:
        if scaling:
            scale, offset = (values.view(-1, 1, 1) for values in scaling)
            bias = 0 if layer.bias is None else layer.bias
            layer.bias = nn.Parameter((layer.weight * offset).sum((1, 2, 3)) + bias)
            layer.weight.mul_(scale)
        layer.weight, layer.in_channels = nn.Parameter(convert_stem_weight(layer.weight, channel_count)), channel_count
