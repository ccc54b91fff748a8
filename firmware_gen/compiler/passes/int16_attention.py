"""Removes or fuses the QUANTIZE operators that TFLM and LiteRT require around int16 attention."""

import numpy as np

from firmware_gen.compiler.ir.elementwise import INT8_VALUES, compute_conversion_multiplier, evaluate_elementwise
from firmware_gen.compiler.ir.nodes import Int16Conversion, MatmulNode, Node, NodeGraph
from firmware_gen.tflite.supported_operators import is_quantize_to_int32


def remove_int32_conversions(graph: NodeGraph) -> None:
    """Remove each QUANTIZE whose output is int32. It only subtracts the zero point, which its consumer can do too."""
    replacements = {node.output: node.inputs[0] for node in graph.operators if is_quantize_to_int32(node)}
    graph.operators = [node for node in graph.operators if not is_quantize_to_int32(node)]
    for node in graph.operators:
        node.inputs = [replacements.get(tensor, tensor) for tensor in node.inputs]


def fuse_rhs_conversions(graph: NodeGraph) -> None:
    """Make each int16 matmul read its int8 right-hand side directly, if the conversion to int16 is an exact multiply.

    The .tflite file has the conversion because TFLM multiplies int16 only by int16. Reading the int8 values instead
    halves the operand's RAM, and suits the kernels' SIMD instructions.
    """
    producers = graph.find_producers()
    for node in graph.operators:
        if not isinstance(node, MatmulNode) or node.output.dtype != np.int16:
            continue
        conversion = producers.get(node.inputs[1])
        if not (conversion and conversion.kind == "QUANTIZE" and conversion.inputs[0].dtype == np.int8):
            continue
        int8_rhs = conversion.inputs[0]
        converted_values = evaluate_elementwise(conversion, INT8_VALUES).astype(np.int64)
        scale_factor = int(converted_values[1] - converted_values[0])
        if (converted_values == scale_factor * (INT8_VALUES.astype(np.int64) - int8_rhs.zero_point)).all():
            node.rhs_conversion = Int16Conversion(conversion.output, scale_factor)
            node.inputs[1] = int8_rhs


def fuse_softmax_conversions(graph: NodeGraph) -> None:
    """Fuse an int16 QUANTIZE into the SOFTMAX that produces its input, if that input has no other consumer."""
    producers, consumer_counts = graph.find_producers(), graph.count_consumers()
    for conversion in list(filter(_is_fusable_int16_conversion, graph.operators)):
        producer = producers.get(conversion.inputs[0])
        if producer and producer.kind == "SOFTMAX" and consumer_counts[conversion.inputs[0]] == 1:
            producer.fuse_conversion(conversion)
            graph.operators.remove(conversion)


def _is_fusable_int16_conversion(node: Node) -> bool:
    is_int16_conversion = node.kind == "QUANTIZE" and node.inputs[0].dtype == node.output.dtype == np.int16
    # The softmax kernel interprets a multiplier of 0 as "no conversion".
    return is_int16_conversion and compute_conversion_multiplier(node).multiplier != 0
