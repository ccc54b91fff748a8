"""Converts the official CIFAR-10 and CIFAR-100 batch files, in Python or binary format, to class directories."""

import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from firmware_gen.utils.arrays import Array
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.terminal import track_progress

BATCH_FILE_PATTERN = re.compile(r"(data_batch_\d|test_batch|train|test)(\.bin)?")
CIFAR_100_BINARY_NAMES_FILE = "fine_label_names.txt"
CLASS_NAME_FILES = ("batches.meta", "meta", "batches.meta.txt", CIFAR_100_BINARY_NAMES_FILE)
IMAGE_SIZE = 32
IMAGE_BYTES = 3 * IMAGE_SIZE**2


def is_cifar_file_name(name: str) -> bool:
    base_name = name.rpartition("/")[2]
    return bool(BATCH_FILE_PATTERN.fullmatch(base_name)) or base_name in CLASS_NAME_FILES


def convert_in_place(directory: Path) -> None:
    """Replace the CIFAR files in `directory`, if it has any, with PNG files in SPLIT/CLASS subdirectories."""
    names_file = next((directory / name for name in CLASS_NAME_FILES if (directory / name).is_file()), None)
    batch_files = sorted(
        path for path in directory.iterdir() if BATCH_FILE_PATTERN.fullmatch(path.name) and path.is_file()
    )
    if not (names_file and batch_files):
        return
    try:
        class_names = _read_class_names(names_file)
        has_coarse_label = names_file.name == CIFAR_100_BINARY_NAMES_FILE
        # CIFAR-100's batch files are named train and test, so they must be deleted before those directories are made.
        batches = {path: _read_batch(path, has_coarse_label) for path in batch_files}
        for path in [*batch_files, names_file]:
            path.unlink()
        for path, (class_indices, pixels) in track_progress(batches.items(), "Converting CIFAR"):
            images = pixels.reshape(-1, 3, IMAGE_SIZE, IMAGE_SIZE).transpose(0, 2, 3, 1)
            for index, (class_index, image) in enumerate(zip(class_indices, images, strict=True)):
                class_directory = directory / ("test" if "test" in path.name else "train") / class_names[class_index]
                class_directory.mkdir(parents=True, exist_ok=True)
                Image.fromarray(image).save(class_directory / f"{path.stem}_{index:05}.png", compress_level=0)
    except (pickle.UnpicklingError, ValueError, KeyError, IndexError, TypeError, AttributeError, EOFError) as error:
        raise InputError(f"The archive has CIFAR's file names, but cannot be read as CIFAR: {error}") from error


def _read_class_names(path: Path) -> list[str]:
    if path.suffix == ".txt":
        names = path.read_text("ascii").split()
    else:
        record = _load_pickle(path)
        names = record.get("fine_label_names") or record["label_names"]
    # The names become directory names.
    for name in names:
        if not re.fullmatch(r"\w+", name):
            raise ValueError(f"the class name {name!r} has characters other than letters, digits and underscores")
    return names


def _read_batch(path: Path, has_coarse_label: bool) -> tuple[list[int], Array]:
    """Return the class indices and the NCHW pixel bytes.

    `has_coarse_label` means that each binary record starts with an extra byte: CIFAR-100's superclass label.
    """
    if path.suffix == ".bin":
        records = np.fromfile(path, np.uint8).reshape(-1, 1 + has_coarse_label + IMAGE_BYTES)
        return records[:, int(has_coarse_label)].tolist(), records[:, -IMAGE_BYTES:]
    record = _load_pickle(path)
    content = record["data"].state[-1]
    pixels = np.frombuffer(content.encode("latin-1") if isinstance(content, str) else content, np.uint8)
    return record.get("fine_labels") or record["labels"], pixels


class _StubObject:
    """Replaces every NumPy class during unpickling. It stores the pickled state, whose last item is the raw data."""

    def __init__(self, *_arguments: object) -> None:
        self.state: Any = None

    def __setstate__(self, state: object) -> None:
        self.state = state


class _RestrictedUnpickler(pickle.Unpickler):
    """An unpickler that imports nothing, so that an untrusted file cannot execute code."""

    def find_class(self, module: str, name: str) -> type:
        if module.partition(".")[0] != "numpy":
            raise pickle.UnpicklingError(f"it references {module}.{name}, and code from an archive is never executed")
        return _StubObject


def _load_pickle(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return dict(_RestrictedUnpickler(file, encoding="latin-1").load())
