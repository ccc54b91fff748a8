"""The latency, flash and RAM of a model on a board, for `qat compare`."""

from dataclasses import dataclass

from firmware_gen.deployment import (
    ESTIMATE_ERRORS,
    Board,
    dry_run_build_allowing_flash_overflow,
    explain_missing_estimate,
    read_source_run,
)
from firmware_gen.imaging.frame_spec import FrameSpec
from firmware_gen.model.model import Model
from firmware_gen.storage.model_files import ModelFiles
from firmware_gen.utils.errors import DoesNotFitError, ToolError


@dataclass(frozen=True)
class BoardResources:
    """The field names are keys of `qat compare --json`. A value is None if it could not be determined."""

    estimated_ms: float | None = None
    flash_bytes: int | None = None
    ram_bytes: int | None = None
    arena_bytes: int | None = None
    fits: bool | None = None
    # Why the model does not fit, or why a value is missing.
    build_note: str | None = None


def measure_resources(files: ModelFiles, model: Model, board: Board, frame: FrameSpec | None) -> BoardResources:
    """Build `model` for `board`, with the camera front end for `frame`. A failure is reported in `build_note`.

    If the run in `files` has a RAM limit for `board`, the build is planned for it, as `firmware_gen` does.
    """
    budget = read_source_run(files).budget
    ram_budget = budget.max_ram_bytes if budget and budget.board == board.name else None
    try:
        report = dry_run_build_allowing_flash_overflow(model, board, frame, ram_budget)
    except DoesNotFitError as error:
        return BoardResources(fits=False, build_note=str(error))
    except (ToolError, *ESTIMATE_ERRORS) as error:
        return BoardResources(build_note=f"The build for {board.name} failed: {error}")
    notes, fits = [], True
    if board.flash and report.flash_bytes > board.flash.size:
        fits = False
        notes.append(f"The model does not fit {board.name}, which has {board.flash.size:,} bytes of flash.")
    if report.estimated_ms is None:
        reason = explain_missing_estimate(board) or "the cycle model failed"
        notes.append(f"There is no latency estimate for {board.name}: {reason}.")
    return BoardResources(
        report.estimated_ms, report.flash_bytes, report.ram_bytes, report.arena_bytes, fits, " ".join(notes) or None
    )
