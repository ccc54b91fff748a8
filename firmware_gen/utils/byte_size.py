"""Parses byte sizes such as "64K" in command-line options, training recipes and board files."""

import re
from typing import Annotated

from pydantic import BeforeValidator

from firmware_gen.utils.errors import InputError

UNIT_BYTES = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30}


def parse_size(size: object) -> int:
    """Return `size` in bytes. `size` is an integer, optionally followed by a 1024-based unit such as K, MB or GiB."""
    if not (match := re.fullmatch(r"(\d+) ?(?:([kmg])i?)?b?", str(size).lower())):
        raise ValueError(f"{size!r} is not a size such as 65536, 64K or 2M")
    return int(match[1]) * UNIT_BYTES[match[2] or ""]


def parse_size_option(option_name: str, size: int | str | None) -> int | None:
    """Return `size` in bytes, or None for None. For an invalid `size`, raise an `InputError` naming `option_name`."""
    try:
        return None if size is None else parse_size(size)
    except ValueError as error:
        raise InputError(f"{option_name}: {error}.") from error


# A pydantic field type that accepts what `parse_size` accepts.
ByteSize = Annotated[int, BeforeValidator(parse_size)]
