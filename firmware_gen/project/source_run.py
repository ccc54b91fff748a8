"""Reads facts about the run that trained a model: its budget, its camera's frames and any reasons for failure."""

from json import JSONDecodeError
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from firmware_gen.imaging.frame_spec import DEFAULT_FRAME_FORMAT, FrameSpec
from firmware_gen.storage.files import read_record
from firmware_gen.storage.model_files import ModelFiles
from firmware_gen.targets.catalog import get_board_name
from firmware_gen.utils.errors import DamagedFileError, format_validation_error


class Budget(BaseModel):
    """The limits that a run was trained to meet. They apply only to firmware for `board`."""

    board: str
    max_flash_bytes: int | None = None
    max_latency_ms: float | None = None
    max_ram_bytes: int | None = Field(default=None, exclude_if=lambda limit: limit is None)


class SourceRun(BaseModel):
    budget: Budget | None = None
    # The run's --frame-size and --frame-format. Unlike the budget, they apply to every board.
    frame: FrameSpec | None = None
    # The reasons that the run failed, as sentences. Empty if it succeeded.
    problems: list[str] = Field(default_factory=list)

    def format_failure(self) -> str | None:
        return f"The run that trained this model FAILED. {' '.join(self.problems)}" if self.problems else None


def read_source_run(files: ModelFiles) -> SourceRun:
    """Return the `SourceRun` that is stored with the model in `files`.

    The result is empty unless the model is the model.tflite of a run directory or of a firmware directory.
    """
    directory = files.directory
    if files.tflite != ModelFiles(directory).tflite:
        return SourceRun()
    run_paths = directory / "settings.json", directory / "metrics.json"
    is_run = any(map(_read_optional_record, run_paths))
    settings, metrics = (_read_optional_record(path, require_json=is_run) for path in run_paths)
    report = _read_optional_record(directory / "report.json")
    recipe = settings.get("recipe", {})
    limits = {
        "max_flash_bytes": recipe.get("max_flash"),
        "max_latency_ms": recipe.get("max_latency_ms"),
        "max_ram_bytes": recipe.get("max_ram"),
    }
    budget = frame = None
    if isinstance(frame_size := recipe.get("frame_size"), list):
        frame = dict(zip(("width", "height"), frame_size, strict=False))
        frame["format"] = recipe.get("frame_format") or DEFAULT_FRAME_FORMAT
    if settings.get("board") and (frame or any(limits.values())):
        budget = limits | {"board": get_board_name(settings["board"])}
    fields = report.get("source_run") or {"budget": budget, "frame": frame, "problems": metrics.get("problems", [])}
    return parse_source_run(fields, directory)


def parse_source_run(fields: dict[str, Any], directory: Path) -> SourceRun:
    """Return `fields` as a validated `SourceRun`. `directory` is used only in the error message."""
    try:
        return SourceRun.model_validate(fields)
    except ValidationError as error:
        raise DamagedFileError(
            f"The run's record in {directory} is corrupt. {format_validation_error(error)}"
        ) from error


def _read_optional_record(path: Path, require_json: bool = False) -> dict[str, Any]:
    """Return the JSON object in `path`, or an empty dict if the file is missing or another program wrote it.

    If `require_json` is set, a file that is not valid JSON raises a `DamagedFileError` instead.
    """
    try:
        return read_record(path)
    except DamagedFileError as error:
        if require_json and isinstance(error.__cause__, JSONDecodeError | UnicodeDecodeError):
            raise DamagedFileError(
                f"{path} is not valid JSON, so the run's budget and problems cannot be checked. "
                "Restore the file, or delete it to continue without them."
            ) from error
        return {}
    except FileNotFoundError, IsADirectoryError:
        return {}
