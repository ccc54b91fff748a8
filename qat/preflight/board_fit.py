"""Exports an untrained (dummy) network, to check before training that the trained model will fit a board."""

from bisect import bisect_left
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from firmware_gen.deployment import Board, BuildReport, describe_front_end, dry_run_build, format_milliseconds
from firmware_gen.imaging.input_spec import InputSpec
from firmware_gen.model.model import Model
from firmware_gen.utils.errors import DoesNotFitError
from firmware_gen.utils.terminal import print_status
from qat.distributed import DistributedContext
from qat.export.tflite import export_tflite_model
from qat.layers import SHAPE_ERRORS, InputSizeError, update_bn_statistics
from qat.models import build_network, find_architecture
from qat.models.probing import describe_exception
from qat.quantization.calibration import calibrate_network
from qat.quantization.network import QuantizedNetwork
from qat.runs.recipe import Recipe
from qat.tasks.classification.ood_head import build_placeholder_confidence
from qat.training.pruning import find_prunable_layers, prune_channels

# The trained model's quantization scales can require kernels that the untrained model does not use. This is an upper
# bound on the code size of those kernels.
FLASH_MARGIN_BYTES = 6144
DUMMY_WEIGHT_STD = 0.1
# A network supports only some sizes, so scaling a non-square input changes its aspect ratio. The change must be less
# than this factor.
MAX_ASPECT_RATIO_CHANGE = 1.25


def build_dummy_quantized_network(recipe: Recipe, class_count: int) -> QuantizedNetwork:
    """Return an untrained network, pruned and calibrated, with the tensor shapes that the trained one will have."""
    network, images = build_dummy_network(recipe, class_count)
    if recipe.keep_channels < 1:
        prune_channels(network, find_prunable_layers(network, recipe.input_spec), recipe.keep_channels, [images])
    with torch.random.fork_rng([]):
        quantized = QuantizedNetwork(network, recipe.input_spec, recipe.bits)
    calibrate_network(quantized, lambda: [images], DistributedContext(torch.device("cpu")))
    return quantized


@torch.no_grad()
def build_dummy_network(recipe: Recipe, class_count: int, images: Tensor | None = None) -> tuple[nn.Module, Tensor]:
    """Return (untrained float network, images). The BatchNorm statistics come from `images`, by default noise."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        network = build_network(recipe, class_count)
        images = torch.rand(2, *recipe.input_spec.shape) * 2 - 1 if images is None else images
        # A zero-initialized layer ignores its input, so the compiler would remove the layers before it as dead code.
        for parameter in network.parameters():
            if not parameter.any():
                parameter.normal_(std=DUMMY_WEIGHT_STD)
        try:
            update_bn_statistics(network, images.clone())
        except SHAPE_ERRORS as error:
            raise InputSizeError(
                f"The network fails in training mode at {recipe.input_spec}: {describe_exception(error)}."
            ) from error
    return network.eval(), images


def export_dummy_model(recipe: Recipe, labels: list[str]) -> Model:
    network = build_dummy_quantized_network(recipe, len(labels))
    return export_tflite_model(network, labels, build_placeholder_confidence(network))


def require_board_fit(recipe: Recipe, labels: list[str], board: Board) -> None:
    """Print the expected RAM, flash and latency on `board`.

    If the model does not fit, raise a DoesNotFitError whose message gives the largest input size that fits.
    """
    try:
        report = _build_with_margin(recipe, labels, board)
    except DoesNotFitError as error:
        if size := _find_max_fitting_size(recipe, labels, board):
            hint = f"The largest size that fits is --size {size}."
        else:
            flash_size = f"{board.flash.size >> 10}K" if board.flash else "SIZE"
            subject = "No input size" if isinstance(recipe.size, int) else "No input size with this aspect ratio"
            hint = f"{subject} fits. Pass --max-flash {flash_size} to search for a pruned network that fits."
        raise DoesNotFitError(f"At {recipe.input_spec}: {error} {hint}") from error
    latency = f", and an estimated {format_milliseconds(report.estimated_ms)} ms" if report.estimated_ms else ""
    print_status(
        f"The model will fit {board.name}: about {report.ram_bytes:,} bytes of RAM and "
        f"{report.flash_bytes:,} bytes of flash{latency}. {describe_front_end(report.front_end)}"
    )


def list_smaller_inputs(recipe: Recipe, sizes: Sequence[int]) -> list[Recipe]:
    """Return `recipe` with each smaller input that keeps the aspect ratio and has sides in `sizes`, smallest first."""
    original = recipe.input_spec

    def keeps_aspect_ratio(scaled: InputSpec) -> bool:
        products = scaled.width * original.height, scaled.height * original.width
        return max(products) < MAX_ASPECT_RATIO_CHANGE * min(products)

    candidates = (recipe.scale_input(size, sizes) for size in sizes if size < original.longer_side)
    return [candidate for candidate in candidates if keeps_aspect_ratio(candidate.input_spec)]


def _build_with_margin(recipe: Recipe, labels: list[str], board: Board) -> BuildReport:
    if board.flash:
        board = board.model_copy(
            update={"flash": board.flash.model_copy(update={"size": board.flash.size - FLASH_MARGIN_BYTES})}
        )
    return dry_run_build(export_dummy_model(recipe, labels), board, recipe.frame_spec)


def _find_max_fitting_size(recipe: Recipe, labels: list[str], board: Board) -> str | None:
    """Return the largest --size below that of `recipe` that fits `board`, or None if there is none."""
    candidates = list_smaller_inputs(recipe, find_architecture(recipe.model).sizes)

    def is_too_large(candidate: Recipe) -> bool:
        try:
            _build_with_margin(candidate, labels, board)
        except DoesNotFitError, InputSizeError:
            return True
        return False

    fitting_count = bisect_left(candidates, True, key=is_too_large)
    return candidates[fitting_count - 1].input_spec.size_text if fitting_count else None
