"""Two generated models link into one C program, and the application controls where their arenas are."""

import platform
import subprocess

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

from firmware_gen.utils.external_tools import run_tool
from tests.support.firmware import build_firmware, skip_compilation
from tests.support.oracle import run_tflm_reference
from tests.support.paths import require_programs
from tests.support.small_models import build_small_model

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 10, 3), np.uint8)
# Runs `first` while `second` has received only part of its input.
INTERLEAVED_PROGRAM = """
#include <stdio.h>
#include "first.h"
#include "second.h"
int main(void) {
    uint8_t pixels[FIRST_INPUT_BYTES];
    int8_t scores[FIRST_CLASSES];
    if (!fread(pixels, sizeof pixels, 1, stdin) || second_begin()) return 1;
    if (second_feed_pixels(pixels, 7) != 0 || first_classify(pixels, scores) < 0) return 2;
    if (second_feed_pixels(pixels + 7, sizeof pixels - 7) != 1 || second_feed_pixels(pixels, 1) != -1) return 3;
    fwrite(scores, sizeof scores, 1, stdout);
    fwrite(second_output(0), SECOND_OUTPUT0_BYTES, 1, stdout);
    for (int index = 0; second_label(index); index++) printf("|%s", second_label(index));
}
"""
SHARED_ARENA_PROGRAM = """
#include <stdio.h>
#include "first.h"
#include "second.h"
#define MAX(a, b) ((a) > (b) ? (a) : (b))
_Alignas(16) int32_t shared_arena[MAX(FIRST_ARENA_BYTES, SECOND_ARENA_BYTES) / 4];
int main(void) {
    uint8_t pixels[FIRST_INPUT_BYTES];
    int8_t scores[3][FIRST_CLASSES];
    if (!fread(pixels, sizeof pixels, 1, stdin)) return 1;
    first_classify(pixels, scores[0]);
    second_classify(pixels, scores[1]);
    first_classify(pixels, scores[2]);
    fwrite(scores, sizeof scores, 1, stdout);
}
"""


def compute_expected_scores(model):
    return run_tflm_reference(model, [model.encode_pixels(PIXELS)])[0]


@require_programs("gcc")
@pytest.mark.skipif(platform.system() != "Linux", reason="links with GNU ld")
def test_two_models_run_interleaved_and_labels_are_escaped(tmp_path, monkeypatch):
    labels = 'a"b', "*/", "%s", "??/", "晚疫病\\"
    models = {"first": build_small_model(1), "second": build_small_model(2, labels=labels)}
    # The test compiles the generated sources itself.
    skip_compilation(monkeypatch)
    arguments = []
    for name, model in models.items():
        directory = build_firmware(model, "host", tmp_path / name, name=name).folder
        arguments += [f"-I{directory}/include", f"-I{directory}/native", directory / f"native/{name}.c"]
    (tmp_path / "main.c").write_text(INTERLEAVED_PROGRAM)
    run_tool(["gcc", "-std=c99", "-O1", "-march=native", *arguments, "main.c"], tmp_path)
    output = subprocess.check_output([tmp_path / "a.out"], input=PIXELS.tobytes())
    expected_labels = "".join(f"|{label}" for label in labels).encode()
    assert output == b"".join(map(compute_expected_scores, models.values())) + expected_labels


@pytest.fixture
def portable_firmwares(tmp_path, monkeypatch):
    """The uncompiled projects of two models, by name. They target a Cortex-M0, whose C code also builds on the host."""
    skip_compilation(monkeypatch)
    return {
        name: build_firmware(build_small_model(seed), "qemu-m0", tmp_path / name, name=name)
        for name, seed in (("first", 1), ("second", 2))
    }


@require_programs("gcc")
def test_two_models_share_one_arena(portable_firmwares, tmp_path):
    arguments = []
    for name, firmware in portable_firmwares.items():
        source_directory = firmware.folder / "library/src"
        arguments += [f"-D{name.upper()}_ARENA=shared_arena", f"-I{source_directory}", source_directory / f"{name}.c"]
    (tmp_path / "main.c").write_text(SHARED_ARENA_PROGRAM)
    run_tool(["gcc", "-O1", "-Wall", "-Werror", "main.c", *arguments], tmp_path)
    with (tmp_path / "a.out").open("rb") as file:
        symbol_names = [symbol.name for symbol in ELFFile(file).get_section_by_name(".symtab").iter_symbols()]
    assert [name for name in symbol_names if "arena" in name] == ["shared_arena"]
    first, second = (compute_expected_scores(firmware.model) for firmware in portable_firmwares.values())
    assert subprocess.check_output([tmp_path / "a.out"], input=PIXELS.tobytes()) == first + second + first


@require_programs("arm-none-eabi-gcc")
def test_arena_is_placed_in_the_requested_section(portable_firmwares, tmp_path):
    firmware = portable_firmwares["first"]
    source = firmware.folder / "library/src/first.c"
    run_tool(["arm-none-eabi-gcc", '-DFIRST_ARENA_SECTION=".bss.dtcm"', "-c", "-o", "first.o", source], tmp_path)
    with (tmp_path / "first.o").open("rb") as file:
        section = ELFFile(file).get_section_by_name(".bss.dtcm")
        assert (section["sh_size"], section["sh_type"]) == (firmware.report.arena_bytes, "SHT_NOBITS")
