"""Replaces the three requantizations of an int8 ADD or SUB by one affine function, where that is bit-exact."""

from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from firmware_gen.compiler.ir.elementwise import INT8_VALUES, evaluate_binary
from firmware_gen.tflite.graph import Operator, make_activation

# The search adds each of these pairs to the rounded (`a_factor`, `b_factor`), starting with the smallest corrections.
FACTOR_ADJUSTMENTS = sorted(product(range(-4, 5), repeat=2), key=lambda pair: abs(pair[0]) + abs(pair[1]))
# Each input pair gives a lower and an upper bound on `AffineCoefficients.offset`. Candidate coefficients are first
# tested against this many of the tightest lower bounds and this many upper bounds, and only then against all pairs.
SCREENED_PAIR_COUNT = 512
# The NEON kernels discard the lower 16 bits of each accumulator before they apply the rest of the shift.
MIN_SHIFT = 16
# A bound that no int32 accumulator reaches.
UNBOUNDED = 2**40


class AffineCoefficients(NamedTuple):
    """The function saturate((a * a_factor + b * b_factor + offset) >> shift) of two int8 inputs."""

    a_factor: int
    b_factor: int
    offset: int
    shift: int


def find_affine_coefficients(operator: Operator) -> AffineCoefficients | None:
    """Return coefficients that reproduce `operator` on all 65,536 input pairs, or None if the search finds none."""
    tensors = (*operator.inputs, operator.output)
    return _search_coefficients(operator.kind, *((float(tensor.scale), tensor.zero_point) for tensor in tensors))


# Cached, because one model is compiled for many boards.
@lru_cache(maxsize=1024)
def _search_coefficients(kind: str, *qparams: tuple[float, int]) -> AffineCoefficients | None:
    """Search for the operator `kind`. `qparams` has the (scale, zero point) of each input, and then of the output."""
    *inputs, output = (make_activation("", (), *pair) for pair in qparams)
    operator = Operator(kind, inputs, [output], {})
    a, b = (values.ravel() for values in np.meshgrid(INT8_VALUES.astype(np.int64), INT8_VALUES.astype(np.int64)))
    unclamped = evaluate_binary(operator, a, b)
    expected = unclamped.clip(-128, 127)
    a_ratio, b_ratio = (float(tensor.scale) / float(operator.output.scale) for tensor in operator.inputs)
    b_ratio *= -1 if operator.kind == "SUB" else 1
    # Use the largest shift at which int32 still holds both the largest result and the largest sum of products.
    max_result = max(int(np.abs(unclamped).max()), int(128 * (a_ratio + abs(b_ratio))))
    shift = 31 - (max_result + 2).bit_length()
    if shift < MIN_SHIFT:
        return None
    # Each input pair bounds the accumulator. A saturated output bounds it on one side only.
    lower_bounds = np.where(expected > -128, expected << shift, -UNBOUNDED)
    upper_bounds = np.where(expected < 127, (expected + 1 << shift) - 1, UNBOUNDED)
    a_factor, b_factor = round(a_ratio * 2**shift), round(b_ratio * 2**shift)
    products = a * a_factor + b * b_factor
    min_offsets, max_offsets = lower_bounds - products, upper_bounds - products
    tightest = np.concatenate(
        [np.argpartition(key, SCREENED_PAIR_COUNT)[:SCREENED_PAIR_COUNT] for key in (-min_offsets, max_offsets)]
    )
    for a_adjustment, b_adjustment in FACTOR_ADJUSTMENTS:
        delta = a[tightest] * a_adjustment + b[tightest] * b_adjustment
        offset = int((min_offsets[tightest] - delta).max())
        if offset > (max_offsets[tightest] - delta).min():
            continue
        candidate = AffineCoefficients(a_factor + a_adjustment, b_factor + b_adjustment, offset, shift)
        a_terms, b_terms = a * candidate.a_factor, b * candidate.b_factor
        accumulators = a_terms + b_terms + offset
        # The lowering may swap the operands, so neither partial sum may overflow.
        max_magnitude = max(np.abs(values).max() for values in (accumulators, a_terms + offset, b_terms + offset))
        if max_magnitude < 2**31 and ((accumulators >> shift).clip(-128, 127) == expected).all():
            return candidate
    return None
