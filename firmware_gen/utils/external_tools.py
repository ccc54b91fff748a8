"""Locates and runs external programs, such as compilers and git."""

import os
import shutil
import subprocess
import sysconfig
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from firmware_gen.utils.errors import BuildError, MissingToolError
from firmware_gen.utils.install_hints import PYPI_PROGRAMS, get_install_hint

MAX_ERROR_OUTPUT_CHARACTERS = 4000


def find_tool(name: str) -> str:
    """Return the path of the executable `name`, or raise a MissingToolError with installation instructions."""
    if path := shutil.which(name):
        return path
    # pip installs PYPI_PROGRAMS into the scripts directory, which is on PATH only while the environment is activated.
    if name in PYPI_PROGRAMS and (path := shutil.which(name, path=sysconfig.get_path("scripts"))):
        return path
    raise MissingToolError(f"{name} is not installed. {get_install_hint(name)}".strip())


def get_clang_command() -> list[str]:
    """Return the command for `zig cc`, the clang that the `ziglang` package bundles."""
    return [str(resources.files("ziglang") / "zig"), "cc"]


def get_archiver_command() -> list[str]:
    """Return the command that creates a static library in the GNU archive format."""
    return [get_clang_command()[0], "ar", "--format=gnu", "rcs"]


def run_tool(
    command: Sequence[str | Path],
    working_directory: Path | None = None,
    environment: dict[str, str] | None = None,
    stdin_text: str = "",
) -> str:
    """Run `command` and return its stdout. A nonzero exit status raises a BuildError that quotes the output.

    The variables in `environment` are added to those of this process.
    """
    process = subprocess.run(
        command,
        cwd=working_directory,
        env=os.environ | (environment or {}),
        input=stdin_text,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if process.returncode:
        output = (process.stderr or process.stdout)[:MAX_ERROR_OUTPUT_CHARACTERS]
        raise BuildError(f"{Path(command[0]).name} failed:\n{output}")
    return process.stdout
