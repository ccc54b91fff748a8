"""The generated library is bit-exact with TFLM under the compiler flags that users' projects set."""

from functools import cache

import pytest

from firmware_gen.harness.connect import LinkOptions, connect_device
from firmware_gen.model.model import Model
from firmware_gen.targets.catalog import load_board
from firmware_gen.targets.toolchain import Toolchain
from firmware_gen.tflite.graph import Graph, make_activation
from firmware_gen.tflite.writer import write_tflite
from firmware_gen.utils.errors import BuildError
from firmware_gen.utils.external_tools import run_tool
from tests.support.firmware import build_firmware
from tests.support.oracle import describe_output_mismatches, run_tflm_reference
from tests.support.paths import require_programs
from tests.support.random_graphs import RandomGraphBuilder, generate_test_inputs

pytestmark = require_programs("arm-none-eabi-gcc", "aarch64-linux-gnu-gcc")

# Flags that do not mask each other's effects are tested in one build.
STRICT_FLAGS = "-Os -mno-unaligned-access -fshort-enums -funsigned-char -std=c99 -Wall -Wextra -Werror"
DEBUG_FLAGS = "-O0 -g -fno-omit-frame-pointer -fsigned-char -std=gnu11"
INSTRUMENTATION_FLAGS = "-fstack-protector-all -finstrument-functions"
FAST_FLAGS = "-O3 -flto -ffast-math -funroll-loops -fPIC"

INSTRUMENTATION_HOOKS = """
void *__stack_chk_guard = (void *)0x5eed;
void __stack_chk_fail(void) { __builtin_trap(); }
void __cyg_profile_func_enter(void *function, void *caller) {}
void __cyg_profile_func_exit(void *function, void *caller) {}
"""
FPU_CONSTRUCTOR = """
volatile float value = 3;
__attribute__((constructor)) void square_value(void) { value *= value; }
"""


@cache
def build_odd_sized_model():
    """Return a model whose odd widths and channel counts put rows at every alignment in each vectorized kernel."""
    builder, image = RandomGraphBuilder(3, extreme=False), make_activation("image", (1, 7, 9, 3), 0.05, 3)
    # Make the builder deterministic: it uses 7 for every channel count, and the first option for any other choice.
    # Only the list of channel counts contains 67.
    builder.choose = lambda *choices: 7 if 67 in choices else choices[0]
    features = builder.add_depthwise(builder.add_silu(builder.add_convolution(image)))
    heads = [builder.add_l2_normalization(features), builder.add_matmul(features), builder.add_linear(features)]
    return Model(write_tflite(Graph(image, [features, *heads], builder.operators)))


@cache
def build_with_default_flags(board_name, directory):
    """Return a GCC build, made once per board. Tests replace its binary."""
    # Unoptimized code needs more stack. Without `timing`, the build skips the latency estimate.
    board = load_board(board_name).model_copy(update={"stack_bytes": 32768, "timing": None})
    return build_firmware(build_odd_sized_model(), board, directory, compiler="gcc")


@pytest.fixture(scope="module")
def get_firmware(tmp_path_factory):
    directory = tmp_path_factory.mktemp("flags")
    return lambda board_name: build_with_default_flags(board_name, directory)


def compile_library(firmware, compiler, flags, object_path):
    toolchain = Toolchain(firmware.board, compiler)
    # Zig, unlike a stock clang, enables the undefined behavior sanitizer at -O0.
    base_flags = *toolchain.get_target_flags(), "-fno-sanitize=undefined", "-Wno-psabi"
    command = *toolchain.get_compiler_command(), *base_flags, *flags.split()
    run_tool([*command, "-c", "library/src/model.c", "-o", object_path], firmware.directory)


def link_with_harness(firmware, *inputs):
    """Link `inputs` with the code that serves inference requests (harness/) and the board-specific code (port/)."""
    board, toolchain = firmware.board, Toolchain(firmware.board, "gcc")
    flags = ["-Ilibrary/src", "-Iharness", "-Iport", *toolchain.get_compile_flags(), *toolchain.get_link_flags()]
    flags += [f"-D{name}={value}" for name, value in (board.defines | {"BAUD": board.baud}).items()]
    if board.qemu:
        flags += ["-Tport/linker.ld", f"-DICOUNT_SHIFT={board.qemu.icount_shift}"]
    inputs += ("harness/harness.c", "library/src/model_camera.c", *firmware.directory.glob("port/*.c"))
    command = *toolchain.get_compiler_command(), *flags, "-O1", "-Wno-error"
    run_tool([*command, *inputs, "-o", firmware.binary], firmware.directory)


def assert_bit_exact_with_tflm(firmware):
    inputs = generate_test_inputs(firmware.model, 2)
    with connect_device(firmware, options=LinkOptions(transport="semihosting")) as device:
        for values, expected in zip(inputs, run_tflm_reference(firmware.model, inputs), strict=True):
            assert describe_output_mismatches(firmware.model, expected, device.infer(values.tobytes()).output) == []


@pytest.mark.parametrize(
    ("board", "compiler", "flags"),
    [
        pytest.param("mps2-an386", "gcc", STRICT_FLAGS, id="m4-strict"),
        pytest.param("mps2-an386", "gcc", f"{DEBUG_FLAGS} {INSTRUMENTATION_FLAGS}", id="m4-debug"),
        pytest.param("mps2-an386", "gcc", FAST_FLAGS, id="m4-fast"),
        pytest.param("mps2-an386", "clang", f"{DEBUG_FLAGS} -fno-unwind-tables", id="m4-clang-debug"),
        pytest.param("qemu-m0", "gcc", STRICT_FLAGS, id="m0-strict"),
        pytest.param("mps3-an547", "gcc", STRICT_FLAGS, id="m55-strict"),
        pytest.param("rpi4", "gcc", f"{FAST_FLAGS} -mstrict-align -fsigned-char", id="a72-fast"),
    ],
)
def test_library_is_bit_exact_with_tflm_under_user_flags(board, compiler, flags, get_firmware, tmp_path):
    firmware = get_firmware(board)
    compile_library(firmware, compiler, flags, tmp_path / "model.o")
    (tmp_path / "hooks.c").write_text(INSTRUMENTATION_HOOKS if INSTRUMENTATION_FLAGS in flags else "")
    link_with_harness(firmware, tmp_path / "model.o", tmp_path / "hooks.c")
    assert_bit_exact_with_tflm(firmware)


@pytest.mark.parametrize(
    ("board", "flags", "expected_message"),
    [
        ("mps2-an386", "-mbig-endian", "little-endian"),
        ("mps2-an386", "-mcpu=cortex-m3", "DSP extension"),
        ("mps2-an386", "-mcpu=cortex-r5 -marm", "Thumb-2"),
        ("mps3-an547", "-mfloat-abi=soft", "Helium"),
    ],
)
def test_unsupported_flags_cause_a_compile_error(board, flags, expected_message, get_firmware, tmp_path):
    firmware = get_firmware(board)
    with pytest.raises(BuildError, match=f"#error.*{expected_message}"):
        compile_library(firmware, "gcc", f"{flags} -Wfatal-errors", tmp_path / "model.o")


def test_soft_float_firmware_can_call_code_that_uses_the_fpu(get_firmware, tmp_path):
    """TFLM's cortex-m4+sfp library uses the FPU. If the startup code left the FPU disabled, the core would fault."""
    firmware = get_firmware("mps2-an386")
    (tmp_path / "fpu.c").write_text(FPU_CONSTRUCTOR)
    run_tool(["arm-none-eabi-gcc", "-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=softfp", "-c", "fpu.c"], tmp_path)
    link_with_harness(firmware, "library/src/model.c", tmp_path / "fpu.o")
    assert_bit_exact_with_tflm(firmware)
