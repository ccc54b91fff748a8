"""Lowers elementwise and row-wise operators that have no weights. A row is one vector along the last axis."""

import math
from dataclasses import dataclass, replace

import numpy as np

from firmware_gen.compiler.ir.elementwise import compute_conversion_multiplier
from firmware_gen.compiler.ir.fixed_point import QuantizedMultiplier
from firmware_gen.compiler.ir.nodes import LutNode, Node
from firmware_gen.compiler.ir.program import FeatureFlag, LoweredOp, Struct
from firmware_gen.compiler.ir.tiling import get_channel_count
from firmware_gen.compiler.ir.transcendental import Q0_ONE, compute_negative_exp
from firmware_gen.compiler.lowering.context import LoweringContext, register_lowering
from firmware_gen.compiler.lowering.requantization import PackedMultiplier, pack_multiplier
from firmware_gen.tflite.graph import Tensor
from firmware_gen.utils.arrays import Array

# The arguments of the softmax's exponential function are in Q5.26.
SOFTMAX_FRACTION_BITS = 26
# Exponents are clamped to a minimum of -20, so that LOG_SOFTMAX can subtract the logarithm of the row sum without
# overflow. The clamp changes no result, because the output of LOG_SOFTMAX is already saturated at -20.
MIN_SOFTMAX_EXPONENT = -20 << SOFTMAX_FRACTION_BITS
# A bound on the magnitude of an int16 value minus its zero point.
MAX_INT16_MAGNITUDE = 2**16


@dataclass(frozen=True, kw_only=True)
class TableLookupParams(Struct):
    entries: Array
    entry_bytes: int


@dataclass(frozen=True, kw_only=True)
class QuantizeFloatParams(Struct):
    # For each int8 value, the smallest float that quantizes to it. See `_find_float_thresholds` for the encoding.
    thresholds: Array
    reciprocal: int
    shift: int
    output_zero_point: int


@dataclass(frozen=True, kw_only=True)
class RequantizeParams(Struct):
    scale: PackedMultiplier
    input_zero_point: int
    output_zero_point: int
    is_output_int16: bool


@dataclass(frozen=True, kw_only=True)
class NormalizeL2Params(Struct):
    width: int
    input_zero_point: int


@dataclass(frozen=True, kw_only=True)
class SoftmaxParams(Struct):
    exponentials: Array
    width: int
    output_bits: int
    # The remaining fields describe a QUANTIZE that is fused into the softmax, if there is one.
    quantize_scale: PackedMultiplier | None = None
    input_zero_point: int = 0
    output_zero_point: int = 0


@dataclass(frozen=True, kw_only=True)
class LogSoftmaxParams(Struct):
    exponents: Array
    exponentials: Array
    width: int


def _build_rowwise_op(
    kernel: str, parameters: Struct, node: Node, context: LoweringContext, *, is_elementwise: bool, header: str = ""
) -> LoweredOp:
    """Return an in-place operator that runs the C function `run_<header>`. `header` defaults to `kernel`.

    The length argument of each kernel call counts elements if `is_elementwise`, and otherwise rows.
    """
    width, header = get_channel_count(node.output), header or kernel
    return LoweredOp(
        kernel=kernel,
        header=header,
        function_name=f"run_{header}",
        parameters=parameters,
        generate_calls=context.create_tile_call_generator(node, width, width, width if is_elementwise else 1),
        in_place=True,
    )


@register_lowering("TABLE")
def lower_lookup_table(node: LutNode, context: LoweringContext) -> LoweredOp:
    entry_bytes = node.output.dtype.itemsize
    # The kernel only copies entries, so floats are stored as integers with the same bits.
    parameters = TableLookupParams(entries=node.entries.view(f"i{entry_bytes}"), entry_bytes=entry_bytes)
    return _build_rowwise_op("table", parameters, node, context, is_elementwise=True, header="table_lookup")


@register_lowering("QUANTIZE")
def lower_quantize(node: Node, context: LoweringContext) -> LoweredOp:
    """Lower a QUANTIZE from float32 or int16. An earlier pass replaces those with 8-bit inputs by lookup tables."""
    source, output = node.inputs[0], node.output
    if source.dtype == np.float32:
        float_parameters = _build_quantize_float_params(output)
        return _build_rowwise_op("quantize_float", float_parameters, node, context, is_elementwise=True)
    parameters = RequantizeParams(
        scale=pack_multiplier(compute_conversion_multiplier(node), MAX_INT16_MAGNITUDE),
        input_zero_point=source.zero_point,
        output_zero_point=output.zero_point,
        is_output_int16=output.dtype == np.int16,
    )
    return _build_rowwise_op("requantize", parameters, node, context, is_elementwise=True)


def _build_quantize_float_params(output: Tensor) -> QuantizeFloatParams:
    fraction, exponent = math.frexp(1 / float(output.scale))
    # A float32 exponent has a bias of 127. The significand and the reciprocal each have 15 fraction bits.
    return QuantizeFloatParams(
        thresholds=_find_float_thresholds(output),
        reciprocal=int(fraction * 2**15),
        shift=127 + 2 * 15 - exponent,
        output_zero_point=output.zero_point,
    )


def _find_float_thresholds(output: Tensor) -> Array:
    """Return, for each int8 value of `output`, the smallest float32 that quantizes to at least that value.

    All 256 thresholds are found together by bisection. Each float is encoded as an order-preserving int32 key: a
    positive float keeps its bits, and a negative float has all its bits except the sign inverted.
    """
    levels = np.arange(-128, 128) - output.zero_point
    infinity_key = int(np.float32("inf").view(np.int32))
    lower_keys, upper_keys = np.full(256, -infinity_key - 1), np.full(256, infinity_key)
    for _ in range(32):
        middle_keys = (lower_keys + upper_keys) // 2
        bits = np.where(middle_keys < 0, middle_keys ^ (2**31 - 1), middle_keys).astype(np.int32)
        with np.errstate(over="ignore"):
            scaled = bits.view(np.float32) / output.scale
        # Ties round away from zero.
        reaches_level = np.where(levels > 0, scaled >= levels - 0.5, scaled > levels - 0.5)
        lower_keys = np.where(reaches_level, lower_keys, middle_keys)
        upper_keys = np.where(reaches_level, middle_keys, upper_keys)
    return upper_keys.astype(np.int32)


@register_lowering("L2_NORMALIZATION")
def lower_l2_normalization(node: Node, context: LoweringContext) -> LoweredOp:
    parameters = NormalizeL2Params(width=get_channel_count(node.output), input_zero_point=node.inputs[0].zero_point)
    return _build_rowwise_op("normalize", parameters, node, context, is_elementwise=False, header="normalize_l2")


def _build_softmax_tables(node: Node) -> tuple[Array, Array]:
    """Return the Q5.26 exponents and the Q0.31 exponentials, as two tables of 256 entries.

    Each table is indexed by the row's maximum minus the quantized input.
    """
    input_scale = float(np.float32(node.options.get("beta", 1))) * float(node.inputs[0].scale)
    scale = QuantizedMultiplier.from_real(min(input_scale * 2**SOFTMAX_FRACTION_BITS, Q0_ONE))
    # TFLite Micro takes the exponential to be 0 for an exponent below -31.
    max_distance = (31 * 2**SOFTMAX_FRACTION_BITS) >> scale.exponent
    valid_exponents = [scale.requantize(-distance) for distance in range(min(max_distance + 1, 256))]
    exponents, exponentials = np.full(256, MIN_SOFTMAX_EXPONENT, np.int32), np.zeros(256, np.int32)
    exponents[: len(valid_exponents)] = np.maximum(valid_exponents, MIN_SOFTMAX_EXPONENT)
    exponentials[: len(valid_exponents)] = [
        compute_negative_exp(-exponent, SOFTMAX_FRACTION_BITS) for exponent in valid_exponents
    ]
    return exponents, exponentials


@register_lowering("LOG_SOFTMAX")
def lower_log_softmax(node: Node, context: LoweringContext) -> LoweredOp:
    exponents, exponentials = _build_softmax_tables(node)
    parameters = LogSoftmaxParams(exponents=exponents, exponentials=exponentials, width=get_channel_count(node.output))
    return _build_rowwise_op("log_softmax", parameters, node, context, is_elementwise=False)


@register_lowering("SOFTMAX")
def lower_softmax(node: Node, context: LoweringContext) -> LoweredOp:
    _, exponentials = _build_softmax_tables(node)
    output_bytes = node.output.dtype.itemsize
    parameters = SoftmaxParams(
        exponentials=exponentials, width=get_channel_count(node.output), output_bits=8 * output_bytes
    )
    if quantize := node.epilogue.conversion:
        parameters = replace(
            parameters,
            quantize_scale=pack_multiplier(compute_conversion_multiplier(quantize), MAX_INT16_MAGNITUDE),
            input_zero_point=quantize.inputs[0].zero_point,
            output_zero_point=quantize.output.zero_point,
        )
    layer = _build_rowwise_op("softmax", parameters, node, context, is_elementwise=False)
    if node.output.dtype == np.int16:
        # For a long row, the kernel tabulates its 256 possible outputs in scratch.
        layer.feature_flags, layer.scratch_bytes = {FeatureFlag.HAS_INT16_SOFTMAX}, output_bytes * len(exponentials)
    return layer
