"""Lists directory contents in name order, without hidden files and operating system metadata."""

import os
from collections.abc import Iterator
from pathlib import Path

from firmware_gen.imaging.preprocessing import is_image_name

# macOS writes __MACOSX into zip files, and a Synology NAS stores thumbnails in @eaDir.
METADATA_DIRECTORIES = ("__MACOSX", "@eaDir")


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in METADATA_DIRECTORIES


def list_entries(directory: Path) -> list[os.DirEntry[str]]:
    with os.scandir(directory) as entries:
        return sorted((entry for entry in entries if not is_hidden(entry.name)), key=lambda entry: entry.name)


def list_subdirectories(directory: Path) -> list[Path]:
    return [directory / entry.name for entry in list_entries(directory) if entry.is_dir()]


def list_image_directories(directory: Path) -> list[Path]:
    """Return the immediate subdirectories of `directory` that contain an image at any depth."""
    return [subdirectory for subdirectory in list_subdirectories(directory) if any(walk_images(subdirectory))]


def list_files(directory: Path) -> list[Path]:
    return [directory / entry.name for entry in list_entries(directory) if not entry.is_dir()]


def walk_files(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files under `directory`, recursively.

    Symbolic links are followed, except into `ancestors`, the resolved directories that are already being walked.
    """
    if (resolved_directory := directory.resolve()) in ancestors:
        return
    for entry in list_entries(directory):
        if entry.is_dir():
            yield from walk_files(directory / entry.name, (*ancestors, resolved_directory))
        else:
            yield directory / entry.name


def walk_images(directory: Path) -> Iterator[Path]:
    """Yield the files under `directory` that have an image extension, recursively."""
    return (path for path in walk_files(directory) if is_image_name(path.name))
