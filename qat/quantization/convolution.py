"""Float convolutions. Linear layers, BatchNorm and per-channel arithmetic are all represented as convolutions."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from firmware_gen.tflite import graph
from firmware_gen.tflite.graph import Shape
from qat.layers import to_channels_first, to_channels_last
from qat.quantization.nodes import FUSED_ACTIVATIONS, Node


@dataclass(frozen=True, eq=False)
class ConvParams:
    """The parameters of a 2-D convolution and its fused activation."""

    # [output channels, input channels per group, kernel height, kernel width]
    weight: Tensor
    bias: Tensor
    # These three are (height, width) pairs.
    stride: Shape = (1, 1)
    dilation: Shape = (1, 1)
    padding: Shape = (0, 0)
    groups: int = 1
    activation: int = graph.NO_ACTIVATION

    @classmethod
    def from_channel_affine(cls, scale: Tensor, offset: Tensor) -> ConvParams:
        """Return the 1x1 depthwise convolution that computes `x * scale + offset` for each channel."""
        return cls(scale.reshape(-1, 1, 1, 1), offset.flatten(), groups=scale.numel())

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.weight.shape[1] == 1

    @property
    def is_pointwise(self) -> bool:
        """Whether the kernel is 1x1, with stride 1 and no padding."""
        return (self.weight.shape[2:], self.stride, self.padding) == ((1, 1), (1, 1), (0, 0))

    @property
    def is_channel_affine(self) -> bool:
        """Whether this multiplies each channel by one weight and adds a bias."""
        return self.is_pointwise and self.weight.numel() == self.groups

    @property
    def is_fully_connected(self) -> bool:
        """Whether this is a linear layer on the channel axis."""
        return self.is_pointwise and self.groups == 1

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """Convolve the channels-last tensor `x`, using `weight` and `bias` in place of the stored ones."""
        if self.is_channel_affine:
            output = torch.addcmul(bias, x, weight.flatten())
        elif self.is_fully_connected:
            output = functional.linear(x, weight.flatten(1), bias)
        else:
            geometry = self.stride, self.padding, self.dilation, self.groups
            output = to_channels_last(functional.conv2d(to_channels_first(x), weight, bias, *geometry))
        return FUSED_ACTIVATIONS[self.activation](output)

    def broadcast_to_weight(self, values: Tensor) -> Tensor:
        """Arrange `values`, one for each input channel, as [output channels, input channels per group, 1, 1]."""
        outputs_per_group = len(self.weight) // self.groups
        return values.view(self.groups, -1, 1, 1).repeat_interleave(outputs_per_group, 0)

    def compose_with(self, second: ConvParams) -> ConvParams:
        """Return one convolution that is equivalent to this one followed by `second`.

        One of the two must be channel-affine, or `second` must be fully connected.
        """
        if second.is_channel_affine:
            scale = second.weight.flatten()
            weight, bias = self.weight * scale.view(-1, 1, 1, 1), self.bias * scale + second.bias
            return replace(self, weight=weight, bias=bias, activation=second.activation)
        bias = second.bias + (second.weight * second.broadcast_to_weight(self.bias)).sum((1, 2, 3))
        if self.is_channel_affine:
            return replace(second, weight=second.weight * second.broadcast_to_weight(self.weight), bias=bias)
        weight = torch.tensordot(second.weight.flatten(1), self.weight, dims=1)
        return replace(self, weight=weight, bias=bias, activation=second.activation)


class ConvNode(Node):
    """A float convolution, which graph passes can fold. `insert_quantizers` replaces it with a `QuantConvNode`."""

    def __init__(self, name: str, shape: Shape, source: Node, params: ConvParams) -> None:
        super().__init__(name, shape, [source], None)
        self.params = params
        # The qualified name of the traced module. It is empty for a node that a pass created.
        self.module_path = ""

    @classmethod
    def create_pointwise(cls, name: str, source: Node, params: ConvParams) -> ConvNode:
        """Return a node for pointwise `params`. Its shape differs from that of `source` only in the channel count."""
        return cls(name, (*source.shape[:-1], len(params.weight)), source, params)

    @property
    def mac_count(self) -> int:
        """The number of multiply-accumulates for one image."""
        return math.prod(self.shape[:-1]) * self.params.weight.numel()
