"""Installs a built firmware in its output directory atomically. User files are backed up before being replaced."""

import json
import os
from itertools import count
from pathlib import Path

from firmware_gen.project.firmware import REPORT_FILE_NAME, Firmware
from firmware_gen.storage.atomic_replace import (
    STAGING_DIRECTORY,
    compute_file_sha256,
    create_directory_lock,
    recover_directory,
    replace_files,
    roll_back_replacement,
)
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.terminal import print_status

BACKUP_ROOT = "kept"
# These subdirectories identify a firmware directory whose build report (report.json) is missing or corrupt.
MARKER_DIRECTORIES = ("include", "harness", "tflm")
MAX_LISTED_BACKUPS = 12

# Maps a POSIX path, relative to the firmware directory, to the file's SHA-256, or to None if that is unknown.
FileHashes = dict[str, str | None]


def compute_file_hashes(directory: Path) -> FileHashes:
    paths = (path for path in sorted(directory.rglob("*")) if path.is_file())
    return {path.relative_to(directory).as_posix(): compute_file_sha256(path) for path in paths}


def require_replaceable(output_directory: Path) -> None:
    """Raise an `InputError` unless `output_directory` is missing, empty or a firmware directory."""
    recover_directory(output_directory)
    _read_generated_hashes(output_directory)


def install_firmware(build_directory: Path, output_directory: Path) -> None:
    """Replace the generated files in `output_directory` with the files in `build_directory`.

    If a file to be replaced was edited or added by the user, it is moved to a new directory `kept/<number>`.
    """
    existed = output_directory.exists()
    try:
        with create_directory_lock(output_directory):
            roll_back_replacement(output_directory)
            _replace_generated_files(build_directory, output_directory)
    finally:
        if not existed and output_directory.is_dir() and not any(output_directory.iterdir()):
            output_directory.rmdir()


def _replace_generated_files(build_directory: Path, output_directory: Path) -> None:
    old_hashes, new_hashes = _read_generated_hashes(output_directory), compute_file_hashes(build_directory)
    displaced = _find_displaced_paths(output_directory, old_hashes, new_hashes)
    user_paths = [
        name
        for name in displaced
        if not _has_any_hash(output_directory / name, old_hashes.get(name), new_hashes.get(name))
    ]
    backup_directory = _choose_backup_directory(output_directory)
    # The build report is removed first and added last, so it never describes a mixture of old and new files.
    removals = {
        name: f"{backup_directory}/{name}" if name in user_paths else None
        for name in sorted(displaced, key=lambda name: name != REPORT_FILE_NAME)
    }
    additions = {name: new_hashes[name] for name in sorted(new_hashes, key=lambda name: name == REPORT_FILE_NAME)}
    replace_files(output_directory, build_directory, additions, removals, keep_source=True)
    if user_paths:
        _report_backups(user_paths, output_directory / backup_directory, has_hashes=None not in old_hashes.values())


def _read_generated_hashes(directory: Path) -> FileHashes:
    """Return the files that the previous build generated in `directory`, with their hashes at that time."""
    if _is_json_file(directory / REPORT_FILE_NAME):
        firmware = Firmware(directory)
        hashes: FileHashes = {name: firmware.report.file_sha256.get(name) for name in firmware.report.files}
        # `report.files` omits these two files. They describe the old firmware, so they must be removed with it.
        reports = directory / REPORT_FILE_NAME, firmware.verification_page
        return hashes | {path.name: compute_file_sha256(path) for path in reports if path.exists()}
    if not directory.exists():
        return {}
    if directory.is_dir() and all(path.name == STAGING_DIRECTORY for path in directory.iterdir()):
        return {}
    if all((directory / name).is_dir() for name in MARKER_DIRECTORIES):
        return {REPORT_FILE_NAME: None}
    raise InputError(f"{directory} exists and is not a firmware directory. Pass a different --out.")


def _is_json_file(path: Path) -> bool:
    try:
        json.loads(path.read_bytes())
    except ValueError, FileNotFoundError, NotADirectoryError:
        return False
    return True


def _find_displaced_paths(directory: Path, old_hashes: FileHashes, new_hashes: FileHashes) -> list[str]:
    """Return the previously generated paths, and any other path that conflicts with a new file.

    The result never contains a path that is outside `directory` or is reached through a symbolic link.
    """
    old_names = [name for name in old_hashes if not Path(name).anchor and ".." not in Path(name).parts]
    displaced = {name for name in old_names if _find_conflict(directory, name) == name}
    displaced |= {conflict for name in new_hashes if (conflict := _find_conflict(directory, name))}
    # A path inside a displaced directory moves with that directory.
    return sorted(name for name in displaced if displaced.isdisjoint(map(Path.as_posix, Path(name).parents)))


def _find_conflict(directory: Path, name: str) -> str | None:
    """Return the existing path that prevents creating `name`: a parent that is a file or a link, or `name` itself."""
    for parent in reversed(Path(name).parents[:-1]):
        if (directory / parent).is_symlink() or (directory / parent).is_file():
            return parent.as_posix()
    return name if os.path.lexists(directory / name) else None


def _has_any_hash(path: Path, *hashes: str | None) -> bool:
    sha256 = compute_file_sha256(path)
    return sha256 is not None and sha256 in hashes


def _choose_backup_directory(directory: Path) -> str:
    """Return the first unused `kept/<number>`. If `kept` is a file or a link, use `kept_`, then `kept__`, and so on."""
    root_names = (BACKUP_ROOT + "_" * underscore_count for underscore_count in count())
    root = next(name for name in root_names if _find_conflict(directory, f"{name}/1") != name)
    return next(name for number in count(1) if not os.path.lexists(directory / (name := f"{root}/{number}")))


def _report_backups(names: list[str], backup_directory: Path, has_hashes: bool) -> None:
    listed_names = ", ".join(names[:MAX_LISTED_BACKUPS])
    if len(names) > MAX_LISTED_BACKUPS:
        listed_names += f" and {len(names) - MAX_LISTED_BACKUPS} more"
    subject = (
        "Your edited or added files"
        if has_hashes
        else "The directory had no hashes of its generated files, so the files that may contain edits"
    )
    print_status(f"{subject} were moved to {backup_directory}: {listed_names}. The new firmware is built without them.")
