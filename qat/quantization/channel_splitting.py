"""Splits a convolution, its activation function and the following depthwise convolution into parallel branches.

In MobileNetV3's first layer, one channel's range is hundreds of times smaller than another's, and the depthwise
convolution compensates for the difference. One scale for the whole tensor rounds the small channel to a constant.
Equalization cannot help, because hard-swish and SiLU are not scale-equivariant. After the split, each branch holds
channels of similar range and has its own scales:

    conv -> activation -> depthwise    becomes    conv[0:5]  -> activation -> depthwise[0:5]  -+-> concatenation
                                                  conv[5:16] -> activation -> depthwise[5:16] -+

The float function, the weight count and the number of multiply-accumulates are unchanged.
"""

from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from qat.quantization.activations import Activation
from qat.quantization.channel_groups import ChannelGroup, find_channel_groups, is_spatial_operator
from qat.quantization.insert_quantizers import limit_input_range, tie_input_quantizers
from qat.quantization.node_graph import NodeGraph
from qat.quantization.nodes import Node, OperatorNode, is_operator
from qat.quantization.quantized_convolution import QuantConvNode
from qat.quantization.sensitivity import ChannelStatistics, compute_rounding_variance

MAX_BRANCH_COUNT = 4
# Each branch costs latency, so it must remove at least this much noise, as a fraction of the variance of the logits.
MIN_NOISE_REDUCTION = 0.002


def split_imbalanced_layers(graph: NodeGraph, statistics: dict[Node, ChannelStatistics]) -> None:
    """Split each chain of `graph` in which separate scales remove enough noise. Call this before calibration."""
    for group in find_channel_groups(graph.nodes, _is_dense_convolution, _get_channelwise_inputs):
        # The channels of a group have one order, which can suit only one chain.
        depthwise = next((node for node in group.members if _ends_splittable_chain(graph, node)), None)
        if isinstance(depthwise, QuantConvNode):
            order, boundaries = _partition_channels(depthwise.inputs[0], statistics)
            if len(boundaries) > 2:
                _permute_channels(group, order)
                _split_chain(graph, depthwise, boundaries)
    graph.make_names_unique()


def _is_dense_convolution(node: Node) -> bool:
    return isinstance(node, QuantConvNode) and node.params.groups == 1


def _get_channelwise_inputs(node: Node) -> list[Node]:
    """Return the inputs of `node` in which each channel affects only the output channel with the same index."""
    is_elementwise = isinstance(node, Activation) or is_operator(node, "ADD", "SUB", "MUL", "RELU")
    is_depthwise = isinstance(node, QuantConvNode) and node.params.is_depthwise
    return list(node.inputs) if is_elementwise or is_depthwise or is_spatial_operator(node) else []


def _ends_splittable_chain(graph: NodeGraph, node: Node) -> bool:
    if not (isinstance(node, QuantConvNode) and node.params.is_depthwise):
        return False
    activation = node.inputs[0]
    return (
        isinstance(activation, Activation)
        and _is_dense_convolution(activation.inputs[0])
        and graph.has_single_consumer(activation)
        and graph.has_single_consumer(activation.inputs[0])
    )


def _partition_channels(activation: Node, statistics: dict[Node, ChannelStatistics]) -> tuple[Tensor, list[int]]:
    """Return the channels in ascending order of range, and the indices in that order at which branches start or end."""
    output = statistics[activation]
    order = (output.maximum.relu() - output.minimum.clamp(max=0)).argsort(stable=True)
    noise = sum(_estimate_branch_noise(node, statistics[node], order) for node in (activation.inputs[0], activation))
    assert isinstance(noise, Tensor)
    # Dynamic programming: `least_noise[end]` is for the channels before `end`, in the branches `boundaries[end]`.
    least_noise, boundaries = noise[0], [[0, end] for end in range(len(order) + 1)]
    best_cost, best_boundaries = float(least_noise[-1]), boundaries[-1]
    for extra_branch_count in range(1, MAX_BRANCH_COUNT):
        least_noise, starts = (least_noise[:, None] + noise).min(0)
        boundaries = [[*boundaries[start], end] for end, start in enumerate(starts.tolist())]
        if (cost := float(least_noise[-1]) + extra_branch_count * MIN_NOISE_REDUCTION) < best_cost:
            best_cost, best_boundaries = cost, boundaries[-1]
    return order, best_boundaries


def _estimate_branch_noise(node: Node, statistics: ChannelStatistics, order: Tensor) -> Tensor:
    """Return [start, end]: the logit noise if the channels `order[start:end]` of `node` share one scale.

    It is infinite unless start < end.
    """
    quantizer, channel_count = node.output_quantizer, len(order)
    upper_bounds = statistics.maximum[order].clamp(max=quantizer.range_max).relu()
    lower_bounds = (-statistics.minimum[order]).clamp(max=-quantizer.range_min).relu()
    range_widths = sum(
        bounds.expand(channel_count, -1).triu().cummax(1).values for bounds in (upper_bounds, lower_bounds)
    )
    assert isinstance(range_widths, Tensor)
    sensitivities = statistics.sensitivity[order].expand(channel_count, -1).triu().cumsum(1)
    noise = torch.nn.functional.pad(compute_rounding_variance(range_widths) * sensitivities, (1, 0, 0, 1))
    return noise.masked_fill(torch.ones_like(noise, dtype=torch.bool).tril(), torch.inf)


@torch.no_grad()
def _permute_channels(group: ChannelGroup, order: Tensor) -> None:
    for consumer in group.consumers:
        assert isinstance(consumer, QuantConvNode)
        consumer.layer.weight.copy_(consumer.layer.weight[:, order])
        consumer.mask = None if consumer.mask is None else consumer.mask[:, order]
    for member in group.members:
        # The report compares tensors with those of the float network by name, and must not match these.
        member.name += "/sorted"
        if isinstance(member, QuantConvNode):
            member.layer.weight.copy_(member.layer.weight[order])
            member.layer.bias.copy_(member.layer.bias[order])
            member.mask = None if member.mask is None else member.mask[order]


def _split_chain(graph: NodeGraph, depthwise: QuantConvNode, boundaries: list[int]) -> None:
    activation = depthwise.inputs[0]
    convolution = activation.inputs[0]
    assert isinstance(activation, Activation) and isinstance(convolution, QuantConvNode)
    branches = []
    for index, (start, end) in enumerate(pairwise(boundaries)):
        first = _slice_convolution(convolution, convolution.inputs[0], slice(start, end), index)
        second = activation.copy_with_input(f"{activation.name}{index}", first)
        branches.append((first, second, _slice_convolution(depthwise, second, slice(start, end), index)))
    concatenation = OperatorNode(
        depthwise.name,
        depthwise.shape,
        [branch[-1] for branch in branches],
        None,
        "CONCATENATION",
        lambda *values: torch.cat(values, -1),
        axis=len(depthwise.shape) - 1,
    )
    graph.replace_node(depthwise, *(node for branch in branches for node in branch), concatenation)
    tie_input_quantizers(graph, concatenation)
    # An activation function after `depthwise` has limited its range to where that function does not saturate.
    concatenation.output_quantizer.range_min = depthwise.output_quantizer.range_min
    concatenation.output_quantizer.range_max = depthwise.output_quantizer.range_max
    for _, branch_activation, _ in branches:
        limit_input_range(graph, branch_activation)


def _slice_convolution(node: QuantConvNode, source: Node, channels: slice, index: int) -> QuantConvNode:
    """Return a convolution of `source` that computes the output `channels` of `node`."""
    weight, bias = node.layer.weight.detach()[channels], node.layer.bias.detach()[channels]
    params = replace(node.params, weight=weight, bias=bias, groups=len(weight) if node.params.is_depthwise else 1)
    sliced_node = QuantConvNode(f"{node.name}{index}", (*node.shape[:-1], len(weight)), source, params, node.bits)
    sliced_node.mask = None if node.mask is None else node.mask[channels]
    return sliced_node
