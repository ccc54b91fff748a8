"""Detects the layout of a dataset directory: class directories, CSV tables, or an Edge Impulse or Roboflow export."""

from dataclasses import replace
from pathlib import Path

from firmware_gen.datasets import edge_impulse, tables
from firmware_gen.datasets.directories import list_files, list_image_directories, walk_images
from firmware_gen.datasets.image_record import SPLIT_NAMES, ImageRecord, normalize_label
from firmware_gen.datasets.label_columns import NotAnImageTableError
from firmware_gen.datasets.scan_result import ScanResult
from firmware_gen.datasets.split_names import (
    get_subject_words,
    is_generic_image_name,
    is_unlabeled_name,
    parse_split_name,
    select_split_names,
)
from firmware_gen.utils.errors import InputError


class NoClassDirectoriesError(InputError):
    """Directories that should be named after classes are named after splits, such as train and test."""


def list_directory_images(root: Path) -> list[ImageRecord]:
    return scan_directory(root).images


def scan_directory(root: Path) -> ScanResult:
    """Return the labeled images under `root`.

    The layouts are tried in this order: an Edge Impulse or Roboflow export, class directories, and CSV tables.
    """
    if export_result := _read_export_label_file(root) or edge_impulse.scan_labeled_file_names([root]):
        return export_result
    try:
        directory_result = _scan_subdirectories(root)
    except NoClassDirectoriesError as error:
        table_result, table_errors = _scan_tables(root)
        if not table_result:
            raise InputError(" ".join([str(error), *table_errors])) from error
        return table_result
    labels = {image.label for image in directory_result.images}
    if len(labels) > 1 and not any(map(is_generic_image_name, labels)):
        _add_groups_from_tables(directory_result, root)
        return directory_result
    table_result, table_errors = _scan_tables(root)
    # If there is an invalid table, a directory named "images" or "train" holds that table's images, and is not a class.
    has_no_class_names = all(is_generic_image_name(label) or label.lower() in SPLIT_NAMES for label in labels)
    if table_errors and not table_result and has_no_class_names:
        raise InputError(" ".join(table_errors))
    return table_result or directory_result


def _read_export_label_file(directory: Path) -> ScanResult | None:
    if (directory / edge_impulse.INFO_FILE).is_file():
        return edge_impulse.read_info_file(directory / edge_impulse.INFO_FILE)
    if (directory / tables.ROBOFLOW_FILE).is_file():
        return tables.read_image_table(directory / tables.ROBOFLOW_FILE).scan_result
    return None


def _scan_subdirectories(root: Path) -> ScanResult:
    """Scan a layout of the form CLASS/IMAGE or SPLIT/CLASS/IMAGE."""
    directories = list_image_directories(root)
    split_directories = _select_split_directories(directories)
    if not split_directories:
        # An extracted archive often has one wrapper directory around the split directories.
        may_be_wrapper = len(directories) == 1 and not _list_tables(root)
        if may_be_wrapper and _select_split_directories(list_image_directories(directories[0])):
            return scan_directory(directories[0])
        return _scan_class_directories(directories, None)
    scan_result = edge_impulse.scan_labeled_file_names(split_directories) or _scan_splits(root, split_directories)
    other_names = [path.name for path in directories if path not in split_directories]
    if unexpected_names := [name for name in other_names if not is_unlabeled_name(name)]:
        raise NoClassDirectoriesError(
            f"{root} has split directories, and also images in {', '.join(unexpected_names)}. "
            "Move those images into train, val or test, or out of the dataset."
        )
    return scan_result


def _select_split_directories(directories: list[Path]) -> list[Path]:
    split_names = select_split_names([directory.name for directory in directories])
    return [directory for directory in directories if directory.name in split_names or _has_split_content(directory)]


def _has_split_content(directory: Path) -> bool:
    """Return whether `directory` has the contents of a split. Its name is not enough: "train" can be a class."""
    if not parse_split_name(directory.name):
        return False
    if get_subject_words(directory.name):
        # A name with extra words, such as seg_train, is a split only if it is nested in itself: seg_train/seg_train.
        return directory.name == directory.parent.name or (directory / directory.name).is_dir()
    label_files = edge_impulse.INFO_FILE, tables.ROBOFLOW_FILE
    return bool(list_image_directories(directory)) or any((directory / name).is_file() for name in label_files)


def _scan_splits(root: Path, split_directories: list[Path]) -> ScanResult:
    scan_result, unlabeled_names = ScanResult(), []
    for directory in split_directories:
        split = parse_split_name(directory.name)
        if export_result := _read_export_label_file(directory):
            scan_result.merge(export_result, split)
        elif class_directories := _find_class_directories(directory):
            scan_result.merge(_scan_class_directories(class_directories, split))
        else:
            unlabeled_names.append(directory.name)
    # Competitions do not publish their test labels, so an unlabeled test split is skipped instead of rejected.
    if unlabeled_names and (
        not scan_result.images or any(parse_split_name(name) != "test" for name in unlabeled_names)
    ):
        raise _create_no_classes_error(root, unlabeled_names)
    return scan_result


def _find_class_directories(parent: Path) -> list[Path]:
    """Return the class directories in the split `parent`, looking inside a wrapper such as seg_train/seg_train."""
    directories = list_image_directories(parent)
    if len(directories) == 1:
        (child,) = directories
        if child.name.lower() == parent.name.lower() or is_generic_image_name(child.name):
            return _find_class_directories(child)
    if split_names := select_split_names([directory.name for directory in directories]):
        raise _create_no_classes_error(parent, sorted(split_names))
    return directories


def _create_no_classes_error(parent: Path, names: list[str]) -> NoClassDirectoriesError:
    return NoClassDirectoriesError(
        f"These directories in {parent} are named like splits, not classes: {', '.join(names)}. Their images have no "
        "labels. Sort them into directories such as train/cat and test/cat, or pass a CSV with the columns path, label "
        "and split."
    )


def _scan_class_directories(directories: list[Path], split: str | None) -> ScanResult:
    labels = {directory: normalize_label(directory.name) for directory in directories}
    return ScanResult(
        [ImageRecord(path, label, split) for directory, label in labels.items() for path in walk_images(directory)]
    )


def _list_tables(directory: Path) -> list[Path]:
    # A competition's sample_submission.csv has placeholder labels.
    paths = list_files(directory)
    return [path for path in paths if tables.is_table_name(path.name) and "submission" not in path.name.lower()]


def _scan_tables(directory: Path) -> tuple[ScanResult | None, list[str]]:
    """Return (images, errors) for the tables in `directory`.

    The first item is None if no table is usable. The second has one message for each unusable table.
    """
    image_tables, errors = {}, []
    for path in _list_tables(directory):
        try:
            image_tables[path] = tables.read_image_table(path)
        except NotAnImageTableError as error:
            errors.append(str(error))
    splits = {path: parse_split_name(path.stem) for path in image_tables}
    train_tables = [table for path, table in image_tables.items() if splits[path] == "train"]
    if len(image_tables) > 1 and (len(train_tables) != 1 or None in splits.values()):
        raise InputError(f"{directory} contains several tables of images. Pass one CSV file as --data.")
    if train_tables:
        # A competition's test.csv has no label column, so an unrelated column may have been mistaken for the labels.
        expected_headings = train_tables[0].label_headings
        image_tables = {
            path: table for path, table in image_tables.items() if table.label_headings == expected_headings
        }
    elif any(parse_split_name(path.stem) == "train" for path in _list_tables(directory)):
        # train.csv is unusable, and test.csv alone must not be mistaken for the whole dataset.
        image_tables = {path: table for path, table in image_tables.items() if splits[path] is None}
    scan_result = ScanResult()
    for path, table in image_tables.items():
        scan_result.merge(table.scan_result, splits[path] if len(image_tables) > 1 else None)
    return scan_result if image_tables else None, errors


def _add_groups_from_tables(scan_result: ScanResult, directory: Path) -> None:
    """Set the group of each image in `scan_result` from the "group" column of the tables in `directory`.

    The images of one group show the same subject, and are later assigned to the same split.
    """
    group_by_path: dict[Path, str] = {}
    for path in _list_tables(directory):
        try:
            listed_images = tables.read_image_table(path).scan_result.images
        except InputError:
            continue  # An unrelated table is reported as a skipped file.
        if table_groups := {image.path: image.group for image in listed_images if image.group}:
            group_by_path |= table_groups
            scan_result.label_files.append(path)
    if group_by_path:
        scan_result.images = [replace(image, group=group_by_path.get(image.path, "")) for image in scan_result.images]
