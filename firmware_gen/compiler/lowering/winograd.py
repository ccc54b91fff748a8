"""Lowers a 3x3 convolution to Winograd's F(2x2, 3x3), which trades flash for fewer multiplications.

runtime/native/kernels/winograd.h describes the algorithm. A tile is 2x2 output pixels, and a group is four tiles. A
block is the weights of two output channels. A step of the inner loop consumes one pair of input channels.
"""

import math
from dataclasses import dataclass

import numpy as np

from firmware_gen.compiler.ir.nodes import SlidingWindowNode
from firmware_gen.compiler.ir.program import KernelSpecialization, KernelVariant, LoweredOp, Struct
from firmware_gen.compiler.ir.tiling import round_up
from firmware_gen.compiler.isa import OVERREAD_BYTES
from firmware_gen.compiler.lowering.context import LoweringContext
from firmware_gen.compiler.lowering.cost_model import (
    WINOGRAD_GROUP_COLUMNS,
    ConvolutionShape,
    WeightReuse,
    estimate_direct_cycles,
    estimate_winograd_cycles,
)
from firmware_gen.compiler.lowering.epilogue import ChannelEpilogue, prepare_output_channels
from firmware_gen.compiler.lowering.window import MultirowWindowCall, build_row_calls, merge_row_calls
from firmware_gen.utils.arrays import Array

# Winograd's matrix G, doubled to make it integral. A filter g becomes G g G^T, so all results are scaled by 4.
FILTER_TRANSFORM = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]])
# The micro-kernel rewinds its input pointer with one SUB instruction. The number of input channel pairs must fit in
# that instruction's 8-bit immediate.
MAX_INPUT_CHANNELS = 508
# Keeps the unrolled loop and the output transform together within a 1 KiB instruction cache.
MAX_UNROLLED_STEPS = 12
# The size of the C struct winograd_scratch: input_pixels[4][10] and accumulators[16][4][2], of 4 bytes each.
FIXED_SCRATCH_BYTES = (4 * 10 + 16 * 4 * 2) * 4
# Scratch for each pair of input channels: the transformed input of one tile group, and one block of copied weights.
INPUT_BYTES_PER_PAIR, WEIGHT_BYTES_PER_PAIR = 256, 128
# A transformed filter takes 32 bytes instead of 9. A speedup below this factor does not justify the extra flash.
MIN_SPEEDUP = 1.15


@dataclass(frozen=True, kw_only=True)
class WinogradParams(Struct):
    weights: Array
    epilogue: ChannelEpilogue
    channels: int
    input_width: int
    output_width: int
    padding: int
    padding_value: int


def build_winograd_variant(node: SlidingWindowNode, context: LoweringContext) -> KernelVariant | None:
    """Return the Winograd lowering of `node`, or None if it is unsupported or its speedup is below MIN_SPEEDUP."""
    source, filters, flash = node.inputs[0], node.inputs[1].values, context.flash
    (batch_size, height, width, output_channels), input_channels = node.output.shape, source.shape[3]
    is_3x3 = all((dim.kernel_size, dim.stride, dim.dilation) == (3, 1, 1) for dim in (node.y_dim, node.x_dim))
    if not (context.isa.has_winograd and flash and is_3x3 and filters.shape[3] == input_channels <= MAX_INPUT_CHANNELS):
        return None
    shape = ConvolutionShape(height, width, input_channels, output_channels)
    # The kernel consumes input channels in pairs, and transforms two pairs at a time.
    pair_count = round_up(input_channels, 4) // 2
    groups_in_budget = context.scratch_budget_bytes // (pair_count * INPUT_BYTES_PER_PAIR)
    max_group_count = max(min(groups_in_budget, math.ceil(width / WINOGRAD_GROUP_COLUMNS)), 1)
    # If several candidates are equally fast, min() returns the first, and that one needs the least scratch memory.
    candidates = [WeightReuse(count, copies) for count in range(1, max_group_count + 1) for copies in (False, True)]
    reuse = min(candidates, key=lambda candidate: estimate_winograd_cycles(shape, flash, candidate))
    direct_cycles, winograd_cycles = estimate_direct_cycles(shape, flash), estimate_winograd_cycles(shape, flash, reuse)
    if direct_cycles < MIN_SPEEDUP * winograd_cycles:
        return None
    channels = prepare_output_channels(node, filters.reshape(output_channels, -1), context.isa.rounding_modes)
    bytes_per_pair = reuse.group_count * INPUT_BYTES_PER_PAIR + reuse.copies_weights * WEIGHT_BYTES_PER_PAIR
    unrolled_steps = max(steps for steps in range(1, MAX_UNROLLED_STEPS + 1) if pair_count % steps == 0)
    calls = _build_row_pair_calls(node, context)
    layer = LoweredOp(
        kernel="winograd",
        header="winograd",
        specialization=KernelSpecialization.from_constants(
            "WINOGRAD_KERNEL",
            unrolled_steps=unrolled_steps,
            iterations=pair_count // unrolled_steps,
            output_channels=output_channels,
            has_odd_width=width % 2,
            rounding=channels.rounding,
            group_count=reuse.group_count,
            copies_weights=reuse.copies_weights,
        ),
        parameters=WinogradParams(
            weights=_transform_filters(channels.weights.reshape(filters.shape)),
            epilogue=channels.pack_epilogue(2),
            channels=input_channels,
            input_width=source.shape[2],
            output_width=width,
            padding=node.x_dim.padding,
            padding_value=source.zero_point,
        ),
        generate_calls=lambda _tile_bytes: calls,
        scratch_bytes=FIXED_SCRATCH_BYTES + pair_count * bytes_per_pair + round_up(input_channels, OVERREAD_BYTES),
    )
    return KernelVariant(layer, saved_cycles=batch_size * (direct_cycles - winograd_cycles))


def _transform_filters(filters: Array) -> Array:
    """Return the int16 transform of `filters`, [output_channels, 3, 3, input_channels], in the kernel's layout."""
    terms = np.einsum("ay,oyxi,bx->oabi", FILTER_TRANSFORM, filters.astype(np.int64), FILTER_TRANSFORM)
    terms = np.pad(terms, [(0, len(terms) % 2), (0, 0), (0, 0), (0, -terms.shape[3] % 4)])
    # [block, output channel, term, input channel // 4, input channel % 4 // 2, input channel % 2]
    blocks = terms.reshape(len(terms) // 2, 2, 16, -1, 2, 2)
    return np.asarray(blocks.transpose(0, 2, 3, 5, 1, 4), np.int16)


def _build_row_pair_calls(node: SlidingWindowNode, context: LoweringContext) -> list[MultirowWindowCall]:
    """Return calls that each read four input rows and write two output rows. An odd last row gets its own call."""
    row_calls, height, calls = build_row_calls(node, context), node.output.shape[1], []
    for image_start in range(0, len(row_calls), height):
        image_calls = row_calls[image_start : image_start + height]
        for y in range(0, height, 2):
            pair = image_calls[y : y + 2]
            fourth_row = pair[1].rows[-1] if len(pair) == 2 else None
            calls.append(merge_row_calls(pair, [*pair[0].rows, fourth_row]))
    return calls
