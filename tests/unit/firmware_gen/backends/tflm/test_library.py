"""Selection of a TFLM library. Each fake library holds one function, compiled with TFLM's Makefile flags."""

import os
import re
import shutil

import pytest

from firmware_gen.backends.tflm.library import LIBRARY_FILE_NAME, find_tflm_library, format_make_command
from firmware_gen.targets.catalog import list_board_names, load_board
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.external_tools import run_tool
from tests.support.firmware import build_firmware, skip_compilation
from tests.support.paths import DOCS_DIRECTORY, require_programs
from tests.support.small_models import build_small_model

pytestmark = require_programs("arm-none-eabi-gcc")

# From cortex_m_generic_makefile.inc.
FLAGS_BY_TARGET_ARCH = {
    "cortex-m0": "-mcpu=cortex-m0 -mfloat-abi=soft",
    "cortex-m0plus": "-mcpu=cortex-m0plus -mfloat-abi=soft",
    "cortex-m4": "-mcpu=cortex-m4+nofp -mfpu=fpv4-sp-d16 -mfloat-abi=soft",
    "cortex-m4+fp": "-mcpu=cortex-m4 -mfloat-abi=hard",
    "cortex-m4+sfp": "-mcpu=cortex-m4 -mfloat-abi=softfp",
    "cortex-m7": "-mcpu=cortex-m7+nofp -mfpu=fpv4-sp-d16 -mfloat-abi=soft",
    "cortex-m7+fp": "-mcpu=cortex-m7 -mfloat-abi=hard",
    "cortex-m33": "-mcpu=cortex-m33 -mfloat-abi=hard",
    "cortex-m55": "-mcpu=cortex-m55 -mfloat-abi=hard",
}
CORTEX_M_BOARDS = [name for name in list_board_names() if load_board(name).architecture == "cortex-m"]


def create_checkout(root, *target_archs):
    """Create a fake tflite-micro checkout with a library for each of `target_archs`.

    The libraries' modification times increase in the order of `target_archs`.
    """
    (root / "tensorflow/lite/micro").mkdir(parents=True)
    (root / "tensorflow/lite/micro/micro_interpreter.h").touch()
    for timestamp, target_arch in enumerate(target_archs):
        (directory := root / "gen" / target_arch / "lib").mkdir(parents=True)
        (directory / "square.c").write_text("float square(float x) { return x * x; }")
        flags = FLAGS_BY_TARGET_ARCH[target_arch].split()
        run_tool(["arm-none-eabi-gcc", "-mthumb", *flags, "-c", "square.c"], directory)
        run_tool(["arm-none-eabi-ar", "rc", LIBRARY_FILE_NAME, "square.o"], directory)
        os.utime(directory / LIBRARY_FILE_NAME, (timestamp, timestamp))
    return root


def get_target_arch(library):
    return library.path.parts[-3]


@pytest.mark.parametrize(
    ("board", "overrides", "target_arch", "missing_feature"),
    [
        ("mps2-an386", {}, "cortex-m7+fp", "double-precision"),
        ("mps2-an505", {}, "cortex-m7+fp", "double-precision"),
        ("mps2-an386", {"cpu": "cortex-m3", "isa": "portable"}, "cortex-m4", "DSP"),
        ("mps2-an505", {"isa": "portable"}, "cortex-m33", "DSP"),
        ("mps3-an547", {"isa": "dsp"}, "cortex-m55", "Helium"),
        # The library must also run on `stand_in`, the QEMU board that substitutes for the real one.
        ("nucleo-h743zi", {"stand_in": "mps2-an386"}, "cortex-m7+fp", "double-precision"),
        ("qemu-m0", {}, "cortex-m4+sfp", "an FPU"),
    ],
)
def test_library_that_needs_a_missing_feature_is_rejected(board, overrides, target_arch, missing_feature, tmp_path):
    with pytest.raises(InputError, match=f"{re.escape(target_arch)} needs .*{missing_feature}"):
        find_tflm_library(create_checkout(tmp_path, target_arch), load_board(board).model_copy(update=overrides))


def test_newest_compatible_library_is_selected_and_an_empty_archive_is_skipped(tmp_path):
    create_checkout(tmp_path, "cortex-m0", "cortex-m4+fp", "cortex-m7+fp", "cortex-m55")
    (tmp_path / "gen/empty/lib").mkdir(parents=True)
    (tmp_path / "gen/empty/lib" / LIBRARY_FILE_NAME).write_text("!<arch>\n")
    boards = map(load_board, ("qemu-m0", "mps2-an386", "mps2-an500", "mps3-an547"))
    libraries = [find_tflm_library(tmp_path, board) for board in boards]
    assert [(get_target_arch(library), library.hard_float) for library in libraries] == [
        ("cortex-m0", False),
        ("cortex-m4+fp", True),
        ("cortex-m7+fp", True),
        ("cortex-m55", True),
    ]


def test_requirements_of_every_object_in_the_library_are_checked(tmp_path):
    create_checkout(tmp_path, "cortex-m4+fp", "cortex-m7+fp")
    archive = f"cortex-m4+fp/lib/{LIBRARY_FILE_NAME}"
    run_tool(["arm-none-eabi-ar", "q", archive, "cortex-m7+fp/lib/square.o"], tmp_path / "gen")
    shutil.rmtree(tmp_path / "gen/cortex-m7+fp")
    with pytest.raises(InputError, match="double-precision"):
        find_tflm_library(tmp_path, load_board("mps2-an386"))


@pytest.mark.parametrize("board_name", CORTEX_M_BOARDS)
def test_make_command_in_the_error_builds_a_compatible_library(board_name, tmp_path):
    board = load_board(board_name)
    with pytest.raises(InputError, match=r"make -f .* TARGET=cortex_m_generic .* microlite$") as raised:
        find_tflm_library(create_checkout(tmp_path / "unbuilt"), board)
    target_arch = re.search(r"TARGET_ARCH=(\S+)", str(raised.value))[1]
    assert get_target_arch(find_tflm_library(create_checkout(tmp_path / "built", target_arch), board)) == target_arch


def test_tflm_firmware_is_configured_to_link_the_selected_library(tmp_path, monkeypatch):
    skip_compilation(monkeypatch)
    checkout = create_checkout(tmp_path / "checkout", "cortex-m7+fp")
    firmware = build_firmware(build_small_model(), "mps2-an500", tmp_path, engine="tflm", tflm_dir=checkout)
    report = firmware.report
    assert (report.engine, report.compiler, report.stack_bytes, report.layers) == ("tflm", "gcc", 8192, [])
    assert report.arena_bytes == report.tflm_arena_bytes
    assert not (firmware.directory / "library").exists()
    cmake_text = (firmware.directory / "CMakeLists.txt").read_text()
    for expected in (
        "tflm/model_tflm.cc",
        "TF_LITE_STATIC_MEMORY",
        "-mfloat-abi=hard",
        "/gemmlowp",
        "cortex-m7+fp/lib/",
    ):
        assert expected in cmake_text


def test_documented_make_command_is_the_generated_one():
    assert format_make_command(load_board("mps2-an500")) in (DOCS_DIRECTORY / "deployment.md").read_text()
