"""`firmware_gen --board`: generates and builds a firmware directory."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from firmware_gen.cli.options import ModelOption
from firmware_gen.imaging.frame_spec import DEFAULT_FRAME_FORMAT, FRAME_FORMAT_NAMES, FrameFormatName
from firmware_gen.storage.model_files import find_model
from firmware_gen.utils.command_line import (
    OUTPUT_PANEL,
    FloatModelOption,
    LabelsOption,
    NormalizeOption,
    ResizeOverrideOption,
)
from firmware_gen.utils.errors import InputError

if TYPE_CHECKING:
    from firmware_gen.project.firmware import Firmware

TARGET_PANEL, BUILD_PANEL = "Target", "Build"


def generate_firmware(
    context: typer.Context,
    board: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The target board: a name from `firmware_gen boards`, or the path of a board's TOML file.",
            rich_help_panel=TARGET_PANEL,
        ),
    ] = None,
    ram: Annotated[
        str | None,
        typer.Option(
            metavar="BYTES",
            help="Limit the firmware's total RAM, for example to 64K. Less RAM makes inference slower. "
            "Default: plan for the --max-ram of the model's run.",
            rich_help_panel=TARGET_PANEL,
        ),
    ] = None,
    frame_size: Annotated[
        str | None,
        typer.Option(
            metavar="WxH",
            help="The camera's frame size, such as 320x240. The RAM, flash and latency then include the camera front "
            "end, but not a frame buffer. Default: that of the model's run; 'none' omits the front end.",
            rich_help_panel=TARGET_PANEL,
        ),
    ] = None,
    frame_format: Annotated[
        FrameFormatName | None,
        typer.Option(
            metavar="FORMAT",
            help=f"The camera's pixel format: {', '.join(FRAME_FORMAT_NAMES)}. Default: that of the model's run, or "
            f"else {DEFAULT_FRAME_FORMAT}.",
            rich_help_panel=TARGET_PANEL,
        ),
    ] = None,
    threads: Annotated[
        int,
        typer.Option(
            metavar="N",
            help="The number of inference threads, on a Raspberry Pi or the host.",
            rich_help_panel=TARGET_PANEL,
        ),
    ] = 1,
    model: ModelOption = None,
    normalize: NormalizeOption = None,
    resize: ResizeOverrideOption = None,
    labels: LabelsOption = None,
    float_model: FloatModelOption = None,
    engine: Annotated[
        Literal["native", "tflm"],
        typer.Option(
            metavar="native|tflm",
            help="The inference engine. 'native' compiles the model to C, and 'tflm' uses TensorFlow Lite Micro.",
            rich_help_panel=BUILD_PANEL,
        ),
    ] = "native",
    compiler: Annotated[
        Literal["clang", "gcc"] | None,
        typer.Option(
            metavar="clang|gcc",
            help="The C compiler. Default: the clang that is installed with this package, or gcc for --engine tflm.",
            rich_help_panel=BUILD_PANEL,
        ),
    ] = None,
    tflm_directory: Annotated[
        Path | None,
        typer.Option(
            "--tflm-dir",
            metavar="DIR",
            envvar="TFLM_DIR",
            help="A tflite-micro checkout with a built library. --engine tflm needs it.",
            rich_help_panel=BUILD_PANEL,
        ),
    ] = None,
    output_directory: Annotated[
        Path | None,
        typer.Option(
            "--out",
            metavar="DIR",
            help="The firmware directory to write. Default: firmware/MODEL-BOARD.",
            rich_help_panel=OUTPUT_PANEL,
        ),
    ] = None,
    name: Annotated[
        str,
        typer.Option(
            metavar="PREFIX", help="The prefix of the generated C symbols and file names.", rich_help_panel=OUTPUT_PANEL
        ),
    ] = "model",
) -> None:
    if context.invoked_subcommand:
        if any((board, model, output_directory, ram, frame_size, frame_format, normalize, resize, labels, float_model)):
            raise InputError(
                f"Options go after the subcommand: firmware_gen {context.invoked_subcommand} --help lists them."
            )
        return
    if board is None:
        if model:
            # An invalid --model is reported before the missing --board.
            find_model(model)
        raise InputError("Select a board with --board. `firmware_gen boards` lists them.")
    from firmware_gen import api

    firmware = api.generate(
        board,
        model,
        out=output_directory,
        engine=engine,
        ram=ram,
        threads=threads,
        name=name,
        compiler=compiler,
        tflm_dir=tflm_directory,
        normalize=normalize,
        labels=labels,
        float_model=float_model,
        resize=resize,
        frame_size=frame_size,
        frame_format=frame_format,
    )
    _print_build_summary(firmware)
    _print_next_steps(firmware)


def _print_build_summary(firmware: Firmware) -> None:
    from firmware_gen.estimation.front_end import describe_front_end
    from firmware_gen.estimation.latency import format_milliseconds
    from firmware_gen.harness.limits import check_build_against_budget
    from firmware_gen.targets.sdks import get_sdk
    from firmware_gen.utils.terminal import print_status

    report, sdk = firmware.report, get_sdk(firmware.board)
    if sdk.links_binary:
        print_status(
            f"Wrote {firmware.directory}: {sdk.output_description} for {report.board}. Excluding the SDK, it uses:"
        )
    else:
        print_status(f"Built {firmware.binary}: the {report.engine} engine, for {report.board}.")
    bank_note = "" if report.arena_origin is None else f", in the bank at {report.arena_origin:#x}"
    for title, used_bytes, limit_bytes, note in (
        ("RAM", report.ram_bytes, report.ram_limit_bytes, f"; the arena is {report.arena_bytes:,}{bank_note}"),
        ("Flash", report.flash_bytes, report.flash_limit_bytes, ""),
    ):
        limit_note = f" of {limit_bytes:,} ({used_bytes / limit_bytes:.1%})" if limit_bytes else ""
        print_status(f"  {title:<6}{used_bytes:>10,} bytes{limit_note}{note}")
    if report.estimated_ms and firmware.board.timing:
        cycles_note = f"{report.estimated_cycles:,} cycles at {firmware.board.timing.mhz:g} MHz"
        print_status(f"  {'Time':<6}{format_milliseconds(report.estimated_ms):>10} ms, estimated ({cycles_note})")
    # Under an operating system, the sizes include the front end's code, and there is no latency estimate to qualify.
    if firmware.model.takes_pixels and (report.front_end or firmware.board.ram):
        print_status(f"  {describe_front_end(report.front_end)}")
    for check in check_build_against_budget(firmware):
        style = "bold red" if check.passed is False else None
        print_status(f"  {'Budget':<6} {check.name}: {check.detail}", style=style)
    if not firmware.model.postprocessor.is_classifier:
        print_status("The model is not a classifier, so the C API reports no class: read its outputs and decode them.")
    if firmware.model.normalization_error:
        print_status(f"This firmware cannot take images yet. {firmware.model.normalization_error}")


def _print_next_steps(firmware: Firmware) -> None:
    from firmware_gen.harness.flash import explain_camera_unavailable
    from firmware_gen.targets.sdks import get_sdk
    from firmware_gen.utils.terminal import print_status, quote_argument

    directory = quote_argument(firmware.directory)
    print_status(f"Next: firmware_gen verify {directory}")
    if get_sdk(firmware.board).can_flash:
        print_status(f"  or, with the board: firmware_gen flash {directory}")
    if (camera := firmware.board.camera) and firmware.model.takes_pixels:
        hint = explain_camera_unavailable(firmware) or f"firmware_gen flash {directory} --camera {camera.sensors[0]}"
        print_status(f"  or, with its camera: {hint}")
