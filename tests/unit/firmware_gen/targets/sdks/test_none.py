"""Boards without an SDK: the generated CMake project, and flashing with pyOCD."""

import subprocess
import sys

import pytest

from firmware_gen import api
from firmware_gen.harness.flash import flash_firmware
from firmware_gen.targets.catalog import load_board
from firmware_gen.targets.sdks import get_sdk
from firmware_gen.utils.errors import DeviceError, InputError
from tests.support.firmware import build_firmware, get_small_firmware, skip_compilation
from tests.support.paths import require_programs
from tests.support.small_models import build_small_model


@require_programs("cmake", "arm-none-eabi-gcc", "aarch64-linux-gnu-gcc")
@pytest.mark.parametrize("board", ["mps2-an500", "rpi4"])
def test_cmake_project_builds_a_binary_that_passes_verify(board, tmp_path, monkeypatch):
    if board == "rpi4":
        # Skip firmware_gen's own compilation. The Cortex-M board needs that step, because it writes the linker script.
        skip_compilation(monkeypatch)
    firmware = build_firmware(build_small_model(), board, tmp_path / "a path with spaces")
    firmware.binary.unlink()
    subprocess.run("cmake -B build && cmake --build build", shell=True, cwd=firmware.directory, check=True)
    (firmware.directory / "build" / firmware.binary.name).rename(firmware.binary)
    assert api.verify(firmware, limit=2).passed


def test_flash_passes_target_and_probe_to_pyocd_and_suggests_pack_install_on_failure(tmp_path_factory, monkeypatch):
    firmware = get_small_firmware("nucleo-h743zi", tmp_path_factory)
    commands, exit_statuses = [], [0, 1]

    def record_command(command):
        commands.append(command)
        return subprocess.CompletedProcess(command, exit_statuses.pop(0))

    monkeypatch.setattr(subprocess, "run", record_command)
    flash_firmware(firmware, "066A")
    assert commands[0][:4] == [sys.executable, "-m", "pyocd", "load"]
    assert commands[0][-5:] == ["--target", "stm32h743xx", "--uid", "066A", firmware.binary]
    with pytest.raises(DeviceError, match="pyocd pack install"):
        flash_firmware(firmware)


def test_board_without_a_pyocd_target_cannot_be_flashed(tmp_path):
    with pytest.raises(InputError, match="neither pyocd_target nor sdk"):
        get_sdk(load_board("host")).flash_firmware(tmp_path, tmp_path / "firmware", None)
