"""Regenerating a firmware directory never loses the user's files, even if the generator fails or is killed.

Files that the user has edited are backed up in the subdirectories kept/1, kept/2 and so on. The subdirectory port/
holds the generated board-specific code.
"""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from firmware_gen.project.firmware import Firmware
from firmware_gen.utils.errors import InputError
from tests.support.firmware import build_firmware, skip_compilation
from tests.support.small_models import build_small_model

NO_SPACE_ERROR = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

# A script that installs a build, and exits without cleanup just before the last rename, to simulate SIGKILL.
INTERRUPTED_INSTALL_SCRIPT = """
import os, sys
from pathlib import Path
from firmware_gen.project.install import install_firmware
build_directory, output_directory = map(Path, sys.argv[1:])
rename = Path.rename
Path.rename = lambda source, target: (
    os._exit(9) if target == output_directory / "report.json" else rename(source, target)
)
install_firmware(build_directory, output_directory)
"""


@pytest.fixture
def generate(tmp_path, monkeypatch):
    """A function that generates firmware for a seeded random model, always in the same directory, and returns it."""
    skip_compilation(monkeypatch)
    return lambda seed, **options: build_firmware(build_small_model(seed), "rpi4", tmp_path, **options).directory


def read_tree(directory):
    """Return the bytes of each file under `directory`, and None for each subdirectory."""
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() if path.is_file() else None
        for path in directory.rglob("*")
    }


def read_files(directory):
    return {name: content for name, content in read_tree(directory).items() if content is not None}


def fail_on_call(monkeypatch, owner, function_name, call_number, error):
    """Patch `owner.function_name` to raise `error` on its `call_number`-th call, counting from 1."""
    original_function, calls = getattr(owner, function_name), []

    def call_or_raise(*arguments, **options):
        calls.append(arguments)
        if len(calls) == call_number:
            raise error
        return original_function(*arguments, **options)

    monkeypatch.setattr(owner, function_name, call_or_raise)


def test_only_generated_files_are_replaced(generate):
    directory = generate(1, name="old")
    (directory / "native/user.c").write_text("user")
    generate(2)
    assert sorted(path.name for path in directory.glob("native/*.c")) == ["model.c", "user.c"]
    assert Firmware(directory).model.digest == build_small_model(2).digest


def test_directory_with_unrelated_files_is_rejected(generate, tmp_path):
    (tmp_path / "firmware-rpi4").mkdir()
    (tmp_path / "firmware-rpi4/CMakeLists.txt").write_text("user")
    with pytest.raises(InputError, match="not a firmware directory"):
        generate(1)


def test_edited_files_are_backed_up_and_listed_on_every_build(generate, capsys):
    directory = generate(1, name="old")
    assert not (generate(2, name="old") / "kept").exists()
    edits = {"port/main.c": b"edit 1", "CMakeLists.txt": b"edit 2", "native/old.c": b"no longer generated"}
    for name, content in edits.items():
        (directory / name).write_bytes(content)
    generate(1)
    assert f"{directory / 'kept/1'}: CMakeLists.txt, native/old.c, port/main.c." in capsys.readouterr().out
    (directory / "port/main.c").write_bytes(b"edit 3")
    generate(1)
    assert read_files(directory / "kept/1") == edits
    assert read_files(directory / "kept/2") == {"port/main.c": b"edit 3"}
    assert b"int main" in (directory / "port/main.c").read_bytes()


def test_conflicting_paths_are_backed_up_and_paths_outside_the_directory_are_untouched(generate, tmp_path):
    directory, outside_directory = generate(1), tmp_path / "user port"
    (directory / "native/leaves.c").write_text("file at a file's path")
    (directory / "include/leaves.h").mkdir()
    (directory / "include/leaves.h/note").write_text("directory at a file's path")
    shutil.rmtree(directory / "camera")
    (directory / "camera").write_text("file at a directory's path")
    (directory / "port").rename(outside_directory)
    (directory / "port").symlink_to(outside_directory)
    (outside_directory / "main.c").write_text("reached through a link")
    report = json.loads((directory / "report.json").read_text())
    report["files"] += ["../user port/main.c", str(outside_directory / "posix.h")]
    (directory / "report.json").write_text(json.dumps(report))
    outside_tree = read_tree(outside_directory)

    generate(2, name="leaves")

    backups = [directory / "kept/1" / name for name in ("native/leaves.c", "include/leaves.h/note", "camera")]
    assert [path.read_text() for path in backups] == [
        "file at a file's path",
        "directory at a file's path",
        "file at a directory's path",
    ]
    assert (directory / "kept/1/port").is_symlink()
    assert read_tree(outside_directory) == outside_tree


@pytest.mark.parametrize("report_state", ["format 1", "truncated", "missing"])
def test_edits_are_backed_up_when_the_report_has_no_hashes(report_state, generate, capsys):
    directory = generate(1)
    fields = json.loads((directory / "report.json").read_text()) | {"format": 1}
    del fields["file_sha256"]
    (directory / "report.json").write_text(json.dumps(fields)[: 100 if report_state == "truncated" else None])
    if report_state == "format 1":
        assert Firmware(directory).model.digest == build_small_model(1).digest
    if report_state == "missing":
        (directory / "report.json").unlink()
    (directory / "port/main.c").write_text("user")
    assert Firmware(generate(2)).model.digest == build_small_model(2).digest
    assert (directory / "kept/1/port/main.c").read_text() == "user"
    assert "may contain edits" in capsys.readouterr().out
    assert not (directory / "kept/1/harness/harness.c").exists()


@pytest.mark.parametrize(
    ("owner", "function_name", "call_number", "error"),
    [
        (shutil, "copyfile", 5, NO_SPACE_ERROR),
        (shutil, "copy", 20, NO_SPACE_ERROR),
        (os, "fsync", 4, NO_SPACE_ERROR),
        (Path, "rename", 1, PermissionError(errno.EACCES, "Permission denied")),
        (Path, "rename", 30, KeyboardInterrupt()),
        (Path, "rename", 90, NO_SPACE_ERROR),
    ],
)
def test_failure_leaves_the_directory_unchanged(owner, function_name, call_number, error, generate, monkeypatch):
    directory = generate(1)
    (directory / "port/main.c").write_text("user")
    shutil.rmtree(directory / "camera")
    (directory / "camera").write_text("file at a directory's path")
    original_tree = read_tree(directory)
    with monkeypatch.context() as patch:
        fail_on_call(patch, owner, function_name, call_number, error)
        with pytest.raises(InputError if isinstance(error, OSError) else KeyboardInterrupt) as raised:
            generate(2, name="other")
    assert getattr(error, "strerror", "") in str(raised.value)
    assert len(str(raised.value)) < 300
    assert read_tree(directory) == original_tree
    assert Firmware(generate(2)).model.digest == build_small_model(2).digest


def test_failed_first_build_leaves_no_directory(generate, monkeypatch, tmp_path):
    fail_on_call(monkeypatch, shutil, "copy", 20, NO_SPACE_ERROR)
    with pytest.raises(InputError, match="No space"):
        generate(1)
    assert [path.name for path in tmp_path.iterdir()] == ["source.tflite"]


def test_recovery_after_a_kill_restores_the_old_firmware_and_keeps_later_edits(generate, tmp_path):
    build_directory = generate(2, name="other").rename(tmp_path / "built")
    directory = generate(1)
    (directory / "port/main.c").write_text("user")
    original_tree = read_tree(directory)
    command = [sys.executable, "-c", INTERRUPTED_INSTALL_SCRIPT, build_directory, directory]
    assert subprocess.run(command).returncode == 9
    (directory / "CMakeLists.txt").write_text("edited after the kill")
    assert Firmware(directory).model.digest == build_small_model(1).digest
    assert read_tree(directory) == original_tree | {"CMakeLists.txt": b"edited after the kill"}
