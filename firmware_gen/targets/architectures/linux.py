"""The base class of the Arm Linux architectures, whose firmware is a statically linked executable."""

import sys
from pathlib import Path
from typing import ClassVar

from firmware_gen.targets.architectures.base import (
    Architecture,
    Compiler,
    EmulatorCommand,
    Transport,
    query_arm_profile,
)
from firmware_gen.targets.architectures.qemu_user import create_user_mode_command
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.external_tools import find_tool

RASPBERRY_PI_CORES = {"cortex-a7", "cortex-a53", "cortex-a72", "cortex-a76"}


class Linux(Architecture):
    # The target triples for Clang, which runs as `zig cc`. The executable links musl statically. The shared library,
    # which the generated Python module loads, uses the system's glibc.
    static_target: ClassVar[str]
    shared_target: ClassVar[str]
    qemu_program: ClassVar[str]
    supports_python = True

    def is_cpu_supported(self) -> bool:
        return self.board.cpu in RASPBERRY_PI_CORES or query_arm_profile(self.get_target_flags("clang")) == "A"

    def get_target_flags(self, compiler: Compiler) -> list[str]:
        if compiler == "clang":
            return ["-target", self.static_target, f"-mcpu={self.board.cpu.replace('-', '_')}"]
        return [f"-mcpu={self.board.cpu}"]

    def get_link_flags(self, compiler: Compiler, target_flags: list[str]) -> list[str]:
        return [*super().get_link_flags(compiler, target_flags), "-static"]

    def get_system_libc_flags(self, compiler: Compiler) -> list[str]:
        return ["-target", self.shared_target] if compiler == "clang" else []

    def get_shared_link_flags(self, compiler: Compiler, target_flags: list[str]) -> list[str]:
        # The library links no libc. Its few libc symbols resolve against the libc that Python has already loaded.
        no_libc_flags = ["-nostdlib", "-rtlib=compiler-rt"] if compiler == "clang" else []
        return [*super().get_shared_link_flags(compiler, target_flags), *no_libc_flags]

    def create_emulator_command(self, binary: str, transport: Transport, work_directory: Path) -> EmulatorCommand:
        board = self.board
        if sys.platform != "linux":
            raise InputError(f"Only Linux can emulate {board.name}. Verify it on the Pi with --port, or use WSL.")
        description = f"{board.name}, emulated (QEMU user mode, {board.cpu})"
        return create_user_mode_command(find_tool(self.qemu_program), board.cpu, binary, description, work_directory)

    def explain_unflashable(self, binary: Path) -> str:
        return f"A Raspberry Pi is not flashed. Copy {binary} to it, for example with scp, and run it there."
