"""Datasets in zip and tar archives. A wrapper is a directory in the archive that encloses the whole dataset."""

import struct
import tarfile
import zipfile
import zlib

import numpy as np
import pytest

from firmware_gen.datasets import archives
from firmware_gen.utils.errors import InputError
from tests.support.datasets import (
    UNUSUAL_LABELS,
    list_images,
    package_directory,
    read_dataset_content,
    write_files,
    write_tar,
)
from tests.support.images import write_images

ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
ZIP_UNICODE_PATH_FIELD = 0x7075


def write_zip_without_utf8_flag(path, encoded_name, extra_field=b""):
    """Write a zip file with one empty member whose name is the bytes `encoded_name`."""
    member = zipfile.ZipInfo("x" * len(encoded_name))
    member.extra = extra_field
    with zipfile.ZipFile(path, "w") as zip_file:
        zip_file.writestr(member, b"")
    path.write_bytes(path.read_bytes().replace(b"x" * len(encoded_name), encoded_name))
    return path


@pytest.mark.parametrize("wrapper", ["", "wrapper", "one/two"])
@pytest.mark.parametrize("splits", [("",), ("train", "test"), ("train",)])
@pytest.mark.parametrize("suffix", [".zip", ".tar", ".tar.gz", ".tar.xz", ".tar.zst"])
def test_archive_has_same_images_as_its_directory(suffix, splits, wrapper, tmp_path):
    root, archive = tmp_path / "data", tmp_path / f"data{suffix}"
    for split in splits:
        write_images(root / split, UNUSUAL_LABELS, count=2, size=8)
    if suffix == ".zip":
        with zipfile.ZipFile(archive, "w") as zip_file:
            zip_file.writestr("__MACOSX/._x.png", "metadata")
            for path in root.rglob("*"):
                zip_file.write(path, f"{wrapper}/{path.relative_to(root)}")
    else:
        with tarfile.open(archive, "w:" + suffix[5:]) as tar_file:
            tar_file.add(root, wrapper or ".")
    assert read_dataset_content(archive) == read_dataset_content(root)


def test_zip_name_without_utf8_flag_is_decoded_as_utf8_or_rejected(tmp_path):
    utf8_name, cp1252_name = "café/1.jpg".encode(), "café/1.jpg".encode("cp1252")
    field_header = struct.pack("<HHBI", ZIP_UNICODE_PATH_FIELD, 5 + len(utf8_name), 1, zlib.crc32(cp1252_name))
    for archive in (
        write_zip_without_utf8_flag(tmp_path / "macos.zip", utf8_name),
        write_zip_without_utf8_flag(tmp_path / "unicode_field.zip", cp1252_name, field_header + utf8_name),
    ):
        assert [image.label for image in list_images(archive)] == ["café"]
    with pytest.raises(InputError, match="not UTF-8"):
        list_images(write_zip_without_utf8_flag(tmp_path / "cp1252.zip", cp1252_name))


def test_single_class_directory_is_not_treated_as_wrapper(tmp_path):
    archive = write_tar(tmp_path / "a.tgz", {"set/mildew/1.jpg": b""})
    assert [image.label for image in list_images(archive)] == ["mildew"]


def test_invalid_archives_are_rejected_without_leaving_files(tmp_path, dataset_cache, monkeypatch):
    valid = write_tar(tmp_path / "valid.tgz", {f"a/{index}.png": np.random.bytes(5000) for index in range(9)})
    (tmp_path / "truncated.tgz").write_bytes(valid.read_bytes()[:30_000])
    (tmp_path / "text.zip").write_text("not an archive")
    write_tar(tmp_path / "traversal.tgz", {"../../../x.png": b""})
    with zipfile.ZipFile(tmp_path / "zstd.zip", "w", zipfile.ZIP_ZSTANDARD) as zip_file:
        zip_file.writestr("a/1.png", bytes(5000))
    (tmp_path / "zstd.zip").write_bytes((tmp_path / "zstd.zip").read_bytes().replace(ZSTD_MAGIC, b"junk"))
    for name, expected_message in {
        "zstd.zip": "cannot be extracted",
        "truncated.tgz": "cannot be extracted",
        "text.zip": "cannot be extracted",
        "traversal.tgz": "outside",
    }.items():
        with pytest.raises(InputError, match=expected_message):
            list_images(tmp_path / name)
    with zipfile.ZipFile(tmp_path / "large.zip", "w", zipfile.ZIP_DEFLATED) as zip_file:
        zip_file.writestr("a/1.png", bytes(2**20))
    monkeypatch.setattr(archives, "MAX_TOTAL_BYTES", 2**19)
    with pytest.raises(InputError, match="exceeds the limits"):
        list_images(tmp_path / "large.zip")
    assert list(dataset_cache.iterdir()) == list(tmp_path.glob("x.png")) == []


def test_cache_entry_from_earlier_release_is_replaced_at_same_path(tmp_path):
    """Deleting an image and the list of unextracted members simulates an entry that an earlier release extracted."""
    files = dict.fromkeys(["bus/1.avif", "train/2.jpg", "train/3.mp4"])
    archive = package_directory(write_files(tmp_path / "download", files), "zip")
    images, root = list_images(archive), archives.extract_to_cache(archive)
    (root / "bus/1.avif").unlink()
    (root.parent / archives.UNEXTRACTED_LIST_FILE).unlink()
    assert list_images(archive) == images
