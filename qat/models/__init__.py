"""Builds the network that `--model` names: a built-in architecture, a timm model, an ONNX file or a custom module.

PyTorch is imported only by the functions that need it, so that an invalid option is rejected quickly.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from firmware_gen.imaging.input_spec import InputSpec
from firmware_gen.utils.errors import InputError
from qat.models.catalog import (
    CVT_INPUT_SIZES,
    DEFAULT_CUSTOM_INPUT_SIZE,
    UTVAA_INPUT_SIZES,
    is_custom_network,
    is_onnx_network,
    is_timm_network,
)
from qat.runs.directory import RunDirectory
from qat.runs.recipe import MAX_INPUT_SIZE, MIN_INPUT_SIZE, InputSize, Recipe

if TYPE_CHECKING:
    from torch import nn

ALL_INPUT_SIZES = range(MIN_INPUT_SIZE, MAX_INPUT_SIZE + 1)
# The keys of the recipe (the training settings) that apply to each kind of network. UtVAA is a built-in vision
# transformer, an imported network is any that is not built in, and a custom network is a user's PyTorch module.
# `without` names a component to remove for an ablation, and `dropout` multiplies the architecture's dropout rates.
UTVAA_OPTIONS = ("activation", "without", "dropout")
IMPORTED_NETWORK_OPTIONS = ("normalize",)
CUSTOM_NETWORK_OPTIONS = (*IMPORTED_NETWORK_OPTIONS, "input_layout")


@dataclass(frozen=True)
class Architecture:
    """A kind of network. The properties that may need to download files are functions."""

    # Takes the recipe and the class count.
    build: Callable[[Recipe, int], nn.Module]
    # The supported heights and widths, in pixels.
    sizes: range
    get_default_size: Callable[[], InputSize]
    # The architecture-specific recipe keys that this architecture supports.
    options: tuple[str, ...] = ()
    is_pretrained: Callable[[], bool] = lambda: False
    # Whether the network's files specify a one-channel input, and whether they fix its height or width.
    is_grayscale: Callable[[], bool] = lambda: False
    has_fixed_size: Callable[[], bool] = lambda: False


def _define_utvaa(config_name: str) -> Architecture:
    def build_utvaa(recipe: Recipe, class_count: int) -> nn.Module:
        from torch import nn

        from qat.layers import ACTIVATIONS
        from qat.models import utvaa

        config, activation = getattr(utvaa, config_name), ACTIVATIONS[recipe.activation]
        network = utvaa.UtVAA(config, class_count, activation, recipe.without, recipe.input_spec.channels)
        for layer in network.modules():
            if isinstance(layer, nn.Dropout):
                layer.p *= recipe.dropout
        return network

    return Architecture(build_utvaa, UTVAA_INPUT_SIZES, lambda: 256, UTVAA_OPTIONS)


def _define_cvt(config_name: str) -> Architecture:
    def build_cvt(recipe: Recipe, class_count: int) -> nn.Module:
        from qat.models import cvt

        return cvt.CvT(getattr(cvt, config_name), class_count, recipe.input_spec.channels)

    return Architecture(build_cvt, CVT_INPUT_SIZES, lambda: 224)


ARCHITECTURES = {
    "utvaa-tiny": _define_utvaa("TINY"),
    "utvaa-medium": _define_utvaa("MEDIUM"),
    "utvaa-large": _define_utvaa("LARGE"),
    "swift-lite-cvt": _define_cvt("SWIFT_LITE"),
    "cvt": _define_cvt("BASELINE"),
}


def resolve_model_name(name: str) -> str:
    """Return `name` as an absolute path if it is an ONNX file or a directory, and otherwise unchanged.

    An existing directory takes precedence over a Hugging Face model with the same name, but not over a built-in one.
    """
    is_path = name not in ARCHITECTURES and (is_onnx_network(name) or (bool(name) and Path(name).is_dir()))
    return str(Path(name).resolve()) if is_path else name


def find_architecture(name: str) -> Architecture:
    """Return the architecture for `name`, which is a result of `resolve_model_name`. This reads no files."""
    if name in ARCHITECTURES:
        return ARCHITECTURES[name]
    if is_onnx_network(name):
        from qat.models import from_onnx

        return Architecture(
            partial(from_onnx.build_onnx_network, name),
            ALL_INPUT_SIZES,
            partial(from_onnx.read_onnx_input_size, name),
            IMPORTED_NETWORK_OPTIONS,
            is_pretrained=lambda: True,
            is_grayscale=lambda: from_onnx.read_onnx_input(name).channel_count == 1,
            has_fixed_size=lambda: from_onnx.read_onnx_input(name).fixed_size is not None,
        )
    if is_timm_network(name):
        from qat.models import from_timm

        return Architecture(
            partial(from_timm.build_timm_network, name),
            ALL_INPUT_SIZES,
            partial(from_timm.read_timm_input_size, name),
            IMPORTED_NETWORK_OPTIONS,
            is_pretrained=partial(from_timm.has_timm_weights, name),
            is_grayscale=partial(from_timm.is_timm_grayscale, name),
            has_fixed_size=partial(from_timm.has_fixed_timm_size, name),
        )
    if is_custom_network(name):
        from qat.models.custom import build_custom_network

        build = partial(build_custom_network, name)
        return Architecture(build, ALL_INPUT_SIZES, lambda: DEFAULT_CUSTOM_INPUT_SIZE, CUSTOM_NETWORK_OPTIONS)
    raise InputError(
        f"There is no network named {name!r}. --model takes timm/NAME, a timm directory, a .onnx file, "
        f"package.module:function, or one of: {', '.join(ARCHITECTURES)}."
    )


def copy_network_files(name: str, run: RunDirectory, include_weights: bool) -> None:
    """Copy an ONNX or timm network into `run`, so that the run does not depend on the original files.

    A timm network's pretrained weights are copied only if `include_weights` is set.
    """
    from qat.models.from_onnx import copy_onnx_file
    from qat.models.from_timm import copy_timm_files

    if is_onnx_network(name):
        copy_onnx_file(name, run)
    elif is_timm_network(name):
        copy_timm_files(name, run, include_weights)


def validate_recipe(recipe: Recipe) -> None:
    """Raise InputError if the architecture of `recipe` does not support its input size or one of its settings."""
    architecture = find_architecture(recipe.model)
    sizes, input_spec = architecture.sizes, recipe.input_spec
    if input_spec.height not in sizes or input_spec.width not in sizes:
        height, width = (min(sizes, key=lambda size: abs(size - length)) for length in input_spec.shape[:2])
        raise InputError(
            f"--size for {recipe.model} must be a multiple of {sizes.step} from {sizes[0]} to {sizes[-1]} px. "
            f"The nearest to {input_spec.size_text} is {InputSpec(height, width).size_text}."
        )
    all_options = {option for built_in in ARCHITECTURES.values() for option in built_in.options}
    for option in sorted(all_options.union(CUSTOM_NETWORK_OPTIONS) - set(architecture.options)):
        if (value := getattr(recipe, option)) != Recipe.model_fields[option].default:
            raise InputError(f"{recipe.model} does not support the setting {option!r}, which is {value!r}. Remove it.")


def build_network(recipe: Recipe, class_count: int) -> nn.Module:
    """Return the float network of `recipe`. It maps normalized NHWC images to [batch, class_count] logits."""
    return find_architecture(recipe.model).build(recipe, class_count)
