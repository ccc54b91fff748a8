"""The SDK kind `library`: the output is only the C library, which the user's own build system links and flashes."""

from pathlib import Path

from firmware_gen.targets.sdks.base import LIBRARY_DIRECTORY, Sdk
from firmware_gen.targets.source_tree import SourceTree
from firmware_gen.utils.errors import InputError


class LibraryOnlySdk(Sdk):
    kind = "library"
    output_description = "a C library"
    requires_board_name = False

    @property
    def can_flash(self) -> bool:
        return False

    def add_build_files(self, tree: SourceTree, **values: object) -> None:
        """Write nothing, because the firmware directory already contains the library."""

    def flash_firmware(self, directory: Path, binary: Path, target: str | None) -> None:
        raise InputError(
            f"There is no binary to flash. Add {directory / LIBRARY_DIRECTORY} to your own project, and flash that."
        )


SDK = LibraryOnlySdk
