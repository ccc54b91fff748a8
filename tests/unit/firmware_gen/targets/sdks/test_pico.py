"""Flashing with the Pico SDK."""

import os

import pytest

from firmware_gen.harness.flash import flash_firmware
from firmware_gen.targets.sdks import pico
from firmware_gen.utils.errors import InputError
from tests.support.commands import run_command
from tests.support.firmware import build_firmware, get_small_firmware
from tests.support.small_models import build_small_model


@pytest.mark.skipif("PICO_SDK_PATH" not in os.environ, reason="set PICO_SDK_PATH to build with the Pico SDK")
@pytest.mark.parametrize(("board", "uf2_family_id"), [("pico", 0xE48BFF56), ("pico2", 0xE48BFF59)])
def test_flash_builds_the_project_and_copies_the_uf2_file_to_the_drive(board, uf2_family_id, tmp_path):
    firmware = build_firmware(build_small_model(), board, tmp_path)
    (tmp_path / "INFO_UF2.TXT").write_text(f"Board-ID: {firmware.board.sdk.drive}\n")
    run_command("firmware_gen", "flash", firmware.directory, "--target", tmp_path)
    last_block = (tmp_path / "firmware.uf2").read_bytes()[-512:]
    assert last_block[28:32] == uf2_family_id.to_bytes(4, "little")


def test_drive_of_another_board_is_rejected(tmp_path, tmp_path_factory, monkeypatch):
    firmware = get_small_firmware("pico", tmp_path_factory)
    monkeypatch.setattr(pico, "find_tool", lambda name: name)
    monkeypatch.setenv("PICO_SDK_PATH", str(tmp_path))
    (tmp_path / "INFO_UF2.TXT").write_text("Board-ID: RP2350\n")
    with pytest.raises(InputError, match=r"No RPI-RP2 drive.*BOOTSEL"):
        flash_firmware(firmware, str(tmp_path))
