"""The last stage of graph construction: adds weight quantizers, and ties the activation quantizers that must agree."""

import math

import torch

from qat.quantization.activations import Activation
from qat.quantization.convolution import ConvNode
from qat.quantization.node_graph import NodeGraph
from qat.quantization.nodes import Node, OperatorNode, is_operator
from qat.quantization.quantized_convolution import QuantConvNode
from qat.quantization.quantizers import ActivationQuantizer


def insert_quantizers(graph: NodeGraph, weight_bits: int) -> None:
    """Quantize each convolution in `graph`, constrain the activation quantizers, and give every node a unique name."""
    for node in list(graph.nodes):
        if isinstance(node, ConvNode):
            graph.replace_node(node, QuantConvNode(node.name, node.shape, node.inputs[0], node.params, weight_bits))
        elif is_operator(node, "CONCATENATION"):
            tie_input_quantizers(graph, node)
        elif isinstance(node, Activation):
            limit_input_range(graph, node)
    graph.make_names_unique()


def limit_input_range(graph: NodeGraph, activation: Activation) -> None:
    """Limit the calibration range of a convolution's output to the range in which `activation` does not saturate.

    This applies only if `activation` is the convolution's only consumer.
    """
    producer = activation.inputs[0]
    if isinstance(producer, QuantConvNode) and graph.has_single_consumer(producer):
        producer.output_quantizer.range_min = activation.input_min
        producer.output_quantizer.range_max = activation.input_max
        producer.is_quantized_by_consumer = True


def tie_input_quantizers(graph: NodeGraph, concatenation: Node) -> None:
    """Give all inputs of `concatenation` one quantizer, because TFLite Micro needs equal scales and zero points."""
    inputs, shared_quantizer = list(concatenation.inputs), ActivationQuantizer()
    for index, source in enumerate(inputs):
        # A quantizer with a fixed scale and zero point cannot be replaced. Neither can a slice's quantizer, which is
        # shared with the whole tensor. In both cases, a QUANTIZE operator converts the input instead.
        is_slice = math.prod(source.shape) < math.prod(source.quantizer_owner.shape)
        if source.output_quantizer.is_fixed or is_slice:
            name = f"{concatenation.name}/part{index}"
            requantize = OperatorNode(name, source.shape, [source], shared_quantizer, "QUANTIZE", torch.clone)
            inputs[index] = graph.insert_before(concatenation, requantize)
    concatenation.inputs = tuple(inputs)
    replaced_quantizers = [source.output_quantizer for source in inputs]
    for node in graph.nodes:
        if node.quantizer in replaced_quantizers:
            node.quantizer = shared_quantizer
