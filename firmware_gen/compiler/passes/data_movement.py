"""Converts data-movement operators to index maps (`GatherNode`), and composes consecutive maps into one.

An operator's index map is the result of applying the operator to the indices of its input elements.
A `GatherNode` has the operator kind "MOVE".
"""

from collections.abc import Callable

import numpy as np

from firmware_gen.compiler.ir.elementwise import BINARY_KINDS
from firmware_gen.compiler.ir.nodes import GatherNode, Node, NodeGraph
from firmware_gen.compiler.ir.tiling import get_channel_count
from firmware_gen.tflite.graph import SYMMETRIC, Operator, Tensor, make_constant
from firmware_gen.tflite.supported_operators import get_data_inputs
from firmware_gen.utils.arrays import Array

RESHAPE_KINDS = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")


def _map_pad(operator: Operator, source: Array, padding: Array) -> list[Array]:
    padded = np.broadcast_to(padding, operator.output.shape).copy()
    starts = operator.inputs[1].values[:, 0]
    padded[tuple(slice(start, start + size) for start, size in zip(starts, source.shape, strict=True))] = source
    return [padded]


def _map_concatenation(operator: Operator, *sources: Array) -> list[Array]:
    return [np.concatenate(sources, operator.options["axis"])]


def _map_mirror_pad(operator: Operator, source: Array) -> list[Array]:
    # SYMMETRIC repeats the edge element, and REFLECT does not.
    repeats_edge = operator.options["mode"] == SYMMETRIC
    for axis, (leading_padding, _) in enumerate(operator.inputs[1].values):
        indices, last_index = np.arange(operator.output.shape[axis]) - leading_padding, source.shape[axis] - 1
        reflections = [-indices - repeats_edge, 2 * last_index - indices + repeats_edge]
        source = source.take(np.select([indices < 0, indices > last_index], reflections, indices), axis)
    return [source]


def _map_pack(operator: Operator, *sources: Array) -> list[Array]:
    return [np.stack(sources, operator.options["axis"])]


def _map_unpack(operator: Operator, source: Array) -> list[Array]:
    return np.split(source, len(operator.outputs), operator.options["axis"])


def _map_split(operator: Operator, source: Array) -> list[Array]:
    axis = operator.inputs[0 if operator.kind == "SPLIT" else 2].values.item()
    return np.split(source, np.cumsum([output.shape[axis] for output in operator.outputs[:-1]], dtype=int), axis)


def _map_depth_to_space(operator: Operator, source: Array) -> list[Array]:
    block_size, (batch_size, height, width, _) = operator.options["blockSize"], source.shape
    # The reshape gives four axes: [input row, input column, row in the block, (column in the block, channel)].
    return [source.reshape(batch_size * height, width, block_size, -1).transpose(0, 2, 1, 3)]


def _map_space_to_depth(operator: Operator, source: Array) -> list[Array]:
    block_size, (batch_size, height, width, _) = operator.options["blockSize"], operator.output.shape
    # The reshape gives four axes: [output row, row in the block, output column, (column in the block, channel)].
    return [source.reshape(batch_size * height, block_size, width, -1).transpose(0, 2, 1, 3)]


def _map_gather(operator: Operator, source: Array) -> list[Array]:
    return [source.take(operator.inputs[1].values, operator.options["axis"])]


def _map_gather_nd(operator: Operator, source: Array) -> list[Array]:
    coordinates = operator.inputs[1].values
    return [source[tuple(coordinates.reshape(-1, coordinates.shape[-1]).T)]]


def _map_broadcast(operator: Operator, source: Array) -> list[Array]:
    return [np.broadcast_to(source, operator.output.shape)]


def _map_reverse(operator: Operator, source: Array) -> list[Array]:
    return [np.flip(source, tuple(operator.inputs[1].values.ravel()))]


def _map_transpose(operator: Operator, source: Array) -> list[Array]:
    return [np.transpose(source, operator.inputs[1].values)]


def _map_slice(operator: Operator, source: Array) -> list[Array]:
    starts_and_sizes = zip(operator.inputs[1].values, operator.output.shape, strict=True)
    return [source[tuple(slice(start, start + size) for start, size in starts_and_sizes)]]


def _map_strided_slice(operator: Operator, source: Array) -> list[Array]:
    def is_masked(mask_name: str, axis: int) -> bool:
        return bool(operator.options[mask_name] >> axis & 1)

    for axis, (begin, end, stride) in enumerate(zip(*(tensor.values for tensor in operator.inputs[1:]), strict=True)):
        begin = None if is_masked("beginMask", axis) else begin
        end = None if is_masked("endMask", axis) else end
        indices = [begin or 0] if is_masked("shrinkAxisMask", axis) else np.arange(source.shape[axis])[begin:end:stride]
        source = source.take(indices, axis)
    return [source]


# Each function takes the operator and one array of element indices per data input, and returns one array per output.
# Only the order of a result's elements matters, not its shape.
INDEX_MAPS: dict[str, Callable[..., list[Array]]] = {
    "BROADCAST_TO": _map_broadcast,
    "CONCATENATION": _map_concatenation,
    "DEPTH_TO_SPACE": _map_depth_to_space,
    "GATHER": _map_gather,
    "GATHER_ND": _map_gather_nd,
    "MIRROR_PAD": _map_mirror_pad,
    "PACK": _map_pack,
    "PAD": _map_pad,
    "PADV2": _map_pad,
    "REVERSE_V2": _map_reverse,
    "SLICE": _map_slice,
    "SPACE_TO_DEPTH": _map_space_to_depth,
    "SPLIT": _map_split,
    "SPLIT_V": _map_split,
    "STRIDED_SLICE": _map_strided_slice,
    "TRANSPOSE": _map_transpose,
    "UNPACK": _map_unpack,
}


def fold_broadcasts(graph: NodeGraph) -> None:
    """Make binary operators read the input of a BROADCAST_TO directly, because their kernels broadcast implicitly."""
    producers = graph.find_producers()
    for node in (node for node in graph.operators if node.kind in BINARY_KINDS):
        for index, operand in enumerate(node.inputs):
            producer = producers.get(operand)
            if producer and producer.kind == "BROADCAST_TO" and node.inputs[1 - index].shape == node.output.shape:
                source = producer.inputs[0]
                if (source.scale, source.zero_point) == (operand.scale, operand.zero_point):
                    node.inputs[index] = source


def convert_to_gathers(graph: NodeGraph, compose: bool) -> None:
    """Replace each data-movement node with one `GatherNode` per output.

    With `compose`, a gather that is the only consumer of an earlier gather reads the earlier one's inputs directly.
    """
    consumer_counts = graph.count_consumers()
    # The gathers that can be composed with their consumer, by output tensor.
    composable: dict[Tensor, GatherNode] = {}
    nodes: list[Node] = []
    for node in graph.operators:
        if node.kind not in ("MOVE", *RESHAPE_KINDS, *INDEX_MAPS):
            nodes.append(node)
            continue
        gathers = [node] if isinstance(node, GatherNode) else _build_gathers(node, composable)
        nodes += gathers
        composable |= {gather.output: gather for gather in gathers if compose and consumer_counts[gather.output] == 1}
    graph.operators = nodes


def _build_gathers(node: Node, composable: dict[Tensor, GatherNode]) -> list[GatherNode]:
    operands = get_data_inputs(node)
    if node.kind in RESHAPE_KINDS:
        if producer := composable.get(operands[0]):
            return [GatherNode("MOVE", producer.inputs, node.outputs, source_indices=producer.source_indices)]
        return [GatherNode("MOVE", operands, node.outputs, source_indices=None)]
    if node.kind in ("PAD", "PADV2"):
        operands = [*operands, _make_padding_constant(node)]
    sources: list[Tensor] = []
    operand_indices = []
    for operand in operands:
        producer = composable.get(operand)
        if producer is None or producer.source_indices is None:
            indices = np.arange(operand.size)
        else:
            indices = producer.source_indices
        operand_indices.append(indices.reshape(operand.shape) + sum(source.size for source in sources))
        sources += producer.inputs if producer else [operand]
    index_maps = INDEX_MAPS[node.kind](node, *operand_indices)
    return [
        _make_gather(sources, output, index_map.ravel())
        for output, index_map in zip(node.outputs, index_maps, strict=True)
    ]


def _make_gather(sources: list[Tensor], output: Tensor, source_indices: Array) -> GatherNode:
    if np.array_equal(source_indices, np.arange(sources[0].size)):
        return GatherNode("MOVE", sources[:1], [output], source_indices=None)
    return GatherNode("MOVE", sources, [output], source_indices=source_indices)


def _make_padding_constant(pad: Operator) -> Tensor:
    """Return a constant that holds the padding value of `pad` once per output channel."""
    value = pad.inputs[2].values.item() if pad.inputs[2:] else pad.output.zero_point
    return make_constant("padding", np.full(get_channel_count(pad.output), value, pad.output.dtype))
