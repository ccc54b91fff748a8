"""Optimization passes on the float graph. Each preserves the graph's function and reduces the work on the device."""

from collections.abc import Callable

from qat.quantization.node_graph import NodeGraph
from qat.quantization.nodes import Node
from qat.quantization.passes.dead_channels import remove_dead_channels
from qat.quantization.passes.fold_linear import (
    fold_affine_into_consumers,
    fold_affine_into_producer,
    hoist_average,
    merge_convolutions,
    split_linear_over_concatenation,
)
from qat.quantization.passes.fuse_unary import fuse_unary_chain, select_unary_operator

# One of these can enable another, so they are repeated until the graph stops changing.
LINEAR_REWRITES = (
    fold_affine_into_producer,
    fold_affine_into_consumers,
    merge_convolutions,
    hoist_average,
    split_linear_over_concatenation,
)


def optimize_graph(graph: NodeGraph) -> None:
    """Run all passes on `graph`, in place. Afterwards it contains no `UnaryOp`."""
    remove_dead_channels(graph)
    _apply_rewrite(graph, fold_affine_into_producer, graph.nodes)
    # The nodes are visited in reverse, so each chain of unary operators is matched from its end and fused completely.
    _apply_rewrite(graph, fuse_unary_chain, graph.nodes[::-1])
    previous_nodes = None
    while previous_nodes != graph.nodes:
        previous_nodes = list(graph.nodes)
        for rewrite in LINEAR_REWRITES:
            _apply_rewrite(graph, rewrite, graph.nodes)
    _apply_rewrite(graph, select_unary_operator, graph.nodes)


def _apply_rewrite(graph: NodeGraph, rewrite: Callable[[NodeGraph, Node], None], nodes: list[Node]) -> None:
    """Call `rewrite` on each of `nodes` that is still in `graph`. `rewrite` ignores nodes that it does not match."""
    for node in list(nodes):
        if node in graph.nodes:
            rewrite(graph, node)
