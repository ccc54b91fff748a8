"""Builds a firmware in a temporary directory, only to get its exact memory usage and its latency estimate."""

from firmware_gen.backends.options import BuildOptions
from firmware_gen.imaging.frame_spec import FrameSpec
from firmware_gen.model.model import Model
from firmware_gen.project.build import UNLIMITED_FLASH_BYTES
from firmware_gen.project.firmware import BuildReport
from firmware_gen.project.generate import build_firmware
from firmware_gen.targets.board import Board
from firmware_gen.utils.errors import DoesNotFitError
from firmware_gen.utils.temporary_directories import create_temporary_directory


def dry_run_build(
    model: Model, board: Board, frame: FrameSpec | None = None, ram_budget: int | None = None
) -> BuildReport:
    """Return the report of a build. Raise a `DoesNotFitError` if `model` does not fit `board`.

    `frame` and `ram_budget` are those of `BuildOptions`. The other options have their defaults.
    """
    with create_temporary_directory() as build_directory:
        return build_firmware(model, board, build_directory, BuildOptions(frame=frame, ram_budget=ram_budget))


def dry_run_build_allowing_flash_overflow(
    model: Model, board: Board, frame: FrameSpec | None = None, ram_budget: int | None = None
) -> BuildReport:
    """Like `dry_run_build`, but if `model` does not fit `board`, build it again with unlimited flash."""
    try:
        # Try the real flash size first, because with more flash the model compiler selects larger, faster kernels.
        return dry_run_build(model, board, frame, ram_budget)
    except DoesNotFitError:
        unlimited_flash = board.flash and board.flash.model_copy(update={"size": UNLIMITED_FLASH_BYTES})
        return dry_run_build(model, board.model_copy(update={"flash": unlimited_flash}), frame, ram_budget)
