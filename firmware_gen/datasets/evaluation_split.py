"""Selects the images on which to evaluate a model: held-out images, or on request its train or val split."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple

from firmware_gen.datasets.image_record import ImageRecord
from firmware_gen.datasets.leakage_index import TRAINING_SPLITS, LeakageIndex, read_leakage_index
from firmware_gen.datasets.manifest import read_bit_depth, read_manifest
from firmware_gen.datasets.sources import list_evaluation_images
from firmware_gen.imaging.image_cache import ImageCache
from firmware_gen.imaging.image_hash import get_digest, hash_image_files
from firmware_gen.storage.model_files import ModelFiles
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.terminal import print_status


@dataclass(frozen=True)
class EvaluationSplit:
    images: list[ImageRecord]
    # The number of candidate images that were excluded because they are in the model's train or val split.
    excluded_count: int = 0
    # False for a train or val split. None if the model has no record of its training images, so that it is unknown.
    is_held_out: bool | None = True


class TrainingMatches(NamedTuple):
    # For each image, whether the model was trained or validated on it.
    seen_mask: list[bool]
    # False if the model may also have been trained on images for which `seen_mask` is False.
    is_complete: bool


def select_evaluation_split(
    files: ModelFiles, data: Sequence[str | Path], label_map: str | Path | None = None, cache: ImageCache | None = None
) -> EvaluationSplit:
    """Return the images in `data` that the model in `files` was not trained on.

    Each entry of `data` is a dataset. A dataset with a test split contributes only that split, and any other dataset
    contributes all its images. If `data` is empty, the candidates are the test images that the model's manifest
    (split.json) lists. Any image that has to be decoded is added to `cache`.
    """
    # The leakage index (seen.json) holds the image hashes of each of the model's splits. Even the manifest's test
    # images are checked against it, because a test file may have been overwritten with a training image.
    leakage_index = read_leakage_index(files) if data or files.leakage_index in files.list_sidecar_files() else None
    if data:
        candidates = list_candidate_images(data, label_map, has_leakage_index=bool(leakage_index))
    else:
        candidates = _read_stored_split(files, "test")
    if not leakage_index:
        return EvaluationSplit(candidates, is_held_out=None if data else True)

    bit_depth = read_stored_bit_depth(files)
    image_hashes = hash_image_files([image.path for image in candidates], bit_depth, cache)
    stored_test_digests = set() if data else set(map(get_digest, leakage_index.hashes_by_split["test"]))
    indices = [
        index for index, image_hash in enumerate(image_hashes) if get_digest(image_hash) not in stored_test_digests
    ]
    checked_images, checked_hashes = (
        [candidates[index] for index in indices],
        [image_hashes[index] for index in indices],
    )
    matches = find_training_images(files, leakage_index, checked_images, checked_hashes, bit_depth)
    seen_indices = set(compress(indices, matches.seen_mask))
    images = [image for index, image in enumerate(candidates) if index not in seen_indices]
    if not images:
        raise InputError(
            f"{files.display_name} has seen all {len(candidates):,} of these images in training, so they cannot be "
            "used to evaluate it. Pass other images as --data."
        )
    excluded_count = len(candidates) - len(images)
    if data or excluded_count:
        print_status(f"Evaluating {len(images):,} images, and excluding {excluded_count:,} seen in training.")
    return EvaluationSplit(images, excluded_count, is_held_out=True if matches.is_complete or not data else None)


def select_training_split(
    files: ModelFiles, split: str, data: Sequence[str | Path], label_map: str | Path | None, cache: ImageCache | None
) -> EvaluationSplit:
    """Return the images of `split`, which is "train" or "val". No image is excluded for having been trained on.

    A dataset in `data` that has `split` contributes that split. Any other contributes the images that the model's
    leakage index assigns to `split`. If `data` is empty, the images are those that the model's manifest lists.
    """
    if not data:
        return EvaluationSplit(_read_stored_split(files, split), is_held_out=False)
    candidates = list_evaluation_images(data, label_map)
    images = [image for image in candidates if image.split == split]
    sources_with_split = {image.source for image in images}
    other_images = [image for image in candidates if image.source not in sources_with_split]
    if other_images and (leakage_index := read_leakage_index(files)):
        bit_depth = read_stored_bit_depth(files)
        image_hashes = hash_image_files([image.path for image in other_images], bit_depth, cache)
        splits = leakage_index.find_splits(other_images, image_hashes, bit_depth)
        images += [
            replace(image, split=split) for image, name in zip(other_images, splits, strict=True) if name == split
        ]
    if empty_sources := {image.source for image in candidates} - {image.source for image in images}:
        message = (
            f"{', '.join(sorted(empty_sources))} has no {split} split, and no image that {files.display_name} records "
            f"as part of its own {split} split."
        )
        if not images:
            raise InputError(message)
        print_status(message)
    return EvaluationSplit(images, is_held_out=False)


def find_training_images(
    files: ModelFiles,
    leakage_index: LeakageIndex,
    images: Sequence[ImageRecord],
    image_hashes: Sequence[bytes],
    bit_depth: int | None,
) -> TrainingMatches:
    """Return whether the model in `files`, whose index is `leakage_index`, was trained or validated on each image."""
    splits = leakage_index.find_splits(images, image_hashes, bit_depth)
    if "test" in splits and not leakage_index.has_training_images:
        print_status(
            f"{files.display_name} has no record of its training images, so only its own test images are evaluated."
        )
        splits = [split or "train" for split in splits]
    is_complete = not leakage_index.is_partial and (leakage_index.has_training_images or "test" in splits)
    return TrainingMatches([split in TRAINING_SPLITS for split in splits], is_complete)


def read_stored_bit_depth(files: ModelFiles) -> int | None:
    return read_bit_depth(files.manifest) if files.manifest in files.list_sidecar_files() else None


def list_stored_images(files: ModelFiles, split: str) -> list[ImageRecord]:
    """Return the images of `split` in the model's manifest. The list is empty if the model has no manifest."""
    images = read_manifest(files.manifest) if files.manifest in files.list_sidecar_files() else []
    return [image for image in images if image.split == split]


def _read_stored_split(files: ModelFiles, split: str) -> list[ImageRecord]:
    if not (images := list_stored_images(files, split)):
        raise InputError(f"{files.display_name} has no list of {split} images. Pass a dataset as --data.")
    if missing_paths := [image.path for image in images if not image.path.exists()]:
        hint = " The images that the model was trained on are then excluded automatically." if split == "test" else ""
        raise InputError(
            f"{len(missing_paths)} of the {split} images have moved, such as {missing_paths[0]}. Pass the dataset's "
            f"new location as --data.{hint}"
        )
    return images


def list_candidate_images(
    data: Sequence[str | Path], label_map: str | Path | None, has_leakage_index: bool
) -> list[ImageRecord]:
    """Return the test split of each dataset in `data`, or all its images if it has no test split."""
    images = list_evaluation_images(data, label_map)
    sources_with_splits = {image.source for image in images if image.split}
    sources_with_test = {image.source for image in images if image.split == "test"}
    candidates = [image for image in images if image.split == "test" or image.source not in sources_with_test]
    if ignored_count := len(images) - len(candidates):
        source_names = ", ".join(sorted(sources_with_test))
        print_status(f"Using the test split of {source_names}, and not its {ignored_count:,} other images.")
    if (sources_without_test := sources_with_splits - sources_with_test) and not has_leakage_index:
        source_names = ", ".join(sorted(sources_without_test))
        raise InputError(f"{source_names} has splits, but no test split. Pass one split's directory as --data.")
    return candidates
