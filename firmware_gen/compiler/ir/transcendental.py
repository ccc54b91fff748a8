"""gemmlowp's fixed-point transcendental functions, on Python integers, for filling lookup tables.

Qn is a signed 32-bit fixed-point number with n integer bits and 31 - n fraction bits.
"""

import math

from firmware_gen.compiler.ir.fixed_point import QuantizedMultiplier, doubling_high_mul, rounding_divide_by_pot

Q0_ONE = 2**31 - 1


def _to_q0(value: float) -> int:
    return round(value * 2**31)


def compute_negative_exp(magnitude: int, fraction_bits: int) -> int:
    """Return exp(-magnitude) in Q0, for a non-negative `magnitude` with `fraction_bits` fraction bits."""
    if magnitude == 0:
        return Q0_ONE
    quarter_count, remainder = divmod(magnitude - 1, 1 << fraction_bits - 2)
    # A fourth-order Taylor series around -1/8 covers the remainder.
    x = 2**28 - (remainder + 1 << 31 - fraction_bits)
    square = doubling_high_mul(x, x)
    high_order_terms = doubling_high_mul(square, x) + rounding_divide_by_pot(doubling_high_mul(square, square), 2)
    series = x + rounding_divide_by_pot(doubling_high_mul(high_order_terms, _to_q0(1 / 3)) + square, 1)
    result = _to_q0(math.exp(-0.125)) + doubling_high_mul(series, _to_q0(math.exp(-0.125)))
    for bit in range(quarter_count.bit_length()):
        if quarter_count >> bit & 1:
            result = doubling_high_mul(result, _to_q0(math.exp(-(2**bit) / 4)))
    return result


def _compute_two_over_one_plus_x(x: int) -> int:
    """Return 2 / (1 + x) in Q2, for `x` in Q0, by three Newton-Raphson iterations."""
    half_denominator = (x + 2**31) // 2
    # The initial estimate is 48/17 - 32/17 * half_denominator, in Q2. The value v in Q2 has the same bits as v / 4
    # in Q0, so the constants below are divided by 4.
    estimate = _to_q0(12 / 17) + doubling_high_mul(half_denominator, _to_q0(-8 / 17))
    for _ in range(3):
        estimate += 4 * doubling_high_mul(estimate, 2**29 - doubling_high_mul(half_denominator, estimate))
    return estimate


def compute_one_over_one_plus_x(x: int) -> int:
    """Return 1 / (1 + x) in Q0, for a non-negative `x` in Q0."""
    return min(2 * _compute_two_over_one_plus_x(x), Q0_ONE)


def compute_sigmoid(x: int) -> int:
    """Return sigmoid(x) in Q0, for `x` in Q4."""
    if x == 0:
        return 2**30
    positive_result = compute_one_over_one_plus_x(compute_negative_exp(abs(x), 27))
    return positive_result if x > 0 else Q0_ONE - positive_result


def compute_tanh(x: int) -> int:
    """Return tanh(x) in Q0, for `x` in Q4."""
    # tanh(x) = 2 / (1 + exp(-2x)) - 1. Interpreting `x` with 26 fraction bits instead of 27 gives 2x.
    magnitude = min(4 * (_compute_two_over_one_plus_x(compute_negative_exp(abs(x), 26)) - 2**29), Q0_ONE)
    return ((x > 0) - (x < 0)) * magnitude


def compute_inverse_sqrt(x: int) -> QuantizedMultiplier:
    """Return 1 / sqrt(x), for an integer `x` from 1 to 255, by five Newton-Raphson iterations."""
    if x == 1:
        return QuantizedMultiplier(Q0_ONE, 0)
    exponent = -11
    while x < 2**27:
        x, exponent = 4 * x, exponent + 1
    # The estimate starts at 1 in Q3. The factors 64 and 8 convert the products back to Q3.
    estimate = 2**28
    for _ in range(5):
        cube = min(64 * doubling_high_mul(doubling_high_mul(estimate, estimate), estimate), Q0_ONE)
        estimate = 8 * (doubling_high_mul(3 * 2**27, estimate) - doubling_high_mul(x // 4, cube))
    return QuantizedMultiplier(doubling_high_mul(estimate, _to_q0(0.5**0.5)) << max(exponent, 0), min(exponent, 0))
