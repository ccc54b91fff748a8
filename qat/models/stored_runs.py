"""Recovers the input layout (NCHW or NHWC) of a stored training run whose settings do not record it.

This concerns only a run of a custom module, which is a user's own PyTorch network. A run's float.onnx is the ONNX
export of its float network.
"""

from contextlib import suppress

import torch
from torch import nn

from firmware_gen.utils.errors import InputError
from qat.layers import has_channels_first_convolution, is_built_from_qat_layers
from qat.models.catalog import is_custom_network
from qat.models.custom import build_custom_network
from qat.models.outputs import FINAL_ACTIVATIONS
from qat.models.probing import compute_relative_error, make_probe_images, run_onnx_model
from qat.runs.directory import RunDirectory
from qat.runs.recipe import Recipe
from qat.runs.weights import load_tensors


def load_recipe(run: RunDirectory, class_count: int | None = None) -> Recipe:
    """Return the run's training settings, with the `input_layout` that its custom module was trained on.

    This function may import that module.

    Earlier releases did not store `input_layout`, and used the first layout that the module accepted. They tried NCHW
    first if the module had a `torch.nn.Conv2d`, and otherwise NHWC first. That rule is only a fallback here, because
    the module may have been edited since. If the module accepts both layouts and the run has a float.onnx, the layout
    that reproduces float.onnx is selected.
    """
    recipe = run.settings.recipe
    if not is_custom_network(recipe.model) or "input_layout" in recipe.model_fields_set:
        return recipe
    weights, record = load_tensors(run.float_weights) if run.float_weights.exists() else ({}, {})
    class_count = len(record.get("labels", ())) or class_count or 2
    networks: dict[str, nn.Module] = {}
    with torch.random.fork_rng([]):
        for layout in ("nchw", "nhwc"):
            with suppress(InputError):
                candidate = recipe.model_copy(update={"input_layout": layout})
                networks[layout] = build_custom_network(recipe.model, candidate, class_count)
    if not networks:
        return recipe
    layout, network = next(iter(networks.items()))
    if len(networks) > 1 and weights and run.float_onnx.exists():
        layout = min(networks, key=lambda layout: _compare_with_export(networks[layout], weights, run))
    elif len(networks) > 1 and not has_channels_first_convolution(network):
        layout = "nhwc"
    is_default = (layout == "nhwc") == is_built_from_qat_layers(network)
    return recipe if is_default else recipe.model_copy(update={"input_layout": layout})


@torch.no_grad()
def _compare_with_export(network: nn.Module, weights: dict[str, torch.Tensor], run: RunDirectory) -> float:
    """Load `weights` into `network`, and return the relative error of its output against the run's float.onnx.

    That file can end in a softmax or a sigmoid, so the result is the minimum over the possible final activations.
    """
    image = make_probe_images(1, run.settings.recipe.input_spec)
    try:
        network.load_state_dict(weights)
        (expected,) = run_onnx_model(run.float_onnx.read_bytes(), image)
    except Exception as error:  # ONNX Runtime's exceptions have no narrower common base class.
        raise InputError(f"{run.display_name} does not match {run.settings.recipe.model}: {error}") from error
    logits = network.eval()(image)
    outputs = [logits, *(activation(logits) for activation in FINAL_ACTIVATIONS)]
    return min(compute_relative_error(expected, output) for output in outputs)
