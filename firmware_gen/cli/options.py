"""The arguments and options that several subcommands share."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from firmware_gen.utils.command_line import MODEL_PANEL

CONNECTION_PANEL = "Connection"

FirmwareDirectoryArgument = Annotated[
    Path | None,
    typer.Argument(metavar="[DIR]", help="A generated firmware directory. Default: the newest one under firmware/."),
]
ModelOption = Annotated[
    str | None,
    typer.Option(
        "--model",
        metavar="PATH",
        help="A `qat train` run directory, a .tflite file, or 'tomato' for the bundled example model. "
        "Default: the newest run, or 'tomato' if there is none.",
        rich_help_panel=MODEL_PANEL,
    ),
]
PortOption = Annotated[
    str | None,
    typer.Option(
        "--port",
        metavar="PORT",
        help="The board's serial port (a device name or a pyserial URL), or 'auto' to find it by USB ID. "
        "Default: run the firmware in an emulator.",
        rich_help_panel=CONNECTION_PANEL,
    ),
]
BaudOption = Annotated[
    int | None,
    typer.Option(
        "--baud",
        metavar="RATE",
        min=1,
        help="The baud rate of the serial port. Default: `baud` in the board file.",
        rich_help_panel=CONNECTION_PANEL,
    ),
]
TimeoutOption = Annotated[
    float,
    typer.Option(
        "--timeout",
        metavar="SECONDS",
        min=0.1,
        help="How long to wait for each reply from the device.",
        rich_help_panel=CONNECTION_PANEL,
    ),
]
TransportOption = Annotated[
    Literal["uart", "semihosting"] | None,
    typer.Option(
        "--transport",
        metavar="uart|semihosting",
        help="How to communicate with an emulated Cortex-M. Default: semihosting, which is faster, except that "
        "`verify` uses the UART for up to 512 KiB of input.",
        rich_help_panel=CONNECTION_PANEL,
    ),
]
RenodeOption = Annotated[
    bool,
    typer.Option(
        "--renode",
        help="Emulate a Nucleo board in Renode, which runs the binary that you would flash. By default, QEMU runs "
        "the model's code on a substitute board, without the Nucleo's clock and UART setup.",
        rich_help_panel=CONNECTION_PANEL,
    ),
]
