"""Reads the class names of a third-party model, from a label file or from the TFLite metadata."""

import codecs
import json
import re
from pathlib import Path

from firmware_gen.tflite.graph import Graph
from firmware_gen.tflite.standard_metadata import read_label_file
from firmware_gen.utils.errors import InputError

MAX_LABEL_FILE_BYTES = 2**24
# Matches "0 cat", "0: cat" and "0,cat".
INDEXED_LINE_PATTERN = re.compile(r"(\d{1,9})(?:\s*[:,]\s*|\s+)(\S.*)")


def read_labels(path: str | Path) -> list[str]:
    """Return the class names in a text or JSON file, in class index order."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_LABEL_FILE_BYTES + 1)
        if len(content) > MAX_LABEL_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_LABEL_FILE_BYTES >> 20} MiB")
        return _parse_labels(content)
    except UnicodeDecodeError as error:
        raise InputError(f"--labels {path} is not UTF-8 text.") from error
    except (ValueError, OSError) as error:
        raise InputError(f"--labels {path} cannot be read: {getattr(error, 'strerror', error)}.") from error


def read_embedded_labels(graph: Graph, tflite_content: bytes, class_count: int) -> list[str] | None:
    """Return the class names that are packed into a .tflite file, or None unless there are `class_count` of them.

    The count is checked because a detector's label file, for example, does not name the elements of its output.
    """
    try:
        labels = _parse_labels(read_label_file(graph, tflite_content, MAX_LABEL_FILE_BYTES))
    except ValueError:
        return None
    return labels if labels and len(labels) == class_count else None


def _parse_labels(content: bytes) -> list[str]:
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if is_utf16 else "utf-8-sig").strip()
    if re.match(r'[\[{]\s*"', text):
        return _convert_json_labels(json.loads(text))
    lines = [line.strip() for line in re.split(r"[\r\n]", text) if line.strip()]
    name_by_index = {int(match[1]): match[2] for match in map(INDEXED_LINE_PATTERN.fullmatch, lines) if match}
    # Leading numbers are indices only if they are exactly 0 to n - 1. Otherwise they are part of a name: "10 euros".
    return (
        [name for _, name in sorted(name_by_index.items())] if set(name_by_index) == set(range(len(lines))) else lines
    )


def _convert_json_labels(names: list[object] | dict[str, object]) -> list[str]:
    """Return the names from a JSON list, a map from index to name, or a map from name to index."""
    if isinstance(names, dict):
        # Keras and PyTorch both map names to indices.
        name_by_index = {str(value): key for key, value in names.items() if isinstance(value, int)} or names
        names = [name_by_index.get(str(index)) for index in range(len(names))]
    if not all(isinstance(name, str) for name in names):
        raise ValueError("its JSON is neither a list of names nor a map between names and consecutive indices from 0")
    return list(map(str, names))
