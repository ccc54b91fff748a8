"""Behavior that differs on Windows, as far as it can be simulated on another system."""

import shutil
import subprocess
import sys
import tarfile

import pytest

from firmware_gen.datasets.archives import extract_archive
from firmware_gen.datasets.downloads import GitDataset
from firmware_gen.utils import portable_names
from firmware_gen.utils.errors import MissingToolError
from firmware_gen.utils.external_tools import find_tool
from firmware_gen.utils.install_hints import INSTALL_HINTS, get_install_hint
from firmware_gen.utils.terminal import quote_argument
from tests.support.paths import require_programs

# The expected names on Windows for a name with a reserved character, a reserved device name, and a non-ASCII name.
EXPECTED_WINDOWS_NAMES = {"leaf.jpg?w=500.jpg": "leaf.jpg%3Fw=500.jpg", "aux.jpg": "%61ux.jpg", "葉.jpg": "葉.jpg"}
# Two of the additional names differ only in case, and two differ only after the maximum file name length.
FILE_NAMES = *EXPECTED_WINDOWS_NAMES, "Leaf.jpg", "leaf.jpg", "a" * 200 + ".jpg", "a" * 201 + ".jpg"


def copy_through_git(source_directory, output_directory):
    git = "git", "-C", source_directory, "-c", "user.name=test", "-c", "user.email=test@example.com"
    for arguments in ("init -q", "add .", "commit -qm images", "config uploadpack.allowFilter true"):
        subprocess.run([*git, *arguments.split()], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    GitDataset(source_directory.as_uri(), commit, "", {"train": "train"}, {"old": "new"}).download(output_directory)


def copy_through_archive(source_directory, output_directory):
    archive_path = source_directory.with_suffix(".tar")
    with tarfile.open(archive_path, "w") as archive:
        archive.add(source_directory / "train/old", "train/new")
    extract_archive(archive_path, output_directory)


@pytest.mark.skipif(sys.platform != "linux", reason="creates file names that only Linux allows")
@pytest.mark.parametrize("is_windows", [False, True])
@pytest.mark.parametrize(
    "copy_dataset", [pytest.param(copy_through_git, marks=require_programs("git")), copy_through_archive]
)
def test_every_image_is_written_under_a_valid_file_name(copy_dataset, is_windows, tmp_path, monkeypatch):
    monkeypatch.setattr(portable_names, "IS_WINDOWS", is_windows)
    (tmp_path / "source/train/old").mkdir(parents=True)
    (tmp_path / "output").mkdir()
    for name in FILE_NAMES:
        (tmp_path / "source/train/old" / name).write_text(name)
    copy_dataset(tmp_path / "source", tmp_path / "output")
    # Each file's content is its original name.
    written_names = {path.read_text(): path.name for path in tmp_path.glob("output/train/new/*")}
    assert set(written_names) == set(FILE_NAMES)
    if is_windows:
        assert len({name.lower() for name in written_names.values()}) == len(FILE_NAMES)
        assert all(len(name) <= 100 and name.endswith(".jpg") for name in written_names.values())
        assert {name: written_names[name] for name in EXPECTED_WINDOWS_NAMES} == EXPECTED_WINDOWS_NAMES
    else:
        assert list(written_names) == list(written_names.values())


def test_install_hints_and_quoting_follow_windows_conventions(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda _name: None)
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(MissingToolError, match="winget install SoftwareFreedomConservancy"):
        find_tool("qemu-system-arm")
    assert not any("apt" in hint or "brew" in hint for hint in map(get_install_hint, INSTALL_HINTS))
    assert quote_argument(r"firmware\a-rpi4") == r"firmware\a-rpi4"
    assert quote_argument(r"C:\My runs\a&b") == r'"C:\My runs\a&b"'
