"""Formats the content of `qat compare --json` as the sentences and tables that the terminal and the report share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from firmware_gen.deployment import format_milliseconds
from qat.evaluation.significance import SIGNIFICANCE_LEVEL

MAX_LISTED_NAMES = 10
MISSING_VALUE = "-"

type Record = Mapping[str, Any]


class Table(NamedTuple):
    """The first column names each row, and the others are numeric."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]


def format_conclusion(record: Record) -> str:
    lower_bound, upper_bound = record["top1_change_interval"]
    if record["significant"]:
        conclusion = f"B is significantly {'better' if record['top1_change'] > 0 else 'worse'} than A"
    else:
        conclusion = "The difference is not significant"
    p_value = record["p_value"]
    return (
        f"{conclusion} at the {SIGNIFICANCE_LEVEL:.0%} level (exact McNemar test, "
        f"{'p < 0.0001' if p_value < 0.0001 else f'p = {p_value:.3g}'}). Of {record['images']:,} images, B fixes "
        f"{len(record['fixed']):,} and regresses on {len(record['regressed']):,}. Top-1 changes by "
        f"{format_points(record['top1_change'])}, with a 95% interval of {100 * lower_bound:+.1f} to "
        f"{format_points(upper_bound)}."
    )


def list_warnings(record: Record) -> list[str]:
    """Return the reasons why the images may not be held out."""
    return [
        f"{name} ({model['model']}) has no record of its training images, so they could not be excluded. If it was "
        "trained on any of these images, its accuracy is overestimated."
        for name, model in _iterate_models(record)
        if not model["has_training_record"]
    ]


def list_notes(record: Record) -> list[str]:
    """Return sentences about the excluded images, the classes that differ, and the builds."""
    seen_counts = [
        f"{name}: {model['seen_images']:,}"
        for name, model in _iterate_models(record)
        if model["has_training_record"] or model["seen_images"]
    ]
    other_counts, notes = record["other_class_images"], []
    if seen_counts:
        notes.append(
            f"Excluded as training or validation images: {record['seen_images']:,} ({', '.join(seen_counts)})."
        )
    if other_counts:
        notes.append(
            f"Excluded because a model lacks their class: {sum(other_counts.values()):,} images of "
            f"{_join_names(list(other_counts))}."
        )
    for key, reason in (("missing_images", "their files have moved"), ("conflicting_images", "their labels differ")):
        if record[key]:
            notes.append(
                f"Test images of the runs that were excluded because {reason}: {record[key]:,}. To include them, "
                "pass the current dataset as --data."
            )
    if untested_labels := [label for label in record["common_classes"] if label not in record["classes"]]:
        notes.append(f"Common classes without an image: {_join_names(untested_labels)}.")
    for name, model in _iterate_models(record):
        if model["other_classes"]:
            notes.append(
                f"Classes that only {name} has: {_join_names(model['other_classes'])}. Its "
                f"{model['other_class_predictions']:,} predictions of these classes count as errors."
            )
    if record["board"]:
        frame = record["frame"]
        front_end = (
            "include the camera front end for {width}x{height} {format} frames"
            if frame
            else "exclude a camera front end"
        )
        notes.append(f"Latency, flash and RAM {front_end.format_map(frame or {})}.")
    if (build_note := record["a"]["build_note"]) and build_note == record["b"]["build_note"]:
        return [*notes, f"A and B: {build_note}"]
    return notes + [f"{name}: {model['build_note']}" for name, model in _iterate_models(record) if model["build_note"]]


def build_model_table(record: Record) -> Table:
    """Return the two models side by side. A row is omitted if neither model has a value."""
    a, b, board = record["a"], record["b"], record["board"]
    format_percent, format_count = "{:.2%}".format, "{:,}".format

    def format_difference(a_value: float, b_value: float) -> str:
        return format_points(b_value - a_value)

    def format_ratio(a_value: float, b_value: float) -> str:
        return f"{b_value / a_value - 1:+.1%}" if a_value else ""

    specifications: list[tuple[str, str, Callable[[Any], str], Callable[[float, float], str] | None]] = [
        ("Input", "input", _format_input, None),
        ("Top-1", "int8_top1", format_percent, format_difference),
        ("Accepted", "accepted", format_percent, format_difference),
        ("Top-1 of the accepted", "accepted_precision", format_percent, format_difference),
        (".tflite, bytes", "tflite_bytes", format_count, format_ratio),
        (f"Latency on {board}, estimated ms", "estimated_ms", format_milliseconds, format_ratio),
        (f"Flash on {board}, bytes", "flash_bytes", format_count, format_ratio),
        (f"RAM on {board}, bytes", "ram_bytes", format_count, format_ratio),
        (f"Fits {board}", "fits", lambda fits: "yes" if fits else "no", None),
    ]
    rows = []
    for title, key, format_value, format_change in specifications:
        values = a[key], b[key]
        if values != (None, None):
            change = format_change(*values) if format_change and None not in values else ""
            rows.append([title, *(MISSING_VALUE if value is None else format_value(value) for value in values), change])
    return Table(["", "A", "B", "Change"], rows)


def build_group_table(title: str, groups: Mapping[str, Record]) -> Table:
    """Return a row for each of `groups`, which are classes or sources. The largest loss of accuracy comes first."""
    rows = [
        [
            name,
            f"{group['images']:,}",
            *(f"{group[key]:.2%}" for key in ("a_top1", "b_top1")),
            format_points(group["top1_change"]),
            *(f"{group[key]:,}" for key in ("fixed", "regressed")),
        ]
        for name, group in sorted(groups.items(), key=lambda item: item[1]["top1_change"])
    ]
    return Table([title, "Images", "A", "B", "Change", "Fixed", "Regressed"], rows)


def format_points(fraction: float) -> str:
    return f"{100 * fraction:+.1f} points"


def _format_input(input_record: Record) -> str:
    color = "grayscale" if input_record["channels"] == 1 else "RGB"
    return f"{input_record['width']}x{input_record['height']} {color}, {input_record['resize']}"


def _iterate_models(record: Record) -> Iterator[tuple[str, Record]]:
    return ((name, record[name.lower()]) for name in "AB")


def _join_names(names: Sequence[str]) -> str:
    remainder = f" and {len(names) - MAX_LISTED_NAMES:,} more" if len(names) > MAX_LISTED_NAMES else ""
    return ", ".join(names[:MAX_LISTED_NAMES]) + remainder
