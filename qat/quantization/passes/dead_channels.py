"""Removes dead channels: those for which every consumer has only zero weights. Structured pruning produces them."""

from dataclasses import replace

import torch

from qat.quantization.activations import UnaryOp
from qat.quantization.channel_groups import ChannelGroup, find_channel_groups, is_spatial_operator
from qat.quantization.convolution import ConvNode
from qat.quantization.node_graph import NodeGraph
from qat.quantization.nodes import Node, is_operator


def find_prunable_groups(graph: NodeGraph) -> list[ChannelGroup]:
    """Return the groups of tensors whose channels correspond, and from which any channel can be removed."""
    return find_channel_groups(graph.nodes, _is_dense_convolution, _get_channelwise_inputs)


def remove_dead_channels(graph: NodeGraph) -> None:
    for group in find_prunable_groups(graph):
        consumers = [node for node in group.consumers if isinstance(node, ConvNode)]
        live_mask = torch.stack([consumer.params.weight.any((0, 2, 3)) for consumer in consumers]).any(0)
        if live_mask.all() or not live_mask.any():
            continue
        for consumer in consumers:
            consumer.params = replace(consumer.params, weight=consumer.params.weight[:, live_mask])
        for member in group.members:
            member.shape = *member.shape[:-1], int(live_mask.sum())
            if isinstance(member, ConvNode):
                weight, bias = member.params.weight[live_mask], member.params.bias[live_mask]
                groups = 1 if _is_dense_convolution(member) else member.shape[-1]
                member.params = replace(member.params, weight=weight, bias=bias, groups=groups)


def _is_dense_convolution(node: Node) -> bool:
    return isinstance(node, ConvNode) and node.params.groups == 1


def _get_channelwise_inputs(node: Node) -> list[Node]:
    """Return the inputs of `node` in which each channel affects only the output channel with the same index."""
    if is_operator(node, "BATCH_MATMUL"):
        return [node.inputs[1]]
    is_elementwise = isinstance(node, UnaryOp) or is_operator(node, "ADD", "SUB", "MUL")
    is_depthwise = isinstance(node, ConvNode) and node.params.is_depthwise
    return list(node.inputs) if is_elementwise or is_depthwise or is_spatial_operator(node) else []
