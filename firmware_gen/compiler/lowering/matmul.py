"""Lowers BATCH_MATMUL, whose operands are both activations: [rows, k] times [k, n].

report.json stores the kernel names. In them, "wide" means int16, and "dots" means the dot-product kernel, which takes a
transposed right-hand side.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from firmware_gen.compiler.ir.fixed_point import QuantizedMultiplier
from firmware_gen.compiler.ir.nodes import MatmulNode
from firmware_gen.compiler.ir.program import CallGenerator, LoweredOp, Region, Struct
from firmware_gen.compiler.ir.tiling import MR, round_up, split_into_tiles
from firmware_gen.compiler.isa import OVERREAD_BYTES
from firmware_gen.compiler.lowering.context import LoweringContext, register_lowering
from firmware_gen.compiler.lowering.gemm import PACKED_ELEMENT_BYTES
from firmware_gen.compiler.lowering.requantization import (
    Int16Multiplier,
    PackedMultiplier,
    pack_int16_multiplier,
    pack_multiplier,
)
from firmware_gen.compiler.passes.canonicalize import uses_transposed_rhs
from firmware_gen.tflite.graph import Tensor


class MatmulCall(NamedTuple):
    output: Region
    # `row_count` rows of the left-hand matrix, and the whole right-hand matrix.
    lhs: Region
    rhs: Region
    row_count: int


@dataclass(frozen=True, kw_only=True)
class MatmulParams(Struct):
    # None if the output is int16.
    scale: PackedMultiplier | None
    k: int
    n: int
    lhs_zero_point: int
    rhs_zero_point: int
    output_zero_point: int


@dataclass(frozen=True, kw_only=True)
class MatmulInt16Params(Struct):
    int16_scale: Int16Multiplier
    k: int
    n: int


@dataclass(frozen=True, kw_only=True)
class MatmulDotParams(MatmulParams):
    int16_scale: Int16Multiplier | None
    # In an int16 matmul, the int16 value of the right-hand side is (rhs - rhs_zero_point) * rhs_factor.
    rhs_factor: int


@register_lowering("BATCH_MATMUL")
def lower_matmul(node: MatmulNode, context: LoweringContext) -> LoweredOp:
    (lhs, rhs), output = node.inputs, node.output
    generate_calls = _create_call_generator(node, context)
    k, n, is_output_int16 = lhs.shape[-1], output.shape[-1], output.dtype == np.int16
    original_rhs = node.rhs_conversion.tensor if node.rhs_conversion else rhs
    scale = QuantizedMultiplier.from_real(float(lhs.scale) * float(original_rhs.scale) / float(output.scale))
    if rhs.dtype == np.int16:
        return LoweredOp(
            kernel="wide_matmul",
            header="matmul",
            function_name="run_matmul_int16",
            parameters=MatmulInt16Params(int16_scale=pack_int16_multiplier(scale), k=k, n=n),
            generate_calls=generate_calls,
        )
    parameters = MatmulParams(
        scale=None if is_output_int16 else pack_multiplier(scale, k * 255**2),
        k=k,
        n=n,
        lhs_zero_point=lhs.zero_point,
        rhs_zero_point=rhs.zero_point,
        output_zero_point=output.zero_point,
    )
    if not uses_transposed_rhs(node):
        return LoweredOp(
            kernel="matmul",
            header="matmul",
            function_name="run_matmul",
            parameters=parameters,
            generate_calls=generate_calls,
        )
    return LoweredOp(
        kernel="wide_dots" if is_output_int16 else "dots",
        header="dot_product_matmul",
        function_name="run_matmul_dot_int16" if is_output_int16 else "run_matmul_dot",
        parameters=MatmulDotParams(
            **vars(parameters),
            int16_scale=pack_int16_multiplier(scale) if is_output_int16 else None,
            rhs_factor=node.rhs_conversion.scale_factor if node.rhs_conversion else 1,
        ),
        generate_calls=generate_calls,
        # The kernel packs MR rows of the left-hand side as int16.
        scratch_bytes=MR * PACKED_ELEMENT_BYTES * round_up(k, OVERREAD_BYTES),
    )


def _create_call_generator(node: MatmulNode, context: LoweringContext) -> CallGenerator:
    lhs, rhs, target = map(context.get_operand, (*node.inputs, node.output))
    (row_count, k), n = lhs.tensor.shape[-2:], target.tensor.shape[-1]
    matrix_offsets = list(zip(*(_compute_matrix_offsets(tensor, node.output) for tensor in node.inputs), strict=True))
    row_bytes = max(k, n) * target.tensor.dtype.itemsize

    def generate_calls(tile_bytes: int) -> Iterator[MatmulCall]:
        for batch_index, (lhs_offset, rhs_offset) in enumerate(matrix_offsets):
            for start, count in split_into_tiles(row_count, row_count, row_bytes, tile_bytes):
                yield MatmulCall(
                    output=target.get_region((batch_index * row_count + start) * n, count * n),
                    lhs=lhs.get_region(lhs_offset + start * k, count * k),
                    rhs=rhs.get_region(rhs_offset, k * n),
                    row_count=count,
                )

    return generate_calls


def _compute_matrix_offsets(source: Tensor, output: Tensor) -> list[int]:
    """Return, for each matrix of `output`, the element offset of its operand in `source`, after broadcasting."""
    *batch_shape, row_count, column_count = source.shape
    offsets = np.arange(0, source.size, row_count * column_count).reshape(batch_shape)
    return list(np.broadcast_to(offsets, output.shape[:-2]).ravel().tolist())
