"""Dead-channel elimination: removes channels that cannot affect the outputs. Weight decay and pruning leave many.

A convolution does not need an input channel for which all its weights are zero. It also does not need a constant
input channel, whose contribution can be folded into the bias. That folding is not possible if the convolution reads
padding and the padding value differs from the constant.

Channel-wise operators, such as a depthwise convolution or a residual add, couple each input channel to an output
channel. Coupled channels form a channel group, which is kept or removed as a unit:

    conv A    depthwise     LUT     conv B
      0 --------- 0 -------- 0 ------> nonzero weights: the group is live
      1 --------- 1 -------- 1 ------> zero weights: conv A and the depthwise layer lose filter 1

Removing a filter of conv A can make input channels of conv A dead, so liveness is iterated to a fixed point.
"""

from dataclasses import replace

import numpy as np

from firmware_gen.compiler.ir.elementwise import BINARY_KINDS
from firmware_gen.compiler.ir.nodes import LutNode, Node, NodeGraph
from firmware_gen.compiler.ir.tiling import get_channel_count
from firmware_gen.compiler.passes.filters import (
    get_biases,
    get_filters,
    is_one_to_one_depthwise,
    mixes_channels,
    reads_padding,
    replace_weights,
)
from firmware_gen.compiler.passes.range_analysis import (
    RANGE_PRESERVING_KINDS,
    ValueRange,
    compute_channel_ranges,
    concatenates_channels,
    reduces_positions,
    regroups_positions,
)
from firmware_gen.tflite.graph import Tensor, make_constant
from firmware_gen.utils.arrays import Array

BROADCASTING_KINDS = (*BINARY_KINDS, "PRELU")


def remove_dead_channels(graph: NodeGraph, channel_multiple: int) -> None:
    """Remove dead channels from `graph` in place.

    Some dead channels are kept, to round each channel count up to a multiple of `channel_multiple`, because kernels
    are slower on a partial SIMD vector.
    """
    # The convolutions and linear layers in which each output channel has weights for every input channel.
    mixing_nodes = list(filter(mixes_channels, graph.operators))
    ranges = compute_channel_ranges(graph)
    group_ids, is_pinned = _find_channel_groups(graph)
    is_live = _find_live_groups(mixing_nodes, ranges, group_ids, is_pinned)
    is_kept = is_live.copy()
    for node in mixing_nodes:
        output_ids = group_ids[node.output]
        padding_count = -is_kept[output_ids].sum() % channel_multiple
        is_kept[output_ids[~is_kept[output_ids]][:padding_count]] = True
    pruned_tensors = {tensor: _select_channels(tensor, is_kept[ids]) for tensor, ids in group_ids.items()}
    for node in graph.operators:
        output_ids = group_ids[node.output]
        if node in mixing_nodes:
            input_ids = group_ids[node.inputs[0]]
            if not (is_live[input_ids].all() and is_live[output_ids].all()):
                _zero_dead_weights(node, ranges[node.inputs[0]], ~is_live[input_ids], ~is_live[output_ids])
                _prune_filters(node, is_kept[input_ids], is_kept[output_ids])
        elif is_one_to_one_depthwise(node) and not is_kept[output_ids].all():
            _prune_filters(node, np.array([True]), is_kept[output_ids])
        elif _get_coupled_inputs(node):
            node.inputs = [
                _select_channels(tensor, is_kept[output_ids]) if _is_per_channel_constant(node, tensor) else tensor
                for tensor in node.inputs
            ]
        node.inputs = [pruned_tensors.get(tensor, tensor) for tensor in node.inputs]
        node.outputs = [pruned_tensors[tensor] for tensor in node.outputs]
        if node.epilogue.unfused_output in pruned_tensors:
            node.epilogue = replace(node.epilogue, unfused_output=pruned_tensors[node.epilogue.unfused_output])


def _get_coupled_inputs(node: Node) -> list[Tensor]:
    """Return the non-constant inputs whose channels map directly to the output channels of `node`.

    A concatenation maps its inputs' channels one after another, and a reshape may repeat them.
    """
    if node.kind in BROADCASTING_KINDS:
        inputs = [tensor for tensor in node.inputs if get_channel_count(tensor) == get_channel_count(node.output)]
    elif concatenates_channels(node):
        return node.inputs if all(tensor.data is None for tensor in node.inputs) else []
    elif (
        node.kind in RANGE_PRESERVING_KINDS
        or is_one_to_one_depthwise(node)
        or reduces_positions(node)
        or regroups_positions(node)
    ):
        inputs = node.inputs[:1]
    else:
        inputs = node.inputs if isinstance(node, LutNode) else []
    return [tensor for tensor in inputs if tensor.data is None]


def _is_per_channel_constant(node: Node, tensor: Tensor) -> bool:
    return node.kind in BROADCASTING_KINDS and tensor.data is not None and get_channel_count(tensor) > 1


def _find_channel_groups(graph: NodeGraph) -> tuple[dict[Tensor, Array], Array]:
    """Return the group ID of each channel of each activation, and a mask of the group IDs that are pinned.

    A pinned group cannot be removed. It contains a channel of a graph input or output, or of a tensor whose operator
    this pass cannot prune.
    """
    channel_ids: dict[Tensor, Array] = {}
    total_channel_count = 0
    for tensor in graph.list_tensors():
        if tensor.data is None:
            channel_ids[tensor] = total_channel_count + np.arange(get_channel_count(tensor))
            total_channel_count += get_channel_count(tensor)
    # Each array in `edges` has shape [2, n], and holds n pairs of coupled channels.
    edges, pinned_tensors = [np.zeros((2, 0), np.intp)], {*graph.inputs, *graph.outputs}
    for node in graph.operators:
        if mixes_channels(node):
            continue
        coupled_inputs, output_ids = _get_coupled_inputs(node), channel_ids[node.output]
        input_ids = [channel_ids[tensor] for tensor in coupled_inputs]
        if coupled_inputs and concatenates_channels(node):
            edges.append(np.stack([output_ids, np.concatenate(input_ids)]))
        else:
            edges += [np.stack([output_ids, np.resize(ids, len(output_ids))]) for ids in input_ids]
        pinned_tensors.update(tensor for tensor in node.inputs if tensor not in coupled_inputs)
        if not coupled_inputs:
            pinned_tensors.update(node.outputs)
    # Find the connected components by label propagation. A group's ID is its lowest channel ID.
    labels, (first, second) = np.arange(total_channel_count), np.concatenate(edges, axis=1)
    while (labels[first] != labels[second]).any():
        np.minimum.at(labels, first, labels[second])
        np.minimum.at(labels, second, labels[first])
    group_ids = {tensor: labels[ids] for tensor, ids in channel_ids.items()}
    is_pinned = np.zeros(total_channel_count, bool)
    for tensor in pinned_tensors.intersection(group_ids):
        is_pinned[group_ids[tensor]] = True
    return group_ids, is_pinned


def _find_live_groups(
    mixing_nodes: list[Node], ranges: dict[Tensor, ValueRange], group_ids: dict[Tensor, Array], is_pinned: Array
) -> Array:
    """Return a mask of the group IDs that are pinned, or that a live channel depends on."""
    # For each node, whether an output channel depends on an input channel, with shape [outputs, inputs].
    depends_on = {
        node: get_filters(node).any(1) & ~_find_foldable_channels(node, ranges[node.inputs[0]]) for node in mixing_nodes
    }
    is_live, live_count = is_pinned.copy(), -1
    while live_count != is_live.sum():
        live_count = is_live.sum()
        for node in reversed(mixing_nodes):
            input_ids, output_ids = group_ids[node.inputs[0]], group_ids[node.output]
            # Every tensor keeps at least one channel.
            is_live[output_ids[0]] |= not is_live[output_ids].any()
            is_live[input_ids[depends_on[node][is_live[output_ids]].any(0)]] = True
    return is_live


def _find_foldable_channels(node: Node, input_range: ValueRange) -> Array:
    """Return a mask of the input channels that contribute the same value at every output position of `node`."""
    is_constant = input_range.low == input_range.high
    if reads_padding(node):
        return np.asarray(is_constant & (input_range.low == node.inputs[0].zero_point))
    return np.asarray(is_constant)


def _zero_dead_weights(node: Node, input_range: ValueRange, is_dead_input: Array, is_dead_output: Array) -> None:
    """Fold constant dead inputs into the bias, and zero the weights of all dead channels.

    A dead channel that is kept to round up the channel count then has no effect.
    """
    filters = get_filters(node).copy()
    # A dead input that is not constant has zero weights in every live output, so its value does not matter here.
    constant_inputs = input_range.low[is_dead_input] - node.inputs[0].zero_point
    biases = get_biases(node) + filters[:, :, is_dead_input].sum(1, np.int64) @ constant_inputs
    filters[:, :, is_dead_input] = filters[is_dead_output] = 0
    _set_filters(node, filters, np.where(is_dead_output, 0, biases), node.inputs[1].scales)


def _prune_filters(node: Node, is_kept_input: Array, is_kept_output: Array) -> None:
    scales = np.broadcast_to(node.inputs[1].scales, len(is_kept_output))
    filters = get_filters(node)[is_kept_output][:, :, is_kept_input]
    _set_filters(node, filters, get_biases(node)[is_kept_output], scales[is_kept_output])


def _set_filters(node: Node, filters: Array, biases: Array, scales: Array) -> None:
    """Replace the weights and the bias of `node`. `filters` has the layout that `get_filters` returns."""
    weights = node.inputs[1]
    kernel_shape = weights.shape[1:-1]
    if node.kind == "DEPTHWISE_CONV_2D":
        values = filters.transpose(2, 1, 0).reshape(1, *kernel_shape, -1)
    else:
        values = filters.reshape(len(filters), *kernel_shape, -1)
    bias = make_constant(f"{weights.name}/bias", biases.astype(np.int32))
    node.inputs[1:] = replace_weights(weights, values, scales), bias


def _select_channels(tensor: Tensor, is_kept: Array) -> Tensor:
    if is_kept.all():
        return tensor
    data = None if tensor.data is None else tensor.data[..., is_kept]
    return replace(tensor, shape=(*tensor.shape[:-1], int(is_kept.sum())), data=data)
