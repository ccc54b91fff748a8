"""Terminal output: status messages, progress bars and tables."""

import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text


class _EscapingConsole(Console):
    def escape_unencodable(self, text: str) -> str:
        """Backslash-escape the characters that the terminal cannot encode, such as those of a non-UTF-8 file name."""
        return text.encode(self.encoding, "backslashreplace").decode(self.encoding)

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(self.escape_unencodable(text), **options)


# Markup is disabled so that brackets in class and file names are printed literally. Under torchrun, only rank 0 prints.
console = _EscapingConsole(
    markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=os.getenv("RANK", "0") != "0"
)
if not console.is_terminal:
    console.width = 200
print_status = console.print


def quote_argument(argument: str | Path) -> str:
    """Return `argument` quoted for the user's shell. Windows's cmd.exe accepts only double quotes."""
    if sys.platform == "win32":
        return str(argument) if re.fullmatch(r"[\w.:/\\-]+", str(argument)) else f'"{argument}"'
    return shlex.quote(str(argument))


def create_progress_bar() -> Progress:
    """Return a progress bar that is erased when it finishes, and is disabled if the output is not a terminal."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("left"),
        console=console,
        transient=True,
        refresh_per_second=2,
        disable=not console.is_terminal,
    )


def track_progress[Item](items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """Yield `items` while showing a progress bar. `total` is the item count, for an iterable without a length."""
    with create_progress_bar() as progress_bar:
        yield from progress_bar.track(items, total, description=console.escape_unencodable(description))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], numeric_columns: Sequence[int] = ()) -> None:
    """Print a table without borders. The columns whose indices are in `numeric_columns` are right-aligned."""
    table = Table(box=None, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="right" if index in numeric_columns else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console.print(table)


@contextmanager
def suppress_status() -> Iterator[None]:
    """Discard status messages and progress bars until the context exits."""
    was_quiet, console.quiet = console.quiet, True
    try:
        yield
    finally:
        console.quiet = was_quiet
