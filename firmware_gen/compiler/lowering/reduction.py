"""Lowers SUM, MEAN, REDUCE_MAX, REDUCE_MIN, ARG_MAX and ARG_MIN.

The input is viewed as [outer_size, reduced_size, inner_size]. If `inner_size` is 1, each kernel call computes
complete results. Otherwise the calls accumulate partial results while the input is being produced, so the input is
never in memory all at once.

The `kernel` names are stored in report.json. In them, "across" means the last axis, and "down" means an outer axis.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from firmware_gen.compiler.ir.nodes import Node, ReductionNode
from firmware_gen.compiler.ir.program import Buffer, CallGenerator, LoweredOp, Region, Struct
from firmware_gen.compiler.ir.tiling import get_channel_count, get_positions_per_row, round_up, split_into_tiles
from firmware_gen.compiler.lowering.context import LoweringContext, register_lowering
from firmware_gen.compiler.lowering.requantization import PackedMultiplier, pack_multiplier

ACCUMULATOR_BYTES = 4


class ReduceOuterAxisCall(NamedTuple):
    # The int32 partial results or, if `is_last`, the final result.
    output: Region
    # None in the first call.
    partial_results: Region | None
    input: Region
    row_count: int
    is_last: int


@dataclass(frozen=True, kw_only=True)
class ReduceParams(Struct):
    scale: PackedMultiplier
    width: int
    bias: int
    output_zero_point: int


@dataclass(frozen=True, kw_only=True)
class ExtremumParams(Struct):
    width: int
    xor_mask: int


@register_lowering("REDUCE_MAX", "REDUCE_MIN", "ARG_MAX", "ARG_MIN")
def lower_extremum(node: ReductionNode, context: LoweringContext) -> LoweredOp:
    inner_size = _compute_inner_size(node)
    # Inverting all bits reverses the order of the inputs, so the kernels need to find only a maximum.
    xor_mask = -1 if node.kind.endswith("MIN") else 0
    if inner_size > 1:
        return LoweredOp(
            kernel="extreme_down",
            header="extrema",
            function_name="run_extremum_outer_axis",
            parameters=ExtremumParams(width=inner_size, xor_mask=xor_mask),
            generate_calls=_create_outer_axis_call_generator(node, context, node.reduced_count, inner_size),
            is_sequential=True,
        )
    returns_value = node.output.dtype == np.int8
    return LoweredOp(
        kernel="extreme_across" if returns_value else "index_of_extreme",
        header="extrema",
        function_name="run_extremum_last_axis" if returns_value else "run_arg_extremum",
        parameters=ExtremumParams(width=node.reduced_count, xor_mask=xor_mask),
        generate_calls=context.create_tile_call_generator(node, node.reduced_count, 1),
    )


@register_lowering("MEAN", "SUM")
def lower_mean_or_sum(node: ReductionNode, context: LoweringContext) -> LoweredOp:
    reduced_size = node.reduced_count
    scale = pack_multiplier(node.output_multiplier, 255 * reduced_size)
    bias = -node.inputs[0].zero_point * reduced_size
    return lower_scaled_sum(node, context, reduced_size, _compute_inner_size(node), scale, bias, node.output.zero_point)


def lower_scaled_sum(
    node: Node,
    context: LoweringContext,
    reduced_size: int,
    inner_size: int,
    scale: PackedMultiplier,
    bias: int = 0,
    zero_point: int = 0,
) -> LoweredOp:
    """Lower `node` to requantize(sum + bias, scale) + zero_point, where each sum has `reduced_size` terms."""
    if inner_size == 1:
        return LoweredOp(
            kernel="reduce_across",
            header="reduce",
            function_name="run_sum_last_axis",
            parameters=ReduceParams(scale=scale, width=reduced_size, bias=bias, output_zero_point=zero_point),
            generate_calls=context.create_tile_call_generator(node, reduced_size, 1),
        )
    return LoweredOp(
        kernel="reduce_down",
        header="reduce",
        function_name="run_sum_outer_axis",
        parameters=ReduceParams(scale=scale, width=inner_size, bias=bias, output_zero_point=zero_point),
        generate_calls=_create_outer_axis_call_generator(node, context, reduced_size, inner_size),
        is_sequential=True,
    )


def _compute_inner_size(node: ReductionNode) -> int:
    return math.prod(node.inputs[0].shape[node.axes[-1] + 1 :]) if node.axes else 1


def _create_outer_axis_call_generator(
    node: Node, context: LoweringContext, reduced_size: int, inner_size: int
) -> CallGenerator:
    source, target = context.get_operand(node.inputs[0]), context.get_operand(node.output)
    # Here a row is `inner_size` elements, and a feature row is one full-width line of the input feature map. Each call
    # reads a tile of consecutive rows. Tiles are aligned to feature rows, because the producer writes whole ones.
    rows_per_feature_row = max(
        get_positions_per_row(source.tensor.shape) * get_channel_count(source.tensor) // inner_size, 1
    )
    accumulator_bytes = ACCUMULATOR_BYTES * round_up(inner_size, context.isa.lane_count)

    def generate_calls(tile_bytes: int) -> Iterator[ReduceOuterAxisCall]:
        for outer_index in range(target.tensor.size // inner_size):
            accumulators = Region(Buffer(f"{target.tensor.name}/accumulators"), 0, accumulator_bytes)
            for start, row_count in split_into_tiles(reduced_size, rows_per_feature_row, inner_size, tile_bytes):
                is_last = start + row_count == reduced_size
                yield ReduceOuterAxisCall(
                    output=target.get_region(outer_index * inner_size, inner_size) if is_last else accumulators,
                    partial_results=accumulators if start else None,
                    input=source.get_region((outer_index * reduced_size + start) * inner_size, row_count * inner_size),
                    row_count=row_count,
                    is_last=int(is_last),
                )

    return generate_calls
