"""Converts file names from other platforms to names that are valid on Windows."""

import hashlib
import re
import sys
from pathlib import PurePosixPath

IS_WINDOWS = sys.platform == "win32"
# Windows limits a full path to 260 characters. This limit on the file name leaves the rest for its directories.
MAX_WINDOWS_NAME_LENGTH = 100
FORBIDDEN_ON_WINDOWS = re.compile(
    r"""
    [<>:"/\\|?*\x00-\x1f]
    | [. ]\Z
    | \A(?=(con|prn|aux|nul|com[1-9]|lpt[1-9])\ *(\.|\Z)).  # A reserved device name, with any extension.
    """,
    re.VERBOSE | re.IGNORECASE,
)


def escape_file_name(name: str) -> str:
    """Percent-encode each character of `name` that Windows forbids: `a?.jpg` becomes `a%3F.jpg`."""
    return FORBIDDEN_ON_WINDOWS.sub(lambda match: f"%{ord(match[0]):02X}", name)


class PathSanitizer:
    """Maps the paths in one archive or repository to distinct, valid local paths. Paths change only on Windows."""

    def __init__(self) -> None:
        self._original_by_lowercase_path: dict[str, PurePosixPath] = {}

    def __call__(self, path: PurePosixPath) -> PurePosixPath:
        if not IS_WINDOWS:
            return path
        escaped = PurePosixPath(*map(escape_file_name, path.parts))
        is_too_long = len(escaped.name) > MAX_WINDOWS_NAME_LENGTH
        # The file system is case-insensitive, so paths that differ only in case collide.
        if is_too_long or self._original_by_lowercase_path.setdefault(str(escaped).lower(), path) != path:
            path_hash = hashlib.sha256(str(path).encode(errors="backslashreplace")).hexdigest()[:8]
            # 20 characters are reserved for the hash and the extension.
            return escaped.with_name(f"{escaped.stem[: MAX_WINDOWS_NAME_LENGTH - 20]}-{path_hash}{escaped.suffix}")
        return escaped
