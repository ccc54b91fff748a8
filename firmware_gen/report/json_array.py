"""Writes a JSON array one element at a time, so that memory does not grow with the element count."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, repeat
from pathlib import Path

from firmware_gen.storage.files import open_atomic


@contextmanager
def open_json_array_writer(path: Path) -> Iterator[Callable[[object], object]]:
    """Yield a function that appends one element to the array in `path`. The file is replaced atomically."""
    separators = chain([b"\n"], repeat(b",\n"))
    with open_atomic(path) as file:
        file.write(b"[")
        yield lambda element: file.write(next(separators) + json.dumps(element).encode())
        file.write(b"\n]\n")
