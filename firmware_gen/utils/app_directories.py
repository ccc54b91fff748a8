"""The default directory for training runs, and the per-user cache directory."""

import os
from collections.abc import Callable
from pathlib import Path

import platformdirs

from firmware_gen.utils.temporary_directories import DirectoryPrefix, create_temporary_directory

RUNS_DIRECTORY = Path("runs")


def get_cache_root() -> Path:
    """Return $QAT_CACHE if it is set, and otherwise the platform's cache directory for `qat`."""
    return Path(os.getenv("QAT_CACHE") or platformdirs.user_cache_path("qat")).resolve()


def get_cache_directory(category: str) -> Path:
    """Return the subdirectory `category` of the cache root, and create it if it does not exist."""
    directory = get_cache_root() / category
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def get_or_create_cache_entry(category: str, name: str, populate: Callable[[Path], None]) -> Path:
    """Return the cache directory `category`/`name`. If it does not exist, `populate` is called to write its files.

    `populate` writes to a temporary directory that is then renamed, so an incomplete entry is never visible.
    """
    entry = get_cache_directory(category) / name
    if not entry.exists():
        with create_temporary_directory(entry.parent, DirectoryPrefix.CACHE_ENTRY) as temporary_directory:
            (partial_entry := temporary_directory / name).mkdir()
            populate(partial_entry)
            if not entry.exists():  # A concurrent process may have created the entry.
                partial_entry.rename(entry)
    return entry
