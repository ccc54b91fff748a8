"""Cross-layer equalization (Nagel et al., 2019), based on the activation ranges of calibration images.

All channels of an activation tensor share one scale, so a channel with a small range uses few quantization levels.
Equalization scales such a channel up in the layer that produces it, and down again in the layers that consume it.
The producer loses no precision, because its weights have a separate scale for each output channel.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from firmware_gen.tflite import graph
from qat.distributed import DistributedContext
from qat.quantization.activations import LeakyRelu
from qat.quantization.channel_groups import ChannelGroup, find_channel_groups, is_spatial_operator
from qat.quantization.network import QuantizedNetwork
from qat.quantization.nodes import Node, OperatorNode, is_operator
from qat.quantization.quantized_convolution import QuantConvNode

# Every scale factor is limited to `MAX_SCALE_FACTOR`, and rounded down to an integer power of `EQUALIZATION_BASE`.
EQUALIZATION_BASE = math.sqrt(2)
MAX_SCALE_FACTOR = 64
# In a dense (not depthwise) consumer, weights for different input channels share a scale, so dividing them by
# different factors loses precision. If such a consumer has fewer weight bits than this, its input is not equalized.
MIN_DENSE_CONSUMER_BITS = 7


@torch.no_grad()
def equalize_channels(network: QuantizedNetwork, batches: Iterable[Tensor], context: DistributedContext) -> None:
    """Rescale the weights of `network` in place, preserving its float function. Fake quantization must be off."""
    groups = find_scalable_groups(network)
    quantized_members = [node for group in groups for node in group.members if node.quantizer]
    channel_absmax = _measure_channel_absmax(network, quantized_members, batches)
    for group in groups:
        headrooms = [
            _compute_headroom(context.all_reduce_mean(channel_absmax[node])) for node in group.members if node.quantizer
        ]
        factors = torch.stack(headrooms).amin(0).nan_to_num(1, posinf=1).clamp(1, MAX_SCALE_FACTOR)
        consumers = [node for node in group.consumers if isinstance(node, QuantConvNode)]
        if dense_consumers := [consumer for consumer in consumers if not consumer.params.is_depthwise]:
            if dense_consumers[0].bits < MIN_DENSE_CONSUMER_BITS:
                continue
            # Split the range imbalance evenly between the activations and the weights of the consumers.
            factors = factors.sqrt()
        scale_channels(group, EQUALIZATION_BASE ** (factors.log() / math.log(EQUALIZATION_BASE)).floor())


def find_scalable_groups(network: QuantizedNetwork) -> list[ChannelGroup]:
    """Return the sets of tensors whose channels correspond, and so must be scaled by the same factors."""
    return find_channel_groups(network.nodes, lambda node: isinstance(node, QuantConvNode), _get_homogeneous_inputs)


@torch.no_grad()
def scale_channels(group: ChannelGroup, factors: Tensor) -> None:
    """Multiply each channel of `group` by its factor in the producers, and divide it again in the consumers."""
    for producer in group.members:
        if isinstance(producer, QuantConvNode):
            producer.layer.weight.mul_(factors.view(-1, 1, 1, 1))
            producer.layer.bias.mul_(factors)
    for consumer in group.consumers:
        if isinstance(consumer, QuantConvNode):
            consumer.layer.weight.div_(consumer.params.broadcast_to_weight(factors))


def _compute_headroom(channel_absmax: Tensor) -> Tensor:
    """Return the per-channel factor that raises `channel_absmax` to the tensor's maximum.

    Scaling by at most this factor does not raise the tensor's maximum. The quantization range is therefore unchanged,
    and a fused ReLU6 clips no additional calibration value.
    """
    return channel_absmax.max() / channel_absmax


def _measure_channel_absmax(
    network: QuantizedNetwork, nodes: list[Node], batches: Iterable[Tensor]
) -> dict[Node, Tensor]:
    """Return the largest magnitude in each output channel of each of `nodes`, over all `batches`."""
    channel_absmax: dict[Node, Tensor] = {}
    for images in batches if nodes else ():
        for node, output in network.run_nodes(images):
            if node in nodes:
                batch_absmax = output.abs().flatten(0, -2).amax(0)
                channel_absmax[node] = batch_absmax.maximum(channel_absmax.get(node, batch_absmax))
    return channel_absmax


def _get_homogeneous_inputs(node: Node) -> list[Node]:
    """Return the inputs in which `node` is positively homogeneous.

    Multiplying one channel of these inputs by a positive factor multiplies that output channel by the same factor.
    """
    if isinstance(node, OperatorNode) and node.options.get("fusedActivationFunction") == graph.RELU6:
        return []
    if is_operator(node, "MUL"):
        # Only the larger operand is scaled. The other one is a gate, as in squeeze-and-excitation.
        larger_operand = max(node.inputs, key=lambda source: math.prod(source.shape))
        return [larger_operand] if node.inputs[0] is not node.inputs[1] else []
    is_homogeneous = is_spatial_operator(node) or isinstance(node, LeakyRelu) or is_operator(node, "ADD", "SUB", "RELU")
    return list(node.inputs) if is_homogeneous else []
