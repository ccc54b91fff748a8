"""The Raspberry Pi Pico SDK: CMake builds a UF2 file, which is copied to the board's bootloader drive."""

import os
import shutil
import sys
from pathlib import Path

import psutil

from firmware_gen.targets.sdks.base import Sdk, run_flash_tool
from firmware_gen.targets.source_tree import SourceTree
from firmware_gen.utils.cpu_limits import count_usable_cpus
from firmware_gen.utils.errors import InputError, MissingToolError
from firmware_gen.utils.external_tools import find_tool
from firmware_gen.utils.terminal import print_status

# Every UF2 drive has this file, which contains the Board-ID.
UF2_INFO_FILE = "INFO_UF2.TXT"


class PicoSdk(Sdk):
    kind = "pico"
    output_description = "a Pico SDK project"

    def add_build_files(self, tree: SourceTree, **values: object) -> None:
        tree.write_template("CMakeLists.txt", "pico.CMakeLists.txt", **values)

    def flash_firmware(self, directory: Path, binary: Path, target: str | None) -> None:
        """Build the project in `directory` and copy the resulting UF2 file to the board.

        `target` is the mount point of the board's bootloader drive, or None to search for that drive.
        """
        if "PICO_SDK_PATH" not in os.environ:
            clone_command = "git clone --recurse-submodules https://github.com/raspberrypi/pico-sdk"
            raise MissingToolError(f"Set PICO_SDK_PATH to a checkout of the Pico SDK: {clone_command}")
        find_tool("arm-none-eabi-gcc")
        cmake, build_directory, drive = find_tool("cmake"), directory / "build", self._find_drive(target)
        # On Windows, CMake defaults to Visual Studio, which cannot build for a Pico.
        generator = ["-G", "Ninja", f"-DCMAKE_MAKE_PROGRAM={find_tool('ninja')}"] if sys.platform == "win32" else []
        run_flash_tool([cmake, "-S", directory, "-B", build_directory, *generator])
        run_flash_tool([cmake, "--build", build_directory, "--parallel", str(count_usable_cpus())])
        shutil.copyfile(build_directory / "firmware.uf2", drive / "firmware.uf2")
        print_status(f"Copied to {drive}. The board restarts automatically.")

    def _find_drive(self, target: str | None) -> Path:
        board_id = self.board.sdk.drive
        mount_points = [Path(target)] if target else [Path(disk.mountpoint) for disk in psutil.disk_partitions()]
        drives = [
            path
            for path in mount_points
            if os.access(path / UF2_INFO_FILE, os.R_OK) and board_id.encode() in (path / UF2_INFO_FILE).read_bytes()
        ]
        if len(drives) > 1:
            raise InputError(
                f"Several {board_id} drives are mounted: {', '.join(map(str, drives))}. Select one with --target."
            )
        if not drives:
            raise InputError(f"No {board_id} drive is mounted. Hold BOOTSEL while you plug the board in, and mount it.")
        return drives[0]


SDK = PicoSdk
