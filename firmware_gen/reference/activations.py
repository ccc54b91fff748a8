"""Reference kernels for unary elementwise operators, bit-exact with TensorFlow Lite Micro (TFLM).

Qn is an int32 fixed-point format with n integer bits and 31 - n fraction bits.
"""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import numpy as np

from firmware_gen.reference import fixed_point as fp
from firmware_gen.reference.registry import clamp_output, offset_and_clamp, register_kernel, subtract_zero_point
from firmware_gen.tflite.graph import Operator
from firmware_gen.utils.arrays import Array

Q4_FRACTION_BITS = 27
# The largest integer in Q4. LOGISTIC and TANH saturate for inputs of at least this magnitude.
Q4_MAX_INTEGER = 15
# Any 8-bit output saturates at this magnitude, in LSBs. Floats are clipped to it, so that no integer overflows.
SATURATION_LSBS = 512


def tabulate(function: Callable[[Operator, Array], Array]) -> Callable[[Operator, Array], Array]:
    """Return a kernel that evaluates `function` once per operator for all 256 inputs, and then looks results up.

    `function` receives the input values minus the zero point. The cache makes it practical to run entire test sets.
    """
    tables: WeakKeyDictionary[Operator, Array] = WeakKeyDictionary()

    def look_up(operator: Operator, x: Array) -> Array:
        if operator not in tables:
            all_inputs = np.arange(256).astype(np.int8)
            tables[operator] = function(operator, subtract_zero_point(all_inputs, operator.inputs[0]))
        return np.asarray(tables[operator].take(x.view(np.uint8)))

    return look_up


def _get_scale_ratio(operator: Operator) -> float:
    return float(operator.inputs[0].scale) / float(operator.output.scale)


def _convert_to_q4(operator: Operator, x: Array) -> tuple[Array, Array]:
    """Return `x` in Q4, and a mask of the elements that are outside Q4's range and saturate the output."""
    significand, exponent = fp.quantize_multiplier(float(operator.inputs[0].scale) * 2**Q4_FRACTION_BITS)
    is_saturated = np.abs(x) >= np.floor(Q4_MAX_INTEGER * 2.0 ** (Q4_FRACTION_BITS - int(exponent)))
    return fp.apply_multiplier(np.where(is_saturated, 0, x), significand, exponent), is_saturated


@register_kernel("LOGISTIC")
@tabulate
def run_logistic(operator: Operator, x: Array) -> Array:
    q4_input, is_saturated = _convert_to_q4(operator, x)
    sigmoid_of_abs = fp.compute_one_over_one_plus_x(fp.compute_exp(-np.abs(q4_input), 4))
    q0_output = np.select([q4_input > 0, q4_input < 0], [sigmoid_of_abs, fp.Q0_ONE - sigmoid_of_abs], 2**30)
    # The output has scale 2**-8 and zero point -128, so it keeps 8 of the 31 fraction bits.
    output = fp.divide_by_power_of_two(q0_output, 23) - 128
    return clamp_output(np.where(is_saturated, np.where(x > 0, 127, -128), output), operator)


@register_kernel("TANH")
@tabulate
def run_tanh(operator: Operator, x: Array) -> Array:
    q4_input, is_saturated = _convert_to_q4(operator, x)
    # tanh|x| = 2 / (1 + exp(-2|x|)) - 1. Interpreting a Q4 value as Q5 doubles it.
    tanh_of_abs = fp.compute_two_over_one_plus_x(fp.compute_exp(-np.abs(q4_input), 5)) - 2**29
    # The output has scale 2**-7 and zero point 0, so it keeps 7 of the 31 fraction bits.
    output = fp.divide_by_power_of_two(np.sign(q4_input) * fp.saturating_shift_left(tanh_of_abs, 2), 24)
    return clamp_output(np.where(is_saturated, np.where(x > 0, 127, -128), output), operator)


def _quantize_multiplier_int16(real_multiplier: float) -> tuple[int, int]:
    significand, exponent = fp.quantize_multiplier(real_multiplier)
    return fp.round_significand_to_int16(significand), int(exponent)


@register_kernel("HARD_SWISH")
@tabulate
def run_hard_swish(operator: Operator, x: Array) -> Array:
    """Compute x * gate, where gate = relu6(x + 3) / 6. As in TFLM, the input is int16 with 7 extra fraction bits."""
    shifted_input, shifted_scale = x << 7, float(operator.inputs[0].scale) / 128
    output_significand, output_exponent = _quantize_multiplier_int16(shifted_scale / float(operator.output.scale))
    if output_exponent > 0:
        raise ValueError(f"its output scale {operator.output.scale} is too small for TFLM")
    gate_significand, gate_exponent = _quantize_multiplier_int16(shifted_scale / (3 / 32768))
    gate = fp.multiply(fp.saturating_shift_left(shifted_input, max(gate_exponent - 1, 0), 16), gate_significand, 16)
    if gate_exponent > 0:
        gate = fp.saturating_shift_left(gate, 1, 16)
    else:
        gate = fp.divide_by_power_of_two(gate, -gate_exponent)
    product = ((gate + 2**15) >> 1) * fp.multiply(shifted_input, output_significand, 16)
    truncated_product = np.sign(product) * (np.abs(product) >> 15)
    return offset_and_clamp(fp.divide_by_power_of_two(truncated_product, -output_exponent), operator)


@register_kernel("RELU")
@tabulate
def run_relu(operator: Operator, x: Array) -> Array:
    return offset_and_clamp(np.maximum(fp.requantize(x, _get_scale_ratio(operator)), 0), operator)


@register_kernel("RELU6")
@tabulate
def run_relu6(operator: Operator, x: Array) -> Array:
    source = operator.inputs[0]
    quantized_six = fp.round_half_away_from_zero(float(np.float32(6) / source.scale))
    return clamp_output(np.clip(x, 0, quantized_six) + source.zero_point, operator)


@register_kernel("LEAKY_RELU")
@tabulate
def run_leaky_relu(operator: Operator, x: Array) -> Array:
    input_scale, output_scale = float(operator.inputs[0].scale), float(operator.output.scale)
    alpha = float(np.float32(operator.options["alpha"]))
    negative_branch = int(np.sign(alpha)) * fp.requantize(x, input_scale * abs(alpha) / output_scale)
    return offset_and_clamp(np.where(x >= 0, fp.requantize(x, input_scale / output_scale), negative_branch), operator)


@register_kernel("ABS")
@tabulate
def run_abs(operator: Operator, x: Array) -> Array:
    return offset_and_clamp(fp.requantize(np.abs(x), _get_scale_ratio(operator)), operator)


@register_kernel("ELU")
@tabulate
def run_elu(operator: Operator, x: Array) -> Array:
    """Uses float32 arithmetic, as TFLM does when it fills its table."""
    real_input = x.astype(np.float32) * operator.inputs[0].scale
    negative_branch = np.exp(np.minimum(real_input, 0), dtype=np.float64).astype(np.float32) - np.float32(1)
    scaled = np.where(real_input < 0, negative_branch, real_input) * (np.float32(1) / operator.output.scale)
    return offset_and_clamp(fp.round_half_away_from_zero(scaled.clip(-SATURATION_LSBS, SATURATION_LSBS)), operator)


@register_kernel("RSQRT")
@tabulate
def run_rsqrt(operator: Operator, x: Array) -> Array:
    """TFLM aborts on a negative input. This kernel returns the maximum output for both negative and zero inputs."""
    significand, exponent = fp.compute_inverse_sqrt(x)
    # The intermediate result has 20 fraction bits.
    inverse_sqrt = fp.apply_multiplier(1, significand, exponent + 20)
    real_multiplier = 1 / (np.sqrt(float(operator.inputs[0].scale)) * float(operator.output.scale))
    significand, exponent = fp.quantize_multiplier(real_multiplier)
    scaled = fp.apply_multiplier(inverse_sqrt, significand, exponent - 20)
    return offset_and_clamp(np.where(x <= 0, 255, scaled), operator)


@register_kernel("QUANTIZE")
def run_quantize(operator: Operator, x: Array) -> Array:
    source = operator.inputs[0]
    if source.dtype == np.float32:
        with np.errstate(over="ignore"):
            scaled = np.clip(x / operator.output.scale, -SATURATION_LSBS, SATURATION_LSBS)
            return offset_and_clamp(fp.round_half_away_from_zero(scaled), operator)
    return offset_and_clamp(fp.requantize(subtract_zero_point(x, source), _get_scale_ratio(operator)), operator)


@register_kernel("DEQUANTIZE")
def run_dequantize(operator: Operator, x: Array) -> Array:
    source = operator.inputs[0]
    return (subtract_zero_point(x, source) * float(source.scale)).astype(np.float32)
