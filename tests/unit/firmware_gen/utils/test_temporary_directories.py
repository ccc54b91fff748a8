"""A killed process's temporary directories are removed, and those of a running process are not."""

import errno
import fcntl
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from firmware_gen.utils.temporary_directories import (
    DirectoryPrefix,
    create_temporary_directory,
    remove_abandoned_directories,
)
from qat.runs.directory import RunDirectory
from tests.support.commands import run_command

HOLD_DIRECTORIES_SCRIPT = """
import sys
from pathlib import Path
from firmware_gen.utils.app_directories import get_or_create_cache_entry
from firmware_gen.utils.temporary_directories import create_temporary_directory
from qat.runs.directory import RunDirectory, RunSettings
from qat.runs.recipe import make_recipe

def wait_until_killed(directory):
    print("ready", flush=True)
    sys.stdin.read()

settings = RunSettings(make_recipe({}), (), None, {})
with RunDirectory(Path(sys.argv[1])).stage_replacement(settings), create_temporary_directory():
    get_or_create_cache_entry("data", "archive", wait_until_killed)
"""


@pytest.fixture
def isolated_root(tmp_path, monkeypatch):
    for variable in ("QAT_CACHE", "TMPDIR"):
        (tmp_path / variable).mkdir()
        monkeypatch.setenv(variable, str(tmp_path / variable))
    return tmp_path


@contextmanager
def hold_directories_then_kill(output_directory):
    arguments = [sys.executable, "-c", HOLD_DIRECTORIES_SCRIPT, output_directory]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            yield
        finally:
            process.kill()


def list_temporary_paths(root):
    return {path for prefix in DirectoryPrefix for path in root.rglob(f"{prefix}*")}


def test_next_command_removes_directories_of_killed_process_only(isolated_root):
    with hold_directories_then_kill(isolated_root / "runs/running"):
        paths_in_use = list_temporary_paths(isolated_root)
        assert sum(path.is_dir() for path in paths_in_use) == len(DirectoryPrefix)
        with hold_directories_then_kill(isolated_root / "runs/killed"):
            pass
        assert list_temporary_paths(isolated_root) > paths_in_use
        run_command("qat", "--help", cwd=isolated_root)
        assert list_temporary_paths(isolated_root) == paths_in_use
    run_command("firmware_gen", "--help", cwd=isolated_root)
    assert not list_temporary_paths(isolated_root)


def test_locking_a_run_removes_abandoned_temporary_directories_beside_it(isolated_root):
    with hold_directories_then_kill(isolated_root / "custom/killed"):
        pass
    assert any((isolated_root / "custom").iterdir())
    RunDirectory(isolated_root / "custom/next").acquire_lock().release()
    assert not any((isolated_root / "custom").iterdir())


@pytest.mark.parametrize(
    ("name", "file_name", "idle_hours", "expect_removal"),
    [
        (".preparing-k3_x9q0z", "settings.json", 25, True),
        (".preparing-k3_x9q0z", "backbone.json", 25, True),
        (".preparing-k3_x9q0z", "settings.json", 1, False),
        (".preparing-material", "notes.txt", 25, False),
        (".preparing-my-own-run", "settings.json", 25, False),
    ],
)
def test_directory_without_lock_file_is_removed_only_if_idle_and_created_by_qat(
    tmp_path, name, file_name, idle_hours, expect_removal
):
    (directory := tmp_path / name).mkdir()
    (directory / file_name).touch()
    os.utime(directory, (0, 0))
    os.utime(directory / file_name, (0, time.time() - 3600 * idle_hours))
    remove_abandoned_directories(tmp_path, DirectoryPrefix.RUN)
    assert directory.exists() != expect_removal


def test_directory_is_usable_and_retained_on_file_system_without_locks(tmp_path, monkeypatch):
    def raise_enolck(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", raise_enolck)
    with create_temporary_directory(tmp_path) as directory:
        remove_abandoned_directories(tmp_path, DirectoryPrefix.SCRATCH)
        assert directory.is_dir()
    assert not any(tmp_path.iterdir())


def test_concurrent_cleanup_never_removes_directory_in_use(tmp_path):
    def use_directory(_index):
        with create_temporary_directory(tmp_path) as directory:
            remove_abandoned_directories(tmp_path, DirectoryPrefix.SCRATCH)
            return directory.is_dir() and directory.with_name(f"{directory.name}.lock").exists()

    with ThreadPoolExecutor(4) as executor:
        assert all(executor.map(use_directory, range(200)))
    assert not any(tmp_path.iterdir())
