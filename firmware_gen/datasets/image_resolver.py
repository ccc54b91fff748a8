"""Finds the image file that a cell of a label table, such as a CSV file, refers to.

A cell holds either a path, or an ID without a directory, like those in Kaggle's train.csv.
"""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from firmware_gen.datasets.directories import list_files, list_subdirectories, walk_images
from firmware_gen.datasets.split_names import get_subject_words, is_generic_image_name, parse_split_name
from firmware_gen.imaging.preprocessing import is_image_name
from firmware_gen.utils.errors import InputError

# The images in one directory. Each image has three keys: its file name, its stem and its relative path.
type ImageIndex = dict[str, list[Path]]


def join_path(directory: Path, relative_path: str) -> Path:
    """Return the normalized path of `relative_path` in `directory`. Backslashes are treated as separators."""
    return Path(os.path.normpath(directory / relative_path.replace("\\", "/")))


class ImageResolver:
    """Searches the directory that contains the table at `table_path`."""

    def __init__(self, table_path: Path) -> None:
        self.table_path, self.directory = table_path, table_path.parent
        self._indexes_by_split: dict[str, list[ImageIndex]] = {}
        self._table_split = parse_split_name(table_path.stem)

    def find_image(self, cell: str, split: str | None = None) -> Path | None:
        """Return the existing image that `cell` refers to, or None. `split` is the value in the row's split column."""
        # Unlike Path.is_file, os.path.isfile never raises an exception.
        if is_image_name(cell) and os.path.isfile(path := join_path(self.directory, cell)):  # noqa: PTH113
            return path
        # The split in the table's file name takes precedence: all images of train.csv are in the train directory.
        split = self._table_split or split or "train"
        if split not in self._indexes_by_split:
            self._indexes_by_split[split] = self._build_indexes(split)
        for index in self._indexes_by_split[split]:
            if paths := index.get(cell.replace("\\", "/")):
                if len(paths) > 1:
                    raise InputError(
                        f"{cell!r} in {self.table_path} could be {paths[0]} or {paths[1]}. Replace it with a path."
                    )
                return paths[0]
        return None

    def _build_indexes(self, split: str) -> list[ImageIndex]:
        """Return an index of each directory to search for the images of `split`, in search order.

        The directories of other splits are excluded, because train and test often both contain a 1.jpg.
        """
        # Subject words are the words of a name that describe its content: "cars" in cars_train.csv.
        directories, subjects = list_subdirectories(self.directory), ((), get_subject_words(self.table_path.stem))
        split_directories = [
            path
            for path in directories
            if parse_split_name(path.name) == split and get_subject_words(path.name) in subjects
        ]
        # If the table's split column names a split that has no directory, search the train directory instead.
        if not split_directories and not self._table_split and split != "train":
            return self._build_indexes("train")
        shared_directories = [
            path for path in directories if is_generic_image_name(path.name) and not parse_split_name(path.name)
        ]
        sibling_images = [path for path in list_files(self.directory) if is_image_name(path.name)]
        return [
            _index_images(self.directory, sibling_images),
            *(_index_images(path, walk_images(path)) for path in split_directories + shared_directories),
        ]


def _index_images(directory: Path, image_paths: Iterable[Path]) -> ImageIndex:
    index, depth = defaultdict(list), len(directory.parts)
    for path in image_paths:
        for key in {path.name, path.stem, "/".join(path.parts[depth:])}:
            index[key].append(path)
    return index
