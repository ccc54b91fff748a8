"""Finds groups of tensors whose channels correspond one to one.

Pruning or rescaling a channel preserves the network's function only if it is done in every tensor of the group.
A group starts and ends at boundary layers. These layers, such as convolutions, have weights that can absorb a change to
their input or output channels.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from qat.quantization.nodes import Node, OperatorNode, Reshape, Transpose, is_operator
from qat.quantization.pooling import Pool


@dataclass(eq=False)
class ChannelGroup:
    # The nodes whose outputs have these channels.
    members: list[Node]
    # The boundary layers that take a member as their input.
    consumers: list[Node] = field(default_factory=list)
    # Whether the channels start and end only at boundary layers. Only such a group can be pruned or rescaled.
    is_closed: bool = True


def find_channel_groups(
    nodes: list[Node], is_boundary_layer: Callable[[Node], bool], get_coupled_inputs: Callable[[Node], list[Node]]
) -> list[ChannelGroup]:
    """Return the groups whose channels are produced and consumed only by boundary layers.

    For a node that is not a boundary layer, `get_coupled_inputs` returns the inputs whose channels correspond to the
    node's output channels.
    """
    groups: dict[Node, ChannelGroup] = {}
    for node in nodes:
        coupled_inputs = [] if is_boundary_layer(node) else get_coupled_inputs(node)
        if any(source.shape[-1] != node.shape[-1] for source in coupled_inputs):
            coupled_inputs = []
        group = groups[node] = ChannelGroup([node], is_closed=bool(coupled_inputs) or is_boundary_layer(node))
        for input_group in dict.fromkeys(groups[source] for source in coupled_inputs):
            group.members += input_group.members
            group.consumers += input_group.consumers
            group.is_closed &= input_group.is_closed
            groups.update(dict.fromkeys(input_group.members, group))
        for source in node.inputs:
            if is_boundary_layer(node):
                groups[source].consumers.append(node)
            elif source not in coupled_inputs:
                groups[source].is_closed = False
    # The channels of the last node are the classes.
    groups[nodes[-1]].is_closed = False
    return [group for group in dict.fromkeys(groups.values()) if group.is_closed]


def is_spatial_operator(node: Node) -> bool:
    """Return whether `node` only rearranges, pads, pools or reduces axes other than the last one.

    The result is True for every Reshape and PAD, so the caller must also check that the channel count is unchanged.
    """
    channel_axis = len(node.inputs[0].shape) - 1 if node.inputs else 0
    if isinstance(node, Transpose):
        return node.permutation[-1] == channel_axis
    if is_operator(node, "MEAN", "SUM"):
        assert isinstance(node, OperatorNode) and isinstance(node.constants["axes"], list)
        return channel_axis not in node.constants["axes"]
    return isinstance(node, Reshape | Pool) or is_operator(node, "PAD")
