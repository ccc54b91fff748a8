"""Selects the images on which to compare models: those of their common classes that none of them was trained on."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from firmware_gen.datasets.evaluation_split import (
    TrainingMatches,
    find_training_images,
    list_candidate_images,
    list_stored_images,
    read_stored_bit_depth,
)
from firmware_gen.datasets.image_record import ImageRecord
from firmware_gen.datasets.leakage_index import read_leakage_index
from firmware_gen.imaging.image_cache import ImageCache
from firmware_gen.imaging.image_hash import get_digest, hash_image_files
from firmware_gen.imaging.near_duplicates import find_originals
from firmware_gen.storage.model_files import ModelFiles
from firmware_gen.utils.errors import InputError


@dataclass(frozen=True)
class ComparisonSplit:
    images: list[ImageRecord]
    # For each model: which of the candidates it was trained or validated on.
    training_matches: list[TrainingMatches]
    # The remaining fields count the excluded images. Each image is counted under the first reason that applies.
    # Stored test images whose file no longer exists.
    missing_count: int
    # Stored test images that the models' manifests label differently.
    conflicting_count: int
    # Images of the classes that some model lacks, by class name.
    counts_by_other_class: dict[str, int]
    # Images that at least one model was trained or validated on.
    seen_count: int


def select_comparison_split(
    models: Sequence[ModelFiles],
    common_labels: Collection[str],
    data: Sequence[str | Path],
    label_map: str | Path | None,
    caches: Sequence[ImageCache],
) -> ComparisonSplit:
    """Return the images of `common_labels` that none of `models` was trained or validated on.

    The candidates are the images of `data`, as in `select_evaluation_split`. If `data` is empty, they are the union of
    the models' stored test splits. Each candidate is decoded once, and is added to all `caches`.
    """
    leakage_indexes = [read_leakage_index(files) for files in models]
    if data:
        candidate_lists, missing_count = [list_candidate_images(data, label_map, all(leakage_indexes))], 0
    else:
        candidate_lists, missing_count = _read_stored_test_splits(models)
    paths = list(dict.fromkeys(image.path for images in candidate_lists for image in images))
    bit_depth = next(filter(None, map(read_stored_bit_depth, models)), None)
    hash_by_path = dict(zip(paths, hash_image_files(paths, bit_depth, *caches), strict=True))
    merged_images, conflicting_count = _merge_image_lists(candidate_lists, hash_by_path)
    other_class_counts = Counter(image.label for image in merged_images if image.label not in common_labels)
    candidates = [image for image in merged_images if image.label in common_labels]
    if not candidates:
        raise InputError(
            "No image belongs to a class that both models have. Pass a dataset as --data, and rename its classes "
            f"with --label-map if necessary. The common classes include {', '.join(list(common_labels)[:10])}."
        )

    image_hashes = [hash_by_path[image.path] for image in candidates]
    training_matches = [
        find_training_images(files, leakage_index, candidates, image_hashes, bit_depth)
        for files, leakage_index in zip(models, leakage_indexes, strict=True)
    ]
    seen_masks = [matches.seen_mask for matches in training_matches]
    images = [image for image, *is_seen in zip(candidates, *seen_masks, strict=True) if not any(is_seen)]
    if not images:
        raise InputError(
            f"Each of the {len(candidates):,} images was seen in training by at least one of the models, so none can "
            "be used to compare them. Pass other images as --data."
        )
    return ComparisonSplit(
        images=images,
        training_matches=training_matches,
        missing_count=missing_count,
        conflicting_count=conflicting_count,
        counts_by_other_class=dict(sorted(other_class_counts.items())),
        seen_count=len(candidates) - len(images),
    )


def _read_stored_test_splits(models: Sequence[ModelFiles]) -> tuple[list[list[ImageRecord]], int]:
    """Return each model's test images that still exist, and the number of those that do not.

    Missing files are expected, because correcting a label between two runs moves a file.
    """
    test_splits = [list_stored_images(files, "test") for files in models]
    paths = {image.path for images in test_splits for image in images}
    if not paths:
        raise InputError("Neither model has a list of labeled test images. Pass a dataset as --data.")
    missing_paths = {path for path in paths if not path.exists()}
    if missing_paths == paths:
        raise InputError(
            f"All test images of the models have moved, such as {min(paths)}. Pass the dataset's new location as "
            "--data. The images that the models were trained on are then excluded automatically."
        )
    existing_splits = [[image for image in images if image.path not in missing_paths] for images in test_splits]
    return existing_splits, len(missing_paths)


def _merge_image_lists(
    image_lists: Sequence[Sequence[ImageRecord]], hash_by_path: Mapping[Path, bytes]
) -> tuple[list[ImageRecord], int]:
    """Return the union of `image_lists`, and the number of images omitted because two lists label them differently.

    Images are identified by their hashes, because each run may have its own resized or re-encoded copy of the dataset.
    """
    merged_images: list[ImageRecord] = []
    merged_hashes: list[bytes] = []
    first_labels_by_digest: dict[bytes, set[str]] = {}
    conflicting_digests = set()
    for images in image_lists:
        labels_by_digest = defaultdict(set)
        image_hashes = [hash_by_path[image.path] for image in images]
        original_indices = find_originals(image_hashes, merged_hashes)
        for image, image_hash, original_index in zip(images, image_hashes, original_indices, strict=True):
            digest = get_digest(image_hash if original_index is None else merged_hashes[original_index])
            labels_by_digest[digest].add(image.label)
            if original_index is None:
                merged_images.append(image)
                merged_hashes.append(image_hash)
        for digest, labels in labels_by_digest.items():
            if first_labels_by_digest.setdefault(digest, labels) != labels:
                conflicting_digests.add(digest)
    kept_images = [image for image in merged_images if get_digest(hash_by_path[image.path]) not in conflicting_digests]
    return kept_images, len(merged_images) - len(kept_images)
