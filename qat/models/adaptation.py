"""Wraps an imported network in an `InputAdapter`, and checks that wrapping does not change the logits.

The adapter takes NHWC images with the values (byte - 128) / 128, and returns one tensor of logits.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, nn

from firmware_gen.imaging.input_spec import InputSpec, Normalization
from firmware_gen.model.pixel_input import parse_normalization
from firmware_gen.utils.errors import InputError
from qat.layers import SHAPE_ERRORS, InputAdapter, InputSizeError, is_built_from_qat_layers
from qat.models.classifier import prepend_zero_class, replace_classifier, trace_classifier
from qat.models.outputs import find_logits, find_used_parameters
from qat.models.probing import compute_relative_error, describe_exception, make_probe_images, probe_mode
from qat.runs.recipe import Recipe

# (scale, offset), each with one value for each color channel.
type InputScaling = tuple[Tensor, Tensor]
# The tolerance on the logits. Kernels for different memory formats accumulate in different orders.
MAX_RELATIVE_ERROR = 1e-3


def require_convertible_channels(name: str, channel_count: int, input_spec: InputSpec) -> None:
    """Raise InputError if the network `name`, which takes `channel_count` channels, cannot be given `input_spec`."""
    if channel_count < input_spec.channels:
        raise InputError(f"{name} takes a one-channel image, so the model's input cannot be RGB. Omit --no-grayscale.")


def compute_input_scaling(network: nn.Module, recipe: Recipe, channel_count: int = 3) -> InputScaling | None:
    """Return the scale and offset that convert the adapter's input to the normalization that `network` expects.

    That normalization is `recipe.normalize` if it is set, and otherwise the one in a timm network's `pretrained_cfg`.
    `channel_count` is that of the network's own input. Return None if no conversion is needed.
    """
    input_spec, timm_config = recipe.input_spec, getattr(network, "pretrained_cfg", None)
    expected = parse_normalization(recipe.normalize)
    if not expected and isinstance(timm_config, dict) and "mean" in timm_config:
        expected = Normalization(*(tuple(255 * value for value in timm_config[key]) for key in ("mean", "std")))
    if not expected or tuple(map(tuple, expected)) == input_spec.normalization:
        return None
    (input_mean,), (input_std,) = input_spec.normalization
    if max(map(len, expected)) > channel_count:
        raise InputError(
            f"{recipe.model} takes a one-channel image, so it needs one mean and one standard deviation. "
            "Set --normalize to 0:1, -1:1, 0:255 or MEAN,STD."
        )
    mean, std = (torch.tensor(values).float().expand(channel_count) for values in expected)
    if not (mean.isfinite().all() and std.isfinite().all() and std.min() > 0):
        raise InputError(
            f"--normalize needs finite means and positive, finite standard deviations, not {recipe.normalize!r}."
        )
    return input_std / std, (input_mean - mean) / std


def adapt_network(
    network: nn.Module,
    input_spec: InputSpec,
    scaling: InputScaling | None,
    channels_first: bool | None = None,
    class_count: int | None = None,
    resize_classifier: bool = False,
    channel_count: int = 3,
) -> InputAdapter:
    """Wrap `network`, and check the wrapper against a direct call of `network` on a contiguous input.

    `channels_first` defaults to True unless the network is built from `qat.layers`. A network that does not have
    `class_count` outputs gets a new classifier if `resize_classifier` is set, and is rejected otherwise.
    `channel_count` is that of the network's own input.
    """
    channels_first = not is_built_from_qat_layers(network) if channels_first is None else channels_first
    adapter = InputAdapter(network, channels_first, scaling, expands_grayscale=channel_count > input_spec.channels)
    images = make_probe_images(2, input_spec)
    inputs = adapter.convert_images(images)
    _require_any_batch_size(adapter, inputs)
    try:
        logits = _select_logits(adapter, inputs, None if resize_classifier else class_count)
    except InputSizeError as error:
        raise InputSizeError(str(error), adapter) from error
    if class_count is not None and class_count != logits.shape[1]:
        logits = _resize_output(adapter, images, logits, class_count)
    # Convolutions are faster on channels-last memory, so try without a contiguous copy first. The copy is needed if
    # the network calls `view` on its input, or modifies the input in place.
    adapter.copies_input = False
    adapter.copies_input = not _reproduces_logits(adapter, images, logits)
    if adapter.copies_input and not _reproduces_logits(adapter, images, logits):
        raise InputError(
            "The network returns different logits in two calls on the same images in evaluation mode, so it has no "
            "single function to export. Remove the state that `forward` keeps between calls."
        )
    with _report_network_failure("to compute a gradient"):
        adapter.classifier_name, adapter.class_axes = trace_classifier(adapter, images[:1])
    return adapter


def _select_logits(adapter: InputAdapter, inputs: Tensor, class_count: int | None) -> Tensor:
    """Set the functions that extract the logits from the network's output, in evaluation and in training mode.

    Return the logits of `inputs` in evaluation mode.
    """
    network = adapter.network
    with probe_mode(network), _report_network_failure("in evaluation mode"):
        adapter.evaluation_selector, logits = find_logits(network, inputs, class_count)
    with probe_mode(network, training=True), _report_network_failure("in training mode"):
        adapter.training_selector, _ = find_logits(network, inputs, logits.shape[1], logits)
        used_parameters = find_used_parameters(network, inputs, adapter.training_selector)
    adapter.has_unused_parameters = used_parameters != dict(network.named_parameters()).keys()
    return logits


def _resize_output(adapter: InputAdapter, images: Tensor, logits: Tensor, class_count: int) -> Tensor:
    """Give the network `class_count` outputs, and return the logits that it must then return for `images`."""
    output_count = logits.shape[1]
    with suppress(*SHAPE_ERRORS):
        if (output_count, class_count) == (1, 2):
            prepend_zero_class(adapter, images[:1])
            logits = torch.cat([torch.zeros_like(logits), logits], 1)
        else:
            replace_classifier(adapter, images[:1], class_count)
            with probe_mode(adapter):
                logits = adapter(images)
        if logits.shape[1] == class_count and _reproduces_logits(adapter, images, logits):
            return logits
    raise InputError(
        f"The network's output has length {output_count}, and it cannot be resized to {class_count} classes. "
        "That needs a final linear layer or convolution, followed by no operation that fixes the output's length."
    )


def _require_any_batch_size(adapter: InputAdapter, inputs: Tensor) -> None:
    """Raise InputError unless the wrapped network runs both on one image and on the whole batch `inputs`."""
    with probe_mode(adapter):
        try:
            adapter.network(inputs[:1].clone())
        except Exception as error:  # The user's code can raise anything.
            message = f"The network fails on an input of shape {list(inputs[:1].shape)}: {describe_exception(error)}."
            if isinstance(error, SHAPE_ERRORS):
                raise InputSizeError(message, adapter) from error
            raise InputError(message) from error
        try:
            adapter.network(inputs.clone())
        except Exception as error:  # The user's code can raise anything.
            raise InputError(
                f"The network runs on a batch of 1 but not on a batch of {len(inputs)}, and training needs any batch "
                "size. Replace a fixed batch size, as in `x.reshape(1, -1)`, by `x.flatten(1)` or `x.shape[0]`. "
                f"{describe_exception(error)}."
            ) from error


@contextmanager
def _report_network_failure(context: str) -> Iterator[None]:
    """Convert any exception to an InputError. `context` completes the sentence "The network fails ..."."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The user's code can raise anything.
        raise InputError(f"The network fails {context}: {describe_exception(error)}.") from error


def _reproduces_logits(adapter: InputAdapter, images: Tensor, expected_logits: Tensor) -> bool:
    """Return whether `adapter` returns `expected_logits`, leaves its input unchanged, and runs in training mode too."""
    inputs = images.clone()
    with suppress(Exception):  # The user's code can raise anything.
        with probe_mode(adapter, training=True):
            adapter(inputs)
        with probe_mode(adapter):
            error = compute_relative_error(expected_logits, adapter(inputs))
        return error <= MAX_RELATIVE_ERROR and torch.equal(inputs, images)
    return False
