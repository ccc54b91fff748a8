"""Opens a generated firmware directory, and defines the schema of its report.json."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from firmware_gen.model.model import Model
from firmware_gen.project.source_run import parse_source_run
from firmware_gen.storage.atomic_replace import recover_directory
from firmware_gen.storage.files import read_record, write_record
from firmware_gen.storage.formats import migrate_board_description
from firmware_gen.storage.model_files import ModelFiles, find_newest_directory
from firmware_gen.targets.board import Board
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.terminal import print_status

if TYPE_CHECKING:
    from firmware_gen.backends import Backend
    from firmware_gen.estimation.front_end import FrontEndEstimate

DEFAULT_FIRMWARE_ROOT = Path("firmware")
REPORT_FILE_NAME = "report.json"


@dataclass(frozen=True)
class BuildReport:
    """The content of report.json. The field names are its keys, and paths are relative to the firmware directory."""

    board: str
    # The value of --engine: "native" or "tflm".
    engine: str
    compiler: str
    isa: str
    threads: int
    # The binary for the real board, or None if the board's SDK links it.
    binary: str | None
    # The binary for the QEMU board that substitutes for the real board in emulation, or None if there is no such board.
    stand_in_binary: str | None
    model_sha256: str
    # The RAM for the stack, the harness (the firmware's serial protocol handler), the input buffers and the arena.
    ram_bytes: int
    flash_bytes: int
    arena_bytes: int
    stack_bytes: int
    ram_limit_bytes: int | None
    flash_limit_bytes: int | None
    # The estimated arena size that TensorFlow Lite Micro needs for the same model.
    tflm_arena_bytes: int
    layers: list[dict[str, Any]]
    # The board's fields at build time, so that the firmware directory does not depend on the board file.
    board_description: dict[str, Any]
    # The generated files, which the next build in this directory may replace.
    files: list[str]
    # The hashes of `files` as generated, for detecting the user's edits. Empty in a report of format version 1.
    file_sha256: dict[str, str | None] = field(default_factory=dict)
    # The value of --normalize.
    normalize: str | None = None
    # The address of the RAM bank that holds the arena, or None for the board's main RAM.
    arena_origin: int | None = None
    # The class names from --labels.
    labels: list[str] | None = None
    # The estimated duration of one inference on the board, or None if there is no estimate.
    estimated_cycles: int | None = None
    estimated_ms: float | None = None
    # The fields of a `SourceRun`: the budget of the model's training run, and why that run failed, if it did.
    source_run: dict[str, Any] = field(default_factory=dict)
    # The value of --resize.
    resize: str | None = None
    # The camera front end's part of `ram_bytes`, `flash_bytes`, `estimated_cycles` and `estimated_ms`. None if there
    # is no frame size, in which case those totals do not include the front end.
    front_end: FrontEndEstimate | None = None

    def write(self, directory: Path) -> None:
        write_record(directory / REPORT_FILE_NAME, asdict(self))


class Firmware(ModelFiles):
    """A generated firmware directory."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        recover_directory(folder)
        report_path = folder / REPORT_FILE_NAME
        if not report_path.is_file():
            raise InputError(
                f"{folder} is not a firmware directory: it has no {REPORT_FILE_NAME}. "
                "Generate one with `firmware_gen --board BOARD`."
            )
        try:
            self.report = BuildReport(**read_record(report_path))
        except TypeError as error:
            raise InputError(f"{report_path} is corrupt, or was not written by this tool.") from error
        self.board = Board(**migrate_board_description(self.report.board_description))
        self.source_run = parse_source_run(self.report.source_run, folder)
        self.verification_page = folder / "verify.html"
        # If only one of the two binaries exists, both attributes refer to it.
        binaries = [folder / name for name in (self.report.binary, self.report.stand_in_binary) if name]
        self.binary, self.emulated_binary = binaries[0], binaries[-1]

    @property
    def folder(self) -> Path:
        """An alias of `directory` for the Python API."""
        return self.directory

    @cached_property
    def model(self) -> Model:
        return Model.load(self.tflite, self.report.normalize, self.report.labels, self.report.resize)

    @property
    def backend(self) -> Backend:
        # The backends import the compiler, which commands such as `flash` do not need.
        from firmware_gen.backends import get_backend

        return get_backend(self.report.engine)


def find_firmware(directory: Path | None) -> Firmware:
    """Open the firmware in `directory`, or the newest one under `firmware/` if `directory` is None."""
    if directory is None:
        if not (directory := find_newest_directory(DEFAULT_FIRMWARE_ROOT, REPORT_FILE_NAME)):
            raise InputError(
                f"There is no firmware under {DEFAULT_FIRMWARE_ROOT}/. Pass a firmware directory, or generate one "
                "with --board."
            )
        print_status(f"Using the newest firmware, {directory}.")
    return Firmware(directory)
