"""Formats Python values as C source. Text from a user's model is escaped, so that it cannot inject code."""

import re
from enum import Enum

import numpy as np

from firmware_gen.utils.arrays import Array

LINE_WIDTH = 120
MAX_IDENTIFIER_LENGTH = 48
MAX_COMMENT_LENGTH = 96
# Printable ASCII, except the quote, the backslash, and `?`, which could start a trigraph.
_UNESCAPED_BYTES = frozenset(range(0x20, 0x7F)) - frozenset(b'"\\?')


def format_c_string(text: str) -> str:
    """Return `text` as a UTF-8 string literal."""
    # An octal escape ends after three digits, whereas a hexadecimal one would consume any digits that follow it.
    characters = (chr(byte) if byte in _UNESCAPED_BYTES else f"\\{byte:03o}" for byte in text.encode(errors="replace"))
    return '"' + "".join(characters) + '"'


def sanitize_c_comment(text: str) -> str:
    """Return the last `MAX_COMMENT_LENGTH` characters of `text`, with `_` for each that is unsafe in a C comment."""
    return re.sub(r"[^A-Za-z0-9 _.,:;/()\[\]-]", "_", text)[-MAX_COMMENT_LENGTH:]


def make_c_identifier(text: str) -> str:
    """Return `text` in snake case, limited to its last `MAX_IDENTIFIER_LENGTH` characters.

    The result may start with a digit, so the caller must add a prefix.
    """
    return re.sub(r"[^A-Za-z0-9]+", "_", text)[-MAX_IDENTIFIER_LENGTH:].strip("_").lower()


def format_c_number(value: int) -> str:
    """Return `value` in decimal. For an enum member, return its name, because the C runtime defines the same name."""
    return value.name if isinstance(value, Enum) else str(int(value))


def format_c_array(values: Array | bytes) -> str:
    """Return the elements of an array initializer, without braces, in indented lines."""
    array = np.frombuffer(values, np.uint8) if isinstance(values, bytes | bytearray) else values.ravel()
    literals = list(map(str, array.tolist()))
    # A literal takes about 3 digits per byte, plus a sign, a comma and a space.
    literals_per_line = LINE_WIDTH // (3 + 3 * array.itemsize)
    lines = (literals[start : start + literals_per_line] for start in range(0, len(literals), literals_per_line))
    return "".join(f"\n    {', '.join(line)}," for line in lines) + "\n"
