"""Finds the serial ports of attached boards by their USB vendor and product IDs."""

import time
from contextlib import suppress

from serial.tools import list_ports

from firmware_gen.targets.board import Board
from firmware_gen.utils.errors import InputError

# The value of --port or --target that requests automatic detection of the serial port.
AUTO_PORT = "auto"
ENUMERATION_TIMEOUT_SECONDS = 10
POLL_INTERVAL_SECONDS = 0.5


def find_ports_by_usb_id(usb_ids: tuple[str, ...]) -> list[str]:
    return sorted(device for device, usb_id in _list_usb_ports().items() if usb_id in map(str.lower, usb_ids))


def find_board_ports(board: Board) -> list[str]:
    """Return the serial ports that have one of `board.usb_ids`. Raise an `InputError` if there is none."""
    if not board.usb_ids:
        raise InputError(f"{board.name} has no usb_ids, so its port cannot be detected. Pass the port's name.")
    if ports := find_ports_by_usb_id(board.usb_ids):
        return ports
    if bootloader_ports := find_ports_by_usb_id(board.loader_usb_ids):
        raise InputError(
            f"The board on {bootloader_ports[0]} is in its bootloader. Press its reset button once, or flash it."
        )
    other_ports = ", ".join(f"{device} ({usb_id})" for device, usb_id in _list_usb_ports().items()) or "none"
    raise InputError(
        f"No serial port has {board.name}'s USB ID ({', '.join(board.usb_ids)}). "
        f"Check that the board is connected with a data cable. USB serial ports found: {other_ports}."
    )


def find_single_port(board: Board) -> str:
    """Return the serial port of `board`. Raise an `InputError` unless exactly one port matches."""
    ports = find_board_ports(board)
    if len(ports) > 1:
        raise InputError(f"Several ports could be {board.name}: {', '.join(ports)}. Select one with --port.")
    return ports[0]


def wait_for_port(board: Board) -> None:
    """Wait until `board` has enumerated on USB again after flashing. A timeout is not an error."""
    if not board.usb_ids:
        return
    for _ in range(int(ENUMERATION_TIMEOUT_SECONDS / POLL_INTERVAL_SECONDS)):
        time.sleep(POLL_INTERVAL_SECONDS)
        with suppress(InputError):
            find_board_ports(board)
            return


def _list_usb_ports() -> dict[str, str]:
    """Return the USB ID of each USB serial port, by device name."""
    return {port.device: f"{port.vid:04x}:{port.pid:04x}" for port in list_ports.comports() if port.vid is not None}
