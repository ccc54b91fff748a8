"""Validation of board files."""

import pytest

from firmware_gen.targets.catalog import load_board
from firmware_gen.utils.errors import InputError
from tests.support.firmware import write_board_file


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ('extends = "custom.toml"', "extends itself"),
        ('extends = "rpi4"\nrma = 1', "rma"),
        ('extends = "rpi4"\nisa = "x"', "isa"),
        ('extends = "host"\nsystem = "linux"', "system"),
        ("a =", "TOML"),
        ('extends = "mps2-an386"\nram = [{ size = "64K" }, { origin = 1024, size = "1M" }]', "overlap"),
        ('extends = "mps2-an386"\nram = []', "at least 1"),
        ('extends = "mps2-an386"\nram = [{ size = "much" }]', "not a size"),
        ('extends = "pico"\nram = [{ size = "4K" }, { origin = 8192, size = "1M" }]', "one bank"),
    ],
)
def test_invalid_board_file_is_rejected_with_the_cause(text, expected_message, tmp_path):
    with pytest.raises(InputError, match=expected_message):
        load_board(write_board_file(tmp_path, text))


@pytest.mark.parametrize(
    "text",
    [
        'extends = "nucleo-f446re"\ncpu = "esp32"',
        'extends = "nucleo-f446re"\ncpu = "cortex-a53"',
        'extends = "rpi4"\ncpu = "Xtensa_LX7"',
        'extends = "nucleo-f446re"\narchitecture = "riscv"',
    ],
)
def test_unknown_processor_gives_a_one_line_error_that_suggests_the_portable_board(text, tmp_path):
    with pytest.raises(InputError, match=r"\A[^\n]*--board portable\.\Z"):
        load_board(write_board_file(tmp_path, text))


def test_unlisted_core_is_accepted_if_the_compiler_supports_it(tmp_path):
    assert load_board(write_board_file(tmp_path, 'extends = "rpi4"\ncpu = "cortex-a55"')).cpu == "cortex-a55"
