"""Selects the unlabeled images of `qat quantize`, and divides them into calibration images and held-out images."""

import os
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from firmware_gen.datasets.image_record import ImageRecord
from firmware_gen.datasets.leakage_index import LeakageIndex
from firmware_gen.datasets.split_names import parse_split_name, select_split_names
from firmware_gen.imaging.bit_depth import detect_bit_depth
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.terminal import print_status
from qat.data.derived_names import group_derived_images
from qat.data.duplicates import group_duplicates, merge_groups
from qat.data.pixel_cache import PixelCache
from qat.data.unlabeled import list_image_paths

MIN_IMAGE_COUNT = 10
# More calibration images hardly improve the model. Further images are held out, and any beyond those are not read.
MAX_CALIBRATION_COUNT, MAX_HELD_OUT_COUNT = 256, 512
MIN_HELD_OUT_FRACTION = 0.2


@dataclass(frozen=True)
class CalibrationImages:
    cache: PixelCache
    # The file of each image in `cache`. The two lists of indices refer to both.
    paths: list[Path]
    calibration_indices: list[int]
    held_out_indices: list[int]
    # Has the calibration images as the train split, and the held-out images as the test split.
    leakage_index: LeakageIndex
    # The bit depth of the data in 16-bit files, or None if there are no such files.
    bit_depth: int | None


def select_image_paths(sources: Sequence[str], seed: int) -> list[Path]:
    """Return a random sample of the images in `sources`, in random order. A dataset's test split is excluded."""
    if not sources:
        raise InputError("--calibration is required: a directory of images like those that the device will see.")
    paths = sorted({path for source in sources for path in _exclude_test_split(list_image_paths(source), source)})
    if len(paths) < MIN_IMAGE_COUNT:
        raise InputError(
            f"--calibration needs at least {MIN_IMAGE_COUNT} images, and has {len(paths)}. 200 are enough."
        )
    return random.Random(seed).sample(paths, min(len(paths), MAX_CALIBRATION_COUNT + MAX_HELD_OUT_COUNT))


def _exclude_test_split(paths: list[Path], source: str) -> list[Path]:
    root = Path(os.path.commonpath(path.parent for path in paths))
    child_names: dict[Path, set[str]] = defaultdict(set)
    for directory in {path.parent.relative_to(root) for path in paths}:
        for ancestor in (directory, *directory.parents)[:-1]:
            child_names[root / ancestor.parent].add(ancestor.name)
    test_directories = {
        parent / name
        for parent, names in child_names.items()
        for name in select_split_names(names)
        if parse_split_name(name) == "test"
    }
    remaining_paths = [path for path in paths if test_directories.isdisjoint(path.parents)]
    if excluded_count := len(paths) - len(remaining_paths):
        print_status(f"Images excluded, since they are in the test split of {source}: {excluded_count:,}.")
    return remaining_paths


def split_calibration_images(paths: list[Path], cache: PixelCache) -> CalibrationImages:
    """Decode the shuffled `paths` into `cache`, and hold some out. All copies of an image are on the same side."""
    bit_depth = detect_bit_depth(paths)
    image_hashes = cache.write_images(paths, bit_depth)
    origin_ids = group_derived_images([ImageRecord(path, path.parent.name) for path in paths])
    groups: dict[int, list[int]] = defaultdict(list)
    for index, group_id in enumerate(merge_groups(group_duplicates(image_hashes), origin_ids)):
        groups[group_id].append(index)
    if len(groups) < MIN_IMAGE_COUNT:
        raise InputError(
            f"--calibration needs at least {MIN_IMAGE_COUNT} distinct images, and has {len(groups)}. "
            f"The other {len(paths) - len(groups):,} are duplicates or augmented copies."
        )
    calibration_group_count = min(MAX_CALIBRATION_COUNT, round(len(groups) * (1 - MIN_HELD_OUT_FRACTION)))
    # A larger group is likelier to be among the first, so the groups are shuffled again.
    shuffled_groups = random.Random(0).sample(list(groups.values()), len(groups))
    calibration_groups = shuffled_groups[:calibration_group_count]
    train_indices = {index for group in calibration_groups for index in group}
    images = [ImageRecord(path, "", "train" if index in train_indices else "test") for index, path in enumerate(paths)]
    # The images that the network was trained on are unknown.
    leakage_index = LeakageIndex(is_partial=True)
    leakage_index.add_images(images, image_hashes, bit_depth)
    # One image represents each group, so that the held-out images are independent samples.
    first_indices = [group[0] for group in shuffled_groups]
    calibration_indices, held_out_indices = (
        first_indices[:calibration_group_count],
        first_indices[calibration_group_count:],
    )
    return CalibrationImages(cache, paths, calibration_indices, held_out_indices, leakage_index, bit_depth)
