"""The compiler command and flags for a board."""

from dataclasses import dataclass

from firmware_gen.targets.architectures import get_architecture
from firmware_gen.targets.architectures.base import Architecture, Compiler
from firmware_gen.targets.board import Board
from firmware_gen.utils.external_tools import find_tool, get_clang_command

COMMON_FLAGS = (
    "-O2",
    "-Wall",
    "-Wextra",
    "-Werror",
    # Vectors wider than a register are passed only between inlined functions, so their ABI does not matter.
    "-Wno-psabi",
    "-ffunction-sections",
    "-fdata-sections",
    "-fomit-frame-pointer",
)
# The compiler flags for each source file suffix.
LANGUAGE_FLAGS = {".c": ("-std=c99",), ".cc": ("-std=c++17", "-fno-rtti", "-fno-exceptions", "-fno-threadsafe-statics")}


@dataclass(frozen=True)
class Toolchain:
    """Either the clang that is bundled with Zig, or the GNU toolchain for the board's architecture."""

    board: Board
    compiler: Compiler

    @property
    def architecture(self) -> Architecture:
        return get_architecture(self.board)

    def get_compiler_command(self, is_cpp: bool = False) -> list[str]:
        if self.compiler == "clang":
            return get_clang_command()
        return [find_tool(self.architecture.gnu_prefix + ("g++" if is_cpp else "gcc"))]

    def get_target_flags(self) -> list[str]:
        return self.architecture.get_target_flags(self.compiler)

    def get_compile_flags(self) -> list[str]:
        flags = [*self.get_target_flags(), *COMMON_FLAGS, *self.architecture.get_environment_flags()]
        if self.compiler == "clang":
            # Zig emits debug information by default.
            flags.append("-g0")
        if self.board.sdk.precompiled_for:
            # The model is precompiled for an Arduino library. Arduino's linker warns unless enums have GCC's size.
            flags.append("-fshort-enums")
        return flags

    def get_link_flags(self) -> list[str]:
        return [*self.architecture.get_link_flags(self.compiler, self.get_target_flags()), "-O2", "-Wl,--gc-sections"]
