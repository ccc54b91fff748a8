"""Writes results as a CSV file that is safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from firmware_gen.storage.files import open_atomic

# A spreadsheet evaluates a cell that starts with one of these characters, even if the cell is quoted. Some East Asian
# locales accept the full-width forms too.
FORMULA_PREFIXES = tuple("=+-@\uff1d\uff0b\uff0d\uff20")

type Row = Mapping[str, object]


def write_csv(path: Path, column_names: Sequence[str], rows: Iterable[Row]) -> None:
    """Write the entries `column_names` of each of `rows` to `path`."""
    with open_csv_writer(path, column_names) as write_row:
        for row in rows:
            write_row(row)


@contextmanager
def open_csv_writer(path: Path, column_names: Sequence[str]) -> Iterator[Callable[[Row], object]]:
    """Yield a function that appends the entries `column_names` of a row. The UTF-8 file is replaced atomically."""
    with open_atomic(path) as file:

        def write_cells(values: Iterable[object]) -> None:
            line = io.StringIO()
            csv.writer(line).writerow(map(_format_cell, values))
            # A file name that is not UTF-8 contains surrogates.
            file.write(line.getvalue().encode(errors="backslashreplace"))

        write_cells(column_names)
        yield lambda row: write_cells(row[name] for name in column_names)


def _format_cell(value: object) -> object:
    """Return a Boolean as "true" or "false", and prefix an apostrophe to text that a spreadsheet would evaluate."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str) and value.lstrip().startswith(FORMULA_PREFIXES):
        return f"'{value}"
    return value
