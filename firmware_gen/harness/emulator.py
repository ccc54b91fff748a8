"""Builds the command that runs a firmware without hardware: in QEMU, in Renode or natively on the host."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

from firmware_gen.project.firmware import Firmware
from firmware_gen.targets.architectures import get_architecture
from firmware_gen.targets.architectures.base import EmulatorCommand, Transport
from firmware_gen.targets.catalog import get_emulation_target
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.external_tools import find_tool

RENODE_SCRIPT = """\
mach create
machine LoadPlatformDescription $ORIGIN/board.repl
sysbus LoadELF $ORIGIN/firmware.elf
cpu VectorTableOffset {vector_table_address:#x}
emulation CreateUartPtyTerminal "terminal" "{pty_path}" true
connector Connect sysbus.link terminal
start
"""


def create_emulator_command(firmware: Firmware, transport: Transport, scratch_directory: Path) -> EmulatorCommand:
    """Return the command that runs `firmware` without its board's hardware.

    If a board cannot be emulated, its `stand_in` key names a substitute, which is a QEMU board or the host. That
    substitute (the emulation target) runs only the board's inference code (the engine).
    """
    board = get_emulation_target(firmware.board) or firmware.board
    binary = _resolve_binary(firmware.emulated_binary)
    command = get_architecture(board).create_emulator_command(binary, transport, scratch_directory)
    if not firmware.board.stand_in:
        return command
    if not board.qemu:
        return replace(command, description="the library's own source, built for this machine")
    description = (
        f"{firmware.board.name}'s engine, emulated on QEMU's {board.cpu} within that board's memory limits "
        "(its board-specific code, SDK and hardware are not run)"
    )
    return replace(command, description=description)


def create_renode_command(firmware: Firmware, scratch_directory: Path) -> EmulatorCommand:
    """Return the command that boots the board's real binary in Renode, with the UART on a pseudo-terminal."""
    board, pty_path, script_path = firmware.board, scratch_directory / "link", scratch_directory / "boot.resc"
    if not board.renode:
        raise InputError(f"{board.name} has no Renode platform. Omit --renode.")
    renode_path = Path(find_tool("renode"))
    # The files are copied so that the user's paths need no quoting for Renode's monitor.
    shutil.copyfile(firmware.directory / board.renode, scratch_directory / "board.repl")
    shutil.copyfile(_resolve_binary(firmware.binary), scratch_directory / "firmware.elf")
    assert board.flash
    script_path.write_text(RENODE_SCRIPT.format(pty_path=pty_path, vector_table_address=board.flash.origin))
    environment = {}
    if "DOTNET_ROOT" not in os.environ:
        # The launcher in Renode's conda package needs the variables of an activated environment.
        prefix = renode_path.resolve().parents[1]
        environment = {"CONDA_PREFIX": str(prefix), "DOTNET_ROOT": str(prefix / "lib/dotnet")}
    arguments = [str(renode_path), "--disable-gui", "--console", "--plain", "--hide-log", str(script_path)]
    return EmulatorCommand(arguments, f"{board.name}, emulated (its own binary in Renode)", environment, pty_path)


def _resolve_binary(binary: Path) -> str:
    if not binary.is_file():
        raise InputError(f"{binary} is missing. Generate the firmware again.")
    return str(binary.resolve())
