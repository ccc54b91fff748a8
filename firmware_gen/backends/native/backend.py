"""Compiles a model for a board, and writes the C sources of the native engine, which needs no interpreter."""

from functools import cache, partial
from pathlib import Path

from firmware_gen.backends.base import Backend, EngineLayout, add_api_headers
from firmware_gen.backends.options import BuildOptions
from firmware_gen.compiler.codegen.emitter import Emitter
from firmware_gen.compiler.lowering.cost_model import FlashConfig
from firmware_gen.compiler.planning.plan import Plan, compile_model
from firmware_gen.model.model import Model
from firmware_gen.targets.architectures import get_architecture
from firmware_gen.targets.board import Board, MemoryRegion
from firmware_gen.targets.ram_budget import compute_arena_budget, select_arena_bank
from firmware_gen.targets.source_tree import SourceTree
from firmware_gen.targets.toolchain import Toolchain
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.runtime_directory import RUNTIME_DIRECTORY

FLASH_RESERVED_FOR_CODE_BYTES = 64 * 1024


class NativeBackend(Backend):
    name = "native"
    protocol_id = 0
    default_compiler = "clang"
    supports_profiling = True
    supports_latency_estimate = True
    is_self_contained = True

    def validate_options(self, board: Board, options: BuildOptions) -> None:
        max_threads = get_architecture(board).get_max_threads()
        if not 1 <= options.threads <= max_threads:
            raise InputError(f"--threads must be from 1 to {max_threads} on {board.name}, not {options.threads}.")

    def add_engine(self, tree: SourceTree, model: Model, board: Board, options: BuildOptions) -> EngineLayout:
        compile_for_bank = cache(partial(compile_for_board, model, board, options))
        arena_bank = select_arena_bank(model, board, lambda bank: compile_for_bank(bank).arena_bytes)
        plan = compile_for_bank(arena_bank)
        add_native_sources(tree, model, options.name, plan, options.check_arena)
        return EngineLayout(plan.arena_bytes, arena_bank, plan)


def compile_for_board(model: Model, board: Board, options: BuildOptions, bank: MemoryRegion | None = None) -> Plan:
    """Compile `model` within the memory budgets of `board`, with the arena in `bank` (None for the main RAM)."""
    arena_budget_bytes = compute_arena_budget(model, board, options.ram, bank)
    isa = get_architecture(board).get_instruction_set()
    return compile_model(
        model, isa, arena_budget_bytes, options.threads, options.fuse, options.tiles, _get_flash_config(board)
    )


def add_native_sources(tree: SourceTree, model: Model, name: str, plan: Plan, check_arena: bool = False) -> None:
    """Write the kernels, weights and schedule of `plan` to `native/`, and add them to the build."""
    native_runtime = RUNTIME_DIRECTORY / "native"
    tree.copy_files("native", *native_runtime.glob("*.h"))
    tree.copy_files("native/kernels", *native_runtime.glob("kernels/*.h"))
    tree.copy_files("native/isa", *(native_runtime / "isa" / header for header in plan.isa.headers))
    values = {"model": model, "name": name, "plan": plan, "emitted": Emitter(plan), "check_arena": check_arena}
    tree.write_template(f"native/{name}_weights.h", "native_weights.h", **values)
    tree.write_template(f"native/{name}_schedule.h", "native_schedule.h", **values)
    tree.include_directories.append("native")
    tree.sources.append(tree.write_template(f"native/{name}.c", "native.c", **values))


def compile_engine_objects(model: Model, plan: Plan, toolchain: Toolchain, directory: Path, *flags: str) -> list[Path]:
    """Compile the engine alone in `directory`, with the symbol prefix `model`, and return its object files."""
    tree = SourceTree(directory)
    add_api_headers(tree, model, "model", plan.arena_bytes)
    add_native_sources(tree, model, "model", plan)
    return tree.compile_sources(tree.sources, toolchain, directory, *flags)


def _get_flash_config(board: Board) -> FlashConfig | None:
    """Return the flash budget and the flash timing, which the model compiler uses to select kernels.

    The budget is at most half of the flash. A faster but larger kernel variant is selected only if it fits the budget.
    """
    if not board.flash:
        return None
    budget_bytes = min(board.flash.size // 2, board.flash.size - FLASH_RESERVED_FOR_CODE_BYTES)
    if not (timing := board.timing):
        return FlashConfig(budget_bytes)
    return FlashConfig(budget_bytes, timing.flash_wait_states / timing.line_bytes, timing.data_cache_bytes)
