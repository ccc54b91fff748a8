"""Estimates the latency of a linked firmware binary with the cycle model, a simulation of Cortex-M timing."""

from itertools import takewhile
from pathlib import Path

from firmware_gen.backends import DEFAULT_BACKEND, Backend
from firmware_gen.compiler.planning.plan import Plan
from firmware_gen.estimation.cycles.emulator import EmulationError
from firmware_gen.estimation.cycles.engine_profile import EngineProfile, LatencyEstimate
from firmware_gen.estimation.cycles.pipelines import PIPELINES
from firmware_gen.targets.board import Board, MemoryRegion, Timing
from firmware_gen.utils.errors import BuildError
from firmware_gen.utils.terminal import print_status

# The errors that a problem on the host can cause during an estimate. RuntimeError means that a thread cannot start.
ESTIMATE_ERRORS = BuildError, MemoryError, OSError, RuntimeError


def explain_missing_estimate(board: Board, backend: Backend = DEFAULT_BACKEND) -> str | None:
    """Return a clause that says why `backend` has no latency estimate on `board`, or None if it has one."""
    if board.cpu not in PIPELINES:
        return f"there is no cycle model of its core, only of {', '.join(PIPELINES)}"
    if not board.timing:
        return "its board file has no `timing`"
    return None if backend.supports_latency_estimate else "only the native engine's latency can be estimated"


def estimate_latency(
    binary: Path, plan: Plan, board: Board, name: str, arena_bank: MemoryRegion | None = None
) -> LatencyEstimate | None:
    """Return the latency of one inference in `binary`, or None if it cannot be estimated.

    `name` is the prefix of the generated C symbols. `arena_bank` is the RAM bank that holds the tensor arena, or None
    for the main RAM.
    """
    if explain_missing_estimate(board):
        return None
    try:
        profile = profile_engine(binary, plan, board.cpu, name)
        return profile.estimate_latency(board.cpu, get_effective_timing(board, arena_bank)) if profile else None
    except ESTIMATE_ERRORS as error:
        # The binary is already linked, so the build can finish without an estimate.
        print_status(f"The latency was not estimated, because the cycle model failed: {error!r}.")
        return None


def profile_engine(binary: Path, plan: Plan, cpu: str, name: str) -> EngineProfile | None:
    """Trace the inference code in `binary` on the cycle model's emulator. Return None if the emulation fails."""
    try:
        return EngineProfile(binary, plan, cpu, name)
    except EmulationError as error:
        # The build continues, because the bug may be in the emulator. `firmware_gen verify` tests the firmware itself.
        print_status(f"The latency was not estimated, because the cycle model's emulator failed: {error}.")
        return None


def get_effective_timing(board: Board, arena_bank: MemoryRegion | None) -> Timing:
    """Return the timing parameters of `board` for a tensor arena in `arena_bank`.

    `Timing.ram_wait_states` describes the main RAM. `board.ram_banks` is ordered fastest first, and any bank that
    precedes the main RAM there is assumed to have no wait states.
    """
    assert board.timing
    faster_banks = list(takewhile(lambda bank: bank != board.ram, board.ram_banks))
    return board.timing.model_copy(update={"ram_wait_states": 0}) if arena_bank in faster_banks else board.timing


def format_milliseconds(milliseconds: float) -> str:
    """Format an estimate with three significant digits, or as an integer from 100 upward."""
    return f"{milliseconds:,.0f}" if milliseconds >= 100 else f"{milliseconds:.3g}"
