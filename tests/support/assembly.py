"""Assembles Thumb code for the tests of the Cortex-M cycle estimator."""

from firmware_gen.estimation.cycles.emulator import Emulator
from firmware_gen.utils.external_tools import get_clang_command, run_tool


def assemble_cortex_m4(functions, output_directory):
    """Return an `Emulator` that has loaded `functions`, which maps symbol names to assembly source.

    Each function is aligned to 16 bytes. The symbol `table` is 400 zero bytes in flash.
    """
    definitions = [
        f".balign 16; .thumb_func; {name}: {code}; .size {name}, . - {name}" for name, code in functions.items()
    ]
    lines = ".syntax unified", ".global _start", "_start:", *definitions, ".balign 16; table: .space 400"
    (output_directory / "program.s").write_text("\n".join(lines) + "\n")
    target_flags = "-target", "thumb-freestanding-eabi", "-mcpu=cortex_m4"
    command = [*get_clang_command(), *target_flags, "-O2", "-nostdlib", "program.s", "-o", "program.elf"]
    run_tool(command, output_directory)
    return Emulator(output_directory / "program.elf", "cortex-m4")
