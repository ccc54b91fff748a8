"""Imports a custom network, named as `package.module:function`. The function takes the class count."""

import pkgutil
import sys
from pathlib import Path

import torch
from torch import nn

from firmware_gen.utils.errors import InputError
from qat.layers import InputAdapter, InputSizeError, find_first_convolution
from qat.models.adaptation import adapt_network, compute_input_scaling
from qat.models.probing import describe_exception
from qat.runs.recipe import Recipe


def build_custom_network(name: str, recipe: Recipe, class_count: int) -> nn.Module:
    """Import and call the function `name`, and return its module wrapped in an `InputAdapter`."""
    # Unlike `python -m`, an installed command does not have the working directory on `sys.path`.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        network = pkgutil.resolve_name(name)(class_count)
    except Exception as error:  # The user's code can raise anything.
        raise InputError(f"{name}({class_count}) failed: {describe_exception(error)}.") from error
    if not isinstance(network, nn.Module):
        raise InputError(f"{name} must return a torch.nn.Module, not a {type(network).__name__}.")
    # Unwrap the result of `torch.compile`, which computes the same function.
    network = getattr(network, "_orig_mod", network)
    if any(isinstance(module, torch.jit.ScriptModule) for module in network.modules()):
        raise InputError(
            f"{name} returns a TorchScript module, which torch.export cannot trace. Return the torch.nn.Module that "
            "it was made from, or export it to ONNX."
        )
    network.cpu()
    channels_first = recipe.input_layout == "nchw" if recipe.input_layout else None

    def adapt_module(channel_count: int) -> InputAdapter:
        scaling = compute_input_scaling(network, recipe, channel_count)
        return adapt_network(
            network, recipe.input_spec, scaling, channels_first, class_count, channel_count=channel_count
        )

    # RGB is tried first, because a pretrained RGB module that broadcasts one channel may compute another function.
    try:
        return adapt_module(3)
    except InputError:
        if not recipe.grayscale or ((stem := find_first_convolution(network)) and stem.in_channels == 3):
            raise
    return adapt_module(1)


def is_grayscale_module(recipe: Recipe, class_count: int) -> bool:
    """Return whether the custom module of `recipe` takes a one-channel image, and no RGB image."""

    def find_build_error(grayscale: bool) -> InputError | None:
        try:
            with torch.random.fork_rng([]):
                build_custom_network(recipe.model, recipe.model_copy(update={"grayscale": grayscale}), class_count)
        except InputError as error:
            return error
        return None

    if not (rgb_error := find_build_error(grayscale=False)):
        return False
    # A one-channel stem decides even if the input size is wrong too, so that the error then suggests a size.
    stem = isinstance(rgb_error, InputSizeError) and rgb_error.network and find_first_convolution(rgb_error.network)
    return bool(stem and stem.in_channels == 1) or not find_build_error(grayscale=True)
