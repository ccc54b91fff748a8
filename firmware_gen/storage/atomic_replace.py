"""Replaces a set of files in a directory atomically, even if the process is interrupted or killed.

The new files are staged inside the directory. All the renames that install them are recorded in a journal file before
any rename is made. While the journal exists, the replacement is incomplete and can be rolled back.
"""

import hashlib
import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock

from firmware_gen.storage.files import read_record, write_record
from firmware_gen.utils.app_directories import get_cache_directory
from firmware_gen.utils.errors import InputError

# The staging area is inside the directory, so that no rename crosses a file system boundary.
STAGING_DIRECTORY = ".generating"
JOURNAL_PATH = f"{STAGING_DIRECTORY}/moves.json"


@dataclass(frozen=True)
class Rename:
    """One journal entry. Both paths are relative to the directory, and `target` does not exist before the rename."""

    source: str
    target: str
    # The hash of the renamed file, or None. If `target` no longer has this hash, a rollback skips this entry.
    sha256: str | None = None


def compute_file_sha256(path: Path) -> str | None:
    """Return the hexadecimal SHA-256 of `path`, or None if it is not a regular file."""
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() and not path.is_symlink() else None


def create_directory_lock(directory: Path) -> FileLock:
    """Return the inter-process lock for changes to `directory`, without acquiring it."""
    return FileLock(get_cache_directory("locks") / hashlib.sha256(os.fsencode(directory.resolve())).hexdigest())


def replace_files(
    directory: Path,
    source_directory: Path,
    additions: Mapping[str, str | None],
    removals: Mapping[str, str | None],
    *,
    keep_source: bool = False,
) -> None:
    """Remove and add files in `directory`, all or nothing. The caller must hold the directory's lock.

    All paths are relative POSIX paths, and each mapping is applied in its iteration order, `removals` first.
    `removals` maps a path to its backup path in `directory`, or to None to delete it. Missing paths are ignored.
    `additions` maps a path in `source_directory` to its SHA-256 (see `Rename.sha256`) or to None. Each file is moved,
    or copied if `keep_source` is set, and overwrites any file at the same path.
    """
    roll_back_replacement(directory)
    try:
        stage_file = shutil.copy if keep_source else shutil.move
        for name in additions:
            staged_path = directory / STAGING_DIRECTORY / "new" / name
            staged_path.parent.mkdir(parents=True, exist_ok=True)
            stage_file(source_directory / name, staged_path)
        renames = _plan_renames(directory, additions, removals)
        write_record(directory / JOURNAL_PATH, {"moves": list(map(asdict, renames))})
        for rename in renames:
            _rename_path(directory / rename.source, directory / rename.target)
        # Deleting the journal commits the replacement.
        (directory / JOURNAL_PATH).unlink()
        _remove_empty_parents(directory, (rename.source for rename in renames))
    finally:
        roll_back_replacement(directory)


def roll_back_replacement(directory: Path) -> None:
    """Undo an incomplete replacement, if any, and delete the staging area. The caller must hold the lock."""
    if (directory / JOURNAL_PATH).exists():
        renames = [Rename(**fields) for fields in read_record(directory / JOURNAL_PATH)["moves"]]
        try:
            for rename in reversed(renames):
                _undo_rename(directory, rename)
            _remove_empty_parents(directory, (rename.target for rename in renames))
            (directory / JOURNAL_PATH).unlink()
        except OSError as error:
            raise InputError(
                f"{directory} is partly replaced, and the rollback failed: {error}. "
                "Fix that error and run the command again."
            ) from error
    shutil.rmtree(directory / STAGING_DIRECTORY, ignore_errors=True)


def recover_directory(directory: Path) -> None:
    """Roll back a replacement that a killed process left incomplete. The caller must not hold the lock."""
    if (directory / JOURNAL_PATH).exists():
        with create_directory_lock(directory):
            roll_back_replacement(directory)


def _plan_renames(
    directory: Path, additions: Mapping[str, str | None], removals: Mapping[str, str | None]
) -> list[Rename]:
    # An added file overwrites nothing if its path or one of its parent directories is in `removals`.
    overwritten = [
        name for name in additions if not any(path.as_posix() in removals for path in (Path(name), *Path(name).parents))
    ]
    renames = [
        Rename(name, removals.get(name) or f"{STAGING_DIRECTORY}/old/{name}")
        for name in (*removals, *overwritten)
        if os.path.lexists(directory / name)
    ]
    return renames + [Rename(f"{STAGING_DIRECTORY}/new/{name}", name, sha256) for name, sha256 in additions.items()]


def _undo_rename(directory: Path, rename: Rename) -> None:
    source, target = directory / rename.source, directory / rename.target
    if not os.path.lexists(target):
        return
    if not (_is_inside(directory, rename.source) and _is_inside(directory, rename.target)):
        if os.path.lexists(source):
            # `source` still exists, so this rename was never made. In a valid journal, such an entry resolves outside
            # `directory` if one of its parents is a symbolic link that an earlier entry would have moved away.
            return
        # The journal in a downloaded directory is untrusted. It must not be able to move the user's other files.
        raise InputError(f"{directory / JOURNAL_PATH} names a path outside {directory}: {source} or {target}.")
    if not source.is_symlink():
        # Later renames may have created directories at `source`, which are now empty.
        for path, _, _ in os.walk(source, topdown=False):
            with suppress(OSError):
                Path(path).rmdir()
    if not os.path.lexists(source) and (rename.sha256 is None or rename.sha256 == compute_file_sha256(target)):
        _rename_path(target, source)


def _is_inside(directory: Path, name: str) -> bool:
    """Return whether the path `name` is inside `directory`, after resolving any symbolic links among its parents."""
    return ".." not in Path(name).parts and (directory / name).parent.resolve().is_relative_to(directory.resolve())


def _rename_path(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.rename(target)


def _remove_empty_parents(directory: Path, names: Iterable[str]) -> None:
    for name in names:
        with suppress(OSError):
            for parent in Path(name).parents[:-1] if _is_inside(directory, name) else ():
                (directory / parent).rmdir()
