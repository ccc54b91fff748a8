"""Each emulated board reports exact instruction counts."""

import numpy as np
import pytest

from firmware_gen.harness.connect import LinkOptions, connect_device
from tests.support.firmware import build_firmware, edit_before_building
from tests.support.small_models import build_small_model

# Loops of two instructions that decrement operand 0 to zero.
AARCH64_LOOP = r'"1: subs %w0, %w0, #1\nb.ne 1b"'
THUMB_LOOP = r'".syntax unified\n1: subs %0, #1\nbne 1b"'


@pytest.mark.parametrize(
    "board", ["qemu-m0", "mps2-an386", "mps3-an547", "rpi4", "mps2-an500", "mps2-an505", "netduinoplus2"]
)
def test_instruction_count_increases_by_exactly_the_injected_loop(board, tmp_path, monkeypatch):
    # The loop runs 1 + 1000 * n times, where n is the first input byte. The model itself receives a constant input.
    injected_code = f"""
        int iterations = 1 + 1000 * *(const uint8_t *)bytes;
        __asm__ volatile({AARCH64_LOOP if board == "rpi4" else THUMB_LOOP} : "+r"(iterations) : : "cc");
        static const int8_t constant_input[INPUT_BYTES];
        bytes = constant_input;
    """
    statement = "return feed_input(bytes, count, 0)"
    edit_before_building(monkeypatch, "include/api.h", lambda text: text.replace(statement, injected_code + statement))
    firmware = build_firmware(build_small_model(), board, tmp_path)
    with connect_device(firmware, options=LinkOptions(transport="uart")) as device:
        counts = [device.infer(bytes([value]) * firmware.model.input.nbytes).ticks for value in (0, 1, 201, 0)]
    assert np.subtract(counts, counts[0]).tolist() == [0, 2000, 402_000, 0]
