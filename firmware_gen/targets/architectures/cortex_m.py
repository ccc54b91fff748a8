"""Bare-metal Arm Cortex-M."""

import sys
from dataclasses import replace
from pathlib import Path

from firmware_gen.compiler.isa import InstructionSet
from firmware_gen.targets.architectures import cortex_m_cores
from firmware_gen.targets.architectures.base import (
    Architecture,
    Compiler,
    EmulatorCommand,
    LibraryCompatibility,
    Transport,
    query_arm_profile,
)
from firmware_gen.targets.footprint import Footprint, measure_address_ranges, read_section_address
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.external_tools import find_tool
from firmware_gen.utils.runtime_directory import RUNTIME_DIRECTORY

# qemu_main.c uses semihosting instead of the UART if the first word of RAM has this value.
USE_SEMIHOSTING = 0x53454D49
# The size of QEMU's buffer of translated code. The default reserves 1 GiB of address space. A full buffer is flushed,
# so its size only affects speed.
TRANSLATION_BUFFER_MIB = 64


class CortexM(Architecture):
    name = "cortex-m"
    gnu_prefix = "arm-none-eabi-"
    cmake_system = "Generic"
    binary_name = "firmware.elf"
    uses_linker_script = True
    system_ram_bytes = 0
    target_condition = "defined(__ARM_ARCH_PROFILE) && __ARM_ARCH_PROFILE == 'M'"

    def find_board_error(self) -> str | None:
        if board_error := super().find_board_error():
            return board_error
        return None if self.board.flash and self.board.ram else "is bare metal, so it needs both flash and ram"

    def get_instruction_set(self) -> InstructionSet:
        return replace(super().get_instruction_set(), dual_issue=self.board.cpu in cortex_m_cores.DUAL_ISSUE_CORES)

    def is_cpu_supported(self) -> bool:
        if self.board.cpu in cortex_m_cores.CORE_FEATURES:
            return True
        return query_arm_profile(self.get_target_flags("clang")) == "M"

    def get_target_flags(self, compiler: Compiler) -> list[str]:
        board, extension = self.board, self.get_instruction_set().extension
        if compiler == "gcc":
            return [f"-mcpu={board.cpu}", "-mthumb", f"-mfloat-abi={'hard' if board.hard_float else 'soft'}"]
        triple = "thumb-freestanding-eabihf" if board.hard_float else "thumb-freestanding-eabi"
        cpu = board.cpu.replace("-", "_")
        return ["-target", triple, f"-mcpu={cpu}+{extension}" if extension else f"-mcpu={cpu}"]

    def get_environment_flags(self) -> list[str]:
        return ["-ffreestanding", "-fno-unwind-tables"]

    def get_link_flags(self, compiler: Compiler, target_flags: list[str]) -> list[str]:
        if compiler == "clang":
            return [*target_flags, "-Wl,-e,reset"]
        return [*target_flags, "-nostartfiles", "--specs=nano.specs", "--specs=nosys.specs"]

    def get_cmake_library_flags(self) -> list[str]:
        """Return no flags, because a microcontroller project sets the target flags for all of its libraries."""
        return []

    def list_startup_files(self) -> list[Path]:
        return sorted(RUNTIME_DIRECTORY.glob("cortex_m/*"))

    def measure_footprint(self, binary: Path, arena_bytes: int) -> Footprint:
        assert self.board.ram and self.board.flash
        return measure_address_ranges(binary, self.board.ram.origin, self.board.flash.origin)

    def create_emulator_command(self, binary: str, transport: Transport, work_directory: Path) -> EmulatorCommand:
        board = self.board
        if not board.qemu:
            raise InputError(f"{board.name} has no emulator. Pass the board's serial port with --port.")
        arguments = [find_tool("qemu-system-arm"), "-machine", board.qemu.machine, *board.qemu.arguments]
        arguments += ["-kernel", binary, "-icount", f"shift={board.qemu.icount_shift}"]
        arguments += ["-nodefaults", "-display", "none", "-accel", f"tcg,tb-size={TRANSLATION_BUFFER_MIB}"]
        if sys.platform == "win32":
            # Semihosting uses QEMU's standard streams, which translate line endings on Windows.
            transport = "uart"
        description = f"{board.name}, emulated (QEMU, {board.cpu}, link: {transport})"
        if transport == "uart":
            socket_options = "socket,id=link,host=127.0.0.1,port={port},nodelay=on"
            tcp_arguments = "-chardev", socket_options, "-serial", "chardev:link"
            return EmulatorCommand(arguments, description, tcp_arguments=tcp_arguments)
        # The address comes from the binary, because the board's memory map may have changed after linking.
        ram_origin = read_section_address(Path(binary), ".stack")
        arguments += ["-semihosting-config", "enable=on,target=native"]
        arguments += ["-device", f"loader,addr={ram_origin:#x},data={USE_SEMIHOSTING:#x},data-len=4"]
        return EmulatorCommand(arguments, description)

    def get_elf_machine(self) -> str:
        return "ARM"

    def get_tflm_make_variables(self) -> list[str]:
        target_arch = cortex_m_cores.select_tflm_target_arch(self.board, self.get_instruction_set().extension)
        return [
            "TARGET=cortex_m_generic",
            f"TARGET_ARCH={target_arch}",
            "OPTIMIZED_KERNEL_DIR=cmsis_nn",
            # An empty root makes TFLM's Makefile use the installed GCC, which also links the firmware, instead of
            # downloading another one.
            "TARGET_TOOLCHAIN_ROOT=",
        ]

    def check_library(self, library: Path) -> LibraryCompatibility:
        requirements = cortex_m_cores.read_core_requirements(library)
        features = cortex_m_cores.get_core_features(self.board.cpu, self.get_instruction_set().extension)
        return LibraryCompatibility(requirements.features - features, requirements.hard_float)


ARCHITECTURE = CortexM
