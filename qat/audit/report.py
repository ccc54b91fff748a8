"""Presents the results of `qat audit`, in the terminal and as an HTML page."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from firmware_gen.report.html import write_html_report
from firmware_gen.utils.terminal import print_status, print_table
from qat.audit.reading import ThumbnailStore
from qat.data.audit import ISSUE_TITLES, JSON_HINT, MAX_PRINTED_ITEMS, print_findings

# The limits of the HTML page, which keep it to a few megabytes.
MAX_GALLERY_IMAGE_COUNT, NEXT_ISSUE_COUNT = 300, 30
MAX_DUPLICATE_SET_COUNT, MAX_SET_IMAGE_COUNT = 40, 6


def print_audit_results(results: dict[str, Any]) -> None:
    suspects = _select_suspects(results)
    hint = JSON_HINT if len(suspects) > MAX_PRINTED_ITEMS else ""
    print_status(f"Probably mislabeled: {len(suspects):,} of {results['images']:,} images{hint}.")
    if len(results["classes"]) > 1:
        issues = results["label_issues"][:MAX_PRINTED_ITEMS]
        rows = [[f"{row['score']:.2f}", row["label"], row["predicted_label"], row["image"]] for row in issues]
        print_status("The highest scores, where a score is the estimated probability that the label is wrong:")
        print_table(["Score", "Label", "Predicted", "Image"], rows, numeric_columns=[0])
    print_findings("Outliers", [outlier["image"] for outlier in results["outliers"]])
    for key, title in (ISSUE_TITLES | {"broken": "Unreadable files, not audited"}).items():
        if results[key] or key == "duplicates":
            print_findings(title, results[key])
    for warning in results["warnings"]:
        print_status(f"Warning: {warning}")


def write_audit_report(path: Path, results: dict[str, Any], thumbnails: ThumbnailStore) -> None:
    suspects = _select_suspects(results)
    other_issues = [issue for issue in results["label_issues"] if not issue["probably_wrong"]]
    # Two sources can list one file, with different labels.
    issues_by_image = defaultdict(list)
    for issue in results["label_issues"]:
        issues_by_image[issue["image"]].append(issue)
    # Label conflicts come first, and then leakage between splits.
    duplicate_sets = dict.fromkeys(
        tuple(paths)
        for key in ("conflicting_labels", "duplicates_across_splits", "duplicates")
        for paths in results[key]
    )
    write_html_report(
        path,
        Path(__file__).with_name("report.html.j2"),
        title="Dataset audit",
        results=results,
        suspects=suspects,
        next_issues=other_issues[:NEXT_ISSUE_COUNT] if len(results["classes"]) > 1 else [],
        duplicate_sets=[
            [issue for image in dict.fromkeys(paths) for issue in issues_by_image[image]] for paths in duplicate_sets
        ],
        read_thumbnail_url=thumbnails.read_url,
        max_image_count=MAX_GALLERY_IMAGE_COUNT,
        max_set_count=MAX_DUPLICATE_SET_COUNT,
        max_set_image_count=MAX_SET_IMAGE_COUNT,
    )


def _select_suspects(results: dict[str, Any]) -> list[dict[str, Any]]:
    return [issue for issue in results["label_issues"] if issue["probably_wrong"]]
