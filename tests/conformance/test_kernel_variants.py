"""Every kernel specialization that the compiler can select is bit-exact with TFLite Micro."""

import re

import numpy as np
import pytest

from firmware_gen.compiler.codegen.emitter import Emitter
from firmware_gen.compiler.ir.program import RoundingMode
from firmware_gen.compiler.isa import INSTRUCTION_SETS
from firmware_gen.compiler.planning.plan import compile_model
from firmware_gen.model.model import Model
from firmware_gen.targets.architectures.host import detect_host_instruction_sets
from firmware_gen.targets.catalog import load_board
from firmware_gen.tflite.graph import SAME, VALID, Graph, Operator, Tensor, make_activation
from firmware_gen.tflite.writer import write_tflite
from tests.support.conformance import assert_firmware_matches_tflm, assert_host_engine_matches_tflm, needs_cross_gcc
from tests.support.convolution_graphs import ConvolutionGraphBuilder, build_all_rounding_modes_model
from tests.support.firmware import build_firmware
from tests.support.paths import require_programs
from tests.support.random_graphs import RandomGraphBuilder, build_random_model, generate_test_inputs

pytestmark = pytest.mark.usefixtures("disabled_latency_estimate")


@pytest.mark.parametrize(
    ("board", "seed", "options"),
    [
        ("qemu-m0", 0, {}),
        ("mps2-an386", 0, {}),
        ("mps2-an500", 1, {"tiles": (512,)}),
        ("mps3-an547", 3, {}),
        pytest.param("mps2-an386", 5, {"compiler": "gcc"}, marks=needs_cross_gcc),
        pytest.param("mps3-an547", 4, {"compiler": "gcc"}, marks=needs_cross_gcc),
    ],
)
def test_cortex_m_kernels_are_bit_exact_in_every_rounding_mode(board, seed, options, tmp_path):
    model = build_all_rounding_modes_model(seed)
    firmware = build_firmware(model, board, tmp_path, **options)
    assert ("winograd" in {layer["kernel"] for layer in firmware.report.layers}) == board.startswith("mps2")
    assert_firmware_matches_tflm(firmware, generate_test_inputs(model, 2))


def build_neon_variants_model(min_weight):
    """Return a chain of layers that covers the variants of the NEON GEMM micro-kernel.

    A variant consumes 4, 8 or 16 inputs per step along the reduction dimension, and computes 8 or 16 output channels.
    """
    builder = ConvolutionGraphBuilder(0, (1, 5, 7, 28))
    x = builder.input
    for output_channels, rounding in [
        (8, RoundingMode.ROUND_BY_MULTIPLY),
        (44, RoundingMode.ROUND_ONCE),
        (7, RoundingMode.ROUND_POSITIVE),
        (64, RoundingMode.ROUND_ANY_SCALE),
        (20, RoundingMode.ROUND_TWICE),
        (16, RoundingMode.ROUND_ONCE),
        (8, RoundingMode.ROUND_ONCE),
    ]:
        x = builder.add_convolution(x, output_channels, rounding, min_weight=min_weight)
    for rounding, kernel_size, stride in [(RoundingMode.ROUND_BY_MULTIPLY, 3, 1), (RoundingMode.ROUND_ONCE, 5, 2)]:
        builder.add_convolution(builder.input, None, rounding, kernel_size, stride, has_lut=True, min_weight=min_weight)
    # The first scale is too small for ROUND_BY_MULTIPLY. The second gives results that do not fit in int16.
    for scale in (2.0**-16, 0.4):
        builder.add_convolution(builder.input, 16, RoundingMode.ROUND_TWICE, 3, min_weight=min_weight)
        builder.operators[-1].inputs[1].scales[0] = scale
    return builder.build_model()


@pytest.mark.parametrize(
    ("board", "compiler", "min_weight"),
    [("rpi4", "clang", -127), pytest.param("rpi4", "gcc", -128, marks=needs_cross_gcc), ("rpi5", "clang", -128)],
)
def test_neon_ukernel_variants_are_bit_exact(board, compiler, min_weight, tmp_path):
    model = build_neon_variants_model(min_weight)
    specializations = Emitter(compile_model(model, INSTRUCTION_SETS["neon"])).specializations
    ukernels = [dict(constants) for macro, constants in specializations if macro == "NEON_GEMM_UKERNEL"]
    assert {ukernel["rounding"] for ukernel in ukernels} == set(RoundingMode)
    assert {ukernel["fits_int16"] for ukernel in ukernels} == {False, True}
    firmware = build_firmware(model, board, tmp_path, compiler=compiler)
    assert_firmware_matches_tflm(firmware, generate_test_inputs(model))


@pytest.mark.parametrize("isa", ["avx2", "avx_vnni"])
@pytest.mark.parametrize(
    ("seed", "compiler"), [(400, "clang"), pytest.param(401, "gcc", marks=require_programs("gcc"))]
)
def test_x86_instruction_sets_are_bit_exact(isa, seed, compiler, tmp_path):
    """A host build defaults to the processor's fastest instruction set, so the other tests cover only that one."""
    if isa not in [supported.name for supported in detect_host_instruction_sets()]:
        pytest.skip(f"requires a processor with {isa}")
    model, board = build_random_model(seed), load_board("host").model_copy(update={"isa": isa})
    assert_firmware_matches_tflm(build_firmware(model, board, tmp_path, compiler=compiler), generate_test_inputs(model))


def test_winograd_reuses_copied_weights_across_tile_groups_on_slow_flash(tmp_path):
    builder = ConvolutionGraphBuilder(0, (2, 9, 47, 15))
    builder.add_convolution(builder.input, 19, RoundingMode.ROUND_BY_MULTIPLY, 3, has_lut=True)
    builder.add_convolution(builder.input, 24, RoundingMode.ROUND_ONCE, 3, padding=VALID)
    model = builder.build_model()
    firmware = build_firmware(model, "nucleo-l4r5zi", tmp_path)
    source = (firmware.folder / "native/model.c").read_text()
    assert re.findall(r"group_count \*/ (\d),\s*/\* copies_weights \*/ (\d)", source) == [("3", "1")] * 2
    assert_firmware_matches_tflm(firmware, generate_test_inputs(model, 1))


def test_depthwise_input_row_at_arena_offset_zero_is_not_mistaken_for_padding(tmp_path):
    builder = ConvolutionGraphBuilder(0, (1, 3, 9, 8))
    builder.add_convolution(builder.input, None, RoundingMode.ROUND_TWICE, 3, padding=VALID)
    model = builder.build_model()
    plan = compile_model(model, INSTRUCTION_SETS["portable"])
    first_row, _, last_row = plan.calls[-1].input_regions
    assert 0 in (plan.memory.get_offset(first_row), plan.memory.get_offset(last_row))
    assert_firmware_matches_tflm(build_firmware(model, "qemu-m0", tmp_path), generate_test_inputs(model, 1))


def test_depth_multiplier_on_many_channels_lowers_to_copy_and_depthwise():
    builder, source = RandomGraphBuilder(0, False), make_activation("input", (1, 5, 7, 9), 0.05, 4)
    options = {"padding": SAME, "strideH": 1, "strideW": 1, "dilationHFactor": 1, "dilationWFactor": 1}
    output = builder.add_weighted_operator(
        "DEPTHWISE_CONV_2D", source, (1, 3, 3, 27), (1, 5, 7, 27), 3, depthMultiplier=3, **options
    )
    model = Model(write_tflite(Graph(source, [output], builder.operators)))
    assert [layer.kernel for layer in compile_model(model, INSTRUCTION_SETS["dsp"]).layers[1:]] == ["copy", "depthwise"]
    assert_host_engine_matches_tflm(model, generate_test_inputs(model, 1))


@pytest.mark.parametrize(("scale", "zero_point"), [(1 / 255, -128), (2.0**-4, 127), (1.9999, 3), (3e-20, 0)])
def test_float_quantization_is_bit_exact_around_every_rounding_threshold(scale, zero_point):
    thresholds = (np.arange(-300, 300) / 2 * np.float32(scale)).astype(np.float32)
    extremes = np.array([-0.0, 1e-44, -1e-44, 1e6 * scale, -1e6 * scale], np.float32)
    neighbors = np.nextafter(thresholds, -np.inf), np.nextafter(thresholds, np.inf)
    values = np.concatenate([thresholds, *neighbors, extremes])[None]
    source = Tensor("real", values.shape, values.dtype)
    output = make_activation("quantized", values.shape, scale, zero_point)
    model = Model(write_tflite(Graph(source, [output], [Operator("QUANTIZE", [source], [output])])))
    assert_host_engine_matches_tflm(model, [values])
