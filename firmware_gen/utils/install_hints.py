"""Platform-specific installation instructions for external tools."""

import sys
from importlib.util import find_spec

from firmware_gen.utils.terminal import quote_argument

APT_PREFIX, WINGET_PREFIX, BREW_PREFIX = (
    "On Debian or Ubuntu: sudo apt-get install",
    "Run: winget install",
    "With Homebrew: brew install",
)
ARM_GCC_HINTS: dict[str | None, str] = {
    "linux": f"{APT_PREFIX} gcc-arm-none-eabi libnewlib-arm-none-eabi libstdc++-arm-none-eabi-newlib",
    "win32": f"{WINGET_PREFIX} Arm.GnuArmEmbeddedToolchain",
    "darwin": f"{BREW_PREFIX} --cask gcc-arm-embedded",
}
BUNDLED_CLANG_HINT = "Omit --compiler to use the bundled clang."
PYPI_PROGRAMS = ("cmake", "ninja")
# Keyed by program, then by `sys.platform`. The key None is the fallback for other platforms.
INSTALL_HINTS: dict[str, dict[str | None, str]] = {
    "qemu-system-arm": {
        "linux": f"{APT_PREFIX} qemu-system-arm",
        "win32": rf"{WINGET_PREFIX} SoftwareFreedomConservancy.QEMU, and add C:\Program Files\qemu to PATH.",
        "darwin": f"{BREW_PREFIX} qemu",
    },
    "qemu-aarch64": {"linux": f"{APT_PREFIX} qemu-user"},
    "qemu-arm": {"linux": f"{APT_PREFIX} qemu-user"},
    "arm-none-eabi-gcc": ARM_GCC_HINTS,
    "arm-none-eabi-readelf": {**ARM_GCC_HINTS, "linux": f"{APT_PREFIX} binutils-arm-none-eabi"},
    "aarch64-linux-gnu-gcc": {"linux": f"{APT_PREFIX} g++-aarch64-linux-gnu", None: BUNDLED_CLANG_HINT},
    "arm-linux-gnueabihf-gcc": {"linux": f"{APT_PREFIX} g++-arm-linux-gnueabihf", None: BUNDLED_CLANG_HINT},
    "gcc": {"linux": f"{APT_PREFIX} g++", None: BUNDLED_CLANG_HINT},
    "git": {"linux": f"{APT_PREFIX} git", "win32": f"{WINGET_PREFIX} Git.Git", "darwin": f"{BREW_PREFIX} git"},
    "renode": {None: "With conda, on Linux: conda install -c conda-forge renode-cli"},
    "arduino-cli": {
        "win32": f"{WINGET_PREFIX} ArduinoSA.CLI. Or upload a sketch in library/examples from the Arduino IDE.",
        None: f"{BREW_PREFIX} arduino-cli. Or upload a sketch in library/examples from the Arduino IDE.",
    },
}


def format_pip_command(requirement: str) -> str:
    """Return a shell command that installs `requirement` into the running interpreter's environment.

    The command names the interpreter, because the `pip` on PATH may belong to another Python version.
    """
    python = quote_argument(sys.executable)
    # Environments that uv creates have no pip by default.
    installer = f"{python} -m pip install" if find_spec("pip") else f"uv pip install --python {python}"
    return f"{installer} {quote_argument(requirement)}"


def get_install_hint(program: str) -> str:
    """Return the instructions to install `program` on this platform, or "" if there are none."""
    if program in PYPI_PROGRAMS:
        return f"Run: {format_pip_command(program)}"
    hint_by_platform = INSTALL_HINTS.get(program.replace("g++", "gcc"), {})
    return hint_by_platform.get(sys.platform) or hint_by_platform.get(None, "")
