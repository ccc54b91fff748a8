"""gemmlowp's fixed-point functions, on int64 arrays that hold 32-bit values.

Qn is the 32-bit format with n integer bits and 31 - n fraction bits. A quantized multiplier is a Q0 significand and
an exponent, and represents `significand / 2**31 * 2**exponent`.
"""

import math

import numpy as np

from firmware_gen.utils.arrays import Array

Integers = Array | int

# The Q0 value that is closest to 1.
Q0_ONE = 2**31 - 1


def round_half_away_from_zero(x: Array | float) -> Array:
    values = np.asarray(x, np.float64)
    return np.asarray(np.trunc(values + np.copysign(0.5, values)), np.int64)


def quantize_multiplier(real_multiplier: Array | float) -> tuple[Array, Array]:
    """Return the significand and the exponent of `real_multiplier`. Both are 0 if the exponent is below -31."""
    fraction, power_of_two = np.frexp(np.asarray(real_multiplier, np.float64))
    significand = round_half_away_from_zero(fraction * 2**31)
    has_carry = significand == 2**31
    significand, exponent = np.where(has_carry, 2**30, significand), power_of_two.astype(np.int64) + has_carry
    return np.where(exponent < -31, 0, significand), np.where(exponent < -31, 0, exponent)


def round_significand_to_int16(significand: Integers) -> int:
    """Return a scalar Q0 `significand` as a 16-bit value with 15 fraction bits."""
    return min((int(significand) + 2**15) >> 16, 2**15 - 1)


def multiply(a: Integers, b: Integers, bits: int = 32) -> Array:
    """Return the rounding doubling high product `a * b / 2**(bits - 1)`. Ties round toward positive infinity."""
    return np.asarray((np.asarray(a, np.int64) * b + (1 << (bits - 2))) >> (bits - 1))


def divide_by_power_of_two(x: Array, exponent: Integers) -> Array:
    """Return `x / 2**exponent`. Ties round away from zero."""
    return np.asarray(np.sign(x) * ((np.abs(x) + (np.int64(1) << exponent >> 1)) >> exponent))


def saturating_shift_left(x: Array, shift: Integers, bits: int = 32) -> Array:
    return np.asarray(np.clip(x << shift, -(1 << (bits - 1)), (1 << (bits - 1)) - 1))


def apply_multiplier(x: Integers, significand: Integers, exponent: Integers) -> Array:
    """Return `x` times a quantized multiplier, rounded twice as in TFLM's `MultiplyByQuantizedMultiplier`."""
    return divide_by_power_of_two(multiply(x << np.maximum(exponent, 0), significand), np.maximum(-exponent, 0))


def requantize(x: Array, real_multiplier: Array | float) -> Array:
    """Return `x` times the quantized form of `real_multiplier`."""
    return apply_multiplier(x, *quantize_multiplier(real_multiplier))


def count_significant_bits(x: Array) -> Array:
    """Return `int.bit_length` of each element of `x`."""
    return np.asarray(np.frexp(x.astype(np.float64))[1], np.int64)


def _to_fixed(real_value: float, integer_bits: int = 0) -> int:
    return round(real_value * (1 << (31 - integer_bits)))


def compute_exp(x: Array, integer_bits: int) -> Array:
    """Return `exp(x)` in Q0, for `x <= 0` with `integer_bits` integer bits."""
    quarter = 1 << (29 - integer_bits)
    # Split x into a fraction in [-1/4, 0) and a multiple of -1/4.
    fraction = (x & (quarter - 1)) - quarter
    # exp(fraction) is a fourth-order Taylor series in t = fraction + 1/8.
    t = (fraction << integer_bits) + _to_fixed(1 / 8)
    t_squared = multiply(t, t)
    cubic_and_quartic = divide_by_power_of_two(multiply(t_squared, t_squared), 2) + multiply(t_squared, t)
    higher_order_terms = divide_by_power_of_two(multiply(cubic_and_quartic, _to_fixed(1 / 3)) + t_squared, 1)
    exp_of_center = _to_fixed(math.exp(-1 / 8))
    result = exp_of_center + multiply(exp_of_center, t + higher_order_terms)
    # Each bit of the multiple of -1/4 contributes a constant factor.
    for power in range(-2, integer_bits):
        is_bit_set = (fraction - x) & (quarter << (power + 2))
        result = np.where(is_bit_set, multiply(result, _to_fixed(math.exp(-(2.0**power)))), result)
    return np.where(x == 0, Q0_ONE, result)


def compute_two_over_one_plus_x(x: Array) -> Array:
    """Return `2 / (1 + x)` in Q2, for `x` in Q0, by Newton-Raphson iteration."""
    half_denominator = (x + Q0_ONE + 1) >> 1
    estimate = _to_fixed(48 / 17, 2) + multiply(half_denominator, _to_fixed(-32 / 17, 2))
    for _ in range(3):
        residual = _to_fixed(1, 2) - multiply(half_denominator, estimate)
        estimate = estimate + saturating_shift_left(multiply(estimate, residual), 2)
    return estimate


def compute_one_over_one_plus_x(x: Array) -> Array:
    """Return `1 / (1 + x)` in Q0, for `x` in Q0."""
    return saturating_shift_left(compute_two_over_one_plus_x(x), 1)


def compute_inverse_sqrt(x: Array) -> tuple[Array, Array]:
    """Return `1 / sqrt(x)` as a quantized multiplier, for integer `x`, by Newton-Raphson iteration."""
    # Normalize `x` by shifting it left by 2 * `bit_pairs` bits. That divides 1 / sqrt(x) by 2**`bit_pairs`, and the
    # returned exponent compensates for it.
    bit_pairs = (31 - count_significant_bits(np.maximum(x, 2))) // 2 - 1
    normalized = np.where(bit_pairs >= 0, np.maximum(x, 2) << (2 * np.maximum(bit_pairs, 0)), x >> 2)
    half_input = divide_by_power_of_two(normalized >> 1, 1)
    estimate = np.full_like(x, _to_fixed(1, 3))
    for _ in range(5):
        cube = saturating_shift_left(multiply(multiply(estimate, estimate), estimate), 6)
        estimate = saturating_shift_left(multiply(_to_fixed(1.5, 3), estimate) - multiply(half_input, cube), 3)
    significand = multiply(estimate, _to_fixed(math.sqrt(0.5))) << np.maximum(bit_pairs - 11, 0)
    return np.where(x <= 1, Q0_ONE, significand), np.where(x <= 1, 0, np.minimum(bit_pairs - 11, 0))


def compute_log(x: Array) -> Array:
    """Return the natural logarithm in Q5, for `x >= 1` in Q12.

    `x` is factored into a mantissa and a power of two, and the mantissa's logarithm is a rational approximation.
    """
    sqrt_half, fourth_root_half, fourth_root_two = _to_fixed(0.5**0.5), _to_fixed(0.5**0.25), 2**0.25
    # Candidate a is normalized from `x`, and candidate b from `x` * sqrt(1/2). One candidate's mantissa overflows and
    # saturates, so the minimum selects the other.
    headroom_a, headroom_b = 31 - count_significant_bits(x), 31 - count_significant_bits(multiply(x, sqrt_half))
    mantissa_a = saturating_shift_left(multiply(x << headroom_a, sqrt_half), 1)
    mantissa = np.minimum(mantissa_a, saturating_shift_left(x, headroom_b))
    power_of_two = np.maximum(((11 - headroom_a) << 25) + 2**23, ((12 - headroom_b) << 25) - 2**23)

    midpoint, delta = (mantissa + fourth_root_half + 1) >> 1, 2 * (mantissa - fourth_root_half)
    delta_squared = multiply(delta, delta)
    cubic_term = multiply(multiply(delta, delta_squared), _to_fixed(11 / 240 * fourth_root_two))
    numerator = multiply(delta, mantissa) + cubic_term
    quadratic_term = multiply(delta_squared, _to_fixed(fourth_root_two / 20))
    polynomial = _to_fixed(2 / fourth_root_two - fourth_root_two) + delta + quadratic_term
    denominator_minus_one = multiply(midpoint, polynomial) + multiply(delta, _to_fixed(fourth_root_two / 4))
    ratio = multiply(divide_by_power_of_two(numerator, 6), compute_one_over_one_plus_x(denominator_minus_one))
    return saturating_shift_left(multiply(power_of_two, _to_fixed(math.log(2))) + ratio, 1)
