"""`firmware_gen capture`: collects training images with a board's camera."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from firmware_gen.cli.options import CONNECTION_PANEL, BaudOption, FirmwareDirectoryArgument, TimeoutOption
from firmware_gen.harness import DEFAULT_TIMEOUT

CAPTURE_PANEL = "Capture"


def capture_dataset(
    label: Annotated[
        str, typer.Option(metavar="NAME", help="The class of the captured images.", rich_help_panel=CAPTURE_PANEL)
    ],
    port: Annotated[
        str,
        typer.Option(
            "--port",
            metavar="PORT",
            help="The board's serial port (a device name or a pyserial URL), or 'auto' to find it by USB ID.",
            rich_help_panel=CONNECTION_PANEL,
        ),
    ],
    firmware_directory: FirmwareDirectoryArgument = None,
    dataset_directory: Annotated[
        Path,
        typer.Option(
            "--out",
            metavar="DIR",
            file_okay=False,
            help="The dataset directory. Images are saved in a subdirectory that is named by --label.",
            rich_help_panel=CAPTURE_PANEL,
        ),
    ] = Path("photos"),
    count: Annotated[
        int,
        typer.Option(
            metavar="N", min=1, help="The number of images. Ctrl-C stops earlier.", rich_help_panel=CAPTURE_PANEL
        ),
    ] = 20,
    interval: Annotated[
        float,
        typer.Option(
            metavar="SECONDS",
            min=0,
            max=86400,
            help="The minimum time between two images.",
            rich_help_panel=CAPTURE_PANEL,
        ),
    ] = 1.0,
    baud: BaudOption = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT,
) -> None:
    """Capture training images with the board's camera."""
    from firmware_gen.harness.capture import capture_images, get_class_directory, resolve_port
    from firmware_gen.utils.terminal import print_status, quote_argument

    class_directory, saved_count, previous_content = get_class_directory(dataset_directory, label), 0, None
    url, baud = resolve_port(port, baud, firmware_directory)
    with suppress(KeyboardInterrupt):
        for path, pixels in capture_images(url, baud, timeout, class_directory, count, interval):
            saved_count += 1
            is_suspect = pixels.tobytes() == previous_content or (pixels == pixels[0, 0]).all()
            warning = ". It is blank or identical to the previous image: is the camera working?" if is_suspect else ""
            print_status(f"{saved_count}/{count} {path}, {pixels.shape[1]}x{pixels.shape[0]}{warning}")
            previous_content = pixels.tobytes()
    print_status(
        f"Saved {saved_count} images in {class_directory}. "
        f"When every class has images, run: qat train --data {quote_argument(dataset_directory)}"
    )
