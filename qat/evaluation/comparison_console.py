"""Prints the result of `qat compare` to the terminal."""

from firmware_gen.utils.terminal import print_status, print_table
from qat.evaluation.comparison_summary import (
    Record,
    Table,
    build_group_table,
    build_model_table,
    format_conclusion,
    list_notes,
    list_warnings,
)
from qat.evaluation.console import MAX_PRINTED_CLASSES

MAX_PRINTED_IMAGES = 5


def print_comparison(record: Record) -> None:
    """Print `record`, which is the content of `qat compare --json`."""
    print_status(f"A: {record['a']['model']}\nB: {record['b']['model']}")
    for note in list_notes(record):
        print_status(note)
    classes = record["classes"]
    labels = sorted(classes, key=lambda label: -abs(classes[label]["top1_change"]))[:MAX_PRINTED_CLASSES]
    title = "Class" if len(labels) == len(classes) else f"The {len(labels)} classes that changed most"
    _print_table(build_group_table(title, {label: classes[label] for label in labels}))
    if len(record["sources"]) > 1:
        _print_table(build_group_table("Source", record["sources"]))
    for key in ("regressed", "fixed"):
        _print_images(key.title(), record[key])
    _print_table(build_model_table(record))
    print_status(f"\n{format_conclusion(record)}")
    for warning in list_warnings(record):
        print_status(f"Warning: {warning}")


def _print_table(table: Table) -> None:
    print_status()
    print_table(table.headings, table.rows, numeric_columns=range(1, len(table.headings)))


def _print_images(title: str, images: list[Record]) -> None:
    if not images:
        return
    is_truncated = len(images) > MAX_PRINTED_IMAGES
    print_status(f"\n{title}{f', the first {MAX_PRINTED_IMAGES} of {len(images):,}' if is_truncated else ''}:")
    for image in images[:MAX_PRINTED_IMAGES]:
        print_status(f"  {image['image']}: A {image['a']['predicted_label']}, B {image['b']['predicted_label']}")
