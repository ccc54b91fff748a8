"""Computes how much RAM the tensor arena may use on a board, and selects the arena's RAM bank.

The main RAM is the bank that holds the stack and the static variables.
"""

from collections.abc import Callable

from firmware_gen.model.model import Model
from firmware_gen.targets.architectures import get_architecture
from firmware_gen.targets.board import Board, MemoryRegion

# The size of the static variables in the board's support code and in the harness. The harness is the firmware code
# that answers the host's test requests. Its buffer for a message's payload is not included.
HARNESS_STATIC_BYTES = 1536


def compute_harness_ram_bytes(board: Board) -> int:
    """Return the RAM that a firmware for `board` uses regardless of its model: stack, harness and system."""
    return board.stack_bytes + board.payload_bytes + HARNESS_STATIC_BYTES + get_architecture(board).system_ram_bytes


def compute_arena_budget(
    model: Model, board: Board, requested_ram_bytes: int | None, bank: MemoryRegion | None = None
) -> int | None:
    """Return the size in bytes that the arena should not exceed, or None if there is no limit.

    `bank` is the arena's RAM bank, or None for the main RAM. `requested_ram_bytes` is the value of --ram. If --ram is
    not given, the arena may fill a separate bank, but in the main RAM it must leave half for the user's application.
    """
    if requested_ram_bytes is None and bank:
        return bank.size
    total_bytes: int | None
    if requested_ram_bytes is None and board.ram:
        total_bytes = board.ram.size // 2
    else:
        total_bytes = compute_ram_limit(board, requested_ram_bytes, bank.size if bank else 0)
    if total_bytes is None:
        return None
    budget_bytes = total_bytes - _compute_non_arena_bytes(model, board)
    return min(budget_bytes, bank.size) if bank else budget_bytes


def compute_ram_limit(board: Board, requested_ram_bytes: int | None, extra_bank_bytes: int = 0) -> int | None:
    """Return the smaller of `requested_ram_bytes` and the main RAM plus `extra_bank_bytes`, or None for no limit."""
    limits = requested_ram_bytes, board.ram.size + extra_bank_bytes if board.ram else None
    return min((limit for limit in limits if limit is not None), default=None)


def select_arena_bank(
    model: Model, board: Board, get_arena_bytes: Callable[[MemoryRegion | None], int]
) -> MemoryRegion | None:
    """Return the fastest RAM bank that the arena fits in, or None for the main RAM.

    `get_arena_bytes(bank)` returns the size of the arena when the model is planned for that bank.
    """
    for bank in board.ram_banks:
        if bank != board.ram and get_arena_bytes(bank) <= bank.size:
            return bank
        if bank == board.ram and get_arena_bytes(None) + _compute_non_arena_bytes(model, board) <= bank.size:
            break
    return None


def _compute_non_arena_bytes(model: Model, board: Board) -> int:
    return compute_harness_ram_bytes(board) + (model.pixel_input.buffer_bytes if model.pixel_input else 0)
