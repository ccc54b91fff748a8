"""The `Sdk` interface: the build files that a vendor's SDK needs, and how it flashes a board."""

import subprocess
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from firmware_gen.targets.board import Board
from firmware_gen.targets.source_tree import SourceTree
from firmware_gen.utils.errors import DeviceError, InputError

# The subdirectory of a firmware that holds the compiled model as a C library.
LIBRARY_DIRECTORY = "library"


class Sdk(ABC):
    # The value of `sdk.kind` in a board file.
    kind: ClassVar[str]
    # A noun phrase for the generated output, for use in messages, such as "an Arduino library".
    output_description: ClassVar[str]
    # Whether the SDK provides the startup code and links the board's binary. If so, firmware_gen itself links only the
    # binary for the emulator.
    links_binary: ClassVar[bool] = True
    # Whether the board file must set `sdk.board`.
    requires_board_name: ClassVar[bool] = True

    def __init__(self, board: Board) -> None:
        self.board = board

    @property
    def can_flash(self) -> bool:
        return True

    @abstractmethod
    def add_build_files(self, tree: SourceTree, **values: object) -> None:
        """Write the SDK's build files to `tree`.

        `values` holds the template variables `model`, `name` and `port`. `port` describes the board-specific sources.
        """

    @abstractmethod
    def flash_firmware(self, directory: Path, binary: Path, target: str | None) -> None:
        """Flash the firmware in `directory`. `target` selects one of several attached boards."""

    def flash_camera_example(self, directory: Path, sensor: str, target: str | None) -> None:
        """Flash the example that classifies the frames of `sensor`."""
        raise InputError(f"There is no camera example for {self.output_description}.")


def run_flash_tool(command: Sequence[str | Path], hint: str = "") -> None:
    """Run `command` without capturing its progress output. If it fails, raise a `DeviceError` with `hint` appended."""
    if exit_status := subprocess.run(command).returncode:
        raise DeviceError(f"Flashing failed with exit status {exit_status}; see the output above. {hint}".strip())
