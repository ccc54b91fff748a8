"""Flashes a firmware, or its camera example, to a board."""

from firmware_gen.project.firmware import Firmware
from firmware_gen.targets.sdks import get_sdk
from firmware_gen.utils.errors import InputError


def flash_firmware(firmware: Firmware, target: str | None = None, sensor: str | None = None) -> None:
    """Flash `firmware`. If `sensor` is given, flash the camera example for that sensor instead.

    The camera example is a firmware that classifies camera frames. It also responds to the host's requests, so
    commands such as `verify` work with it.
    `target` selects one of several connected boards. It is a debug probe's ID, a UF2 drive or an Arduino's serial port.
    """
    sdk, camera = get_sdk(firmware.board), firmware.board.camera
    if sensor is None:
        sdk.flash_firmware(firmware.directory, firmware.binary, target)
        return
    if reason := explain_camera_unavailable(firmware):
        raise InputError(reason)
    assert camera
    if sensor.lower() not in map(str.lower, camera.sensors):
        raise InputError(
            f"--camera {sensor}: the sensor on {firmware.board.name} is one of: {', '.join(camera.sensors)}."
        )
    sdk.flash_camera_example(firmware.directory, sensor, target)


def explain_camera_unavailable(firmware: Firmware) -> str | None:
    """Return why the camera example of `firmware` cannot be flashed, or None if it can."""
    board = firmware.board
    if not board.camera:
        return f"This firmware for {board.name} has no camera example. `firmware_gen boards` lists those with one."
    if not firmware.model.takes_pixels:
        return "This model takes no images, so it has no camera example."
    # `camera.ram` includes the front end's workspace, so the firmware's total must not count it a second time.
    front_end_bytes = firmware.report.front_end["ram_bytes"] if firmware.report.front_end else 0
    if board.ram and firmware.report.ram_bytes > (
        available_bytes := board.ram.size - board.camera.ram + front_end_bytes
    ):
        return (
            f"The camera's frame buffer leaves {available_bytes:,} bytes of RAM, but this firmware needs "
            f"{firmware.report.ram_bytes:,}. Generate it with --ram {available_bytes}."
        )
    return None
