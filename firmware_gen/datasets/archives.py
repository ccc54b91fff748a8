"""Extracts a zip or tar dataset into the cache, with limits on its size and on the paths that it may write."""

import hashlib
import json
import shutil
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO

from firmware_gen.datasets import cifar, edge_impulse, tables
from firmware_gen.datasets.directories import is_hidden, list_entries, list_subdirectories
from firmware_gen.datasets.image_record import SPLIT_NAMES
from firmware_gen.imaging.preprocessing import is_image_name
from firmware_gen.storage.files import write_json
from firmware_gen.utils.app_directories import get_cache_directory, get_or_create_cache_entry
from firmware_gen.utils.archive_errors import ARCHIVE_ERRORS
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.portable_names import PathSanitizer
from firmware_gen.utils.terminal import track_progress

CACHE_CATEGORY = "data"
MAX_TOTAL_BYTES, MAX_FILE_BYTES, MAX_FILE_COUNT = 100 * 2**30, 2**30, 2_000_000
# Extraction stops before it would leave less free disk space than this.
RESERVED_DISK_BYTES = 2**28
# This file lists the archive members that are neither images nor label files. Those members are reported as skipped,
# and are not extracted.
UNEXTRACTED_LIST_FILE = ".left-packed.json"
ZIP_UTF8_FLAG = 1 << 11


def extract_to_cache(archive: Path) -> Path:
    """Extract `archive` unless it is already cached, and return the dataset's root directory."""
    # Reject an oversized archive before spending time on its hash.
    _ExtractionLimit(archive).count_file(0)
    # The cache key is a content hash, so that the image paths in a training run stay valid if the archive is moved.
    with archive.open("rb") as file:
        cache_key = hashlib.file_digest(file, "sha256").hexdigest()[:24]
    # A cache entry from release 0.1.0 has no label files and no UNEXTRACTED_LIST_FILE. Extract it again to the same
    # path, because training runs from that release refer to the path.
    entry = get_cache_directory(CACHE_CATEGORY) / cache_key
    if entry.exists() and not (entry / UNEXTRACTED_LIST_FILE).exists():
        shutil.rmtree(entry)
    entry = get_or_create_cache_entry(CACHE_CATEGORY, cache_key, lambda directory: extract_archive(archive, directory))
    return find_dataset_root(entry)


def list_unextracted_files(dataset_root: Path) -> list[str]:
    """Return the names of the members that were not extracted. `dataset_root` is a result of `extract_to_cache`."""
    cache_directory = get_cache_directory(CACHE_CATEGORY)
    entry = cache_directory / dataset_root.relative_to(cache_directory).parts[0]
    names: list[str] = json.loads((entry / UNEXTRACTED_LIST_FILE).read_bytes())
    return names


def extract_archive(archive: Path, output_directory: Path) -> None:
    """Extract the images and label files of `archive`. CIFAR batch files are converted to class directories."""
    unextracted_names: list[str] = []
    sanitize_path = PathSanitizer()
    try:
        read_members = _read_tar_members if tarfile.is_tarfile(archive) else _read_zip_members
        members = read_members(archive, _ExtractionLimit(archive), unextracted_names)
        for name, content in track_progress(members, f"Extracting {archive.name}"):
            path = output_directory / sanitize_path(_validate_member_path(archive, name))
            path.parent.mkdir(parents=True, exist_ok=True)
            with content, path.open("xb") as file:
                shutil.copyfileobj(content, file)
    except UnicodeDecodeError as error:
        raise InputError(
            f"The file names in {archive} are not UTF-8, so their encoding is ambiguous. Extract it manually."
        ) from error
    except ARCHIVE_ERRORS as error:
        raise InputError(f"{archive} cannot be extracted as a zip or tar file: {str(error).splitlines()[0]}") from error
    cifar.convert_in_place(find_dataset_root(output_directory))
    visible_names = [name for name in unextracted_names if not _is_hidden_member(name)]
    write_json(output_directory / UNEXTRACTED_LIST_FILE, visible_names)


def find_dataset_root(directory: Path) -> Path:
    """Return `directory` after descending through each level that contains only one wrapper directory.

    A directory for a split (such as train) or for a class is not a wrapper, even if it is the only entry.
    """
    while len(list_entries(directory)) == 1 and (subdirectories := list_subdirectories(directory)):
        (child,) = subdirectories
        names = [entry.name for entry in list_entries(child)]
        has_only_images = any(map(is_image_name, names)) and not any(map(_is_label_file_name, names))
        if child.name.lower() in SPLIT_NAMES or (has_only_images and len(list_subdirectories(child)) < 2):
            break
        directory = child
    return directory


class _ExtractionLimit:
    """Counts the files and bytes of one archive, and raises an InputError when a limit is exceeded."""

    def __init__(self, archive: Path) -> None:
        self.archive = archive
        self.archive_bytes = archive.stat().st_size
        self.available_bytes = shutil.disk_usage(get_cache_directory(CACHE_CATEGORY)).free - RESERVED_DISK_BYTES
        self.total_bytes = self.file_count = 0

    def count_file(self, file_bytes: int) -> None:
        self.total_bytes += file_bytes
        self.file_count += 1
        if (
            file_bytes > MAX_FILE_BYTES
            or max(self.total_bytes, self.archive_bytes) > MAX_TOTAL_BYTES
            or self.file_count > MAX_FILE_COUNT
        ):
            raise InputError(
                f"{self.archive} exceeds the limits for an archive: {MAX_TOTAL_BYTES >> 30} GiB in total, "
                f"{MAX_FILE_BYTES >> 30} GiB per file, and {MAX_FILE_COUNT:,} files."
            )
        if file_bytes and self.total_bytes > self.available_bytes:
            raise InputError(
                f"There is not enough disk space to extract {self.archive}. "
                "Set QAT_CACHE to a directory on a larger disk."
            )


def _read_tar_members(
    archive: Path, limit: _ExtractionLimit, unextracted_names: list[str]
) -> Iterator[tuple[str, IO[bytes]]]:
    """Yield the name and the content of each dataset file, and append the other names to `unextracted_names`.

    Symbolic links are never extracted, because they can point outside the output directory.
    """
    with tarfile.open(archive) as tar_file:
        for member in tar_file:
            limit.count_file(member.size)
            if (member.isfile() or member.islnk()) and _should_extract(member.name):
                # A hard link has size 0 in the archive, but is extracted as a copy of its target.
                if member.islnk():
                    limit.count_file(tar_file.getmember(member.linkname).size)
                if content := tar_file.extractfile(member):
                    yield member.name, content
            elif not member.isdir():
                unextracted_names.append(member.name)


def _read_zip_members(
    archive: Path, limit: _ExtractionLimit, unextracted_names: list[str]
) -> Iterator[tuple[str, IO[bytes]]]:
    """Like `_read_tar_members`. A zip file has an index, so all sizes are checked before the first file is read."""
    with zipfile.ZipFile(archive) as zip_file:
        members = [(_decode_zip_name(info), info) for info in zip_file.infolist() if not info.is_dir()]
        selected_members = [(name, info) for name, info in members if _should_extract(name)]
        unextracted_names += [name for name, _ in members if not _should_extract(name)]
        for _, info in selected_members:
            limit.count_file(info.file_size)
        for name, info in selected_members:
            yield name, zip_file.open(info)


def _decode_zip_name(info: zipfile.ZipInfo) -> str:
    """Return a file member's name. An unflagged name is also decoded as UTF-8, because macOS omits the UTF-8 flag.

    Do not pass a directory member: Python's own `zipfile` writes directory names in code page 437.
    """
    has_unicode_field = info.filename != zipfile.ZipInfo(info.orig_filename).filename
    if info.flag_bits & ZIP_UTF8_FLAG or has_unicode_field:
        return info.filename
    return info.filename.encode("cp437").decode()


def _split_member_name(name: str) -> tuple[str, ...]:
    return PurePosixPath(name.replace("\\", "/")).parts


def _should_extract(name: str) -> bool:
    is_dataset_file = is_image_name(name) or _is_label_file_name(name) or cifar.is_cifar_file_name(name)
    return is_dataset_file and not _is_hidden_member(name)


def _is_label_file_name(name: str) -> bool:
    return tables.is_table_name(name) or name.endswith((edge_impulse.INFO_FILE, edge_impulse.BOXES_FILE))


def _is_hidden_member(name: str) -> bool:
    return any(is_hidden(part) and part != ".." for part in _split_member_name(name))


def _validate_member_path(archive: Path, name: str) -> PurePosixPath:
    """Return the member `name` as a relative path. Reject an absolute path, or one that contains ".."."""
    if ".." in _split_member_name(name) or PureWindowsPath(name).anchor:
        raise InputError(f"{archive} contains {name!r}, which would be extracted outside the output directory.")
    return PurePosixPath(*_split_member_name(name))
