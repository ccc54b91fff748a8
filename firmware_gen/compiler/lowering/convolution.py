"""Lowers CONV_2D. A 1x1 convolution becomes a GEMM that reads the input directly. Others become im2col + GEMM."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from firmware_gen.compiler.ir.nodes import SlidingWindowNode, WindowDim
from firmware_gen.compiler.ir.program import KernelSpecialization, LoweredOp, Struct
from firmware_gen.compiler.ir.tiling import MR, round_up
from firmware_gen.compiler.isa import OVERREAD_BYTES
from firmware_gen.compiler.lowering.context import LoweringContext, ScratchAllocator, TileCall, register_lowering
from firmware_gen.compiler.lowering.gemm import (
    GemmLayerParams,
    build_gemm_layer,
    count_pixels_in_budget,
    lower_pointwise,
)
from firmware_gen.compiler.lowering.window import (
    MultirowWindowCall,
    WindowParams,
    build_row_calls,
    build_window_params,
    merge_row_calls,
)
from firmware_gen.compiler.lowering.winograd import build_winograd_variant
from firmware_gen.utils.arrays import Array

# On a narrow feature map, one kernel call computes several output rows, to reach about this many pixels.
TARGET_PIXELS_PER_CALL = 32


@dataclass(frozen=True, kw_only=True)
class ConvolutionParams(Struct):
    gemm_layer: GemmLayerParams
    window: WindowParams
    # The im2col buffer's byte offset in scratch memory, and its capacity in output pixels.
    im2col_offset: int
    im2col_pixel_count: int


@register_lowering("CONV_2D")
def lower_convolution(node: SlidingWindowNode, context: LoweringContext) -> LoweredOp:
    source, weights, output = node.inputs[0], node.inputs[1], node.output

    def is_unpadded_pointwise(dim: WindowDim, axis: int) -> bool:
        last_input_index = dim.get_input_indices(output.shape[axis] - 1)[0]
        return dim.kernel_size == 1 and dim.padding == 0 and last_input_index < source.shape[axis]

    is_grouped = weights.shape[3] != source.shape[3]
    if is_grouped or not (is_unpadded_pointwise(node.y_dim, 1) and is_unpadded_pointwise(node.x_dim, 2)):
        im2col_op = lower_im2col_convolution(node, weights.values, context)
        return replace(im2col_op, fast_variant=build_winograd_variant(node, context))
    if source.shape[:3] == output.shape[:3]:
        return lower_pointwise(node, context)
    row_calls = build_row_calls(node, context)

    def generate_strided_calls(_tile_bytes: int) -> Iterator[TileCall]:
        for output_row, (input_row,) in row_calls:
            assert input_row is not None
            yield TileCall(output_row, input_row, length=output.shape[2])

    return lower_pointwise(node, context, node.x_dim.stride, generate_strided_calls)


def lower_im2col_convolution(node: SlidingWindowNode, weights: Array, context: LoweringContext) -> LoweredOp:
    """Lower `node` to im2col + GEMM. `weights` is [output_channels, height, width, input channels of one group]."""
    window = build_window_params(node)
    scratch = ScratchAllocator()
    calls = _build_multirow_calls(node, context)
    weight_matrix = _expand_grouped_weights(weights, window.channels).reshape(len(weights), -1)
    gemm_layer, flags = build_gemm_layer(node, weight_matrix, context, scratch)
    # im2col copies whole vectors, so it may write past the end of a pixel's receptive field.
    im2col_stride = round_up(weight_matrix.shape[1] + OVERREAD_BYTES - 1, context.isa.alignment)
    pixel_count = min(
        count_pixels_in_budget(context.scratch_budget_bytes, im2col_stride),
        calls[0].output_row_count * window.output_width,
    )
    im2col_offset = scratch.allocate(pixel_count * im2col_stride)
    return LoweredOp(
        kernel="convolution",
        header="convolution",
        specialization=KernelSpecialization.from_constants(
            "CONVOLUTION_KERNEL",
            is_dilated=window.dilation > 1,
            # A segment is one row of the receptive field, which im2col copies at a time.
            segment_bytes=window.width * window.channels,
            input_stride=window.stride * window.channels,
            im2col_stride=im2col_stride,
        ),
        parameters=ConvolutionParams(
            gemm_layer=gemm_layer, window=window, im2col_offset=im2col_offset, im2col_pixel_count=pixel_count
        ),
        generate_calls=lambda _tile_bytes: calls,
        scratch_bytes=scratch.size_bytes,
        feature_flags=flags,
    )


def _expand_grouped_weights(weights: Array, input_channels: int) -> Array:
    """Return `weights` with its last axis expanded to all `input_channels`, with zeros outside each filter's group."""
    output_channels, inputs_per_group = len(weights), weights.shape[3]
    group_count = input_channels // inputs_per_group
    output_groups = np.arange(output_channels) // (output_channels // group_count)
    is_same_group = output_groups[:, None] == np.arange(input_channels) // inputs_per_group
    return np.asarray(np.tile(weights, group_count) * is_same_group[:, None, None, :])


def _build_multirow_calls(node: SlidingWindowNode, context: LoweringContext) -> list[MultirowWindowCall]:
    """Return kernel calls that each compute several output rows, as far as the im2col buffer's budget allows."""
    row_calls, width = build_row_calls(node, context), node.output.shape[2]
    receptive_field_bytes = node.y_dim.kernel_size * node.x_dim.kernel_size * node.inputs[0].shape[3]
    target_pixels = min(context.scratch_budget_bytes // receptive_field_bytes, TARGET_PIXELS_PER_CALL)
    rows_per_call = 1
    while rows_per_call < len(row_calls):
        pixel_count = rows_per_call * width
        # The GEMM computes tiles of MR pixels, and a partial tile is slow. A call may exceed `target_pixels` to reach
        # a multiple of MR.
        should_fill_tile = pixel_count % MR != 0 and width < target_pixels
        if 2 * pixel_count > target_pixels and not should_fill_tile:
            break
        rows_per_call *= 2
    calls = []
    for start in range(0, len(row_calls), rows_per_call):
        group = row_calls[start : start + rows_per_call]
        unused_rows = [None] * (rows_per_call - len(group)) * node.y_dim.kernel_size
        calls.append(merge_row_calls(group, [row for call in group for row in call.rows] + unused_rows))
    return calls
