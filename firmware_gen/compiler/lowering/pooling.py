"""Lowers MAX_POOL_2D and AVERAGE_POOL_2D."""

from dataclasses import dataclass

import numpy as np

from firmware_gen.compiler.ir.fixed_point import QuantizedMultiplier
from firmware_gen.compiler.ir.nodes import SlidingWindowNode
from firmware_gen.compiler.ir.program import KernelSpecialization, LoweredOp, Struct
from firmware_gen.compiler.lowering.context import LoweringContext, register_lowering
from firmware_gen.compiler.lowering.epilogue import build_output_lut
from firmware_gen.compiler.lowering.reduction import lower_scaled_sum
from firmware_gen.compiler.lowering.requantization import pack_multiplier
from firmware_gen.compiler.lowering.window import WindowParams, build_row_calls, build_window_params
from firmware_gen.compiler.passes.sliding_windows import POOL_KINDS
from firmware_gen.utils.arrays import Array

# Limits the exhaustive check in `_lower_global_average`, which evaluates all 255 * pixel_count + 1 possible sums.
MAX_GLOBAL_AVERAGE_PIXELS = 4096


@dataclass(frozen=True, kw_only=True)
class PoolParams(Struct):
    window: WindowParams
    lut: Array | None


@register_lowering(*POOL_KINDS)
def lower_pool(node: SlidingWindowNode, context: LoweringContext) -> LoweredOp:
    is_average, lut = node.kind == "AVERAGE_POOL_2D", build_output_lut(node)
    _, height, width, _ = node.inputs[0].shape
    covers_input = node.y_dim.get_input_indices(0) == range(height) and node.x_dim.get_input_indices(0) == range(width)
    is_global = covers_input and node.output.shape[1:3] == (1, 1)
    if is_average and is_global and lut is None and (layer := _lower_global_average(node, context)):
        return layer
    window, calls = build_window_params(node), build_row_calls(node, context)
    return LoweredOp(
        kernel="pool",
        header="pool",
        specialization=KernelSpecialization.from_constants(
            "POOL_KERNEL", is_average=is_average, height=window.height, width=window.width, channels=window.channels
        ),
        parameters=PoolParams(window=window, lut=lut),
        generate_calls=lambda _tile_bytes: calls,
    )


def _lower_global_average(node: SlidingWindowNode, context: LoweringContext) -> LoweredOp | None:
    """Lower a global average pool to a reduction, which does not need its whole input in memory at once.

    A pool divides the sum by the pixel count, whereas a reduction multiplies it by a fixed-point reciprocal. Return
    None unless the two results are equal for every possible sum.
    """
    _, height, width, channel_count = node.inputs[0].shape
    pixel_count = height * width
    if pixel_count > MAX_GLOBAL_AVERAGE_PIXELS:
        return None
    reciprocal = QuantizedMultiplier.from_real(1 / pixel_count)
    sums = np.arange(-128 * pixel_count, 127 * pixel_count + 1)
    # Shifting the sum left first makes the multiplication's rounding error negligible. The shifted sum is below 2^29.
    headroom_bits = 29 - (128 * pixel_count).bit_length()
    scale = QuantizedMultiplier(reciprocal.multiplier, reciprocal.exponent - headroom_bits)
    expected = np.sign(sums) * ((np.abs(sums) + pixel_count // 2) // pixel_count)
    if scale.exponent >= 0 or not np.array_equal(scale.requantize(sums << headroom_bits), expected):
        return None
    packed_scale = pack_multiplier(scale, 128 * pixel_count, headroom_bits)
    return lower_scaled_sum(node, context, pixel_count, channel_count, packed_scale)
