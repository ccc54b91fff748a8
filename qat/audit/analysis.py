"""Reads a dataset, and returns its label issues, outliers and duplicates."""

import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np

from firmware_gen.datasets.image_record import ImageRecord
from firmware_gen.datasets.leakage_index import LeakageIndex
from firmware_gen.imaging.bit_depth import detect_bit_depth
from firmware_gen.utils.arrays import Array
from qat.audit.distances import compute_landmark_distances, order_landmarks_first
from qat.audit.features import FeatureExtractor
from qat.audit.label_scores import SUSPECT_SCORE, score_labels
from qat.audit.outliers import find_outliers
from qat.audit.reading import ImageReader, ThumbnailStore
from qat.data.audit import find_dataset_issues, summarize_dataset
from qat.data.derived_names import group_derived_images
from qat.data.duplicates import group_duplicates, merge_groups
from qat.data.splits import group_related_images

# A class in fewer folds gets a warning, because the regression has too few examples of it.
MIN_FOLD_COUNT = 5
MAX_LISTED_CLASS_COUNT = 10


def analyze_images(
    images: Sequence[ImageRecord],
    extractor: FeatureExtractor,
    leakage_index: LeakageIndex | None = None,
    thumbnails: ThumbnailStore | None = None,
) -> dict[str, Any]:
    """Return the results for `images`, as `qat audit --json` writes them, and add the images to `thumbnails`.

    `leakage_index` records the images that the network of `extractor` was trained on.
    """
    bit_depth = detect_bit_depth([image.path for image in images])
    reader = ImageReader(extractor.input_spec, bit_depth, thumbnails)
    batches = reader.read_batches([images[index] for index in order_landmarks_first([image.label for image in images])])
    with tempfile.TemporaryFile() as distance_file:
        distances = compute_landmark_distances(map(extractor.extract_features, batches), distance_file)
        images = reader.images
        duplicate_ids, origin_ids = group_duplicates(reader.image_hashes), group_derived_images(images)
        fold_ids = _assign_folds(images, merge_groups(duplicate_ids, origin_ids))
        labels = sorted({image.label for image in images})
        index_by_label = {label: index for index, label in enumerate(labels)}
        class_indices = np.array([index_by_label[image.label] for image in images])
        scores, predicted_indices, fold_counts = score_labels(
            distances, class_indices, fold_ids, np.array(duplicate_ids)
        )
        outlier_scores = find_outliers(distances, class_indices, fold_ids)
    is_suspect = (scores > SUSPECT_SCORE) & (predicted_indices != class_indices)

    def describe_image(index: int) -> dict[str, Any]:
        return {"image": str(images[index].path), "label": images[index].label, "split": images[index].split}

    warnings = _list_class_warnings(labels, fold_counts)
    run_splits = leakage_index.find_splits(images, reader.image_hashes, bit_depth) if leakage_index else []
    if trained_count := run_splits.count("train"):
        warnings.append(
            f"The --model run was trained on {trained_count:,} of these images. It may have memorized their wrong "
            "labels, which lowers their scores. Audit without --model too."
        )
    issues = find_dataset_issues(images, duplicate_ids, origin_ids)
    # The images were read in random order.
    sorted_issues = {key: sorted(map(sorted, issue_sets)) for key, issue_sets in issues.items()}
    return {
        "label_issues": [
            describe_image(index)
            | {
                "predicted_label": labels[predicted_indices[index]],
                "score": float(scores[index]),
                "probably_wrong": bool(is_suspect[index]),
            }
            for index in np.argsort(-scores, kind="stable").tolist()
        ],
        "outliers": [describe_image(index) | {"score": score} for index, score in outlier_scores.items()],
        "warnings": warnings,
        **summarize_dataset(images, bit_depth, sorted(reader.errors), sorted_issues),
    }


def _assign_folds(images: Sequence[ImageRecord], copy_ids: Sequence[int]) -> Array:
    """Return a fold ID for each image. A fold is one image, its copies, and the images of their declared groups."""
    fold_ids = np.empty(len(images), np.int64)
    for fold_id, indices in enumerate(group_related_images(images, copy_ids)):
        fold_ids[indices] = fold_id
    return fold_ids


def _list_class_warnings(labels: Sequence[str], fold_counts: Array) -> list[str]:
    if len(labels) == 1:
        return [f"The dataset has only one class, {labels[0]}, so its labels cannot be checked."]
    small_labels = [label for label, count in zip(labels, fold_counts, strict=True) if count < MIN_FOLD_COUNT]
    if not small_labels:
        return []
    names = ", ".join(small_labels[:MAX_LISTED_CLASS_COUNT])
    if (unlisted_count := len(small_labels) - MAX_LISTED_CLASS_COUNT) > 0:
        names += f" and {unlisted_count:,} more"
    return [
        f"These classes have fewer than {MIN_FOLD_COUNT} independent images, which is too few to check their labels: "
        f"{names}. Copies of an image count as one, and so do the images of a group."
    ]
