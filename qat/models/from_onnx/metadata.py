"""Reads the class order that an exporter stored in an ONNX file's metadata."""

import ast
import json
import re
from contextlib import suppress

import onnx

# In order of precedence. Ultralytics writes `names`, and RapidAI writes `character`.
LABEL_KEYS = (
    *("names", "class_names", "classnames", "classes", "labels", "class_labels", "classlabels", "label_names"),
    *("id2label", "idx_to_class", "label2id", "class_to_idx", "class_indices", "categories", "character"),
)


def get_labels(model: onnx.ModelProto) -> list[str] | None:
    """Return the class names in output order, or None if no metadata entry holds a list of distinct names."""
    metadata = {re.sub(r"[ .-]", "_", entry.key.lower()): entry.value for entry in model.metadata_props}
    candidates = (_parse_labels(metadata[key]) for key in LABEL_KEYS if key in metadata)
    return next((labels for labels in candidates if labels and len(set(labels)) == len(labels)), None)


def _parse_labels(text: str) -> list[str] | None:
    value = _parse_literal(text.strip())
    if isinstance(value, dict):
        # A dict maps either names to indices or indices to names. Names can be numerals, so check the types.
        is_by_name = all(isinstance(name, str) and isinstance(index, int) for name, index in value.items())
        pairs = [(index, name) for name, index in value.items()] if is_by_name else value.items()
        by_index = {str(index): name for index, name in pairs}
        value = [by_index.get(str(index)) for index in range(len(value))]
    if isinstance(value, list | tuple) and all(isinstance(name, str | int) for name in value):
        return [str(name) for name in value]
    return None


def _parse_literal(text: str) -> object:
    """Parse JSON, a Python literal, or names separated by newlines, commas or semicolons."""
    if not text.startswith(("{", "[", "(")):
        separator = next((separator for separator in "\n,;" if separator in text), None)
        return separator and [name.strip() for name in text.split(separator) if name.strip()]
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text)
    return None
