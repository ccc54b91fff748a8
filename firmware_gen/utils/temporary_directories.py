"""Temporary directories that a later command cleans up if the process that created them is killed.

Each directory has a sibling lock file. The process acquires the lock before it creates the directory, and releases it
after it has removed the directory. The operating system releases the lock when the process dies, so a directory whose
lock is free has been abandoned.
"""

import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from pathlib import Path

from filelock import FileLock

TOKEN_BYTES = 8
LOCK_SUFFIX = ".lock"
# Earlier releases created no lock file. A directory without one is considered abandoned after this idle time.
LOCKLESS_IDLE_SECONDS = 24 * 3600


class DirectoryPrefix(StrEnum):
    """The name prefixes of a scratch directory, an unfinished cache entry, and a training run that is being staged."""

    SCRATCH = "qat-scratch-"
    CACHE_ENTRY = ".partial-"
    RUN = ".preparing-"


# A directory without a lock file is removed only if it contains a file that matches one of these patterns, because the
# user may have created a directory with a similar name.
LOCKLESS_CONTENT_GLOBS = {DirectoryPrefix.CACHE_ENTRY: ("*",), DirectoryPrefix.RUN: ("settings.json", "backbone.json")}


@contextmanager
def create_temporary_directory(
    parent: Path | None = None, prefix: DirectoryPrefix = DirectoryPrefix.SCRATCH
) -> Iterator[Path]:
    """Yield a new directory in `parent` (default: the system's temporary directory), and remove it on exit."""
    parent = (parent or Path(tempfile.gettempdir())).absolute()
    remove_abandoned_directories(parent, prefix)
    directory = parent / f"{prefix}{secrets.token_hex(TOKEN_BYTES)}"
    lock = _create_lock(directory)
    try:
        # A file system may not support locks. Other processes then cannot lock the directory either, so they keep it.
        with suppress(OSError):
            lock.acquire()
        directory.mkdir(mode=0o700)
        yield directory
    finally:
        _remove_and_release(directory, lock)


def remove_abandoned_directories(parent: Path, prefix: DirectoryPrefix) -> None:
    """Remove the temporary directories in `parent` that no process uses. Failures are left for a later call."""
    for path in list(parent.glob(f"{prefix}*")):
        name = path.name.removeprefix(prefix)
        # filelock's Timeout, raised for a directory in use, is an OSError.
        with suppress(OSError):
            if re.fullmatch(rf"[0-9a-f]{{{2 * TOKEN_BYTES}}}{re.escape(LOCK_SUFFIX)}", name):
                lock = _create_lock(directory := path.with_suffix(""))
                lock.acquire(blocking=False)
                _remove_and_release(directory, lock)
            # Earlier releases used `tempfile`, whose random names match this pattern.
            elif re.fullmatch(r"[a-z0-9_]{8}", name) and _is_idle_lockless_directory(path, prefix):
                shutil.rmtree(path)


def _create_lock(directory: Path) -> FileLock:
    return FileLock(f"{directory}{LOCK_SUFFIX}", thread_local=False, fallback_to_soft=False)


def _remove_and_release(directory: Path, lock: FileLock) -> None:
    """Remove `directory` and its lock file. If the directory remains, so does the lock file, for a later retry."""
    try:
        shutil.rmtree(directory, ignore_errors=True)
        # Unlink the lock file before releasing it. After the release, a process that is about to create `directory`
        # could hold the lock. Windows cannot unlink an open file, so on Windows filelock unlinks it on release.
        if not directory.exists():
            with suppress(OSError):
                Path(lock.lock_file).unlink()
    finally:
        lock.release()


def _is_idle_lockless_directory(directory: Path, prefix: DirectoryPrefix) -> bool:
    if not any(any(directory.glob(pattern)) for pattern in LOCKLESS_CONTENT_GLOBS.get(prefix, ())):
        return False
    last_modified = max(path.lstat().st_mtime for path in (directory, *directory.rglob("*")))
    return time.time() - last_modified > LOCKLESS_IDLE_SECONDS
