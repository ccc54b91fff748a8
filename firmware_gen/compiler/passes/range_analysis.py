"""Interval analysis: bounds the quantized values of each channel of each tensor, over all possible model inputs."""

from typing import NamedTuple

import numpy as np

from firmware_gen.compiler.ir.elementwise import INT8_VALUES, evaluate_binary
from firmware_gen.compiler.ir.fixed_point import QuantizedMultiplier, compute_activation_range
from firmware_gen.compiler.ir.nodes import LutNode, Node, NodeGraph, ReductionNode
from firmware_gen.compiler.ir.tiling import get_channel_count
from firmware_gen.compiler.passes.data_movement import RESHAPE_KINDS
from firmware_gen.compiler.passes.filters import (
    get_biases,
    get_filters,
    is_one_to_one_depthwise,
    mixes_channels,
    reads_padding,
)
from firmware_gen.compiler.passes.sliding_windows import POOL_KINDS
from firmware_gen.tflite.graph import Tensor
from firmware_gen.utils.arrays import Array

# Operators for which each output channel stays within the range of the corresponding input channel.
RANGE_PRESERVING_KINDS = (*POOL_KINDS, "RESIZE_NEAREST_NEIGHBOR", "RESIZE_BILINEAR")
# Binary operators that are monotonic in each operand, so that their extrema are at the bounds of the operands.
MONOTONIC_BINARY_KINDS = ("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM")


class ValueRange(NamedTuple):
    """Inclusive bounds, with one element per channel."""

    low: Array
    high: Array


def compute_channel_ranges(graph: NodeGraph) -> dict[Tensor, ValueRange]:
    """Return a range for every tensor of `graph`. The ranges are valid only for int8 tensors."""
    ranges = {tensor: _get_initial_range(tensor) for tensor in graph.list_tensors()}
    for node in graph.operators:
        is_int8 = node.inputs[0].dtype == node.output.dtype == np.int8
        if is_int8 and (unclamped := _propagate_range(node, [ranges[tensor] for tensor in node.inputs])):
            bounds = (np.broadcast_to(bound, get_channel_count(node.output)).astype(np.int64) for bound in unclamped)
            ranges[node.output] = ValueRange(*(bound.clip(*compute_activation_range(node)) for bound in bounds))
    return ranges


def concatenates_channels(node: Node) -> bool:
    return node.kind == "CONCATENATION" and node.options["axis"] in (-1, len(node.output.shape) - 1)


def regroups_positions(node: Node) -> bool:
    """Return whether `node` is a reshape in which each output position consists of complete input positions.

    A position is one pixel or token, with all its channels.
    """
    return node.kind in RESHAPE_KINDS and get_channel_count(node.output) % get_channel_count(node.inputs[0]) == 0


def reduces_positions(node: Node) -> bool:
    """Return whether `node` is a reduction that preserves the channel axis."""
    source = node.inputs[0]
    keeps_last_axis = isinstance(node, ReductionNode) and len(source.shape) - 1 not in node.axes
    return keeps_last_axis and get_channel_count(source) == get_channel_count(node.output)


def _get_initial_range(tensor: Tensor) -> ValueRange:
    """Return the exact range of an int8 constant, or the full int8 range for any other tensor."""
    channel_count = get_channel_count(tensor)
    if tensor.data is None or tensor.dtype != np.int8:
        return ValueRange(np.full(channel_count, -128), np.full(channel_count, 127))
    values = tensor.values.reshape(-1, channel_count)
    return ValueRange(values.min(0), values.max(0))


def _propagate_range(node: Node, input_ranges: list[ValueRange]) -> ValueRange | None:
    """Return the output range of `node` before clamping, or None if the analysis has no rule for `node`."""
    input_range = input_ranges[0]
    if mixes_channels(node) or is_one_to_one_depthwise(node):
        return _propagate_through_weights(node, input_range)
    if isinstance(node, LutNode):
        is_reachable = (input_range.low[:, None] <= INT8_VALUES) & (input_range.high[:, None] >= INT8_VALUES)
        return ValueRange(
            np.where(is_reachable, node.entries, 127).min(1), np.where(is_reachable, node.entries, -128).max(1)
        )
    if node.kind in MONOTONIC_BINARY_KINDS:
        corners = [evaluate_binary(node, a, b) for a in input_range for b in input_ranges[1]]
        return ValueRange(np.min(corners, 0), np.max(corners, 0))
    if concatenates_channels(node):
        return ValueRange(*map(np.concatenate, zip(*input_ranges, strict=True)))
    if regroups_positions(node):
        return ValueRange(*(np.resize(bound, get_channel_count(node.output)) for bound in input_range))
    if isinstance(node, ReductionNode) and reduces_positions(node) and node.kind in ("MEAN", "SUM"):
        return _propagate_through_sum(node, input_range)
    if node.kind in RANGE_PRESERVING_KINDS or (reduces_positions(node) and node.kind in ("REDUCE_MAX", "REDUCE_MIN")):
        return input_range
    return None


def _propagate_through_weights(node: Node, input_range: ValueRange) -> ValueRange:
    source, weights = node.inputs[:2]
    low, high = (bound.astype(np.int64) - source.zero_point for bound in input_range)
    if reads_padding(node):
        low, high = np.minimum(low, 0), np.maximum(high, 0)
    if is_one_to_one_depthwise(node):
        low, high = low[:, None], high[:, None]
    filters = get_filters(node)
    # The sums of the positive and of the negative weights, with shape [output channels, input channels].
    positive, negative = filters.clip(min=0).sum(1, np.int64), filters.clip(max=0).sum(1, np.int64)
    min_sums, max_sums = (positive * low + negative * high).sum(1), (positive * high + negative * low).sum(1)
    accumulator_bounds = np.stack([min_sums, max_sums], axis=1) + get_biases(node)[:, None]
    accumulator_scales = np.broadcast_to(weights.scales.astype(np.float64) * float(source.scale), len(filters))
    output_scale = float(node.output.scale)
    multipliers = [QuantizedMultiplier.from_real(scale / output_scale) for scale in accumulator_scales.tolist()]
    output_bounds = np.array(list(map(_requantize_bounds, multipliers, accumulator_bounds, strict=True)))
    return ValueRange(*output_bounds.T + node.output.zero_point)


def _requantize_bounds(multiplier: QuantizedMultiplier, accumulator_bounds: Array) -> Array:
    """Return the requantized bounds. If requantization can overflow int32, return bounds wider than all of int8."""
    can_overflow = int(np.abs(accumulator_bounds).max()) << max(multiplier.exponent, 0) >= 2**31
    return np.array([-256, 256]) if can_overflow else multiplier.requantize(accumulator_bounds)


def _propagate_through_sum(node: ReductionNode, input_range: ValueRange) -> ValueRange:
    sums = ((bound.astype(np.int64) - node.inputs[0].zero_point) * node.reduced_count for bound in input_range)
    return ValueRange(*(node.output_multiplier.requantize(total) + node.output.zero_point for total in sums))
