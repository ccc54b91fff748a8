"""Evaluates elementwise operators at compile time, bit-exact with TFLM.

The compiler uses the results to fill lookup tables, and to prove that a cheaper kernel gives the same output. Each
unary function takes `x`, an input value minus the input's zero point, and returns the output before clamping.
Qn is a 32-bit fixed-point format with n integer bits.
"""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from firmware_gen.compiler.ir import transcendental
from firmware_gen.compiler.ir.fixed_point import (
    QuantizedMultiplier,
    compute_activation_range,
    round_half_away_from_zero,
    rounding_divide_by_pot,
)
from firmware_gen.tflite.graph import Operator
from firmware_gen.utils.arrays import Array
from firmware_gen.utils.errors import UnsupportedModelError

# Every int8 value, in the order of a lookup table's entries.
INT8_VALUES = np.arange(-128, 128).astype(np.int8)
# TFLM shifts both operands left by this many bits before it requantizes them to a common scale.
INPUT_LEFT_SHIFTS = {"ADD": 20, "SUB": 20, "SQUARED_DIFFERENCE": 7}
BINARY_KINDS = (*INPUT_LEFT_SHIFTS, "MUL", "MAXIMUM", "MINIMUM")
# A .tflite file expresses a table lookup as a CAST, an int32 ADD and a GATHER.
LOOKUP_KINDS = ("CAST", "GATHER")


def compute_conversion_multiplier(operator: Operator) -> QuantizedMultiplier:
    """Return the multiplier from the scale of the first input of `operator` to the scale of its output."""
    return QuantizedMultiplier.from_real(float(operator.inputs[0].scale) / float(operator.output.scale))


# Cached, because one model is compiled for many boards.
@lru_cache(maxsize=2**15)
def _apply_saturating_function(input_scale: float, x: int, function: Callable[[int], int]) -> int:
    """Return `function` (Q4 to Q0) of `x`. An input outside Q4's range gives a value that saturates the output."""
    to_q4 = QuantizedMultiplier.from_real(input_scale * 2**27)
    # TFLM saturates at an input magnitude of 15, the largest integer in Q4. Q4 has 27 fraction bits.
    if abs(x) >= int(15 * 2.0 ** (27 - to_q4.exponent)):
        return 2**32 if x > 0 else -(2**32)
    return function(to_q4.requantize(x))


def _evaluate_logistic(operator: Operator, x: int) -> int:
    sigmoid = _apply_saturating_function(float(operator.inputs[0].scale), x, transcendental.compute_sigmoid)
    # The output has scale 2**-8 and zero point -128, so it keeps 8 of the 31 fraction bits.
    return rounding_divide_by_pot(sigmoid, 23) - 128


def _evaluate_tanh(operator: Operator, x: int) -> int:
    tanh = _apply_saturating_function(float(operator.inputs[0].scale), x, transcendental.compute_tanh)
    # The output has scale 2**-7 and zero point 0, so it keeps 7 of the 31 fraction bits.
    return rounding_divide_by_pot(tanh, 24)


def _multiply_int16(value: int, multiplier: QuantizedMultiplier) -> int:
    return (value * multiplier.int16_multiplier + 2**14) >> 15


def _saturating_shift_int16(value: int, shift: int) -> int:
    return max(-32768, min(32767, value << shift))


def _evaluate_hard_swish(operator: Operator, x: int) -> int:
    """Evaluate HARD_SWISH with TFLM's int16 arithmetic, in which the input has 7 extra fraction bits."""
    shifted_input, shifted_scale = 128 * x, float(operator.inputs[0].scale) * 2**-7
    to_output = QuantizedMultiplier.from_real(shifted_scale / float(operator.output.scale))
    to_gate = QuantizedMultiplier.from_real(shifted_scale / (3 * 2**-15))
    if to_gate.exponent > 0:
        half_gate = _multiply_int16(_saturating_shift_int16(shifted_input, to_gate.exponent - 1), to_gate)
        gate = _saturating_shift_int16(half_gate, 1)
    else:
        gate = rounding_divide_by_pot(_multiply_int16(shifted_input, to_gate), -to_gate.exponent)
    gated = int((gate + 32768) // 2 * _multiply_int16(shifted_input, to_output) / 32768)
    return rounding_divide_by_pot(gated, -to_output.exponent) + operator.output.zero_point


def _evaluate_leaky_relu(operator: Operator, x: int) -> int:
    """Evaluate LEAKY_RELU, or RELU, which has no `alpha` option."""
    slope = 1.0 if x >= 0 else float(np.float32(operator.options.get("alpha", 0)))
    real_multiplier = float(operator.inputs[0].scale) * abs(slope) / float(operator.output.scale)
    scaled = QuantizedMultiplier.from_real(real_multiplier).requantize(x)
    return (-scaled if slope < 0 else scaled) + operator.output.zero_point


def _evaluate_relu6(operator: Operator, x: int) -> int:
    source = operator.inputs[0]
    return max(0, min(x, round_half_away_from_zero(np.float32(6) / source.scale))) + source.zero_point


def _evaluate_rsqrt(operator: Operator, x: int) -> int:
    if x <= 0:
        return 127
    multiplier, exponent = transcendental.compute_inverse_sqrt(x)
    to_output = QuantizedMultiplier.from_real(1 / (math.sqrt(operator.inputs[0].scale) * float(operator.output.scale)))
    # The intermediate result has 20 fraction bits.
    inverse_sqrt = QuantizedMultiplier(multiplier, exponent + 20).requantize(1)
    scaled = QuantizedMultiplier(to_output.multiplier, to_output.exponent - 20).requantize(inverse_sqrt)
    return scaled + operator.output.zero_point


def _evaluate_elu(operator: Operator, x: int) -> int:
    """Evaluate ELU in float32, to match TFLM."""
    real_input = np.float32(x) * operator.inputs[0].scale
    real_output = real_input if x >= 0 else np.float32(math.exp(real_input)) - np.float32(1)
    # Any value beyond 512 LSBs saturates the output. Clipping prevents an overflow in the rounding.
    scaled = np.clip(real_output * (np.float32(1) / operator.output.scale), -512, 512)
    return round_half_away_from_zero(scaled) + operator.output.zero_point


def _evaluate_quantize(operator: Operator, x: int) -> int:
    return compute_conversion_multiplier(operator).requantize(x) + operator.output.zero_point


UNARY_FUNCTIONS: dict[str, Callable[[Operator, int], float]] = {
    "ABS": lambda operator, x: _evaluate_quantize(operator, abs(x)),
    "DEQUANTIZE": lambda operator, x: x * float(operator.inputs[0].scale),
    "ELU": _evaluate_elu,
    "HARD_SWISH": _evaluate_hard_swish,
    "LEAKY_RELU": _evaluate_leaky_relu,
    "LOGISTIC": _evaluate_logistic,
    "QUANTIZE": _evaluate_quantize,
    "RELU": _evaluate_leaky_relu,
    "RELU6": _evaluate_relu6,
    "RSQRT": _evaluate_rsqrt,
    "TANH": _evaluate_tanh,
}


def compute_binary_multipliers(
    operator: Operator,
) -> tuple[QuantizedMultiplier, QuantizedMultiplier, QuantizedMultiplier]:
    """Return the multipliers of the first operand, the second operand and the result. MUL uses only the last."""
    a_scale, b_scale, output_scale = (float(tensor.scale) for tensor in (*operator.inputs, operator.output))
    common_scale = 2 * max(a_scale, b_scale)
    shifted_scale = common_scale / 2 ** INPUT_LEFT_SHIFTS.get(operator.kind, 0)
    product_scales = {"MUL": a_scale * b_scale, "SQUARED_DIFFERENCE": shifted_scale * shifted_scale}
    result_scale = product_scales.get(operator.kind, shifted_scale)
    return (
        QuantizedMultiplier.from_real(a_scale / common_scale),
        QuantizedMultiplier.from_real(b_scale / common_scale),
        QuantizedMultiplier.from_real(result_scale / output_scale),
    )


def evaluate_binary(operator: Operator, a: Array, b: Array) -> Array:
    """Return the output of a binary `operator` for the quantized operands `a` and `b`, before clamping."""
    if operator.kind in ("MAXIMUM", "MINIMUM"):
        return np.asarray(np.maximum(a, b) if operator.kind == "MAXIMUM" else np.minimum(a, b))
    a_multiplier, b_multiplier, output_multiplier = compute_binary_multipliers(operator)
    a, b = (x.astype(np.int64) - tensor.zero_point for x, tensor in zip((a, b), operator.inputs, strict=True))
    if operator.kind == "MUL":
        return output_multiplier.requantize(a * b) + operator.output.zero_point
    left_shift = INPUT_LEFT_SHIFTS[operator.kind]
    a, b = a_multiplier.requantize(a << left_shift), b_multiplier.requantize(b << left_shift)
    result = a + b if operator.kind == "ADD" else a - b if operator.kind == "SUB" else (a - b) ** 2
    return output_multiplier.requantize(result) + operator.output.zero_point


def evaluate_elementwise(operator: Operator, *operands: Array) -> Array:
    """Return the output of `operator`, in its output dtype, for one 1-D array of quantized values per input."""
    if operator.kind == "GATHER":
        table, indices = operands
        if indices.min() < 0 or indices.max() >= len(table):
            raise UnsupportedModelError(
                f"The model cannot be compiled: its {operator} can read outside its table. "
                f"The indices range from {indices.min()} to {indices.max()}, and the table has {len(table)} entries."
            )
        return np.asarray(table[indices])
    if operator.output.dtype == np.int32:
        # The CAST or the ADD that computes the indices of a table lookup.
        return np.asarray(sum(operand.astype(np.int32) for operand in operands))
    if operator.kind in BINARY_KINDS:
        result = evaluate_binary(operator, *operands)
    else:
        function, zero_point = UNARY_FUNCTIONS[operator.kind], operator.inputs[0].zero_point
        result = np.array([function(operator, x - zero_point) for x in operands[0].tolist()])
    if operator.output.dtype != np.float32:
        result = result.clip(*compute_activation_range(operator))
    return result.astype(operator.output.dtype)
