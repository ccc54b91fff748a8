"""Specializes an instruction set's GEMM micro-kernels for one layer, and sizes their packed-input buffer.

A micro-kernel computes a tile of `MR` pixels by `nr` output channels, and `k` is the length of its dot products.
"""

from collections.abc import Callable

from firmware_gen.compiler.ir.program import FeatureFlag, KernelSpecialization
from firmware_gen.compiler.ir.tiling import MR
from firmware_gen.compiler.isa import GemmConfig, UkernelConfig, UkernelParameter
from firmware_gen.compiler.lowering.epilogue import OutputChannels, build_output_lut


def specialize_ukernel(
    config: UkernelConfig | None, channels: OutputChannels, nr: int, k: int, pixel_count: int
) -> KernelSpecialization | None:
    """Return the micro-kernel of `config` for a layer of `pixel_count` output pixels, or None if none is needed."""
    if config is None or pixel_count < config.min_pixel_count:
        return None
    # The values are computed lazily, because some getters scan all weights and each C macro needs only a few values.
    getters: dict[UkernelParameter, Callable[[], int]] = {
        "nr": lambda: nr,
        "unrolled_k": lambda: k if k <= config.max_unrolled_k else 0,
        "has_k_loop": lambda: k >= config.k_per_iteration,
        "k_remainder": lambda: k % config.k_per_iteration,
        # Whether one halfword holds the weights of two output channels.
        "paired": lambda: channels.has_paired_weights,
        "rounding": lambda: channels.rounding,
        "has_lut": lambda: build_output_lut(channels.node) is not None,
        "fits_int16": lambda: channels.fits_int16,
        # One scale for all channels saves flash reads. This matters only if the layer has fewer than MR pixels, in
        # which case the single-pixel (remainder) micro-kernel computes the whole layer.
        "has_uniform_scale": lambda: pixel_count < MR and len(set(channels.scales)) == 1,
    }
    return KernelSpecialization(config.macro, tuple((name, getters[name]()) for name in config.parameters))


def select_packed_pixel_count(
    config: GemmConfig, channels: OutputChannels, pixel_count: int, budget_pixel_count: int
) -> int:
    """Return how many of a layer's `pixel_count` input pixels are packed into scratch at a time, or 0 for none.

    The result stays within `budget_pixel_count`, unless that budget is less than `MR` pixels.
    """
    if not config.max_packed_pixels:
        return 0
    # With `packs_pixel_pairs`, two pixels share a 32-bit word. If a weight is -128, the sum of two products of
    # -128 * -128 could overflow a pixel's 16-bit half.
    has_full_range_weights = FeatureFlag.HAS_FULL_RANGE_WEIGHTS in channels.feature_flags
    if config.packs_pixel_pairs and (pixel_count < MR or has_full_range_weights):
        return 0
    if pixel_count < MR:
        return 1
    return max(min(budget_pixel_count, pixel_count, config.max_packed_pixels) // MR, 1) * MR
