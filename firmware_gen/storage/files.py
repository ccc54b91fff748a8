"""Atomic file writes, and reading and writing of records. A record is a JSON object with a format version."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from firmware_gen.storage.formats import add_format_version, decode_record


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` when the `with` block ends. After an exception, `path` is unchanged."""
    partial_path = path.with_name(path.name + ".partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically."""
    with open_atomic(path) as file:
        file.write(content)


def write_json(path: Path, content: object) -> None:
    """Write `content` to `path` atomically, as JSON without a format version."""
    write_bytes(path, json.dumps(content, indent=1).encode() + b"\n")


def write_record(path: Path, fields: dict[str, Any]) -> None:
    """Write `fields` to `path` atomically, as a JSON object with the current format version."""
    write_json(path, add_format_version(fields))


def read_record(path: Path) -> dict[str, Any]:
    """Return the fields of the record in `path`, after checking and removing its format version."""
    return decode_record(path.read_bytes(), path)
