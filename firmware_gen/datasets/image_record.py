"""The record of one labeled image, and the accepted spellings of split names."""

import os
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from firmware_gen.utils.errors import InputError

# The canonical name of the split for each accepted spelling.
SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


@dataclass(frozen=True, slots=True)
class ImageRecord:
    path: Path
    label: str
    # None until a split is assigned.
    split: str | None = None
    # The name of the --data source that contains the image.
    source: str = ""
    # Images with the same source and the same non-empty group show one subject, and are assigned to the same split.
    group: str = ""


def normalize_label(name: str) -> str:
    """Return the class name `name` in Unicode form NFC, because macOS stores file names in decomposed form."""
    try:
        name.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"The class name {os.fsencode(name)!r} is not UTF-8, so its encoding is ambiguous. "
            "Rename the directory or the files that contain it."
        ) from error
    return unicodedata.normalize("NFC", name)
