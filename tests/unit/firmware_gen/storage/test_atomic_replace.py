"""Atomic replacement of files. test_install.py covers failures at each stage of a real firmware's installation."""

import json
import os
import shutil
from functools import partial
from pathlib import Path

import pytest

from firmware_gen.storage.atomic_replace import JOURNAL_PATH, STAGING_DIRECTORY, recover_directory, replace_files
from firmware_gen.utils.errors import InputError


def write_files(directory, contents):
    for name, text in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory


def read_tree(directory):
    """Return the text of each file under `directory`, and None for each subdirectory."""
    return {
        path.relative_to(directory).as_posix(): path.read_text() if path.is_file() else None
        for path in directory.rglob("*")
    }


def read_files(directory):
    """Return the text of each file under `directory` that is not in the staging area."""
    tree = read_tree(directory)
    return {name: text for name, text in tree.items() if text is not None and not name.startswith(STAGING_DIRECTORY)}


def record_snapshots(directory, operation):
    """Call `operation`, and return a copy of `directory` for each point at which the process could be killed."""
    snapshots = []

    def wrap_with_snapshot(function):
        def copy_and_call(*arguments, **options):
            snapshots.append(shutil.copytree(directory, directory.with_name(f"{directory.name}-{len(snapshots)}")))
            return function(*arguments, **options)

        return copy_and_call

    with pytest.MonkeyPatch.context() as patch:
        for function_name in ("rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, function_name, wrap_with_snapshot(getattr(os, function_name)))
        operation()
    return snapshots


@pytest.fixture
def directory(tmp_path):
    return write_files(tmp_path / "target", {"a": "old a", "work/b": "old b", "c": "old c", "notes": "user"})


@pytest.fixture
def source_directory(tmp_path):
    return write_files(tmp_path / "source", {"a": "new a", "sub/d": "new d"})


# Maps each file to add to its optional SHA-256, which these tests omit.
ADDITIONS = dict.fromkeys(["a", "sub/d"])
# The files to remove, each with its backup path, or with None to delete it.
REMOVALS = {"work/b": None, "c": "backup/c", "missing": None}


def test_files_are_overwritten_added_deleted_and_backed_up(directory, source_directory):
    replace_files(directory, source_directory, ADDITIONS, REMOVALS)
    files = {"a": "new a", "sub/d": "new d", "backup/c": "old c", "notes": "user"}
    assert read_tree(directory) == files | {"sub": None, "backup": None}
    assert not (source_directory / "a").exists()


@pytest.mark.parametrize("failing_name", ["work/b", "c", "a", ".generating/new/a", ".generating/new/sub/d"])
def test_failed_rename_restores_the_directory(failing_name, directory, source_directory, monkeypatch):
    original_tree, original_rename = read_tree(directory), Path.rename

    def rename_or_interrupt(source, target):
        if source == directory / failing_name:
            monkeypatch.undo()
            raise KeyboardInterrupt
        return original_rename(source, target)

    monkeypatch.setattr(Path, "rename", rename_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        replace_files(directory, source_directory, ADDITIONS, REMOVALS)
    assert read_tree(directory) == original_tree


def test_kill_at_any_point_of_the_replacement_or_the_recovery_loses_no_file(directory, source_directory):
    old_files = read_files(directory)
    snapshots = record_snapshots(directory, partial(replace_files, directory, source_directory, ADDITIONS, REMOVALS))
    new_files, is_committed = read_files(directory), []
    for snapshot in snapshots:
        interrupted_recoveries = record_snapshots(snapshot, partial(recover_directory, snapshot))
        recovered_files = read_files(snapshot)
        assert recovered_files in (old_files, new_files)
        is_committed.append(recovered_files == new_files)
        for interrupted_recovery in interrupted_recoveries:
            recover_directory(interrupted_recovery)
            assert read_files(interrupted_recovery) == recovered_files
    assert is_committed == sorted(is_committed)
    assert set(is_committed) == {False, True}


def test_stored_format_2_journal_is_rolled_back(tmp_path):
    moves = [
        {"source": "a", "target": ".generating/old/a", "sha256": None},
        {"source": ".generating/new/a", "target": "a", "sha256": None},
        {"source": ".generating/new/b", "target": "b", "sha256": None},
    ]
    journal = json.dumps({"format": 2, "moves": moves})
    staged_files = {".generating/moves.json": journal, ".generating/old/a": "old", ".generating/new/b": "new"}
    recover_directory(write_files(tmp_path, staged_files | {"a": "new"}))
    assert read_tree(tmp_path) == {"a": "old"}


@pytest.mark.parametrize("outside_path", ["../outside", "link", "{tmp_path}/outside"])
@pytest.mark.parametrize("is_source_outside", [False, True])
def test_rollback_rejects_a_journal_that_names_a_path_outside_the_directory(
    directory, tmp_path, outside_path, is_source_outside
):
    outside_directory = write_files(tmp_path / "outside", {"private": "text"})
    (directory / "link").symlink_to(outside_directory)
    outside_path = outside_path.format(tmp_path=tmp_path)
    source, target = (f"{outside_path}/new", "a") if is_source_outside else ("new", f"{outside_path}/private")
    write_files(directory, {JOURNAL_PATH: json.dumps({"format": 2, "moves": [{"source": source, "target": target}]})})
    with pytest.raises(InputError, match="names a path outside"):
        recover_directory(directory)
    assert read_tree(outside_directory) == {"private": "text"}
    assert (directory / "a").read_text() == "old a"
