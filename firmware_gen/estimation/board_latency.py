"""Estimates a model's latency on many boards at once.

Only the engine (the generated inference code) is linked, not a whole firmware. A `Plan` is the model compiler's result:
the kernels, their schedule and the memory layout.
"""

import hashlib
import json
from collections.abc import Hashable
from pathlib import Path
from typing import TypedDict

import firmware_gen
from firmware_gen.backends.native.backend import compile_engine_objects, compile_for_board
from firmware_gen.backends.options import BuildOptions
from firmware_gen.compiler.isa import INSTRUCTION_SETS, InstructionSet
from firmware_gen.compiler.lowering.cost_model import FlashConfig
from firmware_gen.compiler.planning.plan import Plan, compile_model
from firmware_gen.estimation.latency import explain_missing_estimate, get_effective_timing, profile_engine
from firmware_gen.model.model import Model
from firmware_gen.storage.files import write_json
from firmware_gen.targets.architectures import get_architecture
from firmware_gen.targets.board import Board
from firmware_gen.targets.ram_budget import compute_arena_budget, select_arena_bank
from firmware_gen.targets.toolchain import Toolchain
from firmware_gen.utils.app_directories import get_or_create_cache_entry
from firmware_gen.utils.external_tools import run_tool
from firmware_gen.utils.temporary_directories import create_temporary_directory
from firmware_gen.utils.threads import map_in_threads

CACHE_FILE_NAME = "times.json"


class BuildEstimate(TypedDict):
    """The latency and the arena size of one build. They belong together, because a larger arena is usually faster."""

    estimated_ms: float
    arena_bytes: int


class _IncompleteEstimateError(Exception):
    """Carries partial results out of the cache's callback, so that a failed estimate is not cached."""

    def __init__(self, estimates: dict[str, BuildEstimate]) -> None:
        self.estimates = estimates


def estimate_latency_by_board(model: Model, boards: list[Board]) -> dict[str, BuildEstimate]:
    """Return an estimate, by board name, for each of `boards` that the cycle model supports.

    The results are cached on disk, unless an estimate failed.
    """
    boards = [board for board in boards if not explain_missing_estimate(board)]

    def write_estimates(directory: Path) -> None:
        results = map_in_threads(lambda group: _estimate_group(model, *group), _group_boards_by_plan(model, boards))
        estimates = {name: estimate for result in results for name, estimate in result.items()}
        if any(board.name not in estimates for board in boards):
            raise _IncompleteEstimateError(estimates)
        write_json(directory / CACHE_FILE_NAME, estimates)

    try:
        directory = get_or_create_cache_entry("times", _compute_cache_key(model, boards), write_estimates)
    except _IncompleteEstimateError as error:
        return error.estimates
    return dict(json.loads((directory / CACHE_FILE_NAME).read_bytes()))


def _group_boards_by_plan(model: Model, boards: list[Board]) -> list[tuple[Plan, list[Board]]]:
    """Group the boards that use the same kernels, and return each group with its plan.

    Planning is slow, so a board reuses the plan of a board with more RAM if that plan fits. If any layer has a faster
    kernel variant that needs more flash, plans are not reused, because they then depend on the board's flash too.
    """
    min_flash_plan = compile_model(model, INSTRUCTION_SETS["dsp"], flash=FlashConfig(0))
    depends_on_flash = any(layer.fast_variant for layer in min_flash_plan.layers)
    arena_budgets = {board.name: compute_arena_budget(model, board, None) or 0 for board in boards}
    latest_plans: dict[InstructionSet, Plan] = {}
    groups: dict[Hashable, tuple[Plan, list[Board]]] = {}
    for board in sorted(boards, key=lambda board: -arena_budgets[board.name]):
        isa = get_architecture(board).get_instruction_set()
        if depends_on_flash or isa not in latest_plans or latest_plans[isa].arena_bytes > arena_budgets[board.name]:
            latest_plans[isa] = compile_for_board(model, board, BuildOptions())
        plan = latest_plans[isa]
        key = isa, plan.tile_bytes, *(layer.kernel for layer in plan.layers)
        groups.setdefault(key, (plan, []))[1].append(board)
    return list(groups.values())


def _estimate_group(model: Model, plan: Plan, boards: list[Board]) -> dict[str, BuildEstimate]:
    """Build and trace `plan` once, and compute the latency of that trace with the timing of each board."""
    toolchain = Toolchain(boards[0], "clang")
    with create_temporary_directory() as build_directory:
        objects = compile_engine_objects(model, plan, toolchain, build_directory)
        binary = build_directory / "engine.elf"
        # There is no main, so the linker's section garbage collection would discard the engine.
        flags = *toolchain.get_target_flags(), "-O2", "-Wl,-e,model_begin", "-Wl,--no-gc-sections"
        run_tool([*toolchain.get_compiler_command(), *flags, *objects, "-o", binary])
        if not (profile := profile_engine(binary, plan, boards[0].cpu, "model")):
            return {}
    estimates = {}
    for board in boards:
        timing = get_effective_timing(board, select_arena_bank(model, board, lambda _bank: plan.arena_bytes))
        milliseconds = profile.estimate_latency(board.cpu, timing).milliseconds
        estimates[board.name] = BuildEstimate(estimated_ms=milliseconds, arena_bytes=plan.arena_bytes)
    return estimates


def _compute_cache_key(model: Model, boards: list[Board]) -> str:
    """Hash `model`, `boards` and this package's sources, since any change to the sources may change the latency."""
    key = hashlib.sha256(model.digest + "".join(board.model_dump_json() for board in boards).encode())
    for path in sorted(Path(firmware_gen.__file__).parent.rglob("*")):
        if path.suffix in (".py", ".h", ".j2"):
            key.update(path.read_bytes())
    return key.hexdigest()
