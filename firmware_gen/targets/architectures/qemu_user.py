"""Runs a Linux executable under QEMU's user-mode emulation, with a plugin that counts its instructions."""

from contextlib import suppress
from pathlib import Path

from firmware_gen.targets.architectures.base import EmulatorCommand
from firmware_gen.utils.errors import BuildError
from firmware_gen.utils.external_tools import get_clang_command, run_tool
from firmware_gen.utils.runtime_directory import RUNTIME_DIRECTORY

# The plugin API versions to try. QEMU 9.0 raised the minimum version to 2, and QEMU 11.1 raised it to 7.
PLUGIN_API_VERSIONS = (1, 2, 7)
NO_PLUGIN_REASON = (
    "this QEMU cannot load the plugin that counts instructions. For example, Debian 13 builds it without plugin support"
)


def create_user_mode_command(
    qemu_program: str, cpu: str, binary: str, description: str, work_directory: Path
) -> EmulatorCommand:
    """Return the QEMU command that runs `binary` as a test server on stdin and stdout.

    If QEMU cannot load the plugin, the command runs without it, and inferences are not timed.
    """
    # The plugin and the firmware both memory-map this file, which holds a 64-bit instruction count.
    counter_path = work_directory / "counter"
    counter_path.write_bytes(bytes(8))
    environment = {"INSTRUCTION_COUNTER": str(counter_path)}
    for api_version in PLUGIN_API_VERSIONS:
        arguments = [qemu_program, "-cpu", cpu, "-plugin", _build_plugin(api_version, work_directory), binary]
        with suppress(BuildError):
            run_tool([*arguments, "--help"], environment=environment)
            return EmulatorCommand([*arguments, "--stdio"], description, environment)
    return EmulatorCommand([qemu_program, "-cpu", cpu, binary, "--stdio"], description, untimed_reason=NO_PLUGIN_REASON)


def _build_plugin(api_version: int, work_directory: Path) -> str:
    """Compile the plugin, and return its path with commas doubled, as QEMU's option parser requires."""
    source, plugin = RUNTIME_DIRECTORY / "qemu/instruction_counter.c", work_directory / f"counter{api_version}.so"
    run_tool([*get_clang_command(), "-O2", "-shared", "-fPIC", f"-DPLUGIN_VERSION={api_version}", source, "-o", plugin])
    return str(plugin).replace(",", ",,")
