"""Arduino support. Port detection and uploads use a fake arduino-cli, and the sketches run on a fake Arduino core.

The Harness sketch is the test firmware that `firmware_gen verify` communicates with.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from serial.tools import list_ports

from firmware_gen import api
from firmware_gen.harness.flash import flash_firmware
from firmware_gen.project.firmware import Firmware
from firmware_gen.targets.catalog import load_board
from firmware_gen.targets.sdks import arduino
from firmware_gen.targets.usb import find_board_ports
from firmware_gen.utils.errors import DeviceError, InputError
from tests.support.fake_sensors import build_sketches
from tests.support.firmware import build_firmware, get_small_firmware, skip_compilation
from tests.support.paths import require_programs
from tests.support.small_models import build_small_model

# USB vendor and product IDs, as 0xVVVV_PPPP.
NANO_USB_ID, NANO_BOOTLOADER_USB_ID, OTHER_USB_ID = 0x2341_805A, 0x2341_005A, 0x0403_6001

# `board list` prints the file "detected". An upload writes its port and its sketch to the file "uploaded".
FAKE_ARDUINO_CLI = f"""#!{sys.executable}
import csv, os, pathlib, sys
directory = pathlib.Path(__file__).parent
if sys.argv[1] == "board":
    print((directory / "detected").read_text())
else:
    (directory / "uploaded").write_text(sys.argv[sys.argv.index("--port") + 1] + " " + pathlib.Path(sys.argv[-1]).name)
    (libraries,) = csv.reader([sys.argv[sys.argv.index("--library") + 1]])
    sys.exit("FAIL" in os.environ or not all(map(os.path.isdir, [*libraries, sys.argv[-1]])))
"""


@pytest.fixture
def nano(tmp_path_factory):
    return get_small_firmware("nano33ble", tmp_path_factory)


@pytest.fixture
def teensy(tmp_path_factory):
    return get_small_firmware("teensy41", tmp_path_factory)


@pytest.fixture
def attach_boards(tmp_path, monkeypatch):
    """A function that simulates attached boards, and returns the path of the upload log.

    `usb_ids` lists the boards that have a serial port. `fqbns` lists the others, by fully qualified board name.
    """
    (tmp_path / "arduino-cli").write_text(FAKE_ARDUINO_CLI)
    (tmp_path / "arduino-cli").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def simulate_ports(usb_ids=(), fqbns=()):
        serial_ports = [
            SimpleNamespace(device=f"COM{index}", vid=usb_id >> 16, pid=usb_id & 0xFFFF)
            for index, usb_id in enumerate(usb_ids)
        ]
        monkeypatch.setattr(list_ports, "comports", lambda: serial_ports)
        detected = [{"port": {"address": "usb1/1-2"}, "matching_boards": [{"fqbn": fqbn}]} for fqbn in fqbns]
        (tmp_path / "detected").write_text(json.dumps({"detected_ports": [{"port": {"address": "COM9"}}, *detected]}))
        return tmp_path / "uploaded"

    return simulate_ports


def test_upload_passes_the_board_the_port_and_the_harness_sketch(teensy, monkeypatch):
    commands = []
    monkeypatch.setattr(arduino, "find_tool", lambda name: name)
    monkeypatch.setattr(arduino, "run_flash_tool", lambda command, _hint: commands.append(command))
    flash_firmware(teensy, "COM7")
    (command,) = commands
    assert command[:7] == ["arduino-cli", "compile", "--upload", "--fqbn", "teensy:avr:teensy41", "--port", "COM7"]
    assert (command[-1] / "Harness.ino").exists()


def test_teensy_without_a_serial_port_is_found_by_its_fqbn(teensy, attach_boards):
    upload_log = attach_boards(fqbns=["teensy:avr:teensy41"])
    flash_firmware(teensy)
    assert upload_log.read_text() == "usb1/1-2 Harness"
    attach_boards(fqbns=["teensy:avr:teensy40"])
    with pytest.raises(InputError, match=r"core install teensy:avr --additional-urls https://www\.pjrc\.com/"):
        flash_firmware(teensy)


def test_board_in_its_bootloader_can_be_flashed_but_not_verified(nano, attach_boards):
    upload_log = attach_boards(usb_ids=[OTHER_USB_ID, NANO_BOOTLOADER_USB_ID])
    flash_firmware(nano, sensor="OV7675")
    assert upload_log.read_text() == "COM1 CameraOV7675"
    with pytest.raises(InputError, match="COM1 is in its bootloader"):
        find_board_ports(nano.board)


def test_library_path_with_a_comma_is_quoted(nano, attach_boards, tmp_path):
    upload_log = attach_boards(usb_ids=[NANO_USB_ID])
    flash_firmware(Firmware(shutil.copytree(nano.directory, tmp_path / 'leaves, "v2"')))
    assert upload_log.read_text() == "COM0 Harness"


def test_errors_name_the_option_or_command_that_fixes_them(nano, teensy, attach_boards, monkeypatch):
    attach_boards(usb_ids=[NANO_USB_ID, NANO_BOOTLOADER_USB_ID])
    with pytest.raises(InputError, match="Select one with --target"):
        flash_firmware(nano)
    with pytest.raises(InputError, match="one of: ov7675, ov7670"):
        flash_firmware(nano, "COM0", "gc2145")
    with pytest.raises(InputError, match="no camera example"):
        flash_firmware(teensy, "COM0", "ov7675")
    monkeypatch.setenv("FAIL", "")
    with pytest.raises(DeviceError, match="lib install Arduino_OV767X"):
        flash_firmware(nano, "COM0", "ov7675")
    monkeypatch.setattr(nano, "report", replace(nano.report, ram_bytes=150_000))
    with pytest.raises(InputError, match="--ram 143360"):
        flash_firmware(nano, "COM0", "ov7675")


@require_programs("gcc", "g++")
def test_classify_and_harness_sketches_run_on_a_fake_core(tmp_path, monkeypatch):
    skip_compilation(monkeypatch)
    board = load_board("nano33ble").model_copy(update={"isa": "portable"})
    firmware = build_firmware(build_small_model(), board, tmp_path)
    classify_program, harness_program = build_sketches(firmware, tmp_path, "Classify", "Harness")
    assert re.fullmatch(
        r"(red|green|blue|grey), \d\d%, in 0 ms\n", subprocess.check_output(classify_program, text=True)
    )
    host_firmware = build_firmware(build_small_model(), "host", tmp_path)
    harness_program.replace(host_firmware.binary)
    assert api.verify(host_firmware, limit=3).passed
