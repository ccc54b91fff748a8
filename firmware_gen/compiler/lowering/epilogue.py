"""Prepares the per-channel weights, biases, multipliers and lookup table of convolutions and fully connected layers.

An epilogue converts accumulators to outputs: it requantizes them, saturates them to int8, and applies a lookup table.

"Paired" weights are a form of SIMD within a register (SWAR): the weights of two output channels share one int16, so one
multiplication serves both channels. See `OutputChannels.pair_weights`.

The ROUND_* modes are ways to requantize an accumulator. runtime/native/fixed_point.h describes each one.
"""

from dataclasses import dataclass, replace

import numpy as np

from firmware_gen.compiler.ir.elementwise import INT8_VALUES
from firmware_gen.compiler.ir.fixed_point import QuantizedMultiplier, compute_activation_range
from firmware_gen.compiler.ir.nodes import Node
from firmware_gen.compiler.ir.program import FeatureFlag, RoundingMode, Struct
from firmware_gen.compiler.lowering.requantization import (
    can_shift_by_multiply,
    compute_shift_multiplier,
    find_single_rounding_multipliers,
    pack_multiplier,
)
from firmware_gen.utils.arrays import Array

# The scale of channels whose weights and bias are zero: padding channels, and channels whose scale underflows.
PLACEHOLDER_SCALE = QuantizedMultiplier(2**30, -8)
# The second accumulator of a channel pair is stored multiplied by 256, so it must fit in 24 signed bits.
PAIRED_ACCUMULATOR_LIMIT = 2**23
# Limits on the requantization's right shift, n. The kernel for paired weights computes `rounding_constant << n`, which
# must fit in int32. The second limit is for ROUND_POSITIVE, whose rounding constant is seven bits wider.
MAX_PAIRED_RIGHT_SHIFT, MAX_PAIRED_POSITIVE_RIGHT_SHIFT = 23, 16


@dataclass(frozen=True, kw_only=True)
class ChannelEpilogue(Struct):
    # [blocks, 3, nr]: the biases, multipliers and shifts of each block of nr output channels. ROUND_ONCE has no shifts.
    channel_params: Array
    lut: Array | None
    zero_point: int
    rounding: RoundingMode


def build_output_lut(node: Node) -> Array | None:
    """Return the 256-entry table that a kernel applies to the output of `node`, or None if it is the identity.

    Kernels saturate only to the int8 range, so the table includes the clamp of a fused activation.
    """
    minimum, maximum = compute_activation_range(node.to_unfused_operator())
    fused_lut = INT8_VALUES if node.epilogue.lut is None else node.epilogue.lut
    lut: Array = fused_lut[INT8_VALUES.clip(minimum, maximum).astype(np.intp) + 128]
    return None if np.array_equal(lut, INT8_VALUES) else lut


@dataclass(frozen=True)
class OutputChannels:
    """The weights and requantization of each output channel of `node`, before packing."""

    node: Node
    # int8, [channels, k], where k is the number of weights of one output channel.
    weights: Array
    # int64, [channels], with the input zero point folded in.
    biases: Array
    scales: list[QuantizedMultiplier]
    feature_flags: set[FeatureFlag]
    rounding: RoundingMode
    has_paired_weights: bool = False

    def pack_epilogue(self, nr: int, repeat_count: int = 1) -> ChannelEpilogue:
        """Return the epilogue in blocks of `nr` channels.

        `repeat_count` repeats each block's values, for a kernel whose vectors hold that many pixels.
        """
        padded = self._pad_to_multiple(nr)
        packed = [pack_multiplier(scale, max_magnitude=0) for scale in padded.scales]
        rows = np.array([padded.biases, [scale.multiplier for scale in packed], [scale.shifts for scale in packed]])
        if self.rounding == RoundingMode.ROUND_ONCE:
            rows = rows[:2]
        elif self.rounding == RoundingMode.ROUND_BY_MULTIPLY:
            rows[2] = list(map(compute_shift_multiplier, padded.scales))
        # [3, channels] to [blocks, 3, nr]
        blocks = rows.reshape(len(rows), -1, nr).transpose(1, 0, 2)
        return ChannelEpilogue(
            channel_params=np.tile(blocks, repeat_count).astype(np.int32),
            lut=build_output_lut(self.node),
            zero_point=self.node.epilogue.unfused_output.zero_point,
            rounding=self.rounding,
        )

    @property
    def fits_int16(self) -> bool:
        """Whether every requantized accumulator fits in int16 before saturation."""
        max_magnitudes = np.abs(self.biases) + 128 * np.abs(self.weights.astype(np.int64)).sum(1)
        real_scales = [scale.multiplier * 2.0 ** (scale.exponent - 31) for scale in self.scales]
        # The margin of 2 allows for rounding.
        return bool((max_magnitudes * real_scales).max() < 2**15 - 2)

    def pair_weights(self, min_weight: int) -> OutputChannels | None:
        """Return these channels encoded for the SWAR mode of dsp_gemm_ukernel.h, or None if they would overflow.

        The weights w0 and w1 of two adjacent channels are adjusted so that their bytes, read as one int16, equal
        w0 + 256 * w1. The kernel multiplies by that int16 without unpacking it, and gets
        accumulator0 + 256 * accumulator1. It computes accumulator0 separately, and subtracts that from the sum.

        `min_weight` is the lowest value that the weight format can store.
        """
        padded = self._pad_to_multiple(2)
        weights, biases = padded.weights.astype(np.int64), padded.biases.copy()
        max_magnitudes = np.abs(biases[1::2]) + 128 * np.abs(weights[1::2]).sum(1)
        # The low byte of an int16 is unsigned, so a negative w0 borrows 1 from w1.
        weights[1::2] -= weights[::2] < 0
        right_shift, rounding = max(-scale.exponent for scale in padded.scales[1::2]), self.rounding
        if rounding == RoundingMode.ROUND_POSITIVE and right_shift > MAX_PAIRED_POSITIVE_RIGHT_SHIFT:
            rounding = RoundingMode.ROUND_TWICE
        shifts_fit = right_shift <= MAX_PAIRED_RIGHT_SHIFT and rounding != RoundingMode.ROUND_ANY_SCALE
        if not (shifts_fit and max_magnitudes.max() < PAIRED_ACCUMULATOR_LIMIT and weights.min() >= min_weight):
            return None
        biases[1::2] = biases[::2] + 256 * biases[1::2]
        return replace(
            padded, weights=weights.astype(np.int8), biases=biases, rounding=rounding, has_paired_weights=True
        )

    def _pad_to_multiple(self, multiple: int) -> OutputChannels:
        padding = -len(self.weights) % multiple
        weights, biases = np.pad(self.weights, [(0, padding), (0, 0)]), np.pad(self.biases, (0, padding))
        return replace(self, weights=weights, biases=biases, scales=self.scales + [PLACEHOLDER_SCALE] * padding)


def prepare_output_channels(
    node: Node, weights: Array, rounding_modes: tuple[RoundingMode, ...] = ()
) -> OutputChannels:
    """Return the output channels of `node`, whose `weights` the caller has reshaped to [channels, k].

    The rounding mode is the first of `rounding_modes` that is bit-exact for all channels. Otherwise it is ROUND_TWICE,
    or ROUND_ANY_SCALE if some scale is 0.5 or more.
    """
    source, weight_tensor, output = node.inputs[0], node.inputs[1], node.epilogue.unfused_output
    accumulator_scales = np.broadcast_to(weight_tensor.scales.astype(np.float64) * float(source.scale), len(weights))
    scales = [QuantizedMultiplier.from_real(float(scale) / float(output.scale)) for scale in accumulator_scales]
    # A channel whose multiplier underflows to 0 always outputs the zero point, so its weights and bias are zeroed.
    has_nonzero_scale = np.array([scale.multiplier != 0 for scale in scales])
    scales = [scale if scale.multiplier else PLACEHOLDER_SCALE for scale in scales]
    weights = weights.astype(np.int64) * has_nonzero_scale[:, None]
    has_bias = len(node.inputs) > 2
    biases = (node.inputs[2].values.ravel().astype(np.int64) if has_bias else 0) * has_nonzero_scale
    for scale, max_magnitude in zip(scales, np.abs(biases) + 255 * np.abs(weights).sum(1), strict=True):
        pack_multiplier(scale, int(max_magnitude))  # Raises if the requantization can overflow.
    # Kernels multiply the raw int8 inputs, so the input zero point is folded into the biases.
    biases = biases - source.zero_point * weights.sum(1)
    max_dot_products = 128 * np.abs(weights).sum(1)
    flags = {FeatureFlag.HAS_FULL_RANGE_WEIGHTS} if weights.min() == -128 else set()
    channels = OutputChannels(node, weights.astype(np.int8), biases, scales, flags, RoundingMode.ROUND_TWICE)
    if not all(scale.is_normalized_below_half for scale in scales):
        flags = flags | {FeatureFlag.HAS_UNRESTRICTED_SCALE}
        return replace(channels, feature_flags=flags, rounding=RoundingMode.ROUND_ANY_SCALE)
    for rounding in rounding_modes:
        if rounding == RoundingMode.ROUND_ONCE:
            bounds = biases - max_dot_products, biases + max_dot_products
            multipliers = find_single_rounding_multipliers(scales, output.zero_point, *bounds)
            if multipliers is not None:
                single_scales = [QuantizedMultiplier(int(multiplier), 0) for multiplier in multipliers]
                return replace(channels, scales=single_scales, rounding=rounding)
        elif rounding == RoundingMode.ROUND_POSITIVE:
            if compute_activation_range(node.to_unfused_operator())[0] >= output.zero_point:
                return replace(channels, rounding=rounding)
        elif all(map(can_shift_by_multiply, scales, np.abs(biases) + max_dot_products, strict=True)):
            return replace(channels, rounding=rounding)
    return channels
