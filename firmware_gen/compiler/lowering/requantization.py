"""Encodes quantized multipliers for the C runtime, and proves when a cheaper rounding mode is bit-exact.

TFLite rounds twice: after a fixed-point multiplication, and after a right shift. ROUND_BY_MULTIPLY replaces the shift
with a second multiplication. ROUND_ONCE uses one rounding multiplication and no shift.
runtime/native/fixed_point.h implements these modes, and decodes the bit fields that are packed here.
"""

from dataclasses import dataclass

import numpy as np

from firmware_gen.compiler.ir.fixed_point import QuantizedMultiplier
from firmware_gen.compiler.ir.program import Struct
from firmware_gen.utils.arrays import Array
from firmware_gen.utils.errors import UnsupportedModelError

# ROUND_BY_MULTIPLY is exact if the accumulator times the multiplier is below 2^(31 - shift). If shift <=
# MAX_ALWAYS_EXACT_SHIFT, a product of 2^(31 - shift) or more saturates int8 at every zero point, so its rounding error
# has no effect.
MAX_ALWAYS_EXACT_SHIFT = 11
# A ROUND_ONCE scale is about 1 / divisor, for an integer divisor. Kernels may double the Q0.31 multiplier in int32, so
# the scale must be below 1/2.
MIN_SINGLE_ROUNDING_DIVISOR = 3


@dataclass(frozen=True, kw_only=True)
class PackedMultiplier(Struct):
    multiplier: int
    shifts: int


@dataclass(frozen=True, kw_only=True)
class Int16Multiplier(Struct):
    """Requantizes the 64-bit accumulators of an int16 matmul."""

    multiplier: int
    shift: int


def pack_multiplier(scale: QuantizedMultiplier, max_magnitude: int, headroom_bits: int = 0) -> PackedMultiplier:
    """Return `scale` in the runtime's encoding, for inputs whose magnitude is at most `max_magnitude`.

    The runtime shifts left (the pre-shift), multiplies, shifts left again (the post-shift), and then shifts right by at
    least 1. If the scale needs no right shift, a post-shift of 1 cancels that minimum. If the scale has a negative
    exponent, the pre-shift is `headroom_bits`. Raises `UnsupportedModelError` if a non-negative exponent makes the
    input overflow.
    """
    if scale.exponent >= 0 and scale.multiplier and max_magnitude << scale.exponent >= 2**30:
        raise UnsupportedModelError(
            f"has an input-to-output scale ratio of about 2^{scale.exponent}, so requantizing values of up to "
            f"{max_magnitude} overflows 32 bits"
        )
    right_shift = max(-scale.exponent, 1)
    pre_shift, post_shift = (scale.exponent, 1) if scale.exponent >= 0 else (headroom_bits, 0)
    # NEON and Helium shift right by shifting left by a negative amount. The other cores take right_shift - 1.
    fields = bytes([-right_shift % 256, right_shift - 1, pre_shift, post_shift])
    return PackedMultiplier(multiplier=scale.multiplier, shifts=int.from_bytes(fields, "little"))


def pack_int16_multiplier(scale: QuantizedMultiplier) -> Int16Multiplier:
    return Int16Multiplier(multiplier=scale.int16_multiplier, shift=15 - scale.exponent)


def compute_shift_multiplier(scale: QuantizedMultiplier) -> int:
    """Return 2^exponent + 2^-31 in Q0.31: the second multiplier, which ROUND_BY_MULTIPLY stores as `shifts`."""
    return (1 << 31 + scale.exponent) + 1


def can_shift_by_multiply(scale: QuantizedMultiplier, max_magnitude: int) -> bool:
    """Return whether ROUND_BY_MULTIPLY is bit-exact for accumulators whose magnitude is at most `max_magnitude`."""
    shift = -scale.exponent
    # The DSP kernels double the second multiplier, which overflows int32 for a shift of 1.
    if shift <= 1:
        return False
    return shift <= MAX_ALWAYS_EXACT_SHIFT or (shift < 31 and bool(max_magnitude < 2 ** (31 - shift)))


def find_single_rounding_multipliers(
    scales: list[QuantizedMultiplier], zero_point: int, min_accumulators: Array, max_accumulators: Array
) -> Array | None:
    """Return each channel's ROUND_ONCE multiplier, or None if any channel has none.

    With such a multiplier m, (accumulator * m + 2^30) >> 31 saturates to the same int8 output as TFLite's two
    roundings, for every accumulator within that channel's bounds. The bounds have shape [channels].

    If the scale is the reciprocal of an even integer, TFLite's two roundings give the nearest integer, with ties away
    from zero. A single rounding gives the same result if its multiplier is slightly above that scale.
    """
    if not all(scale.is_normalized_below_half for scale in scales):
        return None
    multipliers, exponents = np.array(scales, np.int64).T[:, :, None]
    divisors = np.rint(2.0 ** (31 - exponents) / multipliers).astype(np.int64)
    if divisors.min() < MIN_SINGLE_ROUNDING_DIVISOR:
        return None
    candidates = 2**31 // divisors + 1
    # Single and double rounding are both monotonic in the accumulator. It therefore suffices to compare them on both
    # sides of each threshold at which the single-rounding output changes.
    levels = np.arange(-127, 128) - zero_point
    thresholds = -((2**30 - (levels << 31)) // candidates)
    accumulators = np.hstack([thresholds - 1, thresholds]).clip(min_accumulators[:, None], max_accumulators[:, None])
    rounded_once = (accumulators * candidates + 2**30) >> 31
    products = (accumulators * multipliers + 2**30) >> 31
    rounded_twice = (products + (1 << -exponents - 1) - (products < 0)) >> -exponents
    limits = -128 - zero_point, 127 - zero_point
    return candidates.ravel() if np.array_equal(rounded_once.clip(*limits), rounded_twice.clip(*limits)) else None
