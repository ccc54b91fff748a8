"""Lowers PRELU and DIV to C kernel calls. They share no arithmetic with the other binary operators (see binary.py).

`a` is the first operand (the input or the dividend), and `b` is the second (the slopes or the divisor). A position is
one pixel or token, with all its channels.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from firmware_gen.compiler.ir.elementwise import INT8_VALUES, compute_conversion_multiplier
from firmware_gen.compiler.ir.fixed_point import QuantizedMultiplier
from firmware_gen.compiler.ir.nodes import Node
from firmware_gen.compiler.ir.program import CallGenerator, LoweredOp, Region, Struct
from firmware_gen.compiler.ir.tiling import get_channel_count, split_tensor_into_tiles
from firmware_gen.compiler.ir.transcendental import compute_one_over_one_plus_x
from firmware_gen.compiler.lowering.context import LoweringContext, register_lowering
from firmware_gen.compiler.lowering.epilogue import build_output_lut
from firmware_gen.compiler.lowering.requantization import PackedMultiplier, pack_multiplier
from firmware_gen.tflite.graph import Tensor
from firmware_gen.utils.arrays import Array
from firmware_gen.utils.errors import UnsupportedModelError

# TFLite Micro (TFLM) shifts each int32 dividend left by its headroom, which is its number of redundant sign bits. An
# int8 value minus its zero point fits in 9 bits, so the headroom is at least 32 - 9 = 23 bits, and at most 31.
MIN_DIVIDEND_HEADROOM_BITS = 23


class OperandPairCall(NamedTuple):
    output: Region
    a: Region
    b: Region
    position_count: int


@dataclass(frozen=True, kw_only=True)
class OperandPairParams(Struct):
    channels: int
    # The distance in bytes between consecutive positions of `b`, or 0 if `b` is broadcast over the positions.
    b_stride: int
    a_zero_point: int
    b_zero_point: int
    output_zero_point: int


@dataclass(frozen=True, kw_only=True)
class PreluParams(Struct):
    operands: OperandPairParams
    positive_scale: PackedMultiplier
    negative_scale: PackedMultiplier
    # The precomputed output for each non-negative value of `a - a_zero_point`.
    positive_lut: Array


@dataclass(frozen=True, kw_only=True)
class DivParams(Struct):
    operands: OperandPairParams
    # The Q0.31 reciprocal of each divisor magnitude, after normalizing that magnitude to [1, 2).
    reciprocals: Array
    # A lookup table that is applied to the output, if any.
    lut: Array | None
    multiplier: int
    exponent: int


@register_lowering("PRELU")
def lower_prelu(node: Node, context: LoweringContext) -> LoweredOp:
    source, slopes = node.inputs
    operands, generate_calls = _prepare_operands(node, context)
    negative_scale = QuantizedMultiplier.from_real(float(source.scale) * float(slopes.scale) / float(node.output.scale))
    positive_scale = compute_conversion_multiplier(node)
    positive_outputs = positive_scale.requantize(np.arange(128 - source.zero_point)) + node.output.zero_point
    return LoweredOp(
        kernel="prelu",
        header="parametric_relu_div",
        function_name="run_prelu",
        parameters=PreluParams(
            operands=operands,
            positive_scale=pack_multiplier(positive_scale, 255),
            negative_scale=pack_multiplier(negative_scale, 255**2),
            positive_lut=positive_outputs.clip(max=127).astype(np.int8),
        ),
        generate_calls=generate_calls,
        in_place=True,
    )


@register_lowering("DIV")
def lower_div(node: Node, context: LoweringContext) -> LoweredOp:
    dividend, divisor = node.inputs
    operands, generate_calls = _prepare_operands(node, context)
    real_scale = float(dividend.scale) / (float(divisor.scale) * float(node.output.scale))
    scale = QuantizedMultiplier.from_real(real_scale)
    max_divisor = np.abs((INT8_VALUES if divisor.data is None else divisor.data).astype(int) - divisor.zero_point).max()
    if not int(max_divisor).bit_length() - 1 <= scale.exponent < MIN_DIVIDEND_HEADROOM_BITS - 1:
        raise UnsupportedModelError(
            f"has dividend scale / (divisor scale * output scale) = {real_scale:.3g}, at which TFLM shifts by more "
            "than 31 bits and computes wrong quotients. Multiply by the reciprocal instead"
        )
    # Each divisor magnitude is normalized to [1, 2) before its reciprocal is taken. A divisor of 0 is treated as 1.
    reciprocals = [
        compute_one_over_one_plus_x((magnitude << 32 - magnitude.bit_length()) - 2**31)
        for magnitude in (1, *range(1, 256))
    ]
    return LoweredOp(
        kernel="divide",
        header="parametric_relu_div",
        function_name="run_div",
        parameters=DivParams(
            operands=operands,
            reciprocals=np.array(reciprocals, np.int32),
            lut=build_output_lut(node),
            multiplier=scale.multiplier,
            exponent=scale.exponent,
        ),
        generate_calls=generate_calls,
        in_place=True,
    )


def _prepare_operands(node: Node, context: LoweringContext) -> tuple[OperandPairParams, CallGenerator]:
    """Return the operand parameters of `node` and the generator of its calls.

    An earlier pass has broadcast each non-constant operand to the output's shape. Constants are broadcast here.
    """
    channel_count, (a_tensor, b_tensor) = get_channel_count(node.output), node.inputs
    is_b_per_channel = b_tensor.data is not None and b_tensor.size == get_channel_count(b_tensor)
    a = context.get_operand(_broadcast_constant(a_tensor, node.output.shape))
    b = context.get_operand(_broadcast_constant(b_tensor, (channel_count,) if is_b_per_channel else node.output.shape))
    target = context.get_operand(node.output)

    def generate_calls(tile_bytes: int) -> Iterator[OperandPairCall]:
        for start, count in split_tensor_into_tiles(node.output, tile_bytes):
            tile = start * channel_count, count * channel_count
            b_region = b.get_region(0, channel_count) if is_b_per_channel else b.get_region(*tile)
            yield OperandPairCall(target.get_region(*tile), a.get_region(*tile), b_region, count)

    operands = OperandPairParams(
        channels=channel_count,
        b_stride=0 if is_b_per_channel else channel_count,
        a_zero_point=a_tensor.zero_point,
        b_zero_point=b_tensor.zero_point,
        output_zero_point=node.output.zero_point,
    )
    return operands, generate_calls


def _broadcast_constant(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return a constant `tensor` broadcast to `shape`, or any other tensor unchanged."""
    if tensor.data is None:
        return tensor
    values = tensor.data.ravel() if len(shape) == 1 else tensor.data
    return replace(tensor, shape=shape, data=np.broadcast_to(values, shape))
