"""Summarizes a dataset, and finds duplicates, label conflicts and leakage between its splits."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from firmware_gen.datasets.image_record import ImageRecord
from firmware_gen.datasets.scan_result import ScanResult
from firmware_gen.datasets.sources import apply_label_map, load_label_map, resolve_source, scan_sources
from firmware_gen.imaging.bit_depth import detect_bit_depth
from firmware_gen.imaging.image_hash import compute_image_hash
from firmware_gen.imaging.preprocessing import decode_image
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.terminal import print_status, track_progress
from firmware_gen.utils.threads import map_in_threads
from qat.data.derived_names import group_derived_images
from qat.data.duplicates import group_duplicates

# The title for each key in the result of `find_dataset_issues`.
ISSUE_TITLES = {
    "duplicates": "Sets of duplicates",
    "conflicting_labels": "Duplicates with conflicting labels",
    "duplicates_across_splits": "Duplicates across your splits",
    "augmented_copies": "Sets of augmented copies, by file name",
    "augmented_copies_across_splits": "Augmented copies across your splits",
    "groups_across_splits": "Groups across your splits",
    "similar_names": "Class names that differ only in case or spacing (--label-map merges them)",
}
MAX_PRINTED_ITEMS = 10
JSON_HINT = " (--json lists them all)"


def scan_dataset(sources: Sequence[str | Path], label_map: str | Path | None) -> ScanResult:
    """Resolve and scan `sources`, and rename their classes by the CSV file `label_map`."""
    source_result = scan_sources(list(map(resolve_source, sources)))
    scan_result = apply_label_map(source_result.images, load_label_map(label_map))
    scan_result.skipped |= source_result.skipped
    scan_result.label_files += source_result.label_files
    return scan_result


def list_skipped_files(scan_result: ScanResult) -> dict[str, list[str]]:
    """Return the skipped paths by reason, as `qat data --json` writes them."""
    return {
        reason.name.lower(): list(map(str, paths)) for reason, paths in scan_result.group_skipped_by_reason().items()
    }


def print_findings(title: str, findings: Sequence[str | Sequence[str]]) -> None:
    """Print the number of `findings`, and the first MAX_PRINTED_ITEMS. Each is a string or a list of names."""
    print_status(f"\n{title}: {len(findings):,}" + (JSON_HINT if len(findings) > MAX_PRINTED_ITEMS else ""))
    for finding in findings[:MAX_PRINTED_ITEMS]:
        names = [finding] if isinstance(finding, str) else finding
        suffix = f" and {len(names) - MAX_PRINTED_ITEMS:,} more" if len(names) > MAX_PRINTED_ITEMS else ""
        print_status("  " + " = ".join(names[:MAX_PRINTED_ITEMS]) + suffix)


def audit_dataset(images: Sequence[ImageRecord]) -> dict[str, Any]:
    """Decode all `images`, and return their counts, decoding errors and issues, as `qat data --json` writes them."""
    bit_depth = detect_bit_depth([image.path for image in images])

    def hash_image(image: ImageRecord) -> bytes | InputError:
        try:
            return compute_image_hash(decode_image(image.path, bit_depth))
        except InputError as error:
            return error

    results = list(track_progress(map_in_threads(hash_image, images), "Reading images", len(images)))
    readable_images = [image for image, result in zip(images, results, strict=True) if isinstance(result, bytes)]
    duplicate_ids = group_duplicates([result for result in results if isinstance(result, bytes)])
    errors = [str(result) for result in results if isinstance(result, InputError)]
    issues = find_dataset_issues(readable_images, duplicate_ids, group_derived_images(readable_images))
    return summarize_dataset(readable_images, bit_depth, errors, issues)


def summarize_dataset(
    readable_images: Sequence[ImageRecord], bit_depth: int | None, errors: list[str], issues: Mapping[str, object]
) -> dict[str, Any]:
    """Return the counts of `readable_images`, the decoding `errors`, and the `issues` from `find_dataset_issues`."""
    split_counts_by_label: dict[str, Counter[str]] = defaultdict(Counter)
    for image in readable_images:
        split_counts_by_label[image.label][image.split or "unsplit"] += 1
    return {
        "images": len(readable_images),
        "classes": dict(sorted(split_counts_by_label.items())),
        "sources": Counter(image.source for image in readable_images),
        "bit_depth": bit_depth,
        "broken": errors,
        **issues,
    }


def find_dataset_issues(
    images: Sequence[ImageRecord], duplicate_ids: Sequence[int], origin_ids: Sequence[int]
) -> dict[str, list[list[str]]]:
    """Return the affected sets of paths for each key of ISSUE_TITLES. "similar_names" has sets of class names instead.

    Each ID sequence has one entry per image. Equal `duplicate_ids`, from `group_duplicates`, mark duplicates. Equal
    `origin_ids`, from `group_derived_images`, mark an original and its augmented copies.
    """
    duplicates = _group_by_shared_key(zip(duplicate_ids, images, strict=True))
    augmented_copies = _group_by_shared_key(zip(origin_ids, images, strict=True))
    # A dataset can declare groups of images that must stay in one split, such as the images of one specimen.
    declared_groups = _group_by_shared_key(((image.source, image.group), image) for image in images if image.group)
    image_sets_by_issue = {
        "duplicates": duplicates,
        "conflicting_labels": [copies for copies in duplicates if len({image.label for image in copies}) > 1],
        "duplicates_across_splits": list(filter(_spans_splits, duplicates)),
        "augmented_copies": augmented_copies,
        "augmented_copies_across_splits": list(filter(_spans_splits, augmented_copies)),
        "groups_across_splits": list(filter(_spans_splits, declared_groups)),
    }
    issues = {
        key: [[str(image.path) for image in image_set] for image_set in image_sets]
        for key, image_sets in image_sets_by_issue.items()
    }
    labels = sorted({image.label for image in images})
    issues["similar_names"] = _group_by_shared_key((re.sub(r"[\s_-]", "", label.casefold()), label) for label in labels)
    return issues


def _spans_splits(images: list[ImageRecord]) -> bool:
    return len({image.split for image in images} - {None}) > 1


def _group_by_shared_key[Value](pairs: Iterable[tuple[object, Value]]) -> list[list[Value]]:
    """Return the values of each key that occurs more than once in the (key, value) `pairs`."""
    values_by_key = defaultdict(list)
    for key, value in pairs:
        values_by_key[key].append(value)
    return [values for values in values_by_key.values() if len(values) > 1]
