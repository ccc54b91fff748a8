"""Selects the images on which `qat thresholds` fits thresholds, and the test images on which it evaluates them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from firmware_gen.datasets.evaluation_split import list_stored_images, read_stored_bit_depth
from firmware_gen.datasets.image_record import ImageRecord
from firmware_gen.datasets.leakage_index import LeakageIndex, read_leakage_index
from firmware_gen.datasets.sources import list_evaluation_images
from firmware_gen.datasets.split_names import parse_split_name, select_split_names
from firmware_gen.imaging.image_cache import ImageCache
from firmware_gen.imaging.image_hash import hash_image_files
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.terminal import print_status
from qat.data.derived_names import group_derived_images
from qat.data.duplicates import group_duplicates, merge_groups
from qat.data.splits import group_related_images
from qat.runs.directory import RunDirectory


@dataclass(frozen=True)
class ThresholdImages:
    val: list[ImageRecord]
    test: list[ImageRecord]
    # The run's leakage index with `val` added, so that evaluations exclude those images. None if it is unchanged.
    leakage_index: LeakageIndex | None = None


def read_run_images(run: RunDirectory) -> ThresholdImages:
    """Return the val and the test images that the run's manifest lists."""
    val_images, test_images = list_stored_images(run, "val"), list_stored_images(run, "test")
    if not val_images:
        raise InputError(f"{run.display_name} has no list of val images. Pass labeled images as --data.")
    if missing_paths := [image.path for image in val_images + test_images if not image.path.exists()]:
        raise InputError(
            f"{len(missing_paths):,} of the val and test images have moved, such as {missing_paths[0]}. Pass the "
            "dataset's new location as --data."
        )
    return ThresholdImages(val_images, test_images)


def select_source_images(
    run: RunDirectory, sources: Sequence[str | Path], label_map: str | Path | None, cache: ImageCache
) -> ThresholdImages:
    """Return val images from `sources`. The test images are the run's, or else those that `sources` contain."""
    for source in sources:
        _reject_test_directory(Path(source))
    images = list_evaluation_images(sources, label_map)
    sources_with_val = {image.source for image in images if image.split == "val"}
    stored_test_images = list_stored_images(run, "test")
    are_test_images_moved = not all(image.path.exists() for image in stored_test_images)
    if not are_test_images_moved:
        # A source's train split is then needed only if it has no val split. Otherwise, it may hold moved test images.
        images = [image for image in images if image.split != "train" or image.source not in sources_with_val]
    leakage_index, bit_depth = read_leakage_index(run), read_stored_bit_depth(run)
    image_hashes = hash_image_files([image.path for image in images], bit_depth, cache)
    run_splits = leakage_index.find_splits(images, image_hashes, bit_depth)
    if is_post_training := bool(run.settings.calibration):
        # `qat quantize` ignores a dataset's val split and its labels, so its use of a val image is not a leak.
        run_splits = [None if image.split == "val" else split for image, split in zip(images, run_splits, strict=True)]

    excluded_indices = _find_test_groups(images, image_hashes, run_splits)
    val_indices = [
        index
        for index, image in enumerate(images)
        if index not in excluded_indices
        and run_splits[index] != "train"
        and (image.split == "val" or image.source not in sources_with_val)
    ]
    if not val_indices:
        kind = "calibration" if is_post_training else "train"
        raise InputError(f"--data has only {kind} or test images, which cannot select thresholds. Pass other images.")
    print_status(f"Selecting on {len(val_indices):,} images of --data that are neither train nor test images.")
    val_images = [replace(images[index], split="val") for index in val_indices]
    leakage_index.add_images(val_images, [image_hashes[index] for index in val_indices], bit_depth)

    if are_test_images_moved:
        test_images = [image for image, split in zip(images, run_splits, strict=True) if split == "test"]
    else:
        test_images = stored_test_images or [
            image
            for image, split in zip(images, run_splits, strict=True)
            if image.split == "test" and split in (None, "test")
        ]
    return ThresholdImages(val_images, test_images, leakage_index)


def _reject_test_directory(source: Path) -> None:
    """Raise an `InputError` if `source` is the test split of a dataset. Scanned alone, it would have no split."""
    directory = source.resolve()
    if directory.is_dir() and parse_split_name(directory.name) == "test":
        split_names = select_split_names([path.name for path in directory.parent.iterdir() if path.is_dir()])
        if directory.name in split_names:
            raise InputError(
                f"--data {source} is a test split, and train or test images cannot select thresholds. "
                f"Pass the whole dataset, {directory.parent}, or other images."
            )


def _find_test_groups(
    images: Sequence[ImageRecord], image_hashes: Sequence[bytes], run_splits: Sequence[str | None]
) -> set[int]:
    """Return the indices of the test images of the dataset or the run, and of the images in the same groups."""
    group_ids = merge_groups(group_duplicates(image_hashes), group_derived_images(images))
    return {
        index
        for group in group_related_images(images, group_ids)
        if any("test" in (images[member].split, run_splits[member]) for member in group)
        for index in group
    }
