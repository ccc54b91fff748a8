"""Presents the weights of convolutions and fully connected layers in one layout, for passes that analyze channels."""

from dataclasses import replace

import numpy as np

from firmware_gen.compiler.ir.nodes import Node, SlidingWindowNode
from firmware_gen.compiler.ir.tiling import get_channel_count
from firmware_gen.tflite.graph import Tensor
from firmware_gen.utils.arrays import Array


def mixes_channels(node: Node) -> bool:
    """Return whether each output channel of `node` has weights for every input channel."""
    if node.kind not in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED") or node.inputs[0].data is not None:
        return False
    input_channels, weight_depth = get_channel_count(node.inputs[0]), get_channel_count(node.inputs[1])
    if node.kind == "DEPTHWISE_CONV_2D":
        return input_channels == 1 and weight_depth > 1
    # FULLY_CONNECTED flattens its input, so one row of weights may cover several positions.
    return weight_depth % input_channels == 0


def is_one_to_one_depthwise(node: Node) -> bool:
    """Return whether `node` is a depthwise convolution with a depth multiplier of 1."""
    return node.kind == "DEPTHWISE_CONV_2D" and get_channel_count(node.inputs[0]) == get_channel_count(node.output)


def get_filters(node: Node) -> Array:
    """Return the weights as [output channels, kernel positions, input channels].

    For a depthwise node, the last axis has size 1.
    """
    weights = node.inputs[1].values
    if node.kind == "DEPTHWISE_CONV_2D":
        return weights.reshape(-1, weights.shape[-1], 1).transpose(1, 0, 2)
    return weights.reshape(len(weights), -1, get_channel_count(node.inputs[0]))


def get_biases(node: Node) -> Array:
    """Return one int64 bias per output channel. The biases are 0 if `node` has no bias input."""
    zeros = np.zeros(get_channel_count(node.output), np.int64)
    return zeros + node.inputs[2].values.ravel() if node.inputs[2:] else zeros


def replace_weights(weights: Tensor, values: Array, scales: Array) -> Tensor:
    """Return a copy of the tensor `weights` with the integers `values`, the given `scales`, and zero points of 0."""
    return replace(weights, shape=values.shape, data=values, scales=scales, zero_points=np.zeros(len(scales), np.int64))


def reads_padding(node: Node) -> bool:
    """Return whether any window of `node` extends beyond its input."""
    if not isinstance(node, SlidingWindowNode):
        return False
    axes = zip((node.y_dim, node.x_dim), node.inputs[0].shape[1:3], node.output.shape[1:3], strict=True)
    return any(
        dim.padding > 0 or dim.get_input_indices(output_size - 1)[-1] >= input_size
        for dim, input_size, output_size in axes
    )
