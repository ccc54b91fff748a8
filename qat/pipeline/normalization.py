"""Determines a pretrained network's input normalization. It is never guessed: a wrong one silently lowers accuracy."""

from firmware_gen.model.pixel_input import NORMALIZE_CHOICES
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.terminal import print_status
from qat.models import build_network
from qat.models.catalog import is_onnx_network, is_timm_network
from qat.runs.recipe import Recipe

# The values of ONNX's standard metadata key `Image.NominalPixelRange`, which is case-insensitive.
ONNX_PIXEL_RANGES = {"nominalrange_0_255": "0:255", "normalized_0_1": "0:1", "normalized_1_1": "-1:1"}


def resolve_normalization(recipe: Recipe, class_count: int) -> Recipe:
    """Return the recipe of a pretrained network, with `normalize` from its metadata if the user has not set it."""
    if recipe.normalize:
        return recipe
    if is_onnx_network(recipe.model):
        if normalization := _read_onnx_normalization(recipe.model):
            print_status(f"Input normalization, from the metadata of {recipe.model}: {normalization}.")
            return recipe.model_copy(update={"normalize": normalization})
    elif is_timm_network(recipe.model) or _has_timm_config(recipe, class_count):
        return recipe
    raise InputError(
        f"{recipe.model} has pretrained weights, but does not specify their input normalization. "
        f"Set --normalize {NORMALIZE_CHOICES} to match its training code. PyTorch's ToTensor() alone is 0:1. "
        "The built-in networks use (byte - 128) / 128, which is 128,128."
    )


def _read_onnx_normalization(path: str) -> str | None:
    import onnx  # Slow to import.

    entries = onnx.load(path, load_external_data=False).metadata_props
    metadata = {entry.key.lower(): entry.value.lower() for entry in entries}
    return ONNX_PIXEL_RANGES.get(metadata.get("image.nominalpixelrange", ""))


def _has_timm_config(recipe: Recipe, class_count: int) -> bool:
    """Return whether the user's module builds a timm network. If so, `build_network` applies timm's normalization."""
    config = getattr(build_network(recipe, class_count).network, "pretrained_cfg", None)
    return isinstance(config, dict) and "mean" in config
