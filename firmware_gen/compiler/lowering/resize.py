"""Lowers RESIZE_NEAREST_NEIGHBOR and RESIZE_BILINEAR, with one kernel call for each output row."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from firmware_gen.compiler.ir.fixed_point import round_half_away_from_zero
from firmware_gen.compiler.ir.nodes import Node
from firmware_gen.compiler.ir.program import LoweredOp, Region, Struct
from firmware_gen.compiler.lowering.context import LoweringContext, register_lowering
from firmware_gen.utils.arrays import Array

# 1.0 in the fixed-point format of interpolation weights. It must equal RESIZE_ONE in kernels/resize.h.
RESIZE_ONE = 1024


class ResizeCall(NamedTuple):
    output: Region
    top_row: Region
    # None if `bottom_weight` is 0.
    bottom_row: Region | None
    bottom_weight: int


@dataclass(frozen=True, kw_only=True)
class ResizeParams(Struct):
    # [output_width, 2]: the SourceCoordinate of each output column.
    columns: Array
    output_width: int
    channels: int


class SourceCoordinate(NamedTuple):
    """The input coordinate `pixel + fraction / RESIZE_ONE` that an output pixel samples along one axis."""

    pixel: int
    fraction: int


@register_lowering("RESIZE_NEAREST_NEIGHBOR", "RESIZE_BILINEAR")
def lower_resize(node: Node, context: LoweringContext) -> LoweredOp:
    source, target = context.get_operand(node.inputs[0]), context.get_operand(node.output)
    batch_size, input_height, input_width, channel_count = source.tensor.shape
    _, output_height, output_width, _ = target.tensor.shape
    input_row_size, output_row_size = input_width * channel_count, output_width * channel_count
    is_bilinear = node.kind == "RESIZE_BILINEAR"
    compute_coordinate = _compute_bilinear_coordinate if is_bilinear else _compute_nearest_coordinate
    rows = [compute_coordinate(node, y, input_height, output_height) for y in range(output_height)]
    columns = [compute_coordinate(node, x, input_width, output_width) for x in range(output_width)]

    def get_input_row(image_index: int, y: int) -> Region:
        return source.get_region((image_index * input_height + y) * input_row_size, input_row_size)

    calls = [
        ResizeCall(
            output=target.get_region((image_index * output_height + y) * output_row_size, output_row_size),
            top_row=get_input_row(image_index, row.pixel),
            bottom_row=get_input_row(image_index, row.pixel + 1) if row.fraction else None,
            bottom_weight=row.fraction,
        )
        for image_index in range(batch_size)
        for y, row in enumerate(rows)
    ]
    kernel = "resize_bilinear" if is_bilinear else "resize_nearest"
    return LoweredOp(
        kernel=kernel,
        header="resize",
        function_name=f"run_{kernel}",
        parameters=ResizeParams(columns=np.array(columns, np.int32), output_width=output_width, channels=channel_count),
        generate_calls=lambda _tile_bytes: calls,
    )


def _get_scale_ratio(node: Node, input_size: int, output_size: int) -> tuple[int, int]:
    """Return the numerator and denominator of the scale from output to input coordinates."""
    if node.options["alignCorners"] and output_size > 1:
        return input_size - 1, output_size - 1
    return input_size, output_size


def _compute_nearest_coordinate(node: Node, output_index: int, input_size: int, output_size: int) -> SourceCoordinate:
    numerator, denominator = map(np.float32, _get_scale_ratio(node, input_size, output_size))
    coordinate = np.float32(output_index + 0.5 * node.options["halfPixelCenters"]) * (numerator / denominator)
    pixel = round_half_away_from_zero(coordinate) if node.options["alignCorners"] else int(coordinate)
    return SourceCoordinate(min(pixel, input_size - 1), 0)


def _compute_bilinear_coordinate(node: Node, output_index: int, input_size: int, output_size: int) -> SourceCoordinate:
    numerator, denominator = _get_scale_ratio(node, input_size, output_size)
    scale = (RESIZE_ONE * numerator + denominator // 2) // denominator
    coordinate = output_index * scale + (scale // 2 - RESIZE_ONE // 2) * node.options["halfPixelCenters"]
    return SourceCoordinate(*divmod(max(0, min(coordinate, RESIZE_ONE * (input_size - 1))), RESIZE_ONE))
