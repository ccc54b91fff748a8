"""Runs a user's PyTorch or ONNX network through the whole export, so that a failure is reported before training.

A `Recipe` holds the training settings, including the network's name and input size.
"""

from collections.abc import Iterable
from contextlib import suppress

import torch
from torch import nn

from firmware_gen.deployment import require_compilable
from firmware_gen.imaging.input_spec import InputSpec
from firmware_gen.utils.errors import InputError
from qat.export.qdq_onnx import export_qdq_onnx
from qat.layers import InputAdapter, InputSizeError, has_channels_first_convolution
from qat.models import build_network, find_architecture
from qat.models.catalog import is_custom_network
from qat.models.outputs import flatten_output
from qat.models.probing import describe_exception, make_probe_images
from qat.preflight.board_fit import build_dummy_network, export_dummy_model
from qat.preflight.equivalence import require_equivalent_export
from qat.runs.recipe import Recipe

# The meta device infers shapes without computing, so many sizes can be tried.
META_DEVICE = torch.device("meta")
# The batch sizes to try, in order to detect a network whose code assumes one batch size.
FIXED_BATCH_SIZES = (*range(2, 17), 20, 24, 25, 32, 48, 50, 64, 96, 100, 128, 200, 256, 512)
LAYOUT_HINT = (
    "A module receives [batch, channels, height, width] unless it is built from qat.layers. If it expects channels "
    "last, start its `forward` with `x = x.permute(0, 2, 3, 1)`."
)


def require_exportable(recipe: Recipe, labels: list[str]) -> None:
    """Raise InputError unless the network of `recipe` can be trained, quantized, exported and compiled."""
    try:
        network = build_network(recipe, len(labels))
    except InputSizeError as error:
        if error.network is None:
            raise
        raise InputError(f"{error} {_suggest_shape_fix(error.network, recipe)}".rstrip()) from error
    if recipe.epochs != 0:
        _require_trainable(network, recipe)
    model = export_dummy_model(recipe, labels)
    if (shape := tuple(model.graph.outputs[0].shape)) != (1, len(labels)):
        raise InputError(
            f"{recipe.model} returns shape {list(shape)} for one image, but must return [1, {len(labels)}] logits."
        )
    require_compilable(model)
    export_qdq_onnx(model.graph)


def require_export_matches_network(recipe: Recipe, class_count: int) -> None:
    """Raise InputError if the export computes a different function from the network of `recipe`.

    Tracing can miss side effects in Python code, such as an in-place write to a slice of a tensor.
    """
    with torch.random.fork_rng([]):
        network, images = build_dummy_network(recipe, class_count, make_probe_images(2, recipe.input_spec))
        require_equivalent_export(network, images, recipe.model, recipe.bits)


def _require_trainable(network: nn.Module, recipe: Recipe) -> None:
    try:
        with torch.random.fork_rng([]), torch.enable_grad():
            logits = network.train()(make_probe_images(2, recipe.input_spec))
            if logits.requires_grad:
                logits.sum().backward()
    except Exception as error:  # The user's code can raise anything.
        raise InputError(f"{recipe.model} fails in a training step: {describe_exception(error)}.") from error
    if not logits.requires_grad:
        raise InputError(
            f"{recipe.model} has no trainable parameter that its logits depend on. Unfreeze a layer, or pass "
            "--epochs 0 to quantize it without float training."
        )


def _suggest_shape_fix(network: nn.Module, recipe: Recipe) -> str:
    """Return a hint for a network that fails on one image of `recipe.input_spec`."""
    network = network.to(META_DEVICE).eval()
    batch_shapes = ((batch_size, recipe.input_spec) for batch_size in FIXED_BATCH_SIZES)
    if shape := _find_accepted_shape(network, batch_shapes):
        return (
            f"It runs on a batch of {shape[0]}, but the device classifies one image at a time. Use `x.flatten(1)` "
            "instead of `x.squeeze()` or a reshape to a fixed batch size."
        )
    sizes = sorted(find_architecture(recipe.model).sizes, key=lambda size: abs(size - recipe.input_spec.longer_side))
    if shape := _find_accepted_shape(network, ((1, recipe.input_spec.scale_to_longer_side(size)) for size in sizes)):
        return f"The nearest size that it takes is {shape[1].size_text}."
    is_nchw_module = (
        is_custom_network(recipe.model) and isinstance(network, InputAdapter) and network.expects_channels_first
    )
    return LAYOUT_HINT if is_nchw_module and not has_channels_first_convolution(network) else ""


def _find_accepted_shape(network: nn.Module, shapes: Iterable[tuple[int, InputSpec]]) -> tuple[int, InputSpec] | None:
    """Return the first (batch size, input spec) for which `network` returns one row of output for each image."""
    for batch_size, input_spec in shapes:
        with suppress(Exception):  # The user's code can raise anything.
            output = network(torch.empty(batch_size, *input_spec.shape, device=META_DEVICE))
            if any(tensor.shape[:1] == (batch_size,) for _, tensor in flatten_output(output)):
                return batch_size, input_spec
    return None
