"""Fuses elementwise subgraphs of one input into single nodes, and selects the cheapest operator for each.

A function such as SiLU is recognized by evaluating it on PROBE_INPUTS, so its spelling in the network's code does not
matter.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from firmware_gen.tflite.graph import NO_ACTIVATION, RELU, RELU6
from qat.quantization.activations import (
    PROBE_INPUTS,
    HardSwish,
    LeakyRelu,
    LutActivation,
    Sigmoid,
    Silu,
    Tanh,
    UnaryFunction,
    UnaryOp,
)
from qat.quantization.convolution import ConvNode
from qat.quantization.node_graph import NodeGraph
from qat.quantization.nodes import FUSED_ACTIVATIONS, Node, OperatorNode, is_operator, make_quantized_operator

ACTIVATION_NODE_TYPES: dict[UnaryFunction, Callable[[str, Node], Node]] = {
    functional.silu: Silu,
    functional.hardswish: HardSwish,
    torch.sigmoid: Sigmoid,
    torch.tanh: Tanh,
}


def fuse_unary_chain(graph: NodeGraph, last_node: Node) -> None:
    """Fuse into one `UnaryOp` the largest single-input elementwise subgraph that ends at `last_node`.

    For example, `x * relu6(x + 3) / 6` would otherwise be four nodes, each with its own quantization error.
    """
    if not _is_elementwise(last_node):
        return
    members, chain_input = [last_node], None
    while True:
        external_inputs = {source for member in members for source in member.inputs} - set(members)
        if len(external_inputs) == 1 and len(members) > 1:
            chain_input, chain = next(iter(external_inputs)), list(members)
        candidate = max(external_inputs, key=graph.nodes.index)
        if not (_is_elementwise(candidate) and set(graph.get_consumers(candidate)) <= set(members)):
            break
        members.insert(0, candidate)
    if chain_input is not None:
        graph.replace_node(last_node, UnaryOp(last_node.name, chain_input, _compose_chain(chain_input, chain)))


def _is_elementwise(node: Node) -> bool:
    """Return whether `node` applies the same scalar function to every element."""
    if isinstance(node, ConvNode):
        weight, bias = node.params.weight, node.params.bias
        return node.params.is_channel_affine and bool((weight == weight[0]).all() and (bias == bias[0]).all())
    return isinstance(node, UnaryOp) or is_operator(node, "ADD", "SUB", "MUL")


def _compose_chain(chain_input: Node, chain: list[Node]) -> UnaryFunction:
    """Return the function that `chain` computes from `chain_input`.

    The function refers to operands by index and not by node, because later passes change the inputs of nodes.
    """
    indices = {node: index for index, node in enumerate([chain_input, *chain])}
    operations = [(_get_elementwise_function(node), [indices[source] for source in node.inputs]) for node in chain]

    def evaluate_chain(x: Tensor) -> Tensor:
        values = [x]
        for function, operand_indices in operations:
            values.append(function(*(values[index] for index in operand_indices)))
        return values[-1]

    return evaluate_chain


def _get_elementwise_function(node: Node) -> Callable[..., Tensor]:
    if isinstance(node, ConvNode):
        scale, offset = float(node.params.weight[0]), float(node.params.bias[0])
        return lambda x: x * scale + offset
    assert isinstance(node, UnaryOp | OperatorNode)
    return node.function


def select_unary_operator(graph: NodeGraph, node: Node) -> None:
    """Replace a `UnaryOp` with its producer's fused activation if possible, and otherwise with a quantized node."""
    if not isinstance(node, UnaryOp):
        return
    if activation := _find_fusable_activation(graph, node):
        graph.replace_node(node, _copy_with_activation(node.inputs[0], activation))
    else:
        graph.replace_node(node, _make_activation_node(node))


def _find_fusable_activation(graph: NodeGraph, node: UnaryOp) -> int:
    """Return RELU or RELU6 if `node` is that function and can be fused into its producer, or else NO_ACTIVATION."""
    producer = node.inputs[0]
    if isinstance(producer, ConvNode):
        can_fuse = not producer.params.activation
    else:
        can_fuse = (
            isinstance(producer, OperatorNode) and producer.kind in ("ADD", "SUB", "MUL") and not producer.options
        )
    if can_fuse and graph.has_single_consumer(producer):
        for activation in (RELU, RELU6):
            if _matches_function(node, FUSED_ACTIVATIONS[activation]):
                return activation
    return NO_ACTIVATION


def _copy_with_activation(node: Node, activation: int) -> Node:
    if isinstance(node, ConvNode):
        return ConvNode(node.name, node.shape, node.inputs[0], replace(node.params, activation=activation))
    assert isinstance(node, OperatorNode)
    return make_quantized_operator(
        node.name, node.shape, node.inputs, node.kind, node.function, fusedActivationFunction=activation
    )


def _make_activation_node(node: UnaryOp) -> Node:
    """Return a quantized node for `node.function`: a TFLite Micro operator if one matches, or else a lookup table."""
    source = node.inputs[0]
    if _matches_function(node, torch.relu):
        return make_quantized_operator(node.name, node.shape, [source], "RELU", torch.relu)
    negative_slope = -float(node.function(torch.tensor(-1.0)))
    if 0 < negative_slope < 1 and _matches_function(node, lambda x: functional.leaky_relu(x, negative_slope)):
        return LeakyRelu(node.name, source, negative_slope)
    for function, node_type in ACTIVATION_NODE_TYPES.items():
        if _matches_function(node, function):
            return node_type(node.name, source)
    return LutActivation(node.name, source, node.function)


def _matches_function(node: UnaryOp, function: UnaryFunction) -> bool:
    return torch.allclose(node.function(PROBE_INPUTS), function(PROBE_INPUTS), rtol=1e-5, atol=1e-5)
