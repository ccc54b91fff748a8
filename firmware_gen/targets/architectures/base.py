"""The `Architecture` interface: how to compile, link, measure and emulate a firmware for one kind of processor."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal

from firmware_gen.compiler.isa import INSTRUCTION_SETS, InstructionSet
from firmware_gen.targets.board import Board
from firmware_gen.targets.footprint import Footprint, measure_section_sizes
from firmware_gen.utils.errors import BuildError
from firmware_gen.utils.external_tools import get_clang_command, run_tool

Compiler = Literal["clang", "gcc"]
Transport = Literal["uart", "semihosting"]


@dataclass(frozen=True)
class EmulatorCommand:
    """A process that runs a firmware without hardware.

    The host connects to the process over a pseudo-terminal if `pty_path` is set, over TCP if `tcp_arguments` is set,
    and otherwise over its standard input and output.
    """

    arguments: list[str]
    description: str
    environment: dict[str, str] = field(default_factory=dict)
    # The pseudo-terminal that the emulator creates.
    pty_path: Path | None = None
    # Extra arguments that make the emulator connect to a loopback TCP port. `{port}` is replaced with its number.
    tcp_arguments: tuple[str, ...] = ()
    # Why the emulator's clock cannot measure the firmware's latency, or None if it can.
    untimed_reason: str | None = None


@dataclass(frozen=True)
class LibraryCompatibility:
    # The processor features that a compiled library uses and the board lacks.
    missing_features: set[str] = field(default_factory=set)
    # Whether the library uses the hard-float calling convention, which its callers must then use too.
    hard_float: bool = False


class Architecture(ABC):
    """The base class of all architectures. Its defaults suit an executable that runs under an operating system."""

    # The value of `architecture` in a board file.
    name: ClassVar[str]
    # The prefix of the GNU cross-compiler's name.
    gnu_prefix: ClassVar[str] = ""
    # The value of CMAKE_SYSTEM_NAME.
    cmake_system: ClassVar[str] = "Linux"
    binary_name: ClassVar[str] = "firmware"
    uses_linker_script: ClassVar[bool] = False
    # Whether the firmware runs directly on the machine that runs this tool.
    is_host: ClassVar[bool] = False
    # Whether to generate a shared library and a Python module that calls it.
    supports_python: ClassVar[bool] = False
    shared_library_suffix: ClassVar[str] = ".so"
    # An upper bound on the static variables of libc and of the executable's I/O buffers.
    system_ram_bytes: ClassVar[int] = 112 * 1024
    # A C preprocessor condition that is true in a build for this architecture. None if the architecture is the host's.
    target_condition: ClassVar[str | None] = None

    def __init__(self, board: Board) -> None:
        self.board = board

    def find_board_error(self) -> str | None:
        """Return None if the board file is valid. Otherwise return a message. The caller prepends the file's path."""
        if self.board.isa in INSTRUCTION_SETS:
            return None
        return f"has isa = {self.board.isa!r}, but it must be one of: {', '.join(INSTRUCTION_SETS)}"

    def is_cpu_supported(self) -> bool:
        return True

    def get_instruction_set(self) -> InstructionSet:
        return INSTRUCTION_SETS[str(self.board.isa)]

    def get_max_threads(self) -> int:
        return self.board.cores

    @abstractmethod
    def get_target_flags(self, compiler: Compiler) -> list[str]:
        """Return the compiler flags that select the processor and the ABI."""

    def get_environment_flags(self) -> list[str]:
        """Return the compiler flags for a hosted or a freestanding environment."""
        return ["-pthread"]

    def get_link_flags(self, compiler: Compiler, target_flags: list[str]) -> list[str]:
        # The -m flags are dropped, because `zig cc` (the bundled clang) spends a minute compiling libc for each -mcpu
        # value. Without them, it links a generic libc, which works on every CPU.
        return [*(flag for flag in target_flags if not flag.startswith("-m")), "-pthread"]

    def get_system_libraries(self) -> list[str]:
        """Return the `-l` flags of the system libraries that the board-specific code needs."""
        return []

    def get_system_libc_flags(self, compiler: Compiler) -> list[str]:
        """Return the flags that select the system's libc. They are empty unless the executable links another libc."""
        return []

    def get_shared_link_flags(self, compiler: Compiler, target_flags: list[str]) -> list[str]:
        # A subclass's `get_link_flags` may add flags that suit only an executable, such as -static.
        return [*Architecture.get_link_flags(self, compiler, target_flags), "-shared"]

    def get_cmake_library_flags(self) -> list[str]:
        """Return the flags for `library/CMakeLists.txt`, which must enable the vector extensions itself."""
        return self.get_target_flags("gcc")

    def list_startup_files(self) -> list[Path]:
        """Return the startup code that a board needs when no SDK initializes the processor."""
        return []

    def measure_footprint(self, binary: Path, arena_bytes: int) -> Footprint:
        return measure_section_sizes(binary, self.board.stack_bytes)

    @abstractmethod
    def create_emulator_command(self, binary: str, transport: Transport, work_directory: Path) -> EmulatorCommand:
        """Return the command that runs `binary`. `work_directory` holds any files that the emulator needs."""

    def explain_unflashable(self, binary: Path) -> str:
        """Return the error message of `flash` for a board that has no flashing tool."""
        return f"{self.board.name} cannot be flashed, because its board file has neither pyocd_target nor sdk."

    @abstractmethod
    def get_elf_machine(self) -> str:
        """Return the architecture's name as `ELFFile.get_machine_arch` of pyelftools reports it."""

    @abstractmethod
    def get_tflm_make_variables(self) -> list[str]:
        """Return the `NAME=value` arguments with which TFLM's Makefile builds a library for the board."""

    def check_library(self, library: Path) -> LibraryCompatibility:
        """Compare the board's processor with the requirements of `library`, whose ELF machine must already match."""
        return LibraryCompatibility()


def query_arm_profile(clang_flags: list[str]) -> str | None:
    """Return the Arm profile ("A", "R" or "M") that `clang_flags` select, or None if clang does not know the CPU."""
    try:
        macros = run_tool([*get_clang_command(), *clang_flags, "-dM", "-E", "-x", "c", "-"])
    except BuildError:
        return None
    return next(iter(re.findall(r"__ARM_ARCH_PROFILE '(.)'", macros)), None)
