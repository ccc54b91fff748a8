"""Lowers a GEMM with constant weights: fully connected layers, and the matrix multiplication of convolutions.

The terms are XNNPACK's. `k` is the reduction dimension. A micro-kernel computes `nr` output channels (a block) at a
time, typically for `MR` pixels. Packing keeps `kr` consecutive weights along k adjacent in memory.
Each `*Params` class mirrors a C struct in runtime/native/kernels.
"""

from dataclasses import dataclass, replace

import numpy as np

from firmware_gen.compiler.ir.nodes import Node
from firmware_gen.compiler.ir.program import CallGenerator, FeatureFlag, KernelSpecialization, LoweredOp, Struct
from firmware_gen.compiler.ir.tiling import MR, round_up
from firmware_gen.compiler.isa import GemmConfig
from firmware_gen.compiler.lowering.context import LoweringContext, ScratchAllocator, register_lowering
from firmware_gen.compiler.lowering.epilogue import ChannelEpilogue, prepare_output_channels
from firmware_gen.compiler.lowering.select_ukernel import select_packed_pixel_count, specialize_ukernel
from firmware_gen.utils.arrays import Array

# If a layer's channel count is not a multiple of nr, its kernel may first write each pixel, padded to whole blocks, to
# scratch memory. That buffer holds at most this many pixels.
MAX_PADDED_PIXELS = 64
# A packed input pixel is int16, and its length is rounded up to PACKED_K_ALIGNMENT elements.
PACKED_ELEMENT_BYTES, PACKED_K_ALIGNMENT = 2, 16


@dataclass(frozen=True, kw_only=True)
class GemmParams(Struct):
    weights: Array
    epilogue: ChannelEpilogue
    k: int
    nr: int
    block_count: int
    packed_pixel_count: int
    ukernel: KernelSpecialization | None
    remainder_ukernel: KernelSpecialization | None


@dataclass(frozen=True, kw_only=True)
class GemmLayerParams(Struct):
    gemm: GemmParams
    output_channels: int
    unpacked_block_count: int = 0
    unpacked_weights_offset: int = 0
    padded_pixel_count: int = 0
    padded_output_offset: int = 0


@dataclass(frozen=True, kw_only=True)
class PointwiseParams(Struct):
    gemm_layer: GemmLayerParams
    input_stride: int


@register_lowering("FULLY_CONNECTED")
def lower_pointwise(
    node: Node, context: LoweringContext, stride: int = 1, generate_calls: CallGenerator | None = None
) -> LoweredOp:
    """Lower a fully connected layer or a 1x1 convolution. Only a strided convolution needs the last two arguments."""
    weights, scratch = node.inputs[1].values, ScratchAllocator()
    output_channels, input_channels = len(weights), weights.shape[-1]
    gemm_layer, flags = build_gemm_layer(node, weights.reshape(output_channels, input_channels), context, scratch)
    return LoweredOp(
        kernel="pointwise",
        header="pointwise",
        function_name="run_pointwise",
        parameters=PointwiseParams(gemm_layer=gemm_layer, input_stride=input_channels * stride),
        generate_calls=generate_calls or context.create_tile_call_generator(node, input_channels, output_channels),
        scratch_bytes=scratch.size_bytes,
        feature_flags=flags,
    )


def build_gemm_layer(
    node: Node, weights: Array, context: LoweringContext, scratch: ScratchAllocator
) -> tuple[GemmLayerParams, set[FeatureFlag]]:
    """Return the GEMM parameters of `node` and the feature flags that they need.

    `weights` has shape [output_channels, k]. `scratch` must be empty; the GEMM's buffers are allocated in it.
    """
    isa, config, budget_bytes = context.isa, context.isa.gemm, context.scratch_budget_bytes
    is_int4, output_channels = node.inputs[1].is_int4, len(weights)
    pixel_count = node.output.size // output_channels
    channels = prepare_output_channels(node, weights, isa.rounding_modes)
    if config.supports_paired_weights:
        channels = channels.pair_weights(min_weight=-8 if is_int4 else -128) or channels
    if config.input_offset:
        offset_products = config.input_offset * channels.weights.sum(1, dtype=np.int64)
        channels = replace(channels, biases=channels.biases - offset_products)
    k = round_up(weights.shape[1], config.k_alignment)
    nr = next((nr for nr in config.nr_options if output_channels <= nr), config.nr_options[-1])
    packed_weights = _pack_weights(channels.weights, nr, k, config)
    packed_pixel_bytes = PACKED_ELEMENT_BYTES * round_up(k, PACKED_K_ALIGNMENT)
    gemm = GemmParams(
        weights=_pack_int4(packed_weights) if is_int4 else packed_weights,
        epilogue=channels.pack_epilogue(nr, isa.lane_count // nr if config.repeats_channel_params else 1),
        k=k,
        nr=nr,
        block_count=len(packed_weights),
        packed_pixel_count=select_packed_pixel_count(config, channels, pixel_count, budget_bytes // packed_pixel_bytes),
        ukernel=specialize_ukernel(config.ukernel, channels, nr, k, pixel_count),
        remainder_ukernel=specialize_ukernel(config.remainder_ukernel, channels, nr, k, pixel_count),
    )
    layer, flags = GemmLayerParams(gemm=gemm, output_channels=output_channels), set(channels.feature_flags)
    # The micro-kernels expect the packed input at the start of scratch.
    scratch.allocate(gemm.packed_pixel_count * packed_pixel_bytes)
    if is_int4:
        block_count = min(max(budget_bytes // (nr * k), 1), gemm.block_count)
        offset = scratch.allocate(block_count * nr * k)
        layer = replace(layer, unpacked_block_count=block_count, unpacked_weights_offset=offset)
        flags.add(FeatureFlag.HAS_INT4_WEIGHTS)
    if output_channels % nr and (is_int4 or not config.stores_partial_blocks):
        # Storing a whole last block would overwrite the start of the next pixel, so the kernel writes to scratch.
        padded_channels = gemm.block_count * nr
        padded_pixel_count = min(count_pixels_in_budget(budget_bytes, padded_channels), MAX_PADDED_PIXELS, pixel_count)
        offset = scratch.allocate(padded_pixel_count * padded_channels)
        layer = replace(layer, padded_pixel_count=padded_pixel_count, padded_output_offset=offset)
    return layer, flags


def count_pixels_in_budget(budget_bytes: int, pixel_bytes: int) -> int:
    """Return how many pixels fit in `budget_bytes`, rounded down to a multiple of 2 * MR, but at least MR.

    No micro-kernel computes more than 2 * MR pixels at a time.
    """
    pixel_count = budget_bytes // pixel_bytes
    return max(pixel_count - pixel_count % (2 * MR), MR)


def _pack_weights(weights: Array, nr: int, k: int, config: GemmConfig) -> Array:
    """Return `weights`, [output_channels, unpadded k], zero-padded and reordered to [blocks, k / kr, nr, kr]."""
    padded = np.pad(weights, [(0, -len(weights) % nr), (0, k - weights.shape[1])])
    if config.k_permutation:
        padded = padded.reshape(len(padded), -1, config.k_alignment)[:, :, config.k_permutation]
    return padded.reshape(-1, nr, k // config.kr, config.kr).transpose(0, 2, 1, 3)


def _pack_int4(weights: Array) -> Array:
    """Return four bytes for every eight `weights`, in the format that unpack_int4_weights in gemm_layer.h reads."""
    low_nibbles, high_nibbles = (weights + 8).astype(np.uint8).reshape(-1, 2, 4).transpose(1, 0, 2)
    return np.asarray((low_nibbles | high_nibbles << 4).astype(np.int8))
