"""The `qat data` command."""

from collections import Counter
from typing import Annotated

import typer

from firmware_gen.utils.command_line import JsonOption, LabelMapOption

DataArgument = Annotated[
    list[str], typer.Argument(metavar="DATA...", help="Directories, CSV files, archives or names of public datasets.")
]


def inspect_dataset(
    sources: DataArgument,
    label_map: LabelMapOption = None,
    json_path: JsonOption = None,
) -> None:
    """Show a dataset's class counts, duplicates, conflicting labels, and skipped and unreadable files."""
    from firmware_gen.storage.files import write_json
    from firmware_gen.utils.terminal import print_status
    from qat.data.audit import ISSUE_TITLES, JSON_HINT, audit_dataset, list_skipped_files, print_findings, scan_dataset
    from qat.pipeline.output_paths import require_distinct_outputs

    scan_result = scan_dataset(sources, label_map)
    require_distinct_outputs({"--json": json_path}, [*sources, label_map, *scan_result.label_files])
    # `report` is the content of --json. Its key "broken" lists the unreadable files.
    report = audit_dataset(scan_result.images)
    report["skipped"] = list_skipped_files(scan_result)
    _print_class_counts(report["classes"])
    for key, title in ISSUE_TITLES.items():
        print_findings(title, report[key])
    print_status(f"\nSkipped files: {len(scan_result.skipped):,}" + (JSON_HINT if scan_result.skipped else ""))
    print_status("\n  ".join([f"\nUnreadable files: {len(report['broken']):,}", *report["broken"]]))
    if json_path:
        write_json(json_path, report)
    raise typer.Exit(1 if report["broken"] else 0)


def _print_class_counts(split_counts_by_label: dict[str, Counter[str]]) -> None:
    from firmware_gen.utils.terminal import print_table

    total_counts = sum(split_counts_by_label.values(), Counter[str]())
    splits = [split for split in ("train", "val", "test", "unsplit") if split in total_counts]
    titled_counts = [*split_counts_by_label.items(), (f"{len(split_counts_by_label):,} classes", total_counts)]
    rows = [[title, *(f"{counts[split]:,}" for split in splits)] for title, counts in titled_counts]
    print_table(["Class", *splits], rows, numeric_columns=range(1, 1 + len(splits)))
