"""`firmware_gen flash`: writes a generated firmware to a connected board."""

from typing import Annotated

import typer

from firmware_gen.cli.options import FirmwareDirectoryArgument


def flash_board(
    firmware_directory: FirmwareDirectoryArgument = None,
    target: Annotated[
        str | None,
        typer.Option(
            metavar="ID",
            help="Select one of several connected boards by its debug probe's ID, its UF2 drive or its Arduino port.",
        ),
    ] = None,
    sensor: Annotated[
        str | None,
        typer.Option(
            "--camera",
            metavar="SENSOR",
            help="Flash the camera example for this image sensor, which classifies frames continuously.",
        ),
    ] = None,
) -> None:
    """Flash the firmware to a connected board."""
    from firmware_gen.harness.flash import flash_firmware
    from firmware_gen.project.firmware import find_firmware
    from firmware_gen.utils.terminal import print_status, quote_argument

    firmware = find_firmware(firmware_directory)
    flash_firmware(firmware, target, sensor)
    if sensor:
        print_status("The board prints one line per frame. To see them, run: python -m serial.tools.miniterm")
    print_status(f"Next: firmware_gen verify {quote_argument(firmware.directory)} --port auto")
