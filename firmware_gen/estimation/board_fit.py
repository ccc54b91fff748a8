"""Estimates a model's memory usage without building firmware, and compares the shipped boards for that model."""

from dataclasses import dataclass
from typing import Literal, TypedDict

from firmware_gen.compiler.codegen.emitter import Emitter
from firmware_gen.compiler.isa import INSTRUCTION_SETS
from firmware_gen.compiler.planning.plan import DEFAULT_TILE_SIZES, compile_model
from firmware_gen.estimation.board_latency import estimate_latency_by_board
from firmware_gen.estimation.latency import ESTIMATE_ERRORS
from firmware_gen.model.model import Model
from firmware_gen.targets.board import Board
from firmware_gen.targets.catalog import list_board_names, load_board
from firmware_gen.targets.ram_budget import compute_harness_ram_bytes
from firmware_gen.utils.terminal import print_status

# The size of the code that every firmware has: the harness (the device side of the `verify` protocol), the
# board-specific code, and the kernels' shared functions.
BASE_CODE_BYTES = 8 * 1024
CODE_BYTES_PER_KERNEL = 1024
# The estimate's relative error: instruction sets pad buffers differently, and a build with a larger RAM budget can use
# more RAM and less flash.
RELATIVE_UNCERTAINTY = 0.1

Fit = Literal["yes", "borderline", "no"]


@dataclass(frozen=True)
class MemoryUsage:
    arena_bytes: int
    flash_bytes: int

    def classify_fit(self, board: Board) -> Fit:
        """Return whether this usage fits the RAM and the flash of `board`, allowing for the estimate's error."""
        usages = (self.arena_bytes + compute_harness_ram_bytes(board), board.ram), (self.flash_bytes, board.flash)
        utilization = max((used_bytes / region.size for used_bytes, region in usages if region), default=0)
        if utilization < 1 - RELATIVE_UNCERTAINTY:
            return "yes"
        return "no" if utilization > 1 + RELATIVE_UNCERTAINTY else "borderline"


class BoardComparison(TypedDict):
    """One row of `firmware_gen boards --json`."""

    name: str
    description: str
    # How this project has tested the board.
    tested: str
    # The board's capacities, or None if it has no limit.
    ram_bytes: int | None
    flash_bytes: int | None
    fits: Fit
    # The next two fields describe one build. They are None if the model does not fit, or has no latency estimate.
    estimated_ms: float | None
    arena_bytes: int | None


def estimate_min_memory(model: Model) -> MemoryUsage:
    """Return the memory usage of `model` on a Cortex-M, when each kernel call processes the smallest tile size."""
    plan = compile_model(model, INSTRUCTION_SETS["dsp"], tile_sizes=DEFAULT_TILE_SIZES[-1:])
    emitter = Emitter(plan)
    code_bytes = BASE_CODE_BYTES + CODE_BYTES_PER_KERNEL * len(emitter.specializations)
    return MemoryUsage(plan.arena_bytes, emitter.flash_bytes + code_bytes)


def compare_boards(model: Model, memory_usage: MemoryUsage) -> list[BoardComparison]:
    """Return the fit and the latency of `model` on every shipped board. Uncached latencies take a few seconds."""
    boards = [load_board(name) for name in list_board_names()]
    try:
        estimates = estimate_latency_by_board(
            model, [board for board in boards if memory_usage.classify_fit(board) != "no"]
        )
    except ESTIMATE_ERRORS as error:
        print_status(f"There are no latency estimates: {error!r}")
        estimates = {}
    return [
        BoardComparison(
            name=board.name,
            description=board.description,
            tested=board.tested,
            ram_bytes=board.ram.size if board.ram else None,
            flash_bytes=board.flash.size if board.flash else None,
            fits=memory_usage.classify_fit(board),
            estimated_ms=estimates[board.name]["estimated_ms"] if board.name in estimates else None,
            arena_bytes=estimates[board.name]["arena_bytes"] if board.name in estimates else None,
        )
        for board in boards
    ]
