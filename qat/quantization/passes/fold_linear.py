"""Passes that fold, merge and reorder linear operators.

A layout operator here is a reshape or a transpose that leaves the channel axis unchanged. Convolutions are folded
across layout operators, and the layout operators are then recreated with the new channel count. A `ConvNode` represents
a convolution, a linear layer, or a per-channel scale and offset.
"""

import math

import torch

from qat.quantization.convolution import ConvNode, ConvParams
from qat.quantization.node_graph import NodeGraph
from qat.quantization.nodes import (
    Node,
    OperatorNode,
    Reshape,
    Transpose,
    is_operator,
    make_matmul,
    make_quantized_operator,
    make_reduction,
)

# The cost of a quantized ADD for one element, in multiply-accumulates (MACs).
ADD_COST_MACS = 16


def fold_affine_into_producer(graph: NodeGraph, node: Node) -> None:
    """Fold a per-channel scale and offset, such as a BatchNorm, into the preceding convolution."""
    if not (isinstance(node, ConvNode) and node.params.is_channel_affine):
        return
    if producer := _find_exclusive_producer(graph, node.inputs[0]):
        _replace_with_composition(graph, producer, node, producer.name)


def merge_convolutions(graph: NodeGraph, node: Node) -> None:
    """Merge a linear layer into the preceding convolution, if that does not increase the number of weights."""
    if isinstance(node, ConvNode):
        producer = _find_exclusive_producer(graph, node.inputs[0])
        if producer and _is_merge_profitable(producer.params, node.params):
            _replace_with_composition(graph, producer, node, node.name)


def fold_affine_into_consumers(graph: NodeGraph, node: Node) -> None:
    """Fold a per-channel scale and offset, such as a LayerNorm's, into all convolutions that consume `node`."""
    affine, layout_operators = _skip_layout_operators(graph, node)
    if not (isinstance(affine, ConvNode) and affine.params.is_channel_affine):
        return
    if layout_operators and not graph.has_single_consumer(affine):
        return
    consumers = graph.get_consumers(node)
    if not (consumers and all(_can_absorb_affine(consumer, affine.params) for consumer in consumers)):
        return
    source = affine.inputs[0]
    for layout_operator in _copy_layout_operators(layout_operators, source):
        source = graph.insert_before(consumers[0], layout_operator)
    for consumer in consumers:
        assert isinstance(consumer, ConvNode)
        params = affine.params.compose_with(consumer.params)
        graph.replace_node(consumer, ConvNode(consumer.name, consumer.shape, source, params))


def hoist_average(graph: NodeGraph, average: Node) -> None:
    """Rewrite `average(linear(x))` as `linear(average(x))`, if that needs fewer MACs.

    The two are equal for any average whose weights sum to 1: a MEAN, or attention's `softmax(scores) @ values`.
    """
    is_attention = is_operator(average, "BATCH_MATMUL") and is_operator(_skip_reshape(average.inputs[0]), "SOFTMAX")
    if not (is_attention or is_operator(average, "MEAN")):
        return
    linear = average.inputs[-1]
    if not (isinstance(linear, ConvNode) and (linear.params.is_fully_connected or linear.params.is_channel_affine)):
        return
    if not graph.has_single_consumer(linear):
        return
    assert isinstance(average, OperatorNode)
    source = linear.inputs[0]
    if is_attention:
        probabilities = average.inputs[0]
        new_average = make_matmul(average.name, probabilities, source)
        macs_per_channel = math.prod(average.shape[:-1]) * probabilities.shape[-1]
    else:
        axes = average.constants["axes"]
        assert isinstance(axes, list)
        if len(source.shape) - 1 in axes:
            return
        new_average = make_reduction(average.name, source, "mean", axes, average.options["keepDims"])
        macs_per_channel = math.prod(source.shape[:-1])
    new_linear = ConvNode.create_pointwise(linear.name, new_average, linear.params)
    old_macs = linear.mac_count + macs_per_channel * linear.shape[-1]
    new_macs = new_linear.mac_count + macs_per_channel * source.shape[-1]
    if new_macs < old_macs:
        graph.replace_node(average, new_average, new_linear)


def split_linear_over_concatenation(graph: NodeGraph, linear: Node) -> None:
    """Rewrite `linear(concatenate(a, b))` as `linear_a(a) + linear_b(b)`.

    The new layers can then be merged into the producers of `a` and `b`. The rewrite is done only if the MACs that
    this saves exceed the cost of the ADD.
    """
    if not (isinstance(linear, ConvNode) and linear.params.is_fully_connected):
        return
    concatenation = linear.inputs[0]
    operands = concatenation.inputs
    if not (is_operator(concatenation, "CONCATENATION") and len(operands) == 2):
        return
    is_along_channels = operands[0].shape[-1] != concatenation.shape[-1]
    if not (is_along_channels and graph.has_single_consumer(concatenation)):
        return
    weights = torch.split(linear.params.weight, [operand.shape[-1] for operand in operands], 1)
    bias = linear.params.bias
    split_params = ConvParams(weights[0], bias), ConvParams(weights[1], torch.zeros_like(bias))
    saved_macs = 0
    for operand, params in zip(operands, split_params, strict=True):
        if (producer := _find_exclusive_producer(graph, operand)) and _is_merge_profitable(producer.params, params):
            merged_params = producer.params.compose_with(params)
            saved_macs += producer.params.weight.numel() + params.weight.numel() - merged_params.weight.numel()
    if saved_macs > ADD_COST_MACS * linear.shape[-1]:
        terms: list[Node] = [
            ConvNode.create_pointwise(f"{linear.name}/part{index}", operand, params)
            for index, (operand, params) in enumerate(zip(operands, split_params, strict=True))
        ]
        graph.replace_node(linear, *terms, make_quantized_operator(linear.name, linear.shape, terms, "ADD", torch.add))


def _replace_with_composition(graph: NodeGraph, first: ConvNode, second: ConvNode, name: str) -> None:
    """Replace `first` and `second` with one convolution. Any layout operators between them are moved after it."""
    shape = *first.shape[:-1], second.shape[-1]
    merged = ConvNode(name, shape, first.inputs[0], first.params.compose_with(second.params))
    _, layout_operators = _skip_layout_operators(graph, second.inputs[0])
    graph.replace_node(second, merged, *_copy_layout_operators(layout_operators, merged))


def _find_exclusive_producer(graph: NodeGraph, node: Node) -> ConvNode | None:
    """Return the convolution that produces `node`, skipping any layout operators.

    Return None if there is no such convolution, or if its result has more than one consumer.
    """
    producer, _ = _skip_layout_operators(graph, node)
    if isinstance(producer, ConvNode) and graph.has_single_consumer(producer) and graph.has_single_consumer(node):
        return producer
    return None


def _is_merge_profitable(first: ConvParams, second: ConvParams) -> bool:
    """Return whether `first` and `second` can be merged without increasing the number of weights.

    A merge that leaves the number of weights unchanged is still profitable, because it saves a requantization.
    """
    if first.is_channel_affine or first.groups > 1 or not second.is_fully_connected:
        return False
    merged_weight_count = len(second.weight) * first.weight[0].numel()
    return merged_weight_count <= first.weight.numel() + second.weight.numel()


def _can_absorb_affine(consumer: Node, affine: ConvParams) -> bool:
    # A padded convolution cannot absorb an offset: its bias would also apply the offset to the zero padding.
    return isinstance(consumer, ConvNode) and not (any(consumer.params.padding) and affine.bias.any())


def _skip_reshape(node: Node) -> Node:
    """Return the input of `node` if it is a reshape that keeps the last axis, and otherwise `node`."""
    return node.inputs[0] if isinstance(node, Reshape) and node.shape[-1] == node.inputs[0].shape[-1] else node


def _skip_layout_operators(graph: NodeGraph, node: Node) -> tuple[Node, list[Node]]:
    """Return the input of the chain of layout operators that ends at `node`, and that chain in execution order."""
    layout_operators: list[Node] = []
    while isinstance(node, Reshape | Transpose) and (not layout_operators or graph.has_single_consumer(node)):
        keeps_last_axis = not isinstance(node, Transpose) or node.permutation[-1] == len(node.permutation) - 1
        if not (keeps_last_axis and node.shape[-1] == node.inputs[0].shape[-1]):
            break
        layout_operators.insert(0, node)
        node = node.inputs[0]
    return node, layout_operators


def _copy_layout_operators(layout_operators: list[Node], source: Node) -> list[Node]:
    """Return a copy of the chain `layout_operators`, with `source` as its input and the channel count of `source`."""
    copies: list[Node] = []
    for original in layout_operators:
        shape = *original.shape[:-1], source.shape[-1]
        if isinstance(original, Transpose):
            source = Transpose(original.name, shape, source, original.permutation)
        else:
            source = Reshape(original.name, shape, [source], None)
        copies.append(source)
    return copies
