"""Finds and reads a table's labels, which are either in one column or one-hot encoded with a column per class."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from firmware_gen.datasets.split_names import select_split_names
from firmware_gen.utils.errors import InputError

LABEL_HEADINGS = ("label", "class", "classname", "category", "labels")
ONE_HOT_VALUES = {"0": False, "0.0": False, "1": True, "1.0": True}
# Roboflow adds this one-hot column for images without an annotation. It is not a class.
NO_CLASS_HEADING = "unlabeled"


class Row(NamedTuple):
    # 1-based, as a spreadsheet displays it.
    number: int
    cells: list[str]


class NotAnImageTableError(InputError):
    """The table lacks an image column or a label column."""


def get_cell(cells: Sequence[str], column: int | None) -> str:
    """Return `cells[column]`, or "" if `column` is None or out of range."""
    return cells[column] if column is not None and column < len(cells) else ""


def normalize_heading(heading: str) -> str:
    """Return `heading` in lowercase without separators, so that "Image ID", "image_id" and "ImageId" are equal."""
    return re.sub(r"[\s_-]", "", heading.lower())


def find_column(headings: Sequence[str], names: Sequence[str]) -> int | None:
    """Return the column index of the first of `names` that equals a normalized heading, or None."""
    normalized_headings = list(map(normalize_heading, headings))
    return next((normalized_headings.index(name) for name in names if name in normalized_headings), None)


def read_labels(
    path: Path, headings: list[str], rows: list[Row], excluded_columns: Collection[int | None]
) -> tuple[list[int], list[set[str]]]:
    """Return the indices of the label columns, and each row's set of classes.

    Without a heading from LABEL_HEADINGS, the labels are inferred from the columns that are not `excluded_columns`.
    """
    label_column = find_column(headings, LABEL_HEADINGS)
    if label_column is not None:
        return [label_column], _read_label_column(path, headings, rows, label_column)
    candidate_columns = list(
        {column for row in rows for column, cell in enumerate(row.cells) if cell and column not in excluded_columns}
    )
    # pandas writes its row index in a column with an empty heading.
    named_columns = [column for column in candidate_columns if get_cell(headings, column)]
    named_cells = (get_cell(row.cells, column) for row in rows for column in named_columns)
    if len(named_columns) > 1 and all(cell in ONE_HOT_VALUES for cell in named_cells):
        return named_columns, read_one_hot_labels(path, headings, rows, named_columns)
    if len(candidate_columns) != 1:
        raise NotAnImageTableError(
            f"{path} has {len(candidate_columns)} columns that could contain the labels. Name the label column 'label'."
        )
    labels = _read_label_column(path, headings, rows, candidate_columns[0])
    if splits := select_split_names(set().union(*labels)):
        raise NotAnImageTableError(f"{path} has splits ({', '.join(sorted(splits))}), but no column named 'label'.")
    return candidate_columns, labels


def read_one_hot_labels(path: Path, headings: list[str], rows: list[Row], columns: Collection[int]) -> list[set[str]]:
    """Return, for each row, the headings of those `columns` in which the row has a 1."""
    class_by_column = {column: headings[column] for column in columns if headings[column].lower() != NO_CLASS_HEADING}
    for row in rows:
        if any(get_cell(row.cells, column) not in ONE_HOT_VALUES for column in class_by_column):
            raise InputError(f"Row {row.number} of {path} must have 0 or 1 in each class column.")
    return [{name for column, name in class_by_column.items() if ONE_HOT_VALUES[row.cells[column]]} for row in rows]


def _read_label_column(path: Path, headings: list[str], rows: list[Row], column: int) -> list[set[str]]:
    """Return each row's set of classes.

    A cell is split into several classes if the heading is "tags", or if each resulting part also occurs alone in
    another row. For example, under the heading "labels", "scab rust" is two classes if other rows have "scab" and
    "rust". "leaf mold" stays one class if no row has "leaf".
    """
    cells = [get_cell(row.cells, column) for row in rows]
    if not any(cells):
        raise NotAnImageTableError(f"{path} has no labels.")
    if "" in cells:
        raise InputError(f"Row {rows[cells.index('')].number} of {path} has no label.")
    heading, distinct_cells = get_cell(headings, column).lower(), set(cells)
    separator = r"[\s,;|]+" if heading in ("labels", "tags") else r"\s*[,;|]\s*"
    classes_by_cell = {}
    for cell in distinct_cells:
        parts = set(re.split(separator, cell))
        classes_by_cell[cell] = parts if parts <= distinct_cells or heading == "tags" else {cell}
    return [classes_by_cell[cell] for cell in cells]
