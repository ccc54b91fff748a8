"""The generated C library, used from another CMake project and from Arduino's precompiled build."""

import hashlib
import shutil
import subprocess

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

from firmware_gen import api
from firmware_gen.reference.interpreter import run_graph
from firmware_gen.targets.catalog import load_board
from tests.support.firmware import build_firmware, get_small_firmware, skip_compilation
from tests.support.paths import require_programs
from tests.support.small_models import build_small_model

TWO_MODELS_CMAKE = """
cmake_minimum_required(VERSION 3.20)
project(app C)
add_compile_options(-Wall -Wextra -Werror)
add_subdirectory(gemm)
add_subdirectory(second)
add_executable(app app.c)
target_link_libraries(app gemm second)
"""
TWO_MODELS_PROGRAM = """
#include <stdio.h>
#include "gemm_camera.h"
#include "second_camera.h"
int main(void) {
    static uint8_t black_image[GEMM_INPUT_BYTES], scores[8];
    gemm_camera first_state = {0};
    second_camera second_state = {0};
    if (!gemm_camera_begin(&first_state) || !second_camera_begin(&second_state)) return 1;
    gemm_classify(black_image, scores);
    second_classify(black_image, scores + 4);
    return !fwrite(scores, 8, 1, stdout);
}
"""
HOST_TEST_PROGRAM = """
#include <stdio.h>
#include "first_camera.h"
#include "second_camera.h"
_Static_assert(FIRST_CLASS_CLASSES == 0 && FIRST_CLASS_H == 1 && FIRST_CLASS_2 == 2 && FIRST_CLASS_SHA256 == 3, "");
_Static_assert(SECOND_CLASS_H_0 == 0 && SECOND_CLASS_H_1 == 1 && SECOND_CLASS_INT == 2, "");
int main(void) {
    static uint8_t pixels[FIRST_INPUT_BYTES], scores[FIRST_CLASSES + SECOND_CLASSES];
    printf("%s %s ", FIRST_SHA256, SECOND_SHA256);
    while (fread(pixels, sizeof pixels, 1, stdin)) {
        const first_class best = first_classify(pixels, scores);
        second_classify(pixels, scores + FIRST_CLASSES);
        if (!first_label(best) || !fwrite(scores, sizeof scores, 1, stdout)) return 1;
    }
    return 0;
}
"""


@require_programs("cmake", "gcc")
@pytest.mark.parametrize("boards", [("nano33ble", "mps3-an547"), ("rpi5", "rpi-armv7")])
def test_board_libraries_build_on_the_host_with_the_same_outputs(boards, tmp_path, monkeypatch):
    skip_compilation(monkeypatch)
    models = {
        "first": build_small_model(1, labels=("classes", "h", "*/ 晚??/\n", "SHA256")),
        "second": build_small_model(2, labels=("h", "H", "int")),
    }
    for (name, model), board in zip(models.items(), boards, strict=True):
        firmware = build_firmware(model, board, tmp_path / "built" / name, name=name)
        (firmware.directory / "library").rename(tmp_path / name)
    # The application's arena option is meant for the board's kernels, so a host build must ignore it.
    cmake_text = TWO_MODELS_CMAKE.replace("gemm", "first").replace("-Werror", "-Werror -DFIRST_ARENA=board_arena")
    (tmp_path / "CMakeLists.txt").write_text(cmake_text)
    (tmp_path / "app.c").write_text(HOST_TEST_PROGRAM)
    subprocess.run("cmake -B build && cmake --build build", shell=True, cwd=tmp_path, check=True)
    images = np.random.default_rng(0).integers(0, 256, (8, 12, 10, 3), np.uint8)
    expected = "".join(f"{hashlib.sha256(model.content).hexdigest()} " for model in models.values()).encode()
    for image in images:
        expected += b"".join(run_graph(model.graph, model.encode_pixels(image)) for model in models.values())
    assert subprocess.check_output(tmp_path / "build/app", input=images.tobytes()) == expected


@require_programs("cmake", "aarch64-linux-gnu-gcc")
def test_cmake_build_for_a_raspberry_pi_uses_the_board_kernels(tmp_path, monkeypatch):
    skip_compilation(monkeypatch)
    library = build_firmware(build_small_model(), "rpi5", tmp_path).directory / "library"
    (library / "src/model_host.inc").unlink()
    options = "-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_SYSTEM_NAME=Linux"
    # The dot product kernels compile only with the board's -mcpu flag.
    subprocess.run(f"cmake -B build {options} && cmake --build build", shell=True, cwd=library, check=True)


@require_programs("cmake", "gcc")
def test_two_libraries_link_into_one_cmake_program(tmp_path, monkeypatch):
    skip_compilation(monkeypatch)
    # gemm.h is also the name of a kernel header, which the model's header must not shadow.
    models = {"gemm": build_small_model(1), "second": build_small_model(2)}
    for name, model in models.items():
        firmware = build_firmware(model, "host", tmp_path / "built" / name, name=name)
        (firmware.directory / "library").rename(tmp_path / name)
    (tmp_path / "CMakeLists.txt").write_text(TWO_MODELS_CMAKE)
    (tmp_path / "app.c").write_text(TWO_MODELS_PROGRAM)
    subprocess.run("cmake -B build && cmake --build build", shell=True, cwd=tmp_path, check=True)
    black_input = np.full(models["gemm"].input.shape, -128, np.int8)
    expected = b"".join(run_graph(model.graph, black_input) for model in models.values())
    assert subprocess.check_output(tmp_path / "build/app") == expected


@require_programs("arm-none-eabi-gcc")
def test_arduino_gcc_7_links_the_precompiled_library_that_was_verified(tmp_path, tmp_path_factory):
    original_directory = get_small_firmware("nano33ble", tmp_path_factory).directory
    firmware = api.Firmware(shutil.copytree(original_directory, tmp_path / "firmware"))
    verified_instruction_count = api.verify(firmware, limit=1).figures["instructions"]["median"]
    flags = "-Os -mcpu=cortex-m4 -mthumb -mfloat-abi=softfp -mfpu=fpv4-sp-d16 -nostartfiles --specs=nano.specs"
    flags += " -Wl,--gc-sections,--fatal-warnings,-z,noexecstack -Temulated/linker.ld -Ilibrary/src -Iharness"
    flags += " -DARDUINO_ARDUINO_NANO33BLE -w -U__GNUC__ -D__GNUC__=7 -DICOUNT_SHIFT=7"
    defines = (f"-D{name}={value}" for name, value in load_board("mps2-an386").defines.items())
    sources = "library/src/model.c", "harness/harness.c", *firmware.directory.glob("emulated/*.c")
    link_command = "arm-none-eabi-gcc", *flags.split(), *defines, *sources, "-o", firmware.emulated_binary

    link_without_archive = subprocess.run(link_command, cwd=firmware.directory, capture_output=True)
    assert b"undefined reference to `model_begin" in link_without_archive.stderr
    subprocess.run([*link_command, "-Llibrary/src/cortex-m4", "-lmodel_engine"], cwd=firmware.directory, check=True)
    result = api.verify(firmware, limit=1)
    assert result.passed
    assert result.figures["instructions"]["median"] == pytest.approx(verified_instruction_count, rel=0.01)
    assert "precompiled=true" in (firmware.directory / "library/library.properties").read_text().split()


@pytest.mark.parametrize(("board", "thread_count"), [("rpi4", 1), ("rpi-armv7", 2)])
def test_raspberry_pi_shared_library_imports_only_standard_libc_symbols(
    board, thread_count, tmp_path, tmp_path_factory
):
    if thread_count == 1:
        firmware = get_small_firmware(board, tmp_path_factory)
    else:
        firmware = build_firmware(build_small_model(), board, tmp_path, threads=thread_count)
    with (firmware.directory / "python/libmodel.so").open("rb") as file:
        symbols = ELFFile(file).get_section_by_name(".dynsym").iter_symbols()
        imported_names = {symbol.name for symbol in symbols if symbol["st_shndx"] == "SHN_UNDEF" and symbol.name}
    assert all(name.startswith(("mem", "pthread_", "sched_yield")) for name in imported_names), imported_names
    assert ("pthread_create" in imported_names) == (thread_count > 1)
