"""Reads an Edge Impulse export. Its labels are in info.labels files or, in older exports, in the file names."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from firmware_gen.datasets.directories import list_image_directories, walk_images
from firmware_gen.datasets.image_record import SPLIT_NAMES
from firmware_gen.datasets.image_resolver import join_path
from firmware_gen.datasets.scan_result import ScanResult
from firmware_gen.imaging.preprocessing import is_image_name
from firmware_gen.utils.errors import InputError, format_validation_error

INFO_FILE, BOXES_FILE = "info.labels", "bounding_boxes.labels"
SPLIT_DIRECTORIES = ("training", "testing")
MAX_ERROR_CHARACTERS = 300


class _LabeledSegment(BaseModel):
    label: str


class _Label(BaseModel):
    """The annotation type "label" sets `label`, "multi-label" sets `labels`, and "unlabeled" sets neither."""

    label: str = ""
    labels: list[_LabeledSegment] = []


class _Sample(BaseModel):
    path: str
    category: str = ""
    label: _Label = _Label()
    boxes: list[object] | None = Field(None, alias="boundingBoxes")


class _InfoFile(BaseModel):
    files: list[_Sample]


def read_info_file(path: Path) -> ScanResult:
    """Return the images that the info.labels file at `path` lists."""
    try:
        samples = _InfoFile.model_validate_json(path.read_text("utf-8-sig")).files
    except ValidationError as error:
        details = format_validation_error(error)[:MAX_ERROR_CHARACTERS]
        raise InputError(f"{path} is not a valid Edge Impulse label file: {details}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8, so its encoding is ambiguous. Save it as UTF-8.") from error
    if any(sample.boxes for sample in samples):
        raise _create_object_detection_error(path)
    # A sample's category is its split. If the user passes only one split directory of the export, all samples have the
    # same category, and it is ignored.
    has_splits = len({sample.category for sample in samples}) > 1
    scan_result = ScanResult(label_files=[path])
    for sample in samples:
        if is_image_name(sample.path):
            labels = {sample.label.label, *(segment.label for segment in sample.label.labels)} - {""}
            # The category "split" requests an automatic split, and maps to None.
            split = SPLIT_NAMES.get(sample.category) if has_splits else None
            scan_result.add_image(join_path(path.parent, sample.path), labels, split)
    # Each split directory has a redundant info.labels for its own images.
    scan_result.label_files += [path.parent / name / INFO_FILE for name in SPLIT_DIRECTORIES]
    return scan_result


def scan_labeled_file_names(directories: Sequence[Path]) -> ScanResult | None:
    """Return the images in `directories`, labeled by file names such as LABEL.NAME.jpg, or None for another layout."""
    if any(path.name.lower() not in SPLIT_DIRECTORIES or (path / INFO_FILE).exists() for path in directories):
        return None
    if any(map(list_image_directories, directories)):
        return None
    scan_result = ScanResult()
    for directory in directories:
        if (directory / BOXES_FILE).exists():
            raise _create_object_detection_error(directory / BOXES_FILE)
        split = SPLIT_NAMES[directory.name.lower()] if len(directories) > 1 else None
        for path in walk_images(directory):
            label, separator, _ = path.stem.partition(".")
            scan_result.add_image(path, [label] if separator else [], split)
    # If the text before the first dot is not a label, it is either the same in all names or different in nearly all.
    class_count, image_count = len({image.label for image in scan_result.images}), len(scan_result.images)
    prefixes_are_labels = 2 <= class_count <= image_count / 2 and len(scan_result.skipped) < image_count
    return scan_result if prefixes_are_labels else None


def _create_object_detection_error(path: Path) -> InputError:
    return InputError(
        f"{path} has bounding boxes, and object detection is not supported. Export a project with one label per image."
    )
