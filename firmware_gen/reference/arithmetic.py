"""Reference kernels for binary elementwise operators, with broadcasting."""

import numpy as np

from firmware_gen.reference import fixed_point as fp
from firmware_gen.reference.registry import offset_and_clamp, register_kernel, subtract_zero_point
from firmware_gen.tflite.graph import Operator
from firmware_gen.utils.arrays import Array


def _rescale_operands(operator: Operator, a: Array, b: Array, left_shift: int) -> tuple[Array, Array, float]:
    """Requantize `a` and `b` to a common scale with `left_shift` extra fraction bits. Return both, and the scale."""
    twice_max_scale = 2 * float(max(tensor.scale for tensor in operator.inputs))
    rescaled_a, rescaled_b = (
        fp.requantize(subtract_zero_point(values, tensor) << left_shift, float(tensor.scale) / twice_max_scale)
        for values, tensor in zip((a, b), operator.inputs, strict=True)
    )
    return rescaled_a, rescaled_b, twice_max_scale / 2**left_shift


@register_kernel("ADD", "SUB")
def run_add_or_sub(operator: Operator, a: Array, b: Array) -> Array:
    if a.dtype == np.int32:
        return np.asarray(a + b)
    a, b, common_scale = _rescale_operands(operator, a, b, 20)
    if common_scale >= operator.output.scale:
        raise ValueError(f"its output scale {operator.output.scale} is too small for TFLM")
    result = a + b if operator.kind == "ADD" else a - b
    return offset_and_clamp(fp.requantize(result, common_scale / float(operator.output.scale)), operator)


@register_kernel("SQUARED_DIFFERENCE")
def run_squared_difference(operator: Operator, a: Array, b: Array) -> Array:
    a, b, common_scale = _rescale_operands(operator, a, b, 7)
    return offset_and_clamp(fp.requantize((a - b) ** 2, common_scale**2 / float(operator.output.scale)), operator)


@register_kernel("MUL")
def run_mul(operator: Operator, a: Array, b: Array) -> Array:
    a_tensor, b_tensor = operator.inputs
    real_multiplier = float(a_tensor.scale) * float(b_tensor.scale) / float(operator.output.scale)
    product = subtract_zero_point(a, a_tensor) * subtract_zero_point(b, b_tensor)
    return offset_and_clamp(fp.requantize(product, real_multiplier), operator)


@register_kernel("DIV")
def run_div(operator: Operator, a: Array, b: Array) -> Array:
    """TFLM's result for a zero divisor is undefined. This kernel divides by 1 LSB instead."""
    a_tensor, b_tensor = operator.inputs
    a, b = subtract_zero_point(a, a_tensor), subtract_zero_point(b, b_tensor)
    dividend, divisor = np.where(b < 0, -a, a), np.maximum(np.abs(b), 1)
    divisor_bits = fp.count_significant_bits(divisor)
    headroom = 31 - fp.count_significant_bits(np.where(dividend < 0, ~dividend, dividend))
    reciprocal = fp.compute_one_over_one_plus_x((divisor << (32 - divisor_bits)) - 2**31)
    quotient = fp.multiply(dividend << headroom, reciprocal)
    real_multiplier = float(a_tensor.scale) / (float(b_tensor.scale) * float(operator.output.scale))
    significand, exponent = fp.quantize_multiplier(real_multiplier)
    right_shift = divisor_bits - 1 + headroom - exponent
    return offset_and_clamp(fp.divide_by_power_of_two(fp.multiply(quotient, significand), right_shift), operator)


@register_kernel("PRELU")
def run_prelu(operator: Operator, x: Array, slopes: Array) -> Array:
    source, slope_tensor = operator.inputs
    input_scale, output_scale = float(source.scale), float(operator.output.scale)
    x, slopes = subtract_zero_point(x, source), np.broadcast_to(subtract_zero_point(slopes, slope_tensor), x.shape)
    negative_branch = fp.requantize(x * slopes, input_scale * float(slope_tensor.scale) / output_scale)
    return offset_and_clamp(np.where(x >= 0, fp.requantize(x, input_scale / output_scale), negative_branch), operator)


@register_kernel("MAXIMUM")
def run_maximum(_operator: Operator, a: Array, b: Array) -> Array:
    return np.asarray(np.maximum(a, b))


@register_kernel("MINIMUM")
def run_minimum(_operator: Operator, a: Array, b: Array) -> Array:
    return np.asarray(np.minimum(a, b))
