"""Converts a TFLite graph to IR nodes and optimizes it. Every pass preserves the outputs bit for bit."""

from firmware_gen.compiler.ir.nodes import MatmulNode, Node, NodeGraph, ReductionNode, SlidingWindowNode
from firmware_gen.compiler.passes.canonicalize import convert_linear_to_matmul, insert_broadcasts, insert_transposes
from firmware_gen.compiler.passes.data_movement import convert_to_gathers, fold_broadcasts
from firmware_gen.compiler.passes.dead_channels import remove_dead_channels
from firmware_gen.compiler.passes.decompose_convolutions import (
    decompose_transposed_convolutions,
    expand_depth_multipliers,
)
from firmware_gen.compiler.passes.fuse_lut import convert_to_luts, fuse_luts_into_producers
from firmware_gen.compiler.passes.int16_attention import (
    fuse_rhs_conversions,
    fuse_softmax_conversions,
    remove_int32_conversions,
)
from firmware_gen.compiler.passes.sliding_windows import (
    CONVOLUTION_KINDS,
    POOL_KINDS,
    compute_window_dims,
    fold_padding,
    fold_strides,
)
from firmware_gen.tflite.graph import Graph, Operator

REDUCTION_KINDS = ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "ARG_MAX", "ARG_MIN")


def optimize_graph(source_graph: Graph, fuse: bool, channel_multiple: int = 4) -> NodeGraph:
    """Return the IR graph that lowering takes. `source_graph` is not modified.

    If `fuse` is false, only the passes that lowering requires are run, so that each operator stays a separate layer.
    Dead-channel elimination keeps a multiple of `channel_multiple` channels, because the kernels are fastest with
    such a channel count.
    """
    nodes = list(map(_convert_to_node, source_graph.operators))
    graph = Graph(source_graph.input, source_graph.outputs, nodes, other_inputs=source_graph.other_inputs)
    remove_int32_conversions(graph)
    if fuse:
        fold_broadcasts(graph)
        fuse_rhs_conversions(graph)
        fuse_softmax_conversions(graph)
    graph = graph.prune_dead_operators()
    decompose_transposed_convolutions(graph)
    convert_linear_to_matmul(graph)
    insert_transposes(graph)
    insert_broadcasts(graph)
    if fuse:
        fold_padding(graph)
    convert_to_luts(graph, compose=fuse)
    graph = graph.prune_dead_operators()
    if fuse:
        remove_dead_channels(graph, channel_multiple)
        fuse_luts_into_producers(graph)
        fold_strides(graph)
    convert_to_gathers(graph, compose=fuse)
    expand_depth_multipliers(graph)
    return graph.prune_dead_operators()


def _convert_to_node(operator: Operator) -> Node:
    # The lists are copied because passes modify them in place.
    fields = operator.kind, list(operator.inputs), list(operator.outputs), operator.options
    if operator.kind in CONVOLUTION_KINDS + POOL_KINDS:
        y_dim, x_dim = compute_window_dims(operator)
        return SlidingWindowNode(*fields, y_dim=y_dim, x_dim=x_dim)
    if operator.kind in REDUCTION_KINDS:
        rank = len(operator.inputs[0].shape)
        return ReductionNode(*fields, axes=sorted({int(axis) % rank for axis in operator.inputs[1].values.ravel()}))
    if operator.kind == "BATCH_MATMUL":
        return MatmulNode(*fields)
    return Node(*fields)
