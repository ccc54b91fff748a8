"""Reads CSV and TSV files that list images or rename classes. The delimiter and the header row are detected."""

import csv
import io
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from firmware_gen.datasets.image_record import SPLIT_NAMES, normalize_label
from firmware_gen.datasets.image_resolver import ImageResolver, join_path
from firmware_gen.datasets.label_columns import (
    LABEL_HEADINGS,
    NotAnImageTableError,
    Row,
    find_column,
    get_cell,
    normalize_heading,
    read_labels,
    read_one_hot_labels,
)
from firmware_gen.datasets.scan_result import ScanResult
from firmware_gen.imaging.preprocessing import is_image_name
from firmware_gen.utils.errors import InputError

TABLE_SUFFIXES = (".csv", ".tsv")
ROBOFLOW_FILE = "_classes.csv"
DELIMITERS = ",;\t"
# The number of leading rows that are examined to detect the delimiter, and to find a header that has an ID column.
SAMPLE_ROW_COUNT = 50
MAX_TABLE_BYTES = 2**30
ID_HEADINGS = ("imageid", "imagename", "image", "img", "filename", "file", "idcode", "id")
# A column with one of these headings is the split column only if one of its cells is the name of a split.
AMBIGUOUS_SPLIT_HEADINGS = ("set", "subset", "dataset", "partition", "phase", "stage", "usage", "fold")
LABEL_MAP_HEADINGS = {("old", "new"), ("from", "to"), ("source", "target")}


@dataclass(frozen=True)
class ImageTable:
    scan_result: ScanResult
    # The lowercase headings of the label columns. Empty if the table has no header row.
    label_headings: frozenset[str]


class _TableContent(NamedTuple):
    headings: list[str]
    data_rows: list[Row]
    image_column: int
    # Whether the image column has IDs without file extensions.
    has_bare_ids: bool


def is_table_name(name: str) -> bool:
    return name.lower().endswith(TABLE_SUFFIXES)


def read_image_table(path: Path) -> ImageTable:
    """Return the images that the table at `path` lists, with their labels and their optional splits and groups.

    A group identifies images of the same subject, which must stay in one split.
    """
    resolver = ImageResolver(path)
    content = _read_table_content(path, resolver)
    headings, rows, image_column, _ = content
    if path.name == ROBOFLOW_FILE:
        # In Roboflow's format, every column except the image column is a class, even one named "label" or "group".
        split_column = group_column = None
        label_columns = [column for column, heading in enumerate(headings) if heading and column != image_column]
        row_labels = read_one_hot_labels(path, headings, rows, label_columns)
    else:
        split_column, group_column = _find_split_column(headings, rows), find_column(headings, ["group"])
        label_columns, row_labels = read_labels(path, headings, rows, (image_column, split_column, group_column))
    splits = [_read_split(path, row, split_column) for row in rows]
    image_paths = [_resolve_image(row, content, resolver, split) for row, split in zip(rows, splits, strict=True)]
    # A multi-label table may have one row for each of an image's classes.
    labels_by_path: dict[Path, set[str]] = defaultdict(set)
    for image_path, labels in zip(image_paths, row_labels, strict=True):
        labels_by_path[image_path] |= labels
    scan_result = ScanResult(label_files=[path])
    for row, image_path, split in zip(rows, image_paths, splits, strict=True):
        scan_result.add_image(image_path, labels_by_path[image_path], split, get_cell(row.cells, group_column))
    return ImageTable(scan_result, frozenset(get_cell(headings, column).lower() for column in label_columns) - {""})


def read_label_map(path: Path) -> dict[str, str]:
    """Return a dict from old class name to new name. An empty new name means that the class is excluded."""
    renames: dict[str, str] = {}
    for index, row in enumerate(_read_rows(path, lambda _cells: 1)):
        old_name, new_name, *extra_cells = *map(normalize_label, row.cells), ""
        if index == 0 and (old_name.lower(), new_name.lower()) in LABEL_MAP_HEADINGS:
            continue
        if len(row.cells) < 2 or not old_name or any(extra_cells) or renames.setdefault(old_name, new_name) != new_name:
            raise InputError(
                f"Row {row.number} of {path} must have two cells: a class name that no other row renames, and its new "
                "name."
            )
    return renames


def _read_table_content(path: Path, resolver: ImageResolver) -> _TableContent:
    """Locate the header row and the image column. Title rows above the header are dropped."""

    def score_cell(cell: str) -> int:
        """Return 2 if `cell` names an existing image, 1 if it names a missing one or is an ID heading, or else 0."""
        if is_image_name(cell):
            return 2 if resolver.find_image(cell) else 1
        return int(normalize_heading(cell) in ID_HEADINGS)

    rows = _read_rows(path, lambda cells: max(map(score_cell, cells)))
    first_image_index = next((index for index, row in enumerate(rows) if any(map(is_image_name, row.cells))), None)
    if first_image_index is not None:
        cells = rows[first_image_index].cells
        candidate_columns = [column for column, cell in enumerate(cells) if is_image_name(cell)]
        image_column = max(candidate_columns, key=lambda column: score_cell(cells[column]))
        # A row between the header and the first image is an invalid data row. It is kept, so that it raises an error.
        header_indices = [
            index for index in range(first_image_index) if find_column(rows[index].cells, LABEL_HEADINGS) is not None
        ]
        start = header_indices[-1] + 1 if header_indices else first_image_index
        return _TableContent(rows[start - 1].cells if start else [], rows[start:], image_column, has_bare_ids=False)
    # An ID without an extension is indistinguishable from other text, so its column is identified by its heading.
    for index, header in enumerate(rows[:SAMPLE_ROW_COUNT]):
        id_column, data_rows = find_column(header.cells, ID_HEADINGS), rows[index + 1 :]
        if id_column is not None and any(resolver.find_image(get_cell(row.cells, id_column)) for row in data_rows):
            return _TableContent(header.cells, data_rows, id_column, has_bare_ids=True)
    raise NotAnImageTableError(
        f"{path} lists no images. It needs a column of paths, such as cats/1.jpg, and a column of labels."
    )


def _find_split_column(headings: list[str], rows: list[Row]) -> int | None:
    """Return the index of the column that holds each image's split, or None. A column named "split" is preferred."""
    if (column := find_column(headings, ["split"])) is not None:
        return column
    for column, heading in enumerate(headings):
        if normalize_heading(heading) in AMBIGUOUS_SPLIT_HEADINGS and any(
            get_cell(row.cells, column).lower() in SPLIT_NAMES for row in rows
        ):
            return column
    return None


def _read_split(path: Path, row: Row, column: int | None) -> str | None:
    name = get_cell(row.cells, column)
    if name and name.lower() not in SPLIT_NAMES:
        raise InputError(f"Row {row.number} of {path} has the split {name!r}. Use train, val, test or an empty cell.")
    return SPLIT_NAMES.get(name.lower())


def _resolve_image(row: Row, content: _TableContent, resolver: ImageResolver, split: str | None) -> Path:
    cell = get_cell(row.cells, content.image_column)
    if not cell:
        raise InputError(f"Row {row.number} of {resolver.table_path} has no path.")
    if path := resolver.find_image(cell, split):
        return path
    if content.has_bare_ids:
        raise InputError(f"Row {row.number} of {resolver.table_path} has the ID {cell!r}, but no image has that name.")
    if not is_image_name(cell):
        raise InputError(f"Row {row.number} of {resolver.table_path} lists {cell!r}, which has no image extension.")
    # A missing file is reported later, together with all other unreadable files.
    return join_path(resolver.directory, cell)


def _read_rows(path: Path, score_row: Callable[[list[str]], int]) -> list[Row]:
    """Return the non-blank rows of the table at `path`.

    The first SAMPLE_ROW_COUNT rows are parsed with each of DELIMITERS, and the delimiter with the highest sum of
    `score_row` is used. Rows with only one cell are not scored.
    """
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise InputError(f"{path} exceeds {MAX_TABLE_BYTES >> 30} GiB, the limit for a table.")

    def parse_rows(delimiter: str, max_row_count: int | None = None) -> list[Row]:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        rows = (Row(number, [cell.strip() for cell in cells]) for number, cells in enumerate(reader, 1))
        return list(islice((row for row in rows if any(row.cells)), max_row_count))

    def score_delimiter(delimiter: str) -> int:
        return sum(score_row(row.cells) for row in parse_rows(delimiter, SAMPLE_ROW_COUNT) if len(row.cells) > 1)

    try:
        text = path.read_bytes().decode("utf-8-sig")
        return parse_rows(max(DELIMITERS, key=score_delimiter))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8, so its encoding is ambiguous. Save it as 'CSV UTF-8'.") from error
    except csv.Error as error:
        raise InputError(f"{path} is not a valid CSV file: {error}.") from error
