"""`firmware_gen verify`: checks a firmware on a board or an emulator, and writes the reports."""

import os
from pathlib import Path
from typing import Annotated

import typer

from firmware_gen.cli.options import (
    CONNECTION_PANEL,
    BaudOption,
    FirmwareDirectoryArgument,
    RenodeOption,
    TimeoutOption,
    TransportOption,
)
from firmware_gen.harness import DEFAULT_TIMEOUT
from firmware_gen.utils.command_line import (
    DATASET_PANEL,
    OUTPUT_PANEL,
    FloatModelOption,
    HtmlOption,
    JsonOption,
    LabelMapOption,
    LabelsOption,
)

LIMITS_PANEL = "Limits"


def verify_device(
    firmware_directory: FirmwareDirectoryArgument = None,
    data: Annotated[
        str | None,
        typer.Option(
            metavar="PATH",
            help="A labeled image dataset. If it has splits, the test split is used. Default: the test split of the "
            "model's training run, or random inputs if there is none.",
            rich_help_panel=DATASET_PANEL,
        ),
    ] = None,
    label_map: LabelMapOption = None,
    limit: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            help="Send only N images to the device, balanced across classes. If the device's outputs are "
            "bit-exact with the reference interpreter, the host runs the remaining images to measure accuracy.",
            rich_help_panel=DATASET_PANEL,
        ),
    ] = None,
    resume: Annotated[
        bool,
        typer.Option(
            "--resume",
            help="Continue an interrupted verification, and skip the images that it completed.",
            rich_help_panel=DATASET_PANEL,
        ),
    ] = False,
    labels: LabelsOption = None,
    float_model: FloatModelOption = None,
    max_drop: Annotated[
        float,
        typer.Option(
            metavar="POINTS",
            min=0,
            help="The largest allowed drop in top-1 accuracy from the float model, in percentage points. A tolerance "
            "of one misclassified image is added to this limit.",
            rich_help_panel=LIMITS_PANEL,
        ),
    ] = 1.0,
    min_accuracy: Annotated[
        float | None,
        typer.Option(metavar="PERCENT", help="The lowest allowed top-1 accuracy.", rich_help_panel=LIMITS_PANEL),
    ] = None,
    max_latency_ms: Annotated[
        float | None,
        typer.Option(
            metavar="MS",
            min=0,
            help="The longest allowed inference time. On an emulator, the estimated time is checked. Default: the "
            "latency budget that was given to `qat train`.",
            rich_help_panel=LIMITS_PANEL,
        ),
    ] = None,
    max_instructions: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=0,
            help="The largest allowed instruction count for one inference, on an emulator.",
            rich_help_panel=LIMITS_PANEL,
        ),
    ] = None,
    max_flash: Annotated[
        str | None,
        typer.Option(
            metavar="BYTES",
            help="The largest allowed firmware size, for example 160K. Default: the flash budget that was given to "
            "`qat train`.",
            rich_help_panel=LIMITS_PANEL,
        ),
    ] = None,
    max_ram: Annotated[
        str | None,
        typer.Option(
            metavar="BYTES",
            help="The largest allowed RAM usage, for example 64K. Default: the RAM budget that was given to "
            "`qat train`.",
            rich_help_panel=LIMITS_PANEL,
        ),
    ] = None,
    ports: Annotated[
        list[str] | None,
        typer.Option(
            "--port",
            metavar="PORT",
            help="The board's serial port (a device name or a pyserial URL), or 'auto' to find boards by USB ID. "
            "Repeat it to distribute the images over several boards. Default: run the firmware in an emulator.",
            rich_help_panel=CONNECTION_PANEL,
        ),
    ] = None,
    baud: BaudOption = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT,
    transport: TransportOption = None,
    renode: RenodeOption = False,
    json_path: JsonOption = None,
    junit_path: Annotated[
        Path | None,
        typer.Option(
            "--junit",
            metavar="FILE",
            dir_okay=False,
            help="Also write the checks to this JUnit XML file.",
            rich_help_panel=OUTPUT_PANEL,
        ),
    ] = None,
    html_path: HtmlOption = None,
) -> None:
    """Check the firmware's outputs, accuracy and latency.

    Send test images to the board or its emulator, and check that every output is bit-exact with the reference
    interpreter. The exit status is 1 if a check fails.
    """
    from firmware_gen.harness.connect import LinkOptions
    from firmware_gen.harness.limits import Limits
    from firmware_gen.harness.reports import format_junit_error, format_junit_report, write_verification_page
    from firmware_gen.harness.samples import SampleSelection
    from firmware_gen.harness.verify import override_references, verify_firmware
    from firmware_gen.project.firmware import find_firmware
    from firmware_gen.storage.files import write_bytes, write_json
    from firmware_gen.utils.byte_size import parse_size_option
    from firmware_gen.utils.errors import ToolError
    from firmware_gen.utils.terminal import print_status

    # A usage error must not change any file, so the options are validated first.
    max_flash_bytes = parse_size_option("--max-flash", max_flash)
    max_ram_bytes = parse_size_option("--max-ram", max_ram)
    limits = Limits(max_drop, max_latency_ms, max_instructions, min_accuracy, max_flash_bytes, max_ram_bytes)
    for report_path in (json_path, junit_path, html_path):
        _delete_stale_report(report_path)
    try:
        firmware = find_firmware(firmware_directory)
        if is_writable := os.access(firmware.directory, os.W_OK):
            _delete_stale_report(firmware.verification_page)
        firmware = override_references(firmware, labels, float_model)
        selection, link_options = SampleSelection(data, limit, label_map), LinkOptions(baud, timeout, transport, renode)
        verdict = verify_firmware(firmware, selection, limits, ports or (), link_options, resume)
    except (ToolError, OSError) as error:
        if json_path:
            write_json(json_path, {"passed": False, "error": str(error)})
        if junit_path:
            write_bytes(junit_path, format_junit_error(str(error)))
        raise
    except KeyboardInterrupt:
        print_status("Interrupted. Run the same command with --resume to continue.")
        raise
    print_status(verdict.checks.format_lines())
    if failure := firmware.source_run.format_failure():
        print_status(f"Warning: {failure}", style="bold red")
    if json_path:
        write_json(json_path, verdict.as_json())
    if junit_path:
        write_bytes(junit_path, format_junit_report(verdict))
    if html_path or is_writable:
        write_verification_page(html_path or firmware.verification_page, firmware, verdict)
    print_status("PASSED" if verdict.passed else "FAILED", style="bold green" if verdict.passed else "bold red")
    raise typer.Exit(0 if verdict.passed else 1)


def _delete_stale_report(path: Path | None) -> None:
    """Delete an earlier report, so that nobody mistakes it for the new result if this process is killed."""
    # /dev is excluded because `is_file` is true for /dev/stdout if standard output is redirected to a file.
    if path and path.is_file() and path.parent != Path("/dev"):
        path.unlink()
