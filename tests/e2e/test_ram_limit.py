"""The model compiler fits the tensor arena within the RAM limit, and the linker enforces exactly that limit."""

import pytest

from firmware_gen.backends.native.backend import compile_for_board
from firmware_gen.backends.options import BuildOptions
from firmware_gen.targets.catalog import load_board
from firmware_gen.utils.errors import DoesNotFitError
from tests.support.conformance import assert_firmware_matches_tflm
from tests.support.firmware import build_firmware
from tests.support.random_graphs import generate_test_inputs
from tests.support.small_models import build_small_model


def test_ram_limit_gives_a_smaller_arena_and_is_in_the_linker_script(tmp_path):
    # "tomato" is the name of a shipped model.
    limit_bytes = 64 * 1024
    firmware = build_firmware("tomato", "netduinoplus2", tmp_path, ram=limit_bytes)
    unconstrained_plan = compile_for_board(firmware.model, load_board("mps2-an386"), BuildOptions())
    assert firmware.report.ram_bytes <= limit_bytes < unconstrained_plan.arena_bytes
    assert f"LENGTH = {limit_bytes}" in (firmware.folder / "port/linker.ld").read_text()
    assert_firmware_matches_tflm(firmware, generate_test_inputs(firmware.model, 1)[:1])


def test_reported_ram_is_the_smallest_limit_that_links(tmp_path):
    def measure_ram_bytes(**options):
        # A single allowed tile size (512 bytes) keeps the compiler from shrinking the arena to meet the limit.
        return build_firmware(build_small_model(), "netduinoplus2", tmp_path, tiles=(512,), **options).report.ram_bytes

    ram_bytes = measure_ram_bytes()
    assert measure_ram_bytes(ram=ram_bytes) == ram_bytes
    expected_error = f"needs {ram_bytes:,} bytes of RAM and has {ram_bytes - 4:,}: 4 bytes short"
    with pytest.raises(DoesNotFitError, match=expected_error):
        measure_ram_bytes(ram=ram_bytes - 4)
