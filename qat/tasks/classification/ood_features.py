"""Selects and extracts the two feature vectors that the out-of-distribution (OOD) head reads.

The final features are the classifier's input. Fine-tuning makes them discard what does not separate the classes. The
early features are the channel means of several early feature maps, which keep an image's color and texture statistics.
"""

import math
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from firmware_gen.tflite.graph import NO_ACTIVATION
from qat.data.batches import normalize_pixels
from qat.quantization.activations import Activation
from qat.quantization.network import QuantizedNetwork
from qat.quantization.nodes import Node
from qat.quantization.quantized_convolution import QuantConvNode

# The range of an early feature map's stride, in input pixels. Larger maps are slow to average, and deeper layers fit
# the training images too closely.
MIN_EARLY_STRIDE, MAX_EARLY_STRIDE = 4, 16
MAX_EARLY_NODE_COUNT, MAX_EARLY_CHANNEL_COUNT = 6, 512


class Features(NamedTuple):
    """The [images, channels] outputs of a network, on the CPU."""

    early: Tensor
    final: Tensor
    logits: Tensor


def concatenate_features(batches: Iterable[Features]) -> Features:
    return Features(*map(torch.cat, zip(*batches, strict=True)))


def extract_features(network: QuantizedNetwork, images: Tensor) -> Features:
    """Return the features of the NHWC `images`, which have values from 0 to 255."""
    early_nodes, final_node = find_early_nodes(network), find_final_node(network)
    selected_nodes = {*early_nodes, final_node, network.nodes[-1]}
    means = {
        node: output.reshape(len(images), -1, node.shape[-1]).mean(1).cpu()
        for node, output in network.run_nodes(normalize_pixels(images))
        if node in selected_nodes
    }
    return Features(torch.cat([means[node] for node in early_nodes], 1), means[final_node], means[network.nodes[-1]])


def find_final_node(network: QuantizedNetwork) -> Node:
    """Return the classifier's input if it is one vector per image, and otherwise the logits."""
    logits = network.nodes[-1]
    classifier = logits.quantizer_owner
    if isinstance(classifier, QuantConvNode) and count_positions(classifier.inputs[0]) == 1:
        return classifier.inputs[0]
    return logits


def find_early_nodes(network: QuantizedNetwork) -> list[Node]:
    """Return the nodes whose channel means are the early features, or only the final node if no layer is suitable."""
    pixel_count, candidates = count_positions(network.nodes[0]), []
    for node in filter(_is_activated_convolution, network.nodes):
        stride = math.sqrt(pixel_count / count_positions(node))
        if count_positions(node) > 1 and stride >= MIN_EARLY_STRIDE and not _has_unread_positions(node, network):
            candidates.append(node)
            if stride >= MAX_EARLY_STRIDE:
                break
    deepest_first = candidates[::-1][:MAX_EARLY_NODE_COUNT]
    channel_totals = accumulate(node.shape[-1] for node in deepest_first)
    node_count = max(1, sum(total <= MAX_EARLY_CHANNEL_COUNT for total in channel_totals))
    return candidates[-node_count:] or [find_final_node(network)]


def count_positions(node: Node) -> int:
    """Return the number of pixels or tokens in the output of `node`."""
    return math.prod(node.shape[:-1])


def _is_activated_convolution(node: Node) -> bool:
    """Return whether `node` is the nonlinear output of a convolution. Its last axis is then the channel axis."""
    if isinstance(node, Activation):
        return isinstance(node.inputs[0], QuantConvNode)
    return isinstance(node, QuantConvNode) and node.params.activation != NO_ACTIVATION


def _has_unread_positions(node: Node, network: QuantizedNetwork) -> bool:
    """Return whether every consumer of `node` skips pixels. The compiler does not compute those, unless a mean does."""

    def skips_pixels(consumer: Node) -> bool:
        if not isinstance(consumer, QuantConvNode):
            return False
        params = consumer.params
        axes = zip(params.weight.shape[2:], params.stride, params.dilation, strict=True)
        return any(kernel_size < stride or math.gcd(stride, dilation) > 1 for kernel_size, stride, dilation in axes)

    return all(skips_pixels(consumer) for consumer in network.nodes if node in consumer.inputs)
