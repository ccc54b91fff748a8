"""Reads and writes split.json, the manifest that stores each image's path, label, split and source dataset."""

import os
from collections.abc import Iterable
from pathlib import Path

from firmware_gen.datasets.image_record import ImageRecord
from firmware_gen.imaging.bit_depth import BIT_DEPTHS
from firmware_gen.storage.files import read_record, write_record
from firmware_gen.storage.formats import migrate_manifest
from firmware_gen.utils.errors import DamagedFileError


def write_manifest(
    path: Path, images: Iterable[ImageRecord], final_directory: Path | None = None, bit_depth: int | None = None
) -> None:
    """Write the manifest of `images` to `path`. Pass `final_directory` if the file will be moved there afterwards."""
    directory = path.parent.resolve()

    def format_path(image_path: Path) -> str:
        # An image inside the manifest's directory gets a relative path, so that the directory can be moved.
        return (image_path.relative_to(directory) if image_path.is_relative_to(directory) else image_path).as_posix()

    rows = [
        {"path": format_path(image.path), "label": image.label, "split": image.split, "source": image.source}
        for image in images
    ]
    stored_directory = (final_directory or directory).resolve().as_posix()
    # The key "folder" is the manifest's own directory, and "photos" has one entry for each image.
    write_record(path, {"folder": stored_directory, "bit_depth": bit_depth, "photos": rows})


def read_bit_depth(path: Path, default: int | None = None) -> int | None:
    """Return the number of significant bits per sample in the 16-bit image files that the manifest lists.

    The result is None if the manifest lists no such files, and `default` if it has no `bit_depth` key.
    """
    bit_depth: int | None = read_record(path).get("bit_depth", default)
    if bit_depth is not None and not (isinstance(bit_depth, int) and bit_depth in BIT_DEPTHS):
        raise DamagedFileError(f"{path} is damaged: bit_depth is {bit_depth!r}, expected one of {BIT_DEPTHS}.")
    return bit_depth


def read_manifest(path: Path) -> list[ImageRecord]:
    """Return the images in the manifest at `path`, with absolute paths."""
    directory = path.parent.resolve()
    record = migrate_manifest(read_record(path), directory)
    original_directory = Path(record["folder"])
    return [
        ImageRecord(
            _resolve_image_path(Path(row["path"]), original_directory, directory),
            row["label"],
            row["split"],
            row["source"],
        )
        for row in record["photos"]
    ]


def _resolve_image_path(stored_path: Path, original_directory: Path, current_directory: Path) -> Path:
    """Return the current location of an image, for a manifest that was written in `original_directory`.

    If an absolute `stored_path` no longer exists, take its path relative to `original_directory`, and resolve that
    against `current_directory`. This finds the image if the manifest and the dataset were moved together.
    """
    if (
        original_directory == current_directory
        or not stored_path.is_absolute()
        or stored_path.exists()
        or stored_path.drive != original_directory.drive
    ):
        return current_directory / stored_path
    relocated_path = Path(os.path.normpath(current_directory / os.path.relpath(stored_path, original_directory)))
    return relocated_path if relocated_path.exists() else stored_path
