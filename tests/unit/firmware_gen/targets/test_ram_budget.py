"""Placement of the tensor arena on a board with several RAM banks."""

import pytest
from elftools.elf.elffile import ELFFile

from firmware_gen import api
from firmware_gen.targets.catalog import load_board
from tests.support.firmware import build_firmware, write_board_file
from tests.support.paths import require_programs
from tests.support.small_models import build_small_model

FAST_ORIGIN, MAIN_ORIGIN = 0x20000000, 0x21000000


def load_untimed_board(name_or_path):
    """Return the board without its `timing`, so that its build skips the latency estimate."""
    return load_board(name_or_path).model_copy(update={"timing": None})


@pytest.mark.parametrize(
    ("fast_bank_size", "compiler", "expected_origin"),
    [
        ("64K", "clang", FAST_ORIGIN),
        pytest.param("64K", "gcc", FAST_ORIGIN, marks=require_programs("arm-none-eabi-gcc")),
        (64, "clang", MAIN_ORIGIN),
    ],
)
def test_arena_is_placed_in_the_fastest_bank_that_it_fits(fast_bank_size, compiler, expected_origin, tmp_path):
    banks = f'[{{ origin = {FAST_ORIGIN}, size = "{fast_bank_size}" }}, {{ origin = {MAIN_ORIGIN}, size = "1M" }}]'
    board = load_untimed_board(write_board_file(tmp_path, f'extends = "mps2-an386"\nram = {banks}'))
    firmware = build_firmware(build_small_model(), board, tmp_path, compiler=compiler)
    with firmware.binary.open("rb") as file:
        (arena_symbol,) = ELFFile(file).get_section_by_name(".symtab").get_symbol_by_name("arena")
    assert arena_symbol["st_value"] >> 24 == expected_origin >> 24
    # `arena_origin` is None if the arena shares the main bank with the stack and the static variables.
    assert firmware.report.arena_origin == (FAST_ORIGIN if expected_origin == FAST_ORIGIN else None)
    single_bank = build_firmware(build_small_model(), load_untimed_board("mps2-an386"), tmp_path, compiler=compiler)
    assert firmware.report.ram_bytes == pytest.approx(single_bank.report.ram_bytes, abs=32)
    assert api.verify(firmware, limit=2).passed
