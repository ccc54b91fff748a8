"""Lowers DEPTHWISE_CONV_2D to a register-tiled kernel that is specialized for its shape, or else to a generic kernel.

A tile is a few adjacent output pixels. An output row has an interior, whose columns read no horizontal padding, and a
border on each side of the interior. A tap is one position in the filter window.
"""

from dataclasses import dataclass

import numpy as np

from firmware_gen.compiler.ir.nodes import SlidingWindowNode
from firmware_gen.compiler.ir.program import FeatureFlag, KernelSpecialization, LoweredOp, Struct
from firmware_gen.compiler.ir.tiling import round_up
from firmware_gen.compiler.isa import OVERREAD_BYTES, DepthwiseTileConfig
from firmware_gen.compiler.lowering.context import LoweringContext, ScratchAllocator, register_lowering
from firmware_gen.compiler.lowering.convolution import lower_im2col_convolution
from firmware_gen.compiler.lowering.epilogue import ChannelEpilogue, prepare_output_channels
from firmware_gen.compiler.lowering.window import WindowParams, build_row_calls, build_window_params
from firmware_gen.utils.arrays import Array

# The size of an entry of the generic kernel's indirection buffer on a 64-bit target.
MAX_POINTER_BYTES = 8
# Beyond these limits the specialized code would be too large. kernels/depthwise_tiled.h defines MAX_KERNEL_SIZE too.
MAX_KERNEL_SIZE = 9
MAX_INPUT_COLUMNS_PER_PIXEL = 17
MAX_BORDER_PIXELS = 8
# In a row of up to this many tiles, each border is widened into the interior, up to the width of a full tile. That
# needs more code, but the row is then computed with one tile fewer.
MAX_SHORT_ROW_TILES = 4


@dataclass(frozen=True, kw_only=True)
class DepthwiseParams(Struct):
    window: WindowParams
    weights: Array
    epilogue: ChannelEpilogue
    padding_row_offset: int


@dataclass(frozen=True, kw_only=True)
class DepthwiseTiledParams(Struct):
    packed_groups: Array
    lut: Array | None
    zero_point: int
    padding_value: int


@register_lowering("DEPTHWISE_CONV_2D")
def lower_depthwise(node: SlidingWindowNode, context: LoweringContext) -> LoweredOp:
    # The weights have shape [1, height, width, output_channels].
    weights, window = node.inputs[1].values, build_window_params(node)
    if weights.shape[3] != window.channels:
        # With a depth multiplier, this is a grouped convolution with one input channel in each group.
        return lower_im2col_convolution(node, weights.transpose(3, 1, 2, 0), context)
    channel_weights = weights.reshape(-1, window.channels).T
    if context.isa.depthwise_tile and _can_specialize(window):
        return _lower_tiled(node, channel_weights, window, context, context.isa.depthwise_tile)
    return _lower_generic(node, channel_weights, window, context)


def _lower_generic(
    node: SlidingWindowNode, weights: Array, window: WindowParams, context: LoweringContext
) -> LoweredOp:
    """Lower `node` to kernels/depthwise.h. `weights` has shape [channels, taps]."""
    isa, tap_count = context.isa, weights.shape[1]
    channels = prepare_output_channels(node, weights)
    padded = np.pad(channels.weights, [(0, -window.channels % isa.lane_count), (0, tap_count % 2)])
    # [vectors, lanes, tap pairs, 2] is transposed to [vectors, tap pairs, lanes, 2] or [vectors, tap pairs, 2, lanes].
    pairs = padded.reshape(-1, isa.lane_count, (tap_count + 1) // 2, 2)
    if isa.interleaves_depthwise_taps:
        packed_weights = pairs.transpose(0, 2, 1, 3).astype(np.int16)
    else:
        packed_weights = pairs.transpose(0, 2, 3, 1)
    scratch, calls = ScratchAllocator(), build_row_calls(node, context)
    # The kernel expects its indirection buffer at the start of scratch.
    scratch.allocate(tap_count * MAX_POINTER_BYTES)
    padding_row_offset = scratch.allocate(window.input_width * window.channels)
    return LoweredOp(
        kernel="depthwise",
        header="depthwise",
        function_name="run_depthwise",
        parameters=DepthwiseParams(
            window=window,
            weights=packed_weights,
            epilogue=channels.pack_epilogue(isa.lane_count),
            padding_row_offset=padding_row_offset,
        ),
        generate_calls=lambda _tile_bytes: calls,
        scratch_bytes=scratch.size_bytes,
        feature_flags=channels.feature_flags,
    )


def _lower_tiled(
    node: SlidingWindowNode, weights: Array, window: WindowParams, context: LoweringContext, tile: DepthwiseTileConfig
) -> LoweredOp:
    """Lower `node` to kernels/depthwise_tiled.h. `weights` has shape [channels, taps]."""
    channels = prepare_output_channels(node, weights, context.isa.rounding_modes)
    epilogue, calls = channels.pack_epilogue(1), build_row_calls(node, context)
    pixel_count = tile.pixel_count if window.width <= 3 else tile.wide_kernel_pixel_count
    interior_start, interior_end = _select_tiled_interior(window, pixel_count)
    reads_padding_rows = any(None in call.rows for call in calls)
    return LoweredOp(
        kernel="depthwise",
        header="depthwise_tiled",
        specialization=KernelSpecialization.from_constants(
            "DEPTHWISE_TILED_KERNEL",
            height=window.height,
            width=window.width,
            stride=window.stride,
            dilation=window.dilation,
            padding=window.padding,
            input_width=window.input_width,
            output_width=window.output_width,
            channels=window.channels,
            pixel_count=pixel_count,
            interior_start=interior_start,
            interior_end=interior_end,
            rounding=channels.rounding,
            has_lut=epilogue.lut is not None,
            fits_int16=channels.fits_int16,
        ),
        parameters=DepthwiseTiledParams(
            packed_groups=_pack_channel_groups(channels.weights, epilogue.channel_params, window, tile),
            lut=epilogue.lut,
            zero_point=epilogue.zero_point,
            padding_value=window.padding_value,
        ),
        generate_calls=lambda _tile_bytes: calls,
        scratch_bytes=round_up(window.input_width * window.channels, OVERREAD_BYTES) if reads_padding_rows else 0,
        # The rounding mode is a constant of the specialization, so HAS_UNRESTRICTED_SCALE is not needed.
        feature_flags=channels.feature_flags & {FeatureFlag.HAS_FULL_RANGE_WEIGHTS},
    )


def _can_specialize(window: WindowParams) -> bool:
    return (
        max(window.height, window.width) <= MAX_KERNEL_SIZE
        and (window.width - 1) * window.dilation + window.stride <= MAX_INPUT_COLUMNS_PER_PIXEL
        and window.output_width - len(_get_interior_columns(window)) <= MAX_BORDER_PIXELS
    )


def _get_interior_columns(window: WindowParams) -> range:
    """Return the output columns that read no horizontal padding."""
    return range(window.interior_start, min(window.interior_end, window.output_width))


def _select_tiled_interior(window: WindowParams, tile_pixels: int) -> tuple[int, int]:
    """Return the start and end of the output columns that the loop over full interior tiles computes.

    The remaining columns are divided as evenly as possible between the two borders.
    """
    interior = _get_interior_columns(window)
    length = len(interior) // tile_pixels * tile_pixels
    if window.output_width <= MAX_SHORT_ROW_TILES * tile_pixels:
        length = min(length, max(round_up(window.output_width, tile_pixels) - 2 * tile_pixels, 0))
    if not length:
        return 0, 0
    start = min(max((window.output_width - length) // 2, interior.start), interior.stop - length)
    return start, start + length


def _pack_channel_groups(
    weights: Array, channel_params: Array, window: WindowParams, tile: DepthwiseTileConfig
) -> Array:
    """Return an int32 array with one row for each group of `tile.channel_count` channels.

    A row holds the group's `channel_params` (biases and requantization parameters), followed by its weights.
    """
    group_size, channel_count = tile.channel_count, len(weights)
    channel_padding = [(0, -channel_count % group_size), (0, 0)]
    # The parameters become [channels, words], and the weights [channels, height, width].
    channel_params = np.pad(channel_params.reshape(channel_count, -1), channel_padding)
    weights = np.pad(weights, channel_padding).reshape(-1, window.height, window.width)
    if tile.interleaves_rows:
        even_height = window.height // 2 * 2
        row_pairs = weights[:, :even_height].reshape(channel_count, -1, 2, window.width).transpose(0, 1, 3, 2)
        last_row = weights[:, even_height:]
        weights = np.hstack([row_pairs.reshape(channel_count, -1), last_row.reshape(channel_count, -1)])
        weights = weights.astype(np.int16)
    elif group_size > 1:
        # The parameters become [groups, channel parity, words, channels], and the weights [groups, taps, channels].
        parity_count, word_count = 2 if tile.deinterleaves_channels else 1, channel_params.shape[1]
        channel_params = channel_params.reshape(-1, group_size // parity_count, parity_count, word_count)
        channel_params = channel_params.transpose(0, 2, 3, 1)
        weights = weights.reshape(-1, group_size, window.height * window.width).transpose(0, 2, 1)
    weight_bytes = np.ascontiguousarray(weights.reshape(len(weights), -1)).view(np.int8)
    weight_words = np.pad(weight_bytes, [(0, 0), (0, -weight_bytes.shape[1] % 4)]).view(np.int32)
    return np.hstack([channel_params.reshape(len(weight_words), -1), weight_words])
