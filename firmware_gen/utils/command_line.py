"""The command-line infrastructure that `qat` and `firmware_gen` share: options, help layout and error reporting."""

import signal
import sys
import tempfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperCommand, TyperGroup

from firmware_gen.utils.app_directories import RUNS_DIRECTORY, get_cache_root
from firmware_gen.utils.errors import InputError, ToolError
from firmware_gen.utils.temporary_directories import DirectoryPrefix, remove_abandoned_directories

DISTRIBUTION_NAME = "qat-firmware"
# Values for `rich_help_panel`, which is the heading that --help lists an option under.
MODEL_PANEL, DATASET_PANEL, OUTPUT_PANEL = "Model", "Dataset", "Output"
NORMALIZATION_METAVAR = "0:1|-1:1|0:255|imagenet|MEAN,STD"
RESIZE_METAVAR = "stretch|crop|letterbox"
ResizeModeName = Literal["stretch", "crop", "letterbox"]

JsonOption = Annotated[
    Path | None,
    typer.Option(
        "--json",
        metavar="FILE",
        help="Also write the results to this JSON file.",
        dir_okay=False,
        rich_help_panel=OUTPUT_PANEL,
    ),
]
HtmlOption = Annotated[
    Path | None,
    typer.Option(
        "--html",
        metavar="FILE",
        help="Write the HTML report to this file.",
        dir_okay=False,
        rich_help_panel=OUTPUT_PANEL,
    ),
]
LabelMapOption = Annotated[
    Path | None,
    typer.Option(
        "--label-map",
        metavar="CSV",
        help="Rename the dataset's classes. Each row has an old and a new name. An empty new name excludes the class.",
        rich_help_panel=DATASET_PANEL,
    ),
]
NormalizeOption = Annotated[
    str | None,
    typer.Option(
        "--normalize",
        metavar=NORMALIZATION_METAVAR,
        help="The input normalization of a third-party model. Default: from its metadata, or else from the "
        "quantization range of its input.",
        rich_help_panel=MODEL_PANEL,
    ),
]
ResizeOverrideOption = Annotated[
    ResizeModeName | None,
    typer.Option(
        "--resize",
        metavar=RESIZE_METAVAR,
        help="How a third-party model's training images were fitted to its input. Default: from its metadata, or else "
        "stretch.",
        rich_help_panel=MODEL_PANEL,
    ),
]
LabelsOption = Annotated[
    Path | None,
    typer.Option(
        "--labels",
        metavar="FILE",
        help="The class names of a third-party model, one per line. Default: from its metadata.",
        rich_help_panel=MODEL_PANEL,
    ),
]
FloatModelOption = Annotated[
    Path | None,
    typer.Option(
        "--float-model",
        metavar="FILE",
        help="The float model, as an .onnx file. It is the baseline for the int8 model's accuracy drop.",
        rich_help_panel=MODEL_PANEL,
    ),
]


def create_app(description: str) -> typer.Typer:
    """Return an application that has a --version option, and whose --help groups options by `rich_help_panel`."""
    return _App(
        cls=_RootCommand,
        help=description,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def run_app(app: typer.Typer) -> None:
    """Run `app`. A ToolError or an OSError is printed without a traceback, and determines the exit status."""
    # SIGTERM raises SystemExit, so that `finally` blocks stop emulators and remove partial files.
    signal.signal(signal.SIGTERM, lambda signal_number, _frame: sys.exit(128 + signal_number))
    if sys.platform == "win32":
        # Redirected output would otherwise use the system code page, which cannot encode most Unicode characters.
        for stream in (sys.stdout, sys.stderr):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        _remove_abandoned_temporary_directories()
        app()
    except (ToolError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(getattr(error, "exit_status", InputError.exit_status))


def _remove_abandoned_temporary_directories() -> None:
    """Remove the temporary directories that killed processes left in the default locations.

    The parent of a custom output directory is cleaned separately, when a training run locks that output directory.
    """
    for parent in (Path(), RUNS_DIRECTORY):
        remove_abandoned_directories(parent, DirectoryPrefix.RUN)
    for parent in get_cache_root().glob("*/"):
        remove_abandoned_directories(parent, DirectoryPrefix.CACHE_ENTRY)
    # gettempdir() raises if no temporary directory is writable, and many commands do not need one.
    with suppress(OSError):
        remove_abandoned_directories(Path(tempfile.gettempdir()), DirectoryPrefix.SCRATCH)


class _App(typer.Typer):
    def command(self, *arguments: Any, **options: Any) -> Any:
        return super().command(*arguments, **{"cls": _Subcommand, **options})


class _Subcommand(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Return the usage line's parts. An argument's metavariable is used as written, without Typer's braces."""
        arguments = [parameter for parameter in self.get_params(ctx) if parameter.param_type_name == "argument"]
        return ["[OPTIONS]", *(argument.metavar or " ".join(argument.get_usage_pieces(ctx)) for argument in arguments)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write_option_groups(self, ctx, formatter)


class _RootCommand(TyperGroup):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.params.append(_create_version_option())

    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write_option_groups(self, ctx, formatter)
        self.format_commands(ctx, formatter)


def _write_option_groups(command: TyperCommand | TyperGroup, context: Any, formatter: Any) -> None:
    """Write one help section per `rich_help_panel`. Typer groups options only in its Rich layout, not in plain text."""
    rows_by_heading = defaultdict[str, list[tuple[str, str]]](list, Arguments=[])
    for parameter in command.get_params(context):
        if row := parameter.get_help_record(context):
            is_argument = parameter.param_type_name == "argument"
            if is_argument and parameter.metavar:
                # Use the bare metavariable, because Typer appends the Python type, such as <list[str]>.
                row = parameter.metavar, row[1]
            default_heading = "Arguments" if is_argument else "Options"
            rows_by_heading[getattr(parameter, "rich_help_panel", None) or default_heading].append(row)
    for heading, rows in rows_by_heading.items():
        if rows:
            with formatter.section(heading):
                formatter.write_dl(rows)


def _create_version_option() -> Any:
    """Return the --version parameter. Typer creates parameters only from a function's signature."""
    option = typer.Option(
        "--version", help="Show the version and exit.", callback=_print_version, is_eager=True, expose_value=False
    )

    def declare_option(version: Annotated[bool, option] = False) -> None: ...

    app = typer.Typer(add_completion=False)
    app.command()(declare_option)
    return typer.main.get_command(app).params[0]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib import metadata  # Slow to import.

        print(f"{DISTRIBUTION_NAME} {metadata.version(DISTRIBUTION_NAME)}")
        raise typer.Exit
