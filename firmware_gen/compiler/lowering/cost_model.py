"""Approximate cycle counts of the direct and Winograd 3x3 convolutions, for selecting one before any code exists.

The constants come from the cycle estimator (estimation/cycles), for the DSP kernels on a Cortex-M4. Only the ratios
between the constants matter.
A direct convolution is im2col + GEMM. In the Winograd kernel (runtime/native/kernels/winograd.h), a tile is 2x2 output
pixels, a group is four adjacent tiles, and a block is the weights of two output channels.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from firmware_gen.compiler.ir.tiling import MR

# One micro-kernel step, including loop overhead. A step covers two elements of the reduction dimension k, two output
# channels, and four pixels (direct) or four tiles (Winograd).
DIRECT_STEP_CYCLES, WINOGRAD_STEP_CYCLES = 16.5, 17.3
# im2col and int16 packing, for each element of a pixel's receptive field.
DIRECT_INPUT_CYCLES = 2.6
# Requantizing and storing one output element.
DIRECT_OUTPUT_CYCLES = 13
# The input and output transforms of one channel of a group of four tiles.
WINOGRAD_INPUT_CYCLES, WINOGRAD_OUTPUT_CYCLES = 240, 500
# Copying weights from flash to scratch.
COPY_CYCLES_PER_BYTE = 0.65
# The multiply-accumulates in one micro-kernel step.
MACS_PER_STEP = 16
# A transformed 3x3 filter has 16 int16 terms.
WINOGRAD_FILTER_BYTES = 32
# A group of four 2x2 tiles is this many output columns wide.
WINOGRAD_GROUP_COLUMNS = 8


@dataclass(frozen=True)
class FlashConfig:
    """The flash that is available for weights, and the cost of reading it."""

    budget_bytes: int
    stall_cycles_per_byte: float = 0
    cache_bytes: int = 0

    def estimate_stall_cycles(self, size_bytes: int, read_count: int) -> float:
        """Return the stall cycles of reading the same `size_bytes` of flash `read_count` times."""
        return self.stall_cycles_per_byte * size_bytes * (1 if size_bytes <= self.cache_bytes else read_count)


class ConvolutionShape(NamedTuple):
    output_height: int
    output_width: int
    input_channels: int
    output_channels: int


class WeightReuse(NamedTuple):
    """How the Winograd kernel reuses each block of weights."""

    # The number of groups of four tiles that are transformed together and share a block.
    group_count: int
    # Whether the block is first copied from flash to scratch.
    copies_weights: bool


def estimate_direct_cycles(shape: ConvolutionShape, flash: FlashConfig) -> float:
    height, width, input_channels, output_channels = shape
    k = 9 * input_channels
    step_count = k * output_channels / MACS_PER_STEP
    pixel_cycles = step_count * DIRECT_STEP_CYCLES + k * DIRECT_INPUT_CYCLES + output_channels * DIRECT_OUTPUT_CYCLES
    # The micro-kernel computes MR (4) pixels together, so it reads the weights once for every MR pixels.
    stall_cycles = flash.estimate_stall_cycles(k * output_channels, read_count=height * math.ceil(width / MR))
    return height * width * pixel_cycles + stall_cycles


def estimate_winograd_cycles(shape: ConvolutionShape, flash: FlashConfig, reuse: WeightReuse) -> float:
    height, width, input_channels, output_channels = shape
    row_pair_count, groups_per_row = math.ceil(height / 2), math.ceil(width / WINOGRAD_GROUP_COLUMNS)
    group_count = row_pair_count * groups_per_row
    weight_pass_count = row_pair_count * math.ceil(groups_per_row / reuse.group_count)
    weight_bytes = WINOGRAD_FILTER_BYTES * input_channels * output_channels
    # A block has two output channels.
    block_bytes = WINOGRAD_FILTER_BYTES * input_channels * 2
    # Each (input channel, output channel) pair takes 4 tiles * 16 terms = 64 MACs per group, which is four steps.
    group_cycles = (
        4 * input_channels * output_channels * WINOGRAD_STEP_CYCLES
        + input_channels * WINOGRAD_INPUT_CYCLES
        + output_channels * WINOGRAD_OUTPUT_CYCLES
    )
    copy_cycles = reuse.copies_weights * weight_pass_count * weight_bytes * COPY_CYCLES_PER_BYTE
    is_block_cached = reuse.copies_weights or block_bytes <= flash.cache_bytes
    stall_cycles = flash.estimate_stall_cycles(weight_bytes, weight_pass_count if is_block_cached else group_count)
    return group_count * group_cycles + copy_cycles + stall_cycles
