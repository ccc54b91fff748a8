"""Writes dataset layouts and archives for the dataset readers' tests, and prepares untrained run directories."""

import io
import os
import pickle
import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

from firmware_gen.datasets.sources import list_source_images, resolve_source

NON_UTF8_NAME = os.fsdecode("café".encode("latin-1"))
requires_non_utf8_names = pytest.mark.skipif(sys.platform != "linux", reason="requires file names that are not UTF-8")
UNUSUAL_LABELS = ("a, b", "café", "晚疫病")
CIFAR_PIXELS = np.random.default_rng(0).integers(0, 256, (4, 3072), np.uint8)
CIFAR_CLASS_INDICES = [1, 0, 0, 1]
# The names of the train batch, the test batch and the class name file in each official archive.
CIFAR_FILE_NAMES = {
    "10-python": ("data_batch_1", "test_batch", "batches.meta"),
    "100-python": ("train", "test", "meta"),
    "10-binary": ("data_batch_1.bin", "test_batch.bin", "batches.meta.txt"),
    "100-binary": ("train.bin", "test.bin", "fine_label_names.txt"),
}


def list_images(source):
    return list_source_images([resolve_source(source)])


def read_dataset_content(source):
    """Return the sorted (split, label, file content) of each image in `source`."""
    return sorted((image.split or "", image.label, image.path.read_bytes()) for image in list_images(source))


def write_files(root, files):
    """Write `files`, which maps relative paths to contents, under `root`, and return `root`.

    If a content is not a str, the file contains its own relative path.
    """
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(os.fsencode(content if isinstance(content, str) else name))
    return root


def package_directory(root, container):
    """Return `root` if `container` is "directory", and otherwise a "zip" or "tar" archive of it."""
    return root if container == "directory" else Path(shutil.make_archive(root, container, root.parent, root.name))


def write_tar(path, content_by_name):
    with tarfile.open(path, "w:gz") as tar_file:
        for name, content in content_by_name.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar_file.addfile(member, io.BytesIO(content))
    return path


def build_cifar_members(variant):
    """Return the members of a CIFAR archive with the classes cat and dog. `variant` is a key of CIFAR_FILE_NAMES."""
    is_cifar_100 = "100" in variant
    if "binary" in variant:
        coarse_label = [9] if is_cifar_100 else []
        records = zip(CIFAR_CLASS_INDICES, CIFAR_PIXELS, strict=True)
        batch = b"".join(bytes([*coarse_label, class_index]) + pixels.tobytes() for class_index, pixels in records)
        class_names = b"cat\ndog\n\n"
    else:
        prefix = "fine_" if is_cifar_100 else ""
        batch = _pickle_like_python_2({"data": CIFAR_PIXELS, f"{prefix}labels": CIFAR_CLASS_INDICES})
        class_names = _pickle_like_python_2({f"{prefix}label_names": ["cat", "dog"]})
    members = zip(CIFAR_FILE_NAMES[variant], (batch, batch, class_names), strict=True)
    return {f"cifar-{variant}/{name}": content for name, content in members}


def prepare_run(directory, dataset, init=None, seed=0, **unlabeled_sources):
    """Return a `RunDirectory` in `directory`, with `dataset` split and cached at 32 px, and with no model yet."""
    # Imported here, so that the tests of firmware_gen do not import PyTorch.
    from qat.data.dataset import prepare_dataset
    from qat.runs.directory import RunDirectory, RunSettings
    from qat.runs.recipe import Recipe

    run = RunDirectory(directory)
    recipe = Recipe(size=32, seed=seed)
    run.write_settings(RunSettings(recipe, (str(dataset),), init and str(init), {}, **unlabeled_sources))
    prepare_dataset(run, directory)
    return run


def _pickle_like_python_2(value):
    """Pickle `value` with bytes stored as Python 2 strings, as in the official CIFAR files."""

    class Python2Pickler(pickle._Pickler):
        dispatch = pickle._Pickler.dispatch | {
            bytes: lambda self, content: self.write(pickle.BINSTRING + len(content).to_bytes(4, "little") + content)
        }

    buffer = io.BytesIO()
    Python2Pickler(buffer, 2).dump(value)
    return buffer.getvalue()
