"""Loads and validates board files: the shipped ones in boards/, or a user's own.

A board file's `sources` key lists the board's port, which is its board-specific C code. Its `stand_in` key names the
emulation target, which runs the board's inference code when there is no hardware. That target is either a QEMU board
or the host.
"""

import tomllib
from importlib import resources
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from firmware_gen.targets.architectures import discover_architectures, get_architecture
from firmware_gen.targets.board import Board
from firmware_gen.targets.sdks import discover_sdks, get_sdk
from firmware_gen.utils.errors import InputError, format_validation_error

BOARDS_DIRECTORY = Path(str(resources.files("firmware_gen.boards")))
PORTABLE_HINT = "For any other chip, use --board portable."


def list_board_names() -> list[str]:
    return sorted(path.parent.name for path in BOARDS_DIRECTORY.glob("*/board.toml"))


def get_board_name(name_or_path: str | Path) -> str:
    """Return the board name for a shipped board's name or for the path of a TOML file. The file need not exist."""
    path = Path(name_or_path)
    return path.resolve().parent.name if path.stem == "board" else path.stem


def load_board(name_or_path: str | Path) -> Board:
    """Load a shipped board by name, or any board from its TOML file. Raise an `InputError` if it is invalid."""
    path = _find_board_file(str(name_or_path))
    try:
        board = Board(**_resolve_fields(path, derived_paths=()), name=get_board_name(path))
    except ValidationError as error:
        raise InputError(f"{path} is not a valid board. {format_validation_error(error)}") from error
    _validate_architecture(board, path)
    _validate_sdk(board, path)
    if board.camera and not board.camera.driver.is_file():
        raise InputError(f"{path} names a camera driver that does not exist: {board.camera.driver}.")
    if board.stand_in and not _is_valid_emulation_target(board.stand_in, board):
        raise InputError(f"{path} has stand_in = {board.stand_in!r}, but it must be a QEMU board such as mps2-an386.")
    return board


def get_emulation_target(board: Board) -> Board | None:
    """Return the emulation target of `board`, or None if `board` has no `stand_in`.

    A QEMU target gets the stack size of `board`, and its RAM and flash are limited to the sizes of `board`.
    If the target is the host, the result is `board` itself with the host's port.
    """
    if not board.stand_in:
        return None
    target = load_board(board.stand_in)
    if not target.qemu:
        return board.model_copy(update={"sources": target.sources, "stand_in": None})
    updates = {"stack_bytes": board.stack_bytes}
    for key in ("ram", "flash"):
        emulated_region, real_region = getattr(target, key), getattr(board, key)
        updates[key] = emulated_region.model_copy(update={"size": min(emulated_region.size, real_region.size)})
    return target.model_copy(update=updates)


def _validate_architecture(board: Board, path: Path) -> None:
    if board.architecture not in (architectures := discover_architectures()):
        raise InputError(
            f"{path} has architecture = {board.architecture!r}, but it must be one of: {', '.join(architectures)}. "
            + PORTABLE_HINT
        )
    architecture = get_architecture(board)
    if board_error := architecture.find_board_error():
        raise InputError(f"{path} {board_error}.")
    if not architecture.is_cpu_supported():
        raise InputError(
            f"{path} has cpu = {board.cpu!r}, which is not a known {board.architecture} core. {PORTABLE_HINT}"
        )


def _validate_sdk(board: Board, path: Path) -> None:
    if board.sdk.kind not in (sdks := discover_sdks()):
        raise InputError(f"{path} has sdk.kind = {board.sdk.kind!r}, but it must be one of: {', '.join(sdks)}.")
    sdk = get_sdk(board)
    if not sdk.links_binary:
        return
    if len(board.ram_banks) > 1:
        raise InputError(f"{path} is built by an SDK, whose linker script places the arena, so ram must be one bank.")
    if not board.stand_in or (sdk.requires_board_name and not board.sdk.board):
        raise InputError(f"{path} is built by an SDK, so it needs stand_in, and the SDK's board name in sdk.board.")


def _is_valid_emulation_target(target_name: str, board: Board) -> bool:
    if get_architecture(board).is_host:
        return target_name == "host"
    return target_name in list_board_names() and load_board(target_name).qemu is not None


def _find_board_file(name_or_path: str) -> Path:
    if name_or_path in (names := list_board_names()):
        return BOARDS_DIRECTORY / name_or_path / "board.toml"
    if not Path(name_or_path).is_file():
        raise InputError(
            f"There is no board named {name_or_path!r}. Pass a board's TOML file, or one of: {', '.join(names)}. "
            + PORTABLE_HINT
        )
    return Path(name_or_path)


def _read_fields(path: Path) -> dict[str, Any]:
    """Return the keys of the board file `path`, with the paths in it made absolute."""
    try:
        fields = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is not valid UTF-8 TOML: {error}") from error
    fields.pop("name", None)
    if isinstance(fields.get("sources"), list):
        fields["sources"] = [(path.parent / str(source)).resolve() for source in fields["sources"]]
    if "renode" in fields:
        fields["renode"] = (path.parent / str(fields["renode"])).resolve()
    if isinstance(camera := fields.get("camera"), dict) and "driver" in camera:
        camera["driver"] = (path.parent / str(camera["driver"])).resolve()
    return fields


def _resolve_fields(path: Path, derived_paths: tuple[Path, ...]) -> dict[str, Any]:
    """Return the keys of the board file `path`, merged with those of the board that it `extends`.

    `derived_paths` holds the files that extend `path`, for detecting a cycle.
    """
    fields = _read_fields(path)
    if (base := fields.pop("extends", None)) is None:
        return fields
    if path.resolve() in derived_paths:
        raise InputError(f"{path} extends itself.")
    is_base_shipped = base in list_board_names()
    base_path = _find_board_file(base if is_base_shipped else str(path.parent / str(base)))
    inherited = _resolve_fields(base_path, (*derived_paths, path.resolve()))
    # A shipped board's test status does not apply to a user's variant of it.
    if not path.is_relative_to(BOARDS_DIRECTORY):
        inherited.pop("tested", None)
    # A `sources` key replaces the base board's port. The emulator settings and the camera driver need that port, so
    # they are not inherited.
    if "sources" in fields:
        if inherited.pop("qemu", None) and is_base_shipped:
            inherited["stand_in"] = base
        inherited.pop("renode", None)
        inherited.pop("camera", None)
    return inherited | fields
