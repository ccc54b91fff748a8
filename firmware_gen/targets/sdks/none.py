"""Boards without an SDK: firmware_gen links the binary and writes a CMake project, and pyOCD flashes the binary."""

import sys
from pathlib import Path

from firmware_gen.targets.architectures import get_architecture
from firmware_gen.targets.sdks.base import Sdk, run_flash_tool
from firmware_gen.targets.source_tree import SourceTree
from firmware_gen.targets.toolchain import LANGUAGE_FLAGS, Toolchain
from firmware_gen.utils.errors import InputError


class NoSdk(Sdk):
    kind = "none"
    output_description = "a CMake project"
    # Whether the SDK, rather than firmware_gen, links the binary.
    links_binary = False

    @property
    def can_flash(self) -> bool:
        return self.board.pyocd_target is not None

    def add_build_files(self, tree: SourceTree, **values: object) -> None:
        values |= {"project": tree, "toolchain": Toolchain(self.board, "gcc"), "language_flags": LANGUAGE_FLAGS}
        tree.write_template("CMakeLists.txt", "CMakeLists.txt", **values)

    def flash_firmware(self, directory: Path, binary: Path, target: str | None) -> None:
        """Flash `binary` with pyOCD. `target` is the unique ID of a debug probe."""
        if not (chip := self.board.pyocd_target):
            raise InputError(get_architecture(self.board).explain_unflashable(binary))
        probe_options = ["--uid", target] if target else []
        run_flash_tool(
            [sys.executable, "-m", "pyocd", "load", "--no-wait", "--target", chip, *probe_options, binary],
            f"If pyOCD does not know the target, run: pyocd pack install {chip}",
        )


SDK = NoSdk
