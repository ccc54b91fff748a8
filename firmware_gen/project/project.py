"""The source tree of a whole firmware: the engine, the camera front end, the harness and the board ports.

The engine runs the model. The camera front end converts frames to model input. The harness serves the host's requests,
such as those of `verify`. A port is the board-specific code: `main`, the serial link and the clock. An emulation
target is a QEMU board that substitutes for a real board when no hardware is attached.
"""

from dataclasses import dataclass, field

from firmware_gen.backends import Backend
from firmware_gen.model.model import Model
from firmware_gen.targets.architectures import get_architecture
from firmware_gen.targets.board import Board, MemoryRegion
from firmware_gen.targets.footprint import Footprint
from firmware_gen.targets.sdks import get_sdk
from firmware_gen.targets.source_tree import SourceTree
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.runtime_directory import RUNTIME_DIRECTORY


@dataclass(frozen=True)
class SharedLibrary:
    """A shared library to link. Paths are relative to the project."""

    path: str
    sources: list[str]
    uses_threads: bool


@dataclass(kw_only=True)
class Project(SourceTree):
    """A firmware's source tree, its target board, and the libraries to build in addition to the executable."""

    board: Board
    arena_bytes: int = 0
    # The RAM bank that holds the arena, or None for the board's main RAM.
    arena_bank: MemoryRegion | None = None
    # The memory of the camera front end that the linked firmware does not contain. It counts toward the limits.
    front_end_footprint: Footprint | None = None
    shared_library: SharedLibrary | None = None
    # Maps the path of each static library to its sources.
    static_libraries: dict[str, list[str]] = field(default_factory=dict)


@dataclass
class Port:
    """The board-specific part of a firmware. Paths are relative to the project.

    A project has a port for the real board, and another for the board's emulation target if it has one.
    """

    board: Board
    directory: str
    binary: str
    sources: list[str]
    defines: dict[str, int]

    @property
    def linker_script(self) -> str:
        return f"{self.directory}/linker.ld"

    def write_linker_script(self, project: Project, ram_bytes: int, flash_bytes: int) -> None:
        """Write a linker script that limits the RAM, in all banks together, and the flash to the given sizes."""
        # An emulation target lacks the real board's extra banks, so its arena is in its main RAM.
        arena_bank = project.arena_bank if project.arena_bank in self.board.ram_banks else None
        project.write_template(
            self.linker_script,
            "linker.ld",
            board=self.board,
            arena_bank=arena_bank,
            ram_bytes=max(ram_bytes - (project.arena_bytes if arena_bank else 0), 0),
            flash_bytes=flash_bytes,
        )


def add_harness(project: Project, model: Model, name: str, backend: Backend, layer_count: int) -> None:
    """Write the device side of the verification protocol to `harness/`, and add it to the build."""
    project.add_component("harness", *sorted(RUNTIME_DIRECTORY.glob("harness/*")))
    project.write_template(
        "harness/harness_settings.h",
        "harness_settings.h",
        model=model,
        name=name,
        board=project.board,
        backend=backend,
        layer_count=layer_count,
    )


def add_port(project: Project, board: Board, directory: str, binary: str) -> Port:
    """Copy the port of `board` to `directory`, and return it. `binary` is the path of the linker's output."""
    if missing_sources := [str(source) for source in board.sources if not source.is_file()]:
        raise InputError(f"The board {board.name} lists sources that do not exist: {', '.join(missing_sources)}.")
    files, defines = [*board.sources], {"BAUD": board.baud} | board.defines
    if not get_sdk(board).links_binary:
        files += get_architecture(board).list_startup_files()
    if board.qemu:
        files += sorted(RUNTIME_DIRECTORY.glob("qemu/qemu_*"))
        defines["ICOUNT_SHIFT"] = board.qemu.icount_shift
    if board.renode:
        files.append(board.renode)
    return Port(board, directory, binary, project.copy_files(directory, *files), defines)
