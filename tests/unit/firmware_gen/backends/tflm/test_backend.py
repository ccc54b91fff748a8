"""The sources that the TFLM backend writes into every firmware directory."""

from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

from firmware_gen.targets.toolchain import Toolchain
from firmware_gen.utils.external_tools import run_tool
from tests.support.firmware import get_small_firmware
from tests.support.small_models import build_small_model

# `odd_sized` would misalign the model array if the array had no alignment attribute.
PROGRAM = """
#include "model_tflite.h"
const char odd_sized[3] = "ab";
int main(void) { volatile int index = 0; return odd_sized[index] + model_tflite[index]; }
"""


def test_compiled_model_array_equals_the_tflite_file_and_is_aligned_in_flash(tmp_path, tmp_path_factory):
    firmware = get_small_firmware("nucleo-f446re", tmp_path_factory)
    toolchain, flash = Toolchain(firmware.board, "clang"), firmware.board.flash
    (tmp_path / "main.c").write_text(PROGRAM)
    sources = [tmp_path / "main.c", "tflm/model_tflite.c", "port/startup.c"]
    flags = [*toolchain.get_compile_flags(), *toolchain.get_link_flags(), "-Itflm", "-Iharness", "-T", "port/linker.ld"]
    run_tool([*toolchain.get_compiler_command(), *flags, *sources, "-o", tmp_path / "array.elf"], firmware.directory)
    with (tmp_path / "array.elf").open("rb") as file:
        elf = ELFFile(file)
        (symbol,) = elf.get_section_by_name(".symtab").get_symbol_by_name("model_tflite")
        section, address = elf.get_section(symbol["st_shndx"]), symbol["st_value"]
        content = section.data()[address - section["sh_addr"] :][: symbol["st_size"]]
    assert content == build_small_model().content
    assert address % 16 == 0
    assert flash.origin <= address < flash.origin + flash.size
    assert not section["sh_flags"] & SH_FLAGS.SHF_WRITE
