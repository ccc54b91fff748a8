"""The cheaper requantization modes are selected only where they are bit-exact with TFLite.

TFLite rounds twice: in a multiplication, and then in a right shift. One cheaper mode replaces that shift with a second
multiplication, by the "shift multiplier". Another uses a single rounding multiplication.
"""

import numpy as np
import pytest

from firmware_gen.compiler.ir.fixed_point import QuantizedMultiplier, doubling_high_mul, rounding_divide_by_pot
from firmware_gen.compiler.lowering.requantization import (
    MAX_ALWAYS_EXACT_SHIFT,
    can_shift_by_multiply,
    compute_shift_multiplier,
    find_single_rounding_multipliers,
)


def is_shift_multiplier_exact(scale, products):
    """Return whether the second multiplication equals TFLite's shift. Results beyond +-255 saturate int8 anyway."""
    expected = rounding_divide_by_pot(products, -scale.exponent)
    actual = doubling_high_mul(products, compute_shift_multiplier(scale))
    return np.array_equal(expected.clip(-255, 255), actual.clip(-255, 255))


@pytest.mark.parametrize("shift", range(1, MAX_ALWAYS_EXACT_SHIFT + 2))
def test_shift_multiplier_is_always_exact_only_up_to_max_always_exact_shift(shift):
    scale = QuantizedMultiplier(2**30, -shift)
    is_exact = is_shift_multiplier_exact(scale, np.arange(-257 << shift, 257 << shift))
    assert is_exact == (shift <= MAX_ALWAYS_EXACT_SHIFT)
    # A shift of 1 is exact too, but its multiplier overflows in the DSP kernels.
    assert can_shift_by_multiply(scale, max_magnitude=2**31 - 1) == (is_exact and shift > 1)


@pytest.mark.parametrize("shift", [MAX_ALWAYS_EXACT_SHIFT + 1, 14, 15])
def test_shift_multiplier_for_a_large_shift_requires_small_accumulators(shift):
    scale, limit = QuantizedMultiplier(2**30, -shift), 2 ** (31 - shift)
    assert can_shift_by_multiply(scale, limit - 1)
    assert is_shift_multiplier_exact(scale, np.arange(1 - limit, limit))
    assert not can_shift_by_multiply(scale, limit)


@pytest.mark.parametrize("zero_point", [-128, -7, 127])
def test_single_rounding_multiplier_is_returned_only_if_exact_for_every_accumulator(zero_point):
    random, accepted_divisors = np.random.default_rng(0), []
    even_divisors = [divisor * (1 + 2.0**-23) for divisor in (4, 6, 62, 64, 510, 2046, 2048)]
    for divisor in [*even_divisors, 2, 63, 64, *random.uniform(3, 500, 20)]:
        scale = QuantizedMultiplier.from_real(1 / divisor)
        accumulators = np.arange(-300 * int(divisor), 300 * int(divisor))
        multipliers = find_single_rounding_multipliers([scale], zero_point, accumulators[:1], accumulators[-1:])
        if multipliers is not None:
            expected = (scale.requantize(accumulators) + zero_point).clip(-128, 127)
            actual = (doubling_high_mul(accumulators, multipliers[0]) + zero_point).clip(-128, 127)
            assert np.array_equal(actual, expected)
            accepted_divisors.append(divisor)
    assert accepted_divisors[: len(even_divisors)] == even_divisors
