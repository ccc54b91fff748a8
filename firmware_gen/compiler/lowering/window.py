"""The horizontal geometry and the call arguments that all sliding-window operators share."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from firmware_gen.compiler.ir.nodes import SlidingWindowNode
from firmware_gen.compiler.ir.program import Region, Struct
from firmware_gen.compiler.lowering.context import LoweringContext


class WindowCall(NamedTuple):
    """The arguments of a call that computes one output row."""

    output: Region
    # One input row for each kernel row, or None where that row is in the padding.
    rows: list[Region | None]


class MultirowWindowCall(NamedTuple):
    """The arguments of a call that computes consecutive output rows. All calls of a layer have equally many `rows`."""

    output: Region
    output_row_count: int
    rows: list[Region | None]


@dataclass(frozen=True, kw_only=True)
class WindowParams(Struct):
    """`height` and `width` are the window's size. `stride`, `dilation` and `padding` are horizontal."""

    height: int
    width: int
    stride: int
    dilation: int
    padding: int
    input_width: int
    output_width: int
    channels: int
    # The interior is the range of output columns that read no padding.
    interior_start: int
    interior_end: int
    padding_value: int


def build_window_params(node: SlidingWindowNode) -> WindowParams:
    x_dim, source = node.x_dim, node.inputs[0]
    input_width, output_width = source.shape[2], node.output.shape[2]
    interior = [
        x
        for x in range(output_width)
        if x_dim.get_input_indices(x)[0] >= 0 and x_dim.get_input_indices(x)[-1] < input_width
    ]
    # If every output column reads padding, the interior starts past the end of the row, so no kernel reaches it.
    interior = interior or [output_width]
    return WindowParams(
        height=node.y_dim.kernel_size,
        width=x_dim.kernel_size,
        stride=x_dim.stride,
        dilation=x_dim.dilation,
        padding=x_dim.padding,
        input_width=input_width,
        output_width=output_width,
        channels=source.shape[3],
        interior_start=interior[0],
        interior_end=interior[-1] + 1,
        padding_value=source.zero_point,
    )


def build_row_calls(node: SlidingWindowNode, context: LoweringContext) -> list[WindowCall]:
    """Return one call for each output row of each image in the batch."""
    source, target = context.get_operand(node.inputs[0]), context.get_operand(node.output)
    (batch_size, input_height), output_height = source.tensor.shape[:2], target.tensor.shape[1]
    input_row_size = source.tensor.size // (batch_size * input_height)
    output_row_size = target.tensor.size // (batch_size * output_height)

    def get_input_row(image_index: int, y: int) -> Region | None:
        if not 0 <= y < input_height:
            return None
        return source.get_region((image_index * input_height + y) * input_row_size, input_row_size)

    return [
        WindowCall(
            output=target.get_region((image_index * output_height + output_y) * output_row_size, output_row_size),
            rows=[get_input_row(image_index, y) for y in node.y_dim.get_input_indices(output_y)],
        )
        for image_index, output_y in np.ndindex(batch_size, output_height)
    ]


def merge_row_calls(calls: list[WindowCall], rows: list[Region | None]) -> MultirowWindowCall:
    """Return one call that computes the outputs of the consecutive `calls` from the input `rows`."""
    return MultirowWindowCall(calls[0].output._replace(end=calls[-1].output.end), len(calls), rows)
