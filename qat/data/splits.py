"""Creates the val and test splits that a dataset lacks, by stratified sampling of groups of related images.

An image's source is the `--data` argument that it came from. The --init run is the earlier run that is fine-tuned.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from scipy.cluster.hierarchy import DisjointSet

from firmware_gen.datasets.image_record import ImageRecord
from firmware_gen.datasets.leakage_index import TRAINING_SPLITS
from firmware_gen.utils.errors import InputError

HELD_OUT_FRACTIONS = {"test": 0.15, "val": 0.10}
# The split name for an image that is excluded, because using it would leak data between train, val and test.
UNUSED_SPLIT = "unused"


def complete_splits(
    images: Sequence[ImageRecord], duplicate_ids: Sequence[int], seed: int, previous_splits: Sequence[str | None] = ()
) -> list[ImageRecord]:
    """Return `images` with a split for each. If a source has no val or test split, draw one from its train split.

    The sampling is stratified by source and class. Images that have the same entry in `duplicate_ids`, or the same
    `ImageRecord.group`, are drawn together.

    `previous_splits` has each image's split in the --init run, or None. An image from that run's train or val split is
    never drawn into the test split.
    """
    previous_split_by_index = dict(enumerate(previous_splits))
    existing_splits = {(image.source, image.split) for image in images}
    splits = [image.split or "train" for image in images]
    groups_by_stratum: dict[tuple[str, str], list[list[int]]] = defaultdict(list)
    for group in group_related_images(images, duplicate_ids):
        # An image without a split joins the split that the user assigned to another image in its group.
        if assigned_splits := {images[index].split for index in group} - {None, UNUSED_SPLIT}:
            for index in group:
                splits[index] = images[index].split or next(
                    split for split in ("test", "val", "train") if split in assigned_splits
                )
        first_image, group_splits = images[group[0]], {splits[index] for index in group}
        # If a dataset was split after augmentation, every group may have images in both train and val. Such groups
        # must be candidates too, or no test split could be drawn.
        spans_train_and_val = group_splits == {"train", "val"} and (first_image.source, "val") in existing_splits
        if group_splits == {"train"} or spans_train_and_val:
            groups_by_stratum[first_image.source, first_image.label].append(group)

    def get_previous_splits(group: list[int]) -> set[str | None]:
        return {previous_split_by_index.get(index) for index in group}

    for (source, label), groups in groups_by_stratum.items():
        random.Random(f"{seed}/{label}").shuffle(groups)
        train_count = sum(splits[index] == "train" for group in groups for index in group)
        for split, fraction in HELD_OUT_FRACTIONS.items():
            remaining_count = 0 if (source, split) in existing_splits else max(1, round(fraction * train_count))
            # The preferred groups are sorted to the end and popped first. The stable sort keeps ties in random order.
            groups.sort(key=lambda group: all(splits[index] == "train" for index in group))
            groups.sort(key=lambda group: _compute_priority(split, get_previous_splits(group)))
            while remaining_count > 0 and len(groups) > 1:
                if split == "test" and not get_previous_splits(groups[-1]).isdisjoint(TRAINING_SPLITS):
                    break
                for index in groups.pop():
                    splits[index] = split if splits[index] == "train" else UNUSED_SPLIT
                    remaining_count -= splits[index] == split
    if "test" not in splits and any(split in TRAINING_SPLITS for split in previous_splits):
        raise InputError("No image is left to test on, since the --init model was trained on them. Add new images.")
    completed_images = [replace(image, split=split) for image, split in zip(images, splits, strict=True)]
    _validate_splits(completed_images)
    return completed_images


def find_leaked_indices(images: Sequence[ImageRecord], group_ids: Sequence[int]) -> set[int]:
    """Return the indices of the train and val `images` that have the same group ID as a test image."""
    test_groups = {group_id for image, group_id in zip(images, group_ids, strict=True) if image.split == "test"}
    return {
        index
        for index, image in enumerate(images)
        if image.split in TRAINING_SPLITS and group_ids[index] in test_groups
    }


def _compute_priority(split: str, previous_splits: set[str | None]) -> int:
    """Return a group's priority for being drawn into `split`, given the splits that the --init run assigned it to.

    Groups with a higher priority are drawn first. The first rule that matches applies:

    - 0 if the group would move out of train or val into a different split.
    - 2 if the group was already in `split`.
    - 1 otherwise.
    """
    if previous_splits & (set(TRAINING_SPLITS) - {split}):
        return 0
    return 2 if split in previous_splits else 1


def group_related_images(images: Sequence[ImageRecord], duplicate_ids: Sequence[int]) -> list[list[int]]:
    """Return one list of image indices per group. An equal duplicate ID or `ImageRecord.group` links two images."""
    components, first_index_by_key = DisjointSet(range(len(images))), dict[object, int]()
    for index, (image, duplicate_id) in enumerate(zip(images, duplicate_ids, strict=True)):
        for key in (duplicate_id, *([(image.source, image.group)] if image.group else [])):
            components.merge(first_index_by_key.setdefault(key, index), index)
    indices_by_component = defaultdict(list)
    for index in range(len(images)):
        indices_by_component[components[index]].append(index)
    return list(indices_by_component.values())


def _validate_splits(images: Sequence[ImageRecord]) -> None:
    train_labels = {image.label for image in images if image.split == "train"}
    if missing_labels := sorted({image.label for image in images} - train_labels):
        raise InputError(f"These classes have no training images: {', '.join(missing_labels)}. Check their spelling.")
    if len(train_labels) < 2:
        raise InputError(f"Training needs at least two classes, and the dataset has one: {', '.join(train_labels)}.")
    split_counts = Counter(image.split for image in images)
    if not all(split_counts[split] for split in HELD_OUT_FRACTIONS):
        raise InputError("There are too few distinct images for train, val and test. Provide at least 3 per class.")
