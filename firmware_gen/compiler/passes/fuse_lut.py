"""Replaces each chain of elementwise operators on a single 8-bit tensor with a 256-entry lookup table (LUT).

For example, SiLU is `x * LOGISTIC(x)`. Both operators depend only on `x`, so they become one LUT, which is then fused
into the epilogue of the convolution that produces `x`.
"""

from typing import NamedTuple

import numpy as np

from firmware_gen.compiler.ir.elementwise import (
    BINARY_KINDS,
    INT8_VALUES,
    LOOKUP_KINDS,
    UNARY_FUNCTIONS,
    evaluate_elementwise,
)
from firmware_gen.compiler.ir.nodes import LutNode, Node, NodeGraph
from firmware_gen.compiler.passes.sliding_windows import CONVOLUTION_KINDS
from firmware_gen.tflite.graph import Tensor
from firmware_gen.tflite.supported_operators import get_data_inputs, is_table_lookup
from firmware_gen.utils.arrays import Array

# The operators whose kernels can apply a LUT in their epilogue.
LUT_EPILOGUE_KINDS = (*CONVOLUTION_KINDS, "FULLY_CONNECTED", *BINARY_KINDS)


class _Lut(NamedTuple):
    """A tensor as a function of the 8-bit tensor `source`. `entries` has the result for each of the 256 inputs."""

    source: Tensor
    entries: Array


def convert_to_luts(graph: NodeGraph, compose: bool) -> None:
    """Replace each node that is a function of one 8-bit tensor with a `LutNode`.

    With `compose`, a chain of such nodes is composed into the LUT of its last node. The earlier nodes become dead code.
    """
    luts: dict[Tensor, _Lut] = {}
    for index, node in enumerate(graph.operators):
        if lut := _tabulate_node(node, luts):
            graph.operators[index] = LutNode("TABLE", [lut.source], node.outputs, entries=lut.entries)
            # No kernel reads int32 activations, so a node with an int32 output is always composed with its consumer.
            if compose or lut.entries.dtype == np.int32:
                luts[node.output] = lut


def _tabulate_node(node: Node, luts: dict[Tensor, _Lut]) -> _Lut | None:
    """Return the LUT for the output of `node`, composed with the `luts` of its inputs, or None if it has no LUT."""
    if node.kind not in (*UNARY_FUNCTIONS, *BINARY_KINDS, *LOOKUP_KINDS):
        return None
    if node.kind == "GATHER" and not is_table_lookup(node):
        return None
    data_inputs = get_data_inputs(node)
    if data_inputs[0].dtype.itemsize > 1 and data_inputs[0] not in luts:
        return None
    # A scalar constant is folded into the entries, so it does not count as a variable.
    variables = [tensor for tensor in data_inputs if tensor.data is None or tensor.size > 1] or data_inputs[:1]
    input_luts = {tensor: luts.get(tensor) or _Lut(tensor, INT8_VALUES.view(tensor.dtype)) for tensor in variables}
    sources = {lut.source for lut in input_luts.values()}
    if len(sources) > 1:
        return None
    operands = [input_luts[tensor].entries if tensor in input_luts else tensor.values.ravel() for tensor in node.inputs]
    return _Lut(sources.pop(), evaluate_elementwise(node, *operands))


def fuse_luts_into_producers(graph: NodeGraph) -> None:
    """Move each int8 LUT into the epilogue of the node that produces its input, if that input has no other consumer."""
    producers, consumer_counts = graph.find_producers(), graph.count_consumers()
    for lut_node in [node for node in graph.operators if isinstance(node, LutNode)]:
        source = lut_node.inputs[0]
        producer = producers.get(source)
        has_same_layout = lut_node.output.dtype == np.int8 and lut_node.output.shape == source.shape
        if producer and producer.kind in LUT_EPILOGUE_KINDS and consumer_counts[source] == 1 and has_same_layout:
            producer.fuse_lut(lut_node)
            graph.operators.remove(lut_node)
