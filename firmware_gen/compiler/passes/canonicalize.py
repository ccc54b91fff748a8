"""Makes implicit matmuls, transposes and broadcasts explicit, so that each kernel needs only one operand layout."""

import numpy as np

from firmware_gen.compiler.ir.nodes import MatmulNode, Node, NodeGraph, ReductionNode
from firmware_gen.compiler.ir.tiling import MR
from firmware_gen.tflite.graph import make_int32_constant
from firmware_gen.tflite.supported_operators import has_computed_weights


def convert_linear_to_matmul(graph: NodeGraph) -> None:
    """If the weights of a FULLY_CONNECTED are an activation, replace it with the BATCH_MATMUL `input @ weights.T`."""
    nodes: list[Node] = []
    for node in graph.operators:
        if not has_computed_weights(node):
            nodes.append(node)
            continue
        source, weights = node.inputs[:2]
        output_channels, depth = weights.shape
        row_count = source.size // depth
        lhs = source.derive_activation(f"{source.name}/rows", (row_count, depth))
        product = node.output.derive_activation(node.output.name, (row_count, output_channels))
        nodes += [
            Node("RESHAPE", [source], [lhs]),
            MatmulNode("BATCH_MATMUL", [lhs, weights], [product], {"adjX": False, "adjY": True}),
            Node("RESHAPE", [product], node.outputs),
        ]
    graph.operators = nodes


def insert_transposes(graph: NodeGraph) -> None:
    """Transpose the inputs of matmuls and reductions to the layouts that their kernels read."""
    nodes: list[Node] = []
    for node in graph.operators:
        if isinstance(node, MatmulNode):
            nodes += _transpose_matmul_operands(node)
        elif isinstance(node, ReductionNode):
            nodes += _make_reduced_axes_adjacent(node)
        nodes.append(node)
    graph.operators = nodes


def insert_broadcasts(graph: NodeGraph) -> None:
    """Broadcast the non-constant operands of each DIV explicitly, because its kernel broadcasts only constants."""
    nodes: list[Node] = []
    for node in graph.operators:
        for index, source in enumerate(node.inputs):
            if node.kind == "DIV" and source.data is None and source.size != node.output.size:
                node.inputs[index] = source.derive_activation(f"{source.name}/broadcast", node.output.shape)
                nodes.append(Node("BROADCAST_TO", [source], [node.inputs[index]]))
        nodes.append(node)
    graph.operators = nodes


def uses_transposed_rhs(matmul: MatmulNode) -> bool:
    """Return whether the kernel for `matmul` reads its right-hand side in column-major order.

    That layout is faster if the output has at least `MR` rows. A GEMM micro-kernel computes `MR` rows at a time.
    """
    has_enough_rows = matmul.output.shape[-2] >= MR
    return matmul.inputs[1].dtype == np.int8 and (has_enough_rows or matmul.rhs_conversion is not None)


def _transpose_matmul_operands(matmul: MatmulNode) -> list[Node]:
    # adjX and adjY state whether the file stores the left-hand and the right-hand side transposed.
    needs_transpose = matmul.options["adjX"], matmul.options["adjY"] != uses_transposed_rhs(matmul)
    transposes = []
    for index in (0, 1):
        if needs_transpose[index]:
            *batch_axes, row_axis, column_axis = range(len(matmul.inputs[index].shape))
            transposes.append(_transpose_input(matmul, index, [*batch_axes, column_axis, row_axis]))
    return transposes


def _make_reduced_axes_adjacent(reduction: ReductionNode) -> list[Node]:
    """Move the reduced axes next to the first of them, so that the input has the layout [outer, reduced, inner].

    For ARG_MAX and ARG_MIN, the reduced axis is moved to the end, because their kernel reduces only the last axis.
    Returns the TRANSPOSE node, if one is needed.
    """
    rank, reduced_axes = len(reduction.inputs[0].shape), reduction.axes
    first_axis = reduced_axes[0] if reduced_axes else rank
    if reduction.output.dtype == np.int32:
        first_axis = rank - 1
    kept_axes = [axis for axis in range(rank) if axis not in reduced_axes]
    permutation = [*kept_axes[:first_axis], *reduced_axes, *kept_axes[first_axis:]]
    reduction.axes = list(range(first_axis, first_axis + len(reduced_axes)))
    return [] if permutation == sorted(permutation) else [_transpose_input(reduction, 0, permutation)]


def _transpose_input(node: Node, input_index: int, permutation: list[int]) -> Node:
    """Replace input `input_index` of `node` with its transpose, and return the TRANSPOSE node that computes it."""
    source = node.inputs[input_index]
    shape = tuple(source.shape[axis] for axis in permutation)
    node.inputs[input_index] = source.derive_activation(f"{source.name}/transposed", shape)
    return Node("TRANSPOSE", [source, make_int32_constant("order", permutation)], [node.inputs[input_index]])
