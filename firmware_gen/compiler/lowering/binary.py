"""Lowers the elementwise binary operators of kernels/binary.h, with any broadcasting.

A position is one pixel or token with all its channels. A tile is a range of consecutive positions.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np

from firmware_gen.compiler.ir.elementwise import BINARY_KINDS, INPUT_LEFT_SHIFTS, compute_binary_multipliers
from firmware_gen.compiler.ir.fixed_point import QuantizedMultiplier
from firmware_gen.compiler.ir.nodes import Node
from firmware_gen.compiler.ir.program import KernelSpecialization, LoweredOp, Operand, Region, RoundingMode, Struct
from firmware_gen.compiler.ir.tiling import get_channel_count, split_into_progressions, split_tensor_into_tiles
from firmware_gen.compiler.lowering.affine_add import find_affine_coefficients
from firmware_gen.compiler.lowering.context import LoweringContext, register_lowering
from firmware_gen.compiler.lowering.epilogue import build_output_lut
from firmware_gen.compiler.lowering.requantization import (
    PackedMultiplier,
    can_shift_by_multiply,
    compute_shift_multiplier,
    pack_multiplier,
)
from firmware_gen.tflite.graph import Operator, Tensor
from firmware_gen.utils.arrays import Array

# The largest product of two int8 values after their zero points are subtracted.
MAX_PRODUCT = 255**2


class BinaryCall(NamedTuple):
    output: Region
    a: Region
    b: Region
    position_count: int
    # The distance in bytes between consecutive positions, or 0 for an operand that is broadcast over the positions.
    a_stride: int
    b_stride: int


@dataclass(frozen=True, kw_only=True)
class OperandParams(Struct):
    """How the kernel scales one operand. This class and `BinaryParams` mirror C structs in kernels/binary.h."""

    zero_point: int = 0
    factor: int = 0
    sign: int = 0
    scale: PackedMultiplier | None = None


@dataclass(frozen=True, kw_only=True)
class BinaryParams(Struct):
    a: OperandParams
    b: OperandParams
    scale: PackedMultiplier | None = None
    lut: Array | None = None
    channels: int = 0
    zero_point: int = 0
    affine_offset: int = 0


class BinaryKind(IntEnum):
    """Mirrors `enum binary_kind` in C. Members are emitted by name, so the numeric values may differ from C's."""

    BINARY_AFFINE = auto()
    BINARY_ADD = auto()
    BINARY_SQUARED_DIFFERENCE = auto()
    BINARY_MUL = auto()
    BINARY_MAXIMUM = auto()
    BINARY_MINIMUM = auto()


# The kernel names in report.json.
KERNEL_NAMES = {
    BinaryKind.BINARY_AFFINE: "add_linear",
    BinaryKind.BINARY_ADD: "add_rescaled",
    BinaryKind.BINARY_SQUARED_DIFFERENCE: "squared_difference",
    BinaryKind.BINARY_MUL: "multiply_elements",
    BinaryKind.BINARY_MAXIMUM: "larger_elements",
    BinaryKind.BINARY_MINIMUM: "smaller_elements",
}


class BinaryArithmetic(NamedTuple):
    """The part of an operator's lowering that depends on its quantization parameters, but not on its shapes."""

    kind: BinaryKind
    parameters: BinaryParams
    affine_shift: int = 0
    mul_rounding: RoundingMode = RoundingMode.ROUND_TWICE


@register_lowering(*BINARY_KINDS)
def lower_binary(node: Node, context: LoweringContext) -> LoweredOp:
    kind, parameters, affine_shift, mul_rounding = _select_arithmetic(
        node.to_unfused_operator(), context.isa.rounding_modes
    )
    target, channel_count = context.get_operand(node.output), get_channel_count(node.output)
    a, b = map(context.get_operand, node.inputs)
    if get_channel_count(a.tensor) < channel_count:
        # The kernel can broadcast only its second operand over the channels.
        a, b, parameters = b, a, replace(parameters, a=parameters.b, b=parameters.a)
    a_offsets, b_offsets = (_compute_position_offsets(operand.tensor, target.tensor) for operand in (a, b))

    def generate_calls(tile_bytes: int) -> Iterator[BinaryCall]:
        for tile_start, tile_length in split_tensor_into_tiles(target.tensor, tile_bytes):
            tile = slice(tile_start, tile_start + tile_length)
            for start_in_tile, count, a_stride, b_stride in split_into_progressions(a_offsets[tile], b_offsets[tile]):
                start = tile_start + start_in_tile
                yield BinaryCall(
                    output=target.get_region(start * channel_count, count * channel_count),
                    a=_get_strided_region(a, a_offsets[start], count, a_stride),
                    b=_get_strided_region(b, b_offsets[start], count, b_stride),
                    position_count=count,
                    a_stride=a_stride,
                    b_stride=b_stride,
                )

    return LoweredOp(
        kernel=KERNEL_NAMES[kind],
        header="binary",
        specialization=KernelSpecialization.from_constants(
            "BINARY_KERNEL",
            kind=kind,
            affine_shift=affine_shift,
            mul_rounding=mul_rounding,
            b_is_scalar=get_channel_count(b.tensor) < channel_count,
        ),
        parameters=replace(parameters, lut=build_output_lut(node), channels=channel_count),
        generate_calls=generate_calls,
        in_place=True,
    )


def _compute_position_offsets(source: Tensor, output: Tensor) -> list[int]:
    """For each position of `output`, return the element offset in `source` that it reads after broadcasting."""
    offsets = np.arange(0, source.size, get_channel_count(source)).reshape(source.shape[:-1])
    return list(map(int, np.broadcast_to(offsets, output.shape[:-1]).ravel()))


def _get_strided_region(operand: Operand, offset: int, position_count: int, stride: int) -> Region:
    """Return the region that covers `position_count` positions of `operand`, `stride` elements apart."""
    return operand.get_region(offset, (position_count - 1) * stride + get_channel_count(operand.tensor))


def _select_arithmetic(operator: Operator, rounding_modes: tuple[RoundingMode, ...]) -> BinaryArithmetic:
    if operator.kind in ("MAXIMUM", "MINIMUM"):
        parameters = BinaryParams(a=OperandParams(), b=OperandParams())
        return BinaryArithmetic(BinaryKind[f"BINARY_{operator.kind}"], parameters)
    if operator.kind in ("ADD", "SUB") and (affine := find_affine_coefficients(operator)):
        a, b = OperandParams(factor=affine.a_factor), OperandParams(factor=affine.b_factor)
        parameters = BinaryParams(a=a, b=b, affine_offset=affine.offset)
        return BinaryArithmetic(BinaryKind.BINARY_AFFINE, parameters, affine_shift=affine.shift)
    a_scale, b_scale, output_scale = compute_binary_multipliers(operator)
    a, b = (OperandParams(zero_point=tensor.zero_point) for tensor in operator.inputs)
    zero_point = operator.output.zero_point
    if operator.kind == "MUL":
        scale, rounding = _select_mul_rounding(output_scale, rounding_modes)
        parameters = BinaryParams(a=a, b=b, scale=scale, zero_point=zero_point)
        return BinaryArithmetic(BinaryKind.BINARY_MUL, parameters, mul_rounding=rounding)
    factor = 2 ** INPUT_LEFT_SHIFTS[operator.kind]
    max_operand = 255 * factor
    a = replace(a, factor=factor, sign=1, scale=pack_multiplier(a_scale, max_operand))
    b = replace(b, factor=factor, sign=1 if operator.kind == "ADD" else -1, scale=pack_multiplier(b_scale, max_operand))
    if operator.kind == "SQUARED_DIFFERENCE":
        kind, max_result = BinaryKind.BINARY_SQUARED_DIFFERENCE, max_operand**2
    else:
        kind, max_result = BinaryKind.BINARY_ADD, max_operand
    scale = pack_multiplier(output_scale, max_result)
    return BinaryArithmetic(kind, BinaryParams(a=a, b=b, scale=scale, zero_point=zero_point))


def _select_mul_rounding(
    scale: QuantizedMultiplier, rounding_modes: tuple[RoundingMode, ...]
) -> tuple[PackedMultiplier, RoundingMode]:
    """Select the cheapest bit-exact rounding mode for a MUL's output `scale`. Return the packed scale and the mode."""
    packed = pack_multiplier(scale, MAX_PRODUCT)
    if not scale.is_normalized_below_half:
        return packed, RoundingMode.ROUND_ANY_SCALE
    if RoundingMode.ROUND_BY_MULTIPLY in rounding_modes and can_shift_by_multiply(scale, MAX_PRODUCT):
        return replace(packed, shifts=compute_shift_multiplier(scale)), RoundingMode.ROUND_BY_MULTIPLY
    return packed, RoundingMode.ROUND_TWICE
