"""Heuristics that distinguish the names of splits, such as "seg_train" and "Test Set", from the names of classes."""

import re
from collections import defaultdict
from collections.abc import Collection

from firmware_gen.datasets.image_record import SPLIT_NAMES

# Words in a directory name that say nothing about what its images show.
GENERIC_WORDS = {"image", "images", "img", "imgs", "photo", "photos", "data", "dataset", "set", "split", "files"}
# Words that mark a directory of images without labels.
UNLABELED_WORDS = {"pred", "predict", "prediction", "predictions", "unlabeled", "unlabelled"}


def tokenize_name(name: str) -> list[str]:
    """Return the lowercase words in `name`, without digits: ["train", "images"] for "TrainImages2017"."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def parse_split_name(name: str) -> str | None:
    """Return the canonical split that `name` mentions, or None if it mentions no split or several."""
    splits = {SPLIT_NAMES[word] for word in tokenize_name(name) if word in SPLIT_NAMES}
    return splits.pop() if len(splits) == 1 else None


def get_subject_words(name: str) -> tuple[str, ...]:
    """Return the words in `name` that are neither splits nor generic: ("freight",) for "freight_train_images"."""
    return tuple(word for word in tokenize_name(name) if word not in SPLIT_NAMES and word not in GENERIC_WORDS)


def is_generic_image_name(name: str) -> bool:
    """Return True for a name such as "images" or "train_images", and False for "train", which can be a class."""
    return not get_subject_words(name) and not GENERIC_WORDS.isdisjoint(tokenize_name(name))


def is_unlabeled_name(name: str) -> bool:
    return not UNLABELED_WORDS.isdisjoint(tokenize_name(name))


def select_split_names(names: Collection[str]) -> set[str]:
    """Return the `names` that denote splits. `names` are the names of directories that have the same parent.

    For example, "train" is a split in ["train", "test"], but a class in ["train", "bus"].
    """
    split_by_name = {name: split for name in names if (split := parse_split_name(name))}
    splits_by_subject = defaultdict(set)
    for name, split in split_by_name.items():
        splits_by_subject[get_subject_words(name)].add(split)
    # Names that differ only in their split, such as cars_train and cars_test, are splits.
    if paired_names := {name for name in split_by_name if len(splits_by_subject[get_subject_words(name)]) > 1}:
        return paired_names
    if any(name not in split_by_name and not is_unlabeled_name(name) for name in names):
        # Some of `names` are classes. "train_images" is still a split, but "train set" may be a class (toy trains).
        return {name for name in split_by_name if is_generic_image_name(name) and "set" not in tokenize_name(name)}
    has_several_splits = len(set(split_by_name.values())) > 1
    if has_several_splits or any(is_generic_image_name(name) or name not in split_by_name for name in names):
        return set(split_by_name)
    return set()
