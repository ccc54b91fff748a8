"""TFLite's fixed-point requantization, on Python integers and int64 arrays."""

import math
from typing import NamedTuple

import numpy as np

from firmware_gen.tflite.graph import RELU, RELU6, RELU_N1_TO_1, Operator
from firmware_gen.utils.arrays import Array


def round_half_away_from_zero(value: float | np.floating) -> int:
    return int(math.copysign(math.floor(abs(float(value)) + 0.5), value))


def doubling_high_mul[Integers: (int, Array)](a: Integers, b: int) -> Integers:
    """Return a * b / 2^31, with ties rounded upward."""
    product: Integers = (a * b + 2**30) >> 31
    return product


def rounding_divide_by_pot[Integers: (int, Array)](x: Integers, exponent: int) -> Integers:
    """Return x / 2^exponent, with ties rounded away from zero."""
    if exponent == 0:
        return x
    half = 1 << (exponent - 1)
    quotient: Integers = (x + half - (x < 0)) >> exponent
    return quotient


class QuantizedMultiplier(NamedTuple):
    """A real scale in fixed point. Its value is `multiplier / 2^31 * 2^exponent`."""

    multiplier: int
    exponent: int

    @classmethod
    def from_real(cls, real_scale: float) -> QuantizedMultiplier:
        """Return `real_scale` with a multiplier in [2^30, 2^31), or (0, 0) if `real_scale` is below 2^-32."""
        fraction, exponent = math.frexp(real_scale)
        multiplier = round_half_away_from_zero(fraction * 2**31)
        if multiplier == 2**31:
            multiplier, exponent = 2**30, exponent + 1
        return cls(multiplier, exponent) if real_scale and exponent >= -31 else cls(0, 0)

    def requantize[Integers: (int, Array)](self, x: Integers) -> Integers:
        """Return `x` times the scale, with TFLite's two roundings."""
        product = doubling_high_mul(x << max(self.exponent, 0), self.multiplier)
        return rounding_divide_by_pot(product, max(-self.exponent, 0))

    @property
    def is_normalized_below_half(self) -> bool:
        """Whether the scale is below 0.5 and the multiplier is at least 2^30.

        If not, the kernel must use the general rounding mode, `RoundingMode.ROUND_ANY_SCALE`.
        """
        return self.exponent < 0 and self.multiplier >= 2**30

    @property
    def int16_multiplier(self) -> int:
        """The multiplier, rounded to its upper 16 bits."""
        return min((self.multiplier + 2**15) >> 16, 2**15 - 1)


def compute_activation_range(operator: Operator) -> tuple[int, int]:
    """Return the minimum and maximum quantized output of `operator`, given its dtype and fused activation."""
    output, dtype_limits = operator.output, np.iinfo(operator.output.dtype)
    real_ranges = {RELU: (0, math.inf), RELU6: (0, 6), RELU_N1_TO_1: (-1, 1)}
    minimum, maximum = (
        round_half_away_from_zero(np.clip(np.float32(bound) / output.scale, -(2**17), 2**17)) + output.zero_point
        for bound in real_ranges.get(operator.options.get("fusedActivationFunction", 0), (-math.inf, math.inf))
    )
    return max(minimum, dtype_limits.min), min(maximum, dtype_limits.max)
