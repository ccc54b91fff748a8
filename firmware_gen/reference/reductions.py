"""Reference kernels for reductions, L2 normalization and softmax."""

import numpy as np

from firmware_gen.reference import fixed_point as fp
from firmware_gen.reference.registry import (
    clamp_output,
    offset_and_clamp,
    register_kernel,
    require_same_qparams,
    subtract_zero_point,
)
from firmware_gen.tflite.graph import Operator
from firmware_gen.utils.arrays import Array

# TFLM accumulates the exponentials of a softmax in Q12. Qn is 32-bit fixed point with n integer bits.
ACCUMULATOR_INTEGER_BITS = 12


def _normalize_axes(axes: Array, rank: int) -> tuple[int, ...]:
    """Return `axes` as distinct non-negative indices. Raises IndexError for an axis that is out of range."""
    return tuple({range(rank)[axis] for axis in axes.ravel()})


@register_kernel("REDUCE_MAX", "REDUCE_MIN")
def run_reduce_max_or_min(operator: Operator, x: Array, axes: Array) -> Array:
    require_same_qparams(operator.inputs[0], operator.output)
    reduce = np.max if operator.kind == "REDUCE_MAX" else np.min
    return np.asarray(reduce(x, _normalize_axes(axes, x.ndim), keepdims=operator.options["keepDims"]))


@register_kernel("ARG_MAX", "ARG_MIN")
def run_arg_max_or_min(operator: Operator, x: Array, axis: Array) -> Array:
    return np.asarray(x.argmax(axis.item()) if operator.kind == "ARG_MAX" else x.argmin(axis.item()), np.int32)


@register_kernel("MEAN", "SUM")
def run_mean_or_sum(operator: Operator, x: Array, axes: Array) -> Array:
    source, keeps_dims = operator.inputs[0], operator.options["keepDims"]
    accumulators = np.asarray(subtract_zero_point(x, source).sum(_normalize_axes(axes, x.ndim), keepdims=keeps_dims))
    significand, exponent = map(int, fp.quantize_multiplier(float(source.scale) / float(operator.output.scale)))
    if operator.kind == "MEAN":
        # TFLM shifts the significand left, to preserve precision, and then divides it by the element count.
        count = x.size // accumulators.size
        shift = min(count.bit_length() - 1, 31 + exponent)
        significand, exponent = (significand << shift) // count, exponent - shift
    return offset_and_clamp(fp.apply_multiplier(accumulators, significand, exponent), operator)


@register_kernel("L2_NORMALIZATION")
def run_l2_normalization(operator: Operator, x: Array) -> Array:
    x = subtract_zero_point(x, operator.inputs[0])
    significand, exponent = fp.compute_inverse_sqrt((x * x).sum(-1, keepdims=True))
    # The output scale is always 2**-7.
    return clamp_output(fp.apply_multiplier(x, significand, exponent + 7), operator)


def _build_softmax_tables(operator: Operator) -> tuple[Array, Array, Array]:
    """Return three tables that are indexed by an input's difference from the maximum of its row, from 0 to 255.

    Let d = difference * beta * input scale. The first table holds whether d is within Q5's range. The second holds -d
    in Q5. The third holds exp(-d) in Q0, or 0 where d is out of range.
    """
    beta, input_scale = float(np.float32(operator.options.get("beta", 1))), float(operator.inputs[0].scale)
    # Q5 has 26 fraction bits, and its largest integer is 31.
    real_multiplier = min(beta * input_scale * 2**26, fp.Q0_ONE)
    if not real_multiplier > 1:
        raise ValueError(f"the product of its input scale {input_scale} and beta {beta} is too small for TFLM")
    significand, exponent = fp.quantize_multiplier(real_multiplier)
    differences = np.arange(256)
    is_in_range = differences <= (31 << 26) >> exponent
    logits = fp.apply_multiplier(-differences * is_in_range, significand, exponent)
    return is_in_range, logits, is_in_range * fp.compute_exp(logits, 5)


def _subtract_from_row_max(x: Array) -> Array:
    return np.asarray(x.max(-1, keepdims=True).astype(np.intp) - x)


def _sum_exponentials(exponential_table: Array, differences: Array) -> Array:
    """Return the Q12 sum of each row's exponentials."""
    terms = fp.divide_by_power_of_two(exponential_table, ACCUMULATOR_INTEGER_BITS)[differences]
    return np.asarray(terms.sum(-1, keepdims=True))


@register_kernel("LOG_SOFTMAX")
def run_log_softmax(operator: Operator, x: Array) -> Array:
    output = operator.output
    if output.scale != 1 / 16 or output.zero_point != 127:
        raise ValueError(
            f"TFLM requires output scale 1/16 and zero point 127, not {output.scale} and {output.zero_point}"
        )
    is_in_range, logits, exponentials = _build_softmax_tables(operator)
    differences = _subtract_from_row_max(x)
    log_sums = fp.compute_log(_sum_exponentials(exponentials, differences))
    # The output has scale 2**-4, so it keeps 4 of the 26 fraction bits of Q5.
    log_probabilities = fp.divide_by_power_of_two(logits[differences] - log_sums, 22)
    return offset_and_clamp(np.where(is_in_range[differences], log_probabilities, -255), operator)


@register_kernel("SOFTMAX")
def run_softmax(operator: Operator, x: Array) -> Array:
    """For an int8 output, TFLM aborts if a row's exponentials sum to 512 or more. This kernel has no such limit."""
    _, _, exponentials = _build_softmax_tables(operator)
    differences = _subtract_from_row_max(x)
    sums = _sum_exponentials(exponentials, differences)
    sum_bits = fp.count_significant_bits(sums)
    reciprocals = fp.compute_one_over_one_plus_x((sums << (32 - sum_bits)) - 2**31)
    limits = np.iinfo(operator.output.dtype)
    right_shift = (sum_bits - 32 + ACCUMULATOR_INTEGER_BITS) + (31 - limits.bits)
    probabilities = fp.divide_by_power_of_two(fp.multiply(reciprocals, exponentials[differences]), right_shift)
    return clamp_output(probabilities + limits.min, operator)
