"""The QEMU command for a Cortex-M firmware."""

from firmware_gen import api
from firmware_gen.harness.connect import LinkOptions
from firmware_gen.project import generate
from firmware_gen.targets.board import MemoryRegion
from firmware_gen.targets.catalog import load_board
from tests.support.firmware import build_firmware
from tests.support.small_models import build_small_model


def test_semihosting_works_for_firmware_linked_with_an_older_memory_map(tmp_path, monkeypatch):
    # Without hardware, a teensy41 firmware runs on its emulation target, the QEMU board mps2-an500. Link the firmware
    # with an older memory map of mps2-an500.
    old_map = {"vectors": None, "flash": MemoryRegion(size="4M"), "ram": MemoryRegion(origin=0x60000000, size="16M")}
    old_target = load_board("mps2-an500").model_copy(update=old_map)
    with monkeypatch.context() as patch:
        patch.setattr(generate, "get_emulation_target", lambda _board: old_target)
        firmware = build_firmware(build_small_model(), "teensy41", tmp_path)
    with api.open_device(firmware, link=LinkOptions(timeout=10, transport="semihosting")) as device:
        assert device.verify(limit=1).passed
