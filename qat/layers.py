"""Layers for channels-last networks, and helpers that inspect a network's layers.

The layers take [batch, height, width, channels] (NHWC) tensors, as the firmware does, unless documented otherwise.
`Conv`, `BatchNorm` and `ClassToken` are public: users build their own networks from them.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from firmware_gen.storage.formats import migrate_unwrapped_weights
from firmware_gen.utils.errors import InputError

# One value for both spatial axes, or a (height, width) pair.
type Size2d = int | tuple[int, int]

ACTIVATIONS: dict[str, type[nn.Module]] = {"silu": nn.SiLU, "relu6": nn.ReLU6, "hardswish": nn.Hardswish}
WEIGHT_LAYERS = (nn.Linear, nn.Conv2d)
LINEAR_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d)
BATCH_NORM_LAYERS = (nn.BatchNorm1d, nn.BatchNorm2d)
# The initial bias of the new classifier of an imported network (a user's PyTorch module or ONNX model). The bias is
# positive so that a ReLU after the classifier, as in SqueezeNet, passes a gradient.
IMPORTED_CLASSIFIER_BIAS = 0.01
# The exceptions that networks raise for an input of the wrong shape.
SHAPE_ERRORS = (RuntimeError, IndexError, ValueError, AssertionError)


class InputSizeError(InputError):
    """The network does not run at the requested input size. If `network` is set, a caller can try other sizes."""

    def __init__(self, message: str, network: nn.Module | None = None) -> None:
        super().__init__(message)
        self.network = network


def to_channels_first(x: Tensor) -> Tensor:
    """Return an NCHW view of the NHWC tensor `x`."""
    return x.permute(0, 3, 1, 2)


def to_channels_last(x: Tensor) -> Tensor:
    """Return an NHWC view of the NCHW tensor `x`."""
    return x.permute(0, 2, 3, 1)


def pad_channels(x: Tensor, channel_count: int) -> Tensor:
    """Append `channel_count` zero channels to the channels-last tensor `x`."""
    return functional.pad(x, (0, channel_count))


def convert_stem_weight(weight: Tensor, channel_count: int) -> Tensor:
    """Convert the `weight` of a convolution of the image between 3 and 1 input channels, to have `channel_count`.

    The layer's output for a gray image does not change.
    """
    if weight.shape[1] == channel_count:
        return weight
    return weight.sum(1, keepdim=True) if channel_count == 1 else weight.repeat(1, 3, 1, 1) / 3


class Conv(nn.Conv2d):
    """A convolution from `inputs` to `outputs` channels. The default padding keeps the spatial size at stride 1."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: Size2d = 3,
        *,
        stride: Size2d = 1,
        dilation: Size2d = 1,
        padding: Size2d | None = None,
        depthwise: bool = False,
        bias: bool = True,
    ) -> None:
        if padding is None:
            (kernel_height, kernel_width), (dilation_y, dilation_x) = _to_pair(kernel), _to_pair(dilation)
            padding = (kernel_height // 2 * dilation_y, kernel_width // 2 * dilation_x)
        super().__init__(inputs, outputs, kernel, stride, padding, dilation, inputs if depthwise else 1, bias)
        # If the stride, the dilation and the padding are equal, the kernel reads only every `stride`-th pixel.
        self.skips_pixels = self.stride == self.dilation == self.padding != (1, 1)

    def forward(self, x: Tensor) -> Tensor:
        if self.training and self.skips_pixels:
            # Subsampling first gives the same result, and avoids PyTorch's slow gradient of a dilated convolution.
            subsampled = to_channels_first(x[:, :: self.stride[0], :: self.stride[1]].contiguous())
            output = functional.conv2d(subsampled, self.weight, self.bias, padding=1, groups=self.groups)
            return to_channels_last(output)
        return to_channels_last(super().forward(to_channels_first(x)))


def _to_pair(size: Size2d) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


class BatchNorm(nn.BatchNorm2d):
    """Batch normalization of an NHWC tensor."""

    def forward(self, x: Tensor) -> Tensor:
        x = to_channels_first(x)
        # On Apple's MPS, the gradient of a channels-last BatchNorm is wrong (PyTorch issues 175189 and 181411).
        return to_channels_last(super().forward(x.contiguous() if x.is_mps else x))


class FoldableBatchNorm(nn.BatchNorm2d):
    """An NCHW BatchNorm that the ONNX importer inserts after a convolution.

    ONNX exporters fold BatchNorm into the convolution, and a deep network is hard to train without BatchNorm. This
    layer starts as the identity, and must be initialized from its input's statistics before training.
    """

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        nn.init.constant_(self.weight, math.sqrt(1 + self.eps))

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[2:] != (1, 1):
            return super().forward(x)
        # The original network rarely has a BatchNorm on a 1x1 feature map, such as that of squeeze-and-excitation.
        # Keep the statistics fixed there.
        return functional.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)


class ClassToken(nn.Module):
    """Prepends a learned token to a [batch, tokens, width] sequence."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.token = nn.Parameter(torch.randn(width))

    def forward(self, tokens: Tensor) -> Tensor:
        return torch.cat([self.token.expand_as(tokens[:, :1]), tokens], 1)


class ActivationPenalty(nn.Module):
    """An identity layer that, in training, penalizes values outside [-limit, limit].

    Use it on outputs that no normalization layer bounds. Without the penalty, such outputs develop outliers, which
    waste the int8 range or overflow.
    """

    def __init__(self, limit: float = 4.0) -> None:
        super().__init__()
        self.limit = limit

    def forward(self, x: Tensor) -> Tensor:
        return add_activation_penalty(x, self.limit) if self.training else x


class _AddPenaltyGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, limit: float, weight: float) -> Tensor:
        context.save_for_backward(x)
        context.limit, context.weight = limit, weight
        return x.view_as(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        excess = functional.softshrink(context.saved_tensors[0], context.limit)
        return gradient.add(excess, alpha=context.weight / excess.numel()), None, None


def add_activation_penalty(x: Tensor, limit: float, weight: float = 1.0) -> Tensor:
    """Return a view of `x` whose backward pass adds the gradient of `weight / 2 * mean(max(|x| - limit, 0) ** 2)`."""
    output: Tensor = _AddPenaltyGradient.apply(x, limit, weight)
    return output


class InputAdapter(nn.Module):
    """Converts NHWC images to the layout and normalization that an imported network expects, and returns its logits.

    An imported network is a user's PyTorch module or ONNX model. `scaling` is a per-channel (scale, offset) to apply
    to the images. With `expands_grayscale`, one input channel is copied to the three channels of an RGB network.
    `qat.models.adaptation.adapt_network` runs the network to determine the other attributes.
    """

    def __init__(
        self,
        network: nn.Module,
        expects_channels_first: bool,
        scaling: tuple[Tensor, Tensor] | None,
        expands_grayscale: bool = False,
    ) -> None:
        super().__init__()
        self.network, self.expects_channels_first = network, expects_channels_first
        self.expands_grayscale = expands_grayscale
        self.scaling: Tensor | None
        self.register_buffer("scaling", scaling and torch.stack(scaling), persistent=False)
        # Whether to pass a contiguous copy of the input. A network that calls `view` or modifies its input needs one.
        self.copies_input = True
        # These call the network, in evaluation mode and in training mode, and extract the logits from its output.
        self.evaluation_selector: Callable[[nn.Module, Tensor], Tensor] = operator.call
        self.training_selector: Callable[[nn.Module, Tensor], Tensor] = operator.call
        self.has_unused_parameters = False
        self.classifier_name: str | None = None
        # For each state dict key whose tensor has one entry per class, the axis that indexes the classes.
        self.class_axes: dict[str, int] = {}
        self.register_load_state_dict_pre_hook(InputAdapter.migrate_keys)  # type: ignore[no-untyped-call]

    def convert_images(self, images: Tensor) -> Tensor:
        x = torch.cat([images] * 3, 3) if self.expands_grayscale else images
        x = x if self.scaling is None else x * self.scaling[0] + self.scaling[1]
        x = to_channels_first(x) if self.expects_channels_first else x
        return x.clone(memory_format=torch.contiguous_format) if self.copies_input or x.is_mps else x

    def forward(self, images: Tensor) -> Tensor:
        selector = self.training_selector if self.training else self.evaluation_selector
        return selector(self.network, self.convert_images(images))

    def migrate_keys(self, weights: dict[str, Tensor], prefix: str = "", *_unused: object) -> None:
        """Insert `network.` into the keys of `weights`, in place, if an earlier release saved them with no adapter."""
        migrate_unwrapped_weights(weights, self.network.state_dict().keys(), prefix)


def _is_channels_first_convolution(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Conv2d) and not isinstance(layer, Conv)


def flatten_positions(layer: nn.Module, x: Tensor) -> Tensor:
    """Reshape `x`, the input of the linear layer or convolution `layer`, to [batch, positions, channels]."""
    x = to_channels_last(x) if _is_channels_first_convolution(layer) else x
    return x.reshape(len(x), -1, x.shape[-1])


def compute_adaptive_pool_windows(input_size: int, output_size: int) -> list[tuple[int, int]]:
    """Return the start and the exclusive end of each window of an adaptive pool, along one axis."""
    return [
        (index * input_size // output_size, math.ceil((index + 1) * input_size / output_size))
        for index in range(output_size)
    ]


def has_channels_first_convolution(network: nn.Module) -> bool:
    return any(map(_is_channels_first_convolution, network.modules()))


def is_built_from_qat_layers(network: nn.Module) -> bool:
    """Return whether the network has this module's Conv or BatchNorm, and no NCHW convolution of the image."""
    layers = list(network.modules())
    has_nchw_stem = any(_is_channels_first_convolution(layer) and layer.in_channels == 3 for layer in layers)
    if (stem := find_first_convolution(network)) and stem.in_channels == 1:
        has_nchw_stem |= _is_channels_first_convolution(stem)
    return not has_nchw_stem and any(isinstance(layer, Conv | BatchNorm) for layer in layers)


def find_first_convolution(network: nn.Module) -> nn.Conv2d | None:
    """Return the first convolution in the order of registration, which usually reads the image."""
    return next((layer for layer in network.modules() if isinstance(layer, nn.Conv2d)), None)


def get_classifier(network: nn.Module) -> nn.Linear | nn.Conv2d | None:
    """Return the layer that produces the logits, if there is one. `network` may be a training wrapper."""
    for module in network.modules():
        if isinstance(module, InputAdapter):
            layer = module.get_submodule(module.classifier_name) if module.classifier_name else None
            return layer if isinstance(layer, WEIGHT_LAYERS) else None
        if isinstance(layer := getattr(module, "classifier", None), WEIGHT_LAYERS):
            return layer
    return None


def get_classifier_name(network: nn.Module) -> str:
    """Return the qualified name of a built-in network's classifier."""
    names: dict[nn.Module | None, str] = {layer: name for name, layer in network.named_modules()}
    return names[get_classifier(network)]


def get_class_axes(network: nn.Module) -> dict[str, int]:
    """Return, for each state dict key whose tensor has one entry per class, the axis that indexes the classes."""
    if isinstance(network, InputAdapter):
        return network.class_axes
    name = get_classifier_name(network)
    return dict.fromkeys(network.get_submodule(name).state_dict(prefix=f"{name}."), 0)


def reset_classifier(network: nn.Module) -> None:
    """Reset each layer that produces the logits, and any BatchNorm after it."""
    bias = IMPORTED_CLASSIFIER_BIAS if isinstance(network, InputAdapter) else 0
    for name in {key.rpartition(".")[0] for key in get_class_axes(network)}:
        reset_class_layer(network.get_submodule(name), bias)


@torch.no_grad()
def reset_class_layer(layer: nn.Module, bias: float) -> None:
    """Reset a BatchNorm, or set a linear layer's weights to zero and its bias to `bias`.

    A reparametrized weight is left unchanged, because normalizing zeros gives NaN.
    """
    if isinstance(layer, BATCH_NORM_LAYERS):
        layer.reset_parameters()
    elif isinstance(layer, LINEAR_LAYERS):
        for tensor, value in ((layer.weight, 0), (layer.bias, bias)):
            if isinstance(tensor, nn.Parameter):
                tensor.fill_(value)


@torch.no_grad()
def update_bn_statistics(network: nn.Module, images: Tensor) -> None:
    """Set the running statistics of every BatchNorm to those of `images`, and leave `network` in training mode.

    Running averages that start from mean 0 and variance 1 would not converge during a short training run.
    """
    momenta = {layer: layer.momentum for layer in network.modules() if isinstance(layer, BATCH_NORM_LAYERS)}
    for layer in momenta:
        layer.momentum = 1.0
    network.train()(images)
    for layer, momentum in momenta.items():
        layer.momentum = momentum
