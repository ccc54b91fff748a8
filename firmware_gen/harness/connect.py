"""Connects to the device that runs a firmware: a board on a serial port, or the board's emulator."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import serial

from firmware_gen.harness import DEFAULT_TIMEOUT
from firmware_gen.harness.device import Device
from firmware_gen.harness.emulator import create_emulator_command, create_renode_command
from firmware_gen.harness.link import Link
from firmware_gen.harness.process_port import open_emulator_port
from firmware_gen.project.firmware import Firmware
from firmware_gen.targets.architectures.base import Transport
from firmware_gen.targets.usb import AUTO_PORT, find_single_port
from firmware_gen.utils.errors import InputError, WrongFirmwareError
from firmware_gen.utils.temporary_directories import create_temporary_directory

# QEMU's UARTs transfer only about 30 kB/s. If the inputs total more than this, the default transport is semihosting.
MAX_UART_BYTES = 2**19


@dataclass(frozen=True)
class LinkOptions:
    # None selects the board's default.
    baud: int | None = None
    # The time to wait for the reply to one request, in seconds.
    timeout: float = DEFAULT_TIMEOUT
    # How to communicate with an emulated Cortex-M. None selects the UART for up to MAX_UART_BYTES of input.
    transport: Transport | None = None
    # Whether to emulate with Renode instead of QEMU.
    renode: bool = False


@contextmanager
def connect_device(
    firmware: Firmware, url: str | None = None, options: LinkOptions | None = None, input_count: int = 1
) -> Iterator[Device]:
    """Yield the device on the pyserial `url` or, if there is none, start the board's emulator and yield that.

    `input_count` is the expected number of inferences, which determines the emulator's default transport.
    """
    options = options or LinkOptions()
    # Why the emulator cannot measure time, or None if it can.
    untimed_reason = None
    with ExitStack() as stack:
        if url:
            if options.renode:
                raise InputError("--port and --renode cannot be used together.")
            url = find_single_port(firmware.board) if url == AUTO_PORT else url
            port = stack.enter_context(open_serial_port(url, options.baud or firmware.board.baud))
            description = f"{firmware.board.name} on {url}"
        else:
            scratch_directory = stack.enter_context(create_temporary_directory())
            if options.renode:
                command = create_renode_command(firmware, scratch_directory)
            else:
                fits_uart = input_count * firmware.model.input_bytes <= MAX_UART_BYTES
                transport = options.transport or ("uart" if fits_uart else "semihosting")
                command = create_emulator_command(firmware, transport, scratch_directory)
            port = stack.enter_context(open_emulator_port(command, options.timeout))
            description, untimed_reason = command.description, command.untimed_reason
        link = Link(port, options.timeout, can_reopen=bool(url))
        device = Device(link, firmware.model, description, options.renode, untimed_reason)
        # `engine` names the inference backend: "native" or "tflm".
        if device.engine != firmware.report.engine:
            raise WrongFirmwareError(
                f"The board runs the {device.engine} engine, not {firmware.report.engine}. Flash it again."
            )
        yield device


def open_serial_port(url: str, baud: int) -> serial.SerialBase:
    try:
        return serial.serial_for_url(url, baud, exclusive=True)
    except (serial.SerialException, ValueError) as error:
        group_hint = ", and that you are in the port's group (often dialout)" if sys.platform == "linux" else ""
        raise InputError(
            f"Cannot open {url}: {error}. Check that the board is plugged in and not in use{group_hint}."
        ) from error
