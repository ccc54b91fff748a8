"""Searches the user's tflite-micro (TFLM) checkout for a static library that a board's processor can run."""

import io
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from firmware_gen.targets.architectures import get_architecture
from firmware_gen.targets.board import Board
from firmware_gen.targets.catalog import get_emulation_target
from firmware_gen.targets.source_tree import ExternalLibrary
from firmware_gen.utils.errors import InputError

LIBRARY_FILE_NAME = "libtensorflow-microlite.a"
DOWNLOADS_DIRECTORY = Path("tensorflow/lite/micro/tools/make/downloads")
MAKE_COMMAND = "make -f tensorflow/lite/micro/tools/make/Makefile"


def find_tflm_library(root: Path | None, board: Board) -> ExternalLibrary:
    """Return the newest library in the checkout `root` that `board` can run.

    If a QEMU board substitutes for `board` in emulation, the library must run on that board too.
    """
    if root is None or not (root / "tensorflow/lite/micro/micro_interpreter.h").exists():
        raise InputError(
            "--engine tflm needs --tflm-dir (or TFLM_DIR): a checkout of tflite-micro, built with:\n"
            f"  {format_make_command(board)}"
        )
    root = root.resolve()
    elf_machine = get_architecture(board).get_elf_machine()
    architectures = [get_architecture(target) for target in (board, get_emulation_target(board)) if target]
    rejections = []
    for path in sorted(root.glob(f"gen/*/lib/{LIBRARY_FILE_NAME}"), key=lambda path: -path.stat().st_mtime):
        build_name = path.parent.parent.name
        if _read_elf_machine(path) != elf_machine:
            rejections.append(f"{build_name} is not built for {elf_machine}.")
            continue
        results = [architecture.check_library(path) for architecture in architectures]
        if missing_features := {feature for result in results for feature in result.missing_features}:
            rejections.append(f"{build_name} needs {', '.join(sorted(missing_features))}.")
            continue
        downloads = root / DOWNLOADS_DIRECTORY
        include_directories = root, downloads / "flatbuffers/include", downloads / "gemmlowp"
        return ExternalLibrary(root, path, include_directories, results[0].hard_float)
    summary = f"{root / 'gen'} contains no {LIBRARY_FILE_NAME} that {board.name} ({board.cpu}) can run."
    hint = f"Build one in {root} with:\n  {format_make_command(board)}"
    raise InputError("\n  ".join([summary, *rejections]) + f"\n{hint}")


def format_make_command(board: Board) -> str:
    """Return the shell command that builds a TFLM library for `board`."""
    return " ".join([MAKE_COMMAND, *get_architecture(board).get_tflm_make_variables(), "microlite"])


def _read_elf_machine(archive: Path) -> str | None:
    """Return the ELF machine of the first object in `archive`, or None if it contains no readable object."""
    content = archive.read_bytes()
    try:
        return str(ELFFile(io.BytesIO(content[content.index(b"\x7fELF") :])).get_machine_arch())
    except ValueError, ELFError:
        return None
