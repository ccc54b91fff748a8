"""Describes the kernels of each instruction set to the model compiler. The kernels' C code is in runtime/native/isa.

The GEMM terms are XNNPACK's. A micro-kernel computes a tile of `mr` pixels by `nr` output channels, `k` is the
reduction dimension, and `kr` weights that are consecutive along k stay adjacent after packing. A block is the `nr`
output channels of one tile. SWAR is SIMD within a general-purpose register.
"""

from dataclasses import dataclass, replace
from typing import Literal

from firmware_gen.compiler.ir.program import RoundingMode

# The maximum number of bytes that a kernel reads past an operand, or writes past an im2col row in its scratch
# buffer.
OVERREAD_BYTES = 16

# The layer properties on which a micro-kernel can be specialized. lowering/select_ukernel.py computes them.
type UkernelParameter = Literal[
    "nr", "unrolled_k", "has_k_loop", "k_remainder", "paired", "rounding", "has_lut", "fits_int16", "has_uniform_scale"
]


@dataclass(frozen=True, kw_only=True)
class UkernelConfig:
    """A C macro that defines a GEMM micro-kernel for one layer's constants."""

    macro: str
    # In the order of the macro's parameters.
    parameters: tuple[UkernelParameter, ...]
    # A layer with fewer output pixels never calls the micro-kernel, so none is defined for it.
    min_pixel_count: int = 0
    # The `unrolled_k` parameter is k up to this limit, and 0 above it.
    max_unrolled_k: int = 0
    # The step of the loop over k. The `has_k_loop` and `k_remainder` parameters are computed from it.
    k_per_iteration: int = 1


@dataclass(frozen=True, kw_only=True)
class GemmConfig:
    """The weight layout, input packing and micro-kernels of one implementation of kernels/gemm.h."""

    header: str
    included_headers: tuple[str, ...] = ()
    # In ascending order. A layer takes the smallest nr that covers all its output channels, or else the largest.
    nr_options: tuple[int, ...]
    kr: int
    # k is padded to a multiple of this with zero weights.
    k_alignment: int
    # The permutation that packing applies to each group of `k_alignment` weights, or None to keep their order.
    k_permutation: tuple[int, ...] | None = None
    # The maximum number of input pixels that are packed into scratch as int16, or 0 if the input is read in place.
    max_packed_pixels: int = 0
    # Whether two packed pixels share a word (SWAR). This applies only to full tiles of layers with no weight of -128.
    packs_pixel_pairs: bool = False
    # The constant that the kernel adds to every input value. The compiler subtracts its contribution from the biases.
    input_offset: int = 0
    # Whether the kernel can store a partial last block, for a channel count that is not a multiple of nr.
    stores_partial_blocks: bool = False
    # Whether a vector holds several pixels when nr < lane_count. Each channel's bias and requantization parameters
    # must then be repeated for each of those pixels.
    repeats_channel_params: bool = False
    # Whether the kernel can multiply by the weights of two channels as one int16 operand (SWAR).
    supports_paired_weights: bool = False
    # Computes full tiles. It is None if the GEMM is not specialized for each layer.
    ukernel: UkernelConfig | None = None
    # Computes the pixels after the last full tile, one at a time. It is None if the C function run_gemm computes
    # those pixels itself.
    remainder_ukernel: UkernelConfig | None = None


@dataclass(frozen=True, kw_only=True)
class DepthwiseTileConfig:
    """The tile size and weight layout of one implementation of kernels/depthwise_tiled.h."""

    header: str
    # The size of a tile, in channels and in adjacent output pixels.
    channel_count: int = 1
    pixel_count: int
    # Replaces `pixel_count` for kernels wider than 3, whose weights leave fewer registers for accumulators.
    wide_kernel_pixel_count: int
    # Whether the weights are int16, with two kernel rows interleaved.
    interleaves_rows: bool = False
    # Whether the parameters of a tile's even channels precede those of its odd channels.
    deinterleaves_channels: bool = False


@dataclass(frozen=True, kw_only=True)
class InstructionSet:
    """The kernel implementations and capabilities of one instruction set."""

    name: str
    # The implementation of kernels/simd.h, and the headers that it includes.
    simd_header: str
    simd_included_headers: tuple[str, ...] = ()
    # The macro that a C compiler predefines if the target has this instruction set.
    compiler_macro: str | None = None
    # The extension's name in -mcpu, if a core can be built without it.
    extension: str | None = None
    # The number of int32 values in a vector.
    lane_count: int
    gemm: GemmConfig
    # None if all depthwise convolutions use the generic kernel, kernels/depthwise.h.
    depthwise_tile: DepthwiseTileConfig | None = None
    # Whether the generic depthwise kernel takes int16 weights, with two taps interleaved.
    interleaves_depthwise_taps: bool = False
    # The supported requantization modes that are cheaper than TFLite's double rounding, in order of preference.
    # runtime/native/fixed_point.h describes each mode.
    rounding_modes: tuple[RoundingMode, ...] = ()
    # Whether kernels/winograd.h supports this instruction set.
    has_winograd: bool = False
    # Whether the core can issue two instructions per cycle. The assembly kernels then use another instruction order.
    dual_issue: bool = False
    # The alignment of buffers in the tensor arena, in bytes.
    alignment: int = 16

    @property
    def headers(self) -> tuple[str, ...]:
        """The names of the files in runtime/native/isa that a firmware needs."""
        simd_headers = (self.simd_header, *self.simd_included_headers)
        depthwise_headers = [self.depthwise_tile.header] if self.depthwise_tile else []
        return (*simd_headers, self.gemm.header, *self.gemm.included_headers, *depthwise_headers)

    @property
    def channel_alignment(self) -> int:
        """The smallest channel count that fills whole vectors and whole GEMM blocks."""
        return max(self.lane_count, self.gemm.nr_options[0])


_CORTEX_M_ROUNDING_MODES = (RoundingMode.ROUND_ONCE, RoundingMode.ROUND_BY_MULTIPLY, RoundingMode.ROUND_POSITIVE)

_PORTABLE = InstructionSet(
    name="portable",
    simd_header="portable_simd.h",
    lane_count=1,
    gemm=GemmConfig(
        header="portable_gemm.h",
        included_headers=("thumb1_gemm.h",),
        nr_options=(2,),
        kr=1,
        k_alignment=4,
        max_packed_pixels=4,
        packs_pixel_pairs=True,
    ),
    depthwise_tile=DepthwiseTileConfig(header="portable_depthwise.h", pixel_count=3, wide_kernel_pixel_count=3),
    rounding_modes=(RoundingMode.ROUND_ONCE,),
    alignment=4,
)
_DSP = InstructionSet(
    name="dsp",
    simd_header="dsp_simd.h",
    compiler_macro="__ARM_FEATURE_DSP",
    extension="dsp",
    lane_count=4,
    gemm=GemmConfig(
        header="dsp_gemm.h",
        included_headers=("dsp_gemm_ukernel.h",),
        nr_options=(2,),
        kr=1,
        k_alignment=4,
        k_permutation=(0, 2, 1, 3),
        max_packed_pixels=64,
        supports_paired_weights=True,
        ukernel=UkernelConfig(
            macro="DSP_GEMM_UKERNEL",
            parameters=("unrolled_k", "paired", "rounding", "has_lut"),
            min_pixel_count=4,
            max_unrolled_k=28,
        ),
        remainder_ukernel=UkernelConfig(
            macro="DSP_GEMV_UKERNEL", parameters=("paired", "rounding", "has_uniform_scale")
        ),
    ),
    depthwise_tile=DepthwiseTileConfig(
        header="dsp_depthwise.h", pixel_count=6, wide_kernel_pixel_count=5, interleaves_rows=True
    ),
    interleaves_depthwise_taps=True,
    rounding_modes=_CORTEX_M_ROUNDING_MODES,
    has_winograd=True,
    alignment=4,
)
_HELIUM = InstructionSet(
    name="helium",
    simd_header="helium_simd.h",
    compiler_macro="__ARM_FEATURE_MVE",
    extension="mve",
    lane_count=4,
    gemm=GemmConfig(
        header="helium_gemm.h",
        nr_options=(4,),
        kr=16,
        k_alignment=16,
        ukernel=UkernelConfig(macro="HELIUM_GEMM_UKERNEL", parameters=("unrolled_k", "rounding"), max_unrolled_k=160),
    ),
    depthwise_tile=DepthwiseTileConfig(
        header="helium_depthwise.h",
        channel_count=8,
        pixel_count=2,
        wide_kernel_pixel_count=2,
        deinterleaves_channels=True,
    ),
    rounding_modes=_CORTEX_M_ROUNDING_MODES,
)
_NEON32 = InstructionSet(
    name="neon32",
    simd_header="neon32_simd.h",
    simd_included_headers=("neon_common.h",),
    compiler_macro="__ARM_NEON",
    lane_count=8,
    gemm=GemmConfig(header="neon32_gemm.h", nr_options=(8,), kr=2, k_alignment=4),
)
_NEON = InstructionSet(
    name="neon",
    simd_header="neon_simd.h",
    simd_included_headers=("neon_common.h",),
    compiler_macro="__aarch64__",
    lane_count=16,
    gemm=GemmConfig(
        header="neon_gemm.h",
        included_headers=("neon_gemm_ukernel.h",),
        nr_options=(8, 16),
        kr=2,
        k_alignment=4,
        repeats_channel_params=True,
        ukernel=UkernelConfig(
            macro="NEON_GEMM_UKERNEL",
            parameters=("nr", "has_k_loop", "k_remainder", "rounding", "fits_int16"),
            k_per_iteration=32,
        ),
    ),
    depthwise_tile=DepthwiseTileConfig(
        header="neon_depthwise.h", channel_count=16, pixel_count=1, wide_kernel_pixel_count=1
    ),
    rounding_modes=(RoundingMode.ROUND_ONCE, RoundingMode.ROUND_POSITIVE, RoundingMode.ROUND_BY_MULTIPLY),
)
_NEON_DOT = replace(
    _NEON,
    name="neon_dot",
    compiler_macro="__ARM_FEATURE_DOTPROD",
    gemm=replace(_NEON.gemm, header="neon_dot_gemm.h", kr=4),
)
_AVX2 = InstructionSet(
    name="avx2",
    simd_header="avx2_simd.h",
    compiler_macro="__AVX2__",
    lane_count=8,
    gemm=GemmConfig(header="avx2_gemm.h", nr_options=(8, 16), kr=2, k_alignment=2, max_packed_pixels=4),
    interleaves_depthwise_taps=True,
)
_AVX_VNNI = replace(
    _AVX2,
    name="avx_vnni",
    compiler_macro="__AVXVNNI__",
    gemm=GemmConfig(
        header="vnni_gemm.h", nr_options=(8,), kr=4, k_alignment=4, input_offset=128, stores_partial_blocks=True
    ),
)
_AVX512_VNNI = replace(
    _AVX_VNNI,
    name="avx512_vnni",
    simd_header="avx512_simd.h",
    compiler_macro="__AVX512VNNI__",
    lane_count=16,
    gemm=replace(_AVX_VNNI.gemm, nr_options=(16,)),
)

# The order matters: a host build selects the last instruction set that its processor supports.
INSTRUCTION_SETS = {
    isa.name: isa for isa in (_PORTABLE, _DSP, _HELIUM, _NEON32, _NEON, _NEON_DOT, _AVX2, _AVX_VNNI, _AVX512_VNNI)
}
