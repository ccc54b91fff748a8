"""The host architecture: the firmware is an executable for the machine that runs this tool."""

import platform
import sys
from functools import cache
from pathlib import Path

from firmware_gen.compiler.isa import INSTRUCTION_SETS, InstructionSet
from firmware_gen.targets.architectures.base import Architecture, Compiler, EmulatorCommand, Transport
from firmware_gen.targets.footprint import Footprint
from firmware_gen.utils.external_tools import get_clang_command, run_tool

MAX_THREADS = 64
IS_WINDOWS = sys.platform == "win32"


class Host(Architecture):
    name = "host"
    is_host = True
    supports_python = True
    binary_name = "firmware.exe" if IS_WINDOWS else "firmware"
    shared_library_suffix = ".dll" if IS_WINDOWS else ".so"

    def find_board_error(self) -> str | None:
        return super().find_board_error() if self.board.isa else None

    def get_instruction_set(self) -> InstructionSet:
        return super().get_instruction_set() if self.board.isa else detect_host_instruction_sets()[-1]

    def get_max_threads(self) -> int:
        return MAX_THREADS

    def get_target_flags(self, compiler: Compiler) -> list[str]:
        return ["-march=native"] if self.get_instruction_set().compiler_macro else []

    def get_system_libraries(self) -> list[str]:
        return ["-lws2_32"] if IS_WINDOWS else []

    def measure_footprint(self, binary: Path, arena_bytes: int) -> Footprint:
        if sys.platform in ("darwin", "win32"):
            # The executable is not an ELF file, so its footprint is approximated.
            return Footprint(arena_bytes + self.board.payload_bytes + self.board.stack_bytes, binary.stat().st_size)
        return super().measure_footprint(binary, arena_bytes)

    def create_emulator_command(self, binary: str, transport: Transport, work_directory: Path) -> EmulatorCommand:
        return EmulatorCommand([binary, "--stdio"], "this machine")

    def get_elf_machine(self) -> str:
        return "x64" if platform.machine() == "x86_64" else "AArch64"

    def get_tflm_make_variables(self) -> list[str]:
        return []


@cache
def detect_host_instruction_sets() -> list[InstructionSet]:
    """Return the instruction sets that the host's CPU supports, from the slowest to the fastest."""
    macros = run_tool([*get_clang_command(), "-march=native", "-dM", "-E", "-x", "c", "-"]).split()
    return [isa for isa in INSTRUCTION_SETS.values() if isa.compiler_macro is None or isa.compiler_macro in macros]


ARCHITECTURE = Host
