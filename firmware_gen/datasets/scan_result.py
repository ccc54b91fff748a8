"""The result of scanning a dataset: its labeled images, and the reason that each other file was skipped."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path

from firmware_gen.datasets.image_record import ImageRecord, normalize_label
from firmware_gen.imaging.preprocessing import is_image_name
from firmware_gen.utils.terminal import print_status


class SkipReason(Enum):
    """Why a file was skipped. The values are shown to the user. The lowercase names are keys in `qat data --json`."""

    OTHER_KIND = "Files that are not images"
    NO_CLASS = "Images with no class"
    SEVERAL_CLASSES = "Images with several classes"
    LABEL_MAP = "Images that the label map excludes"

    def format_summary(self, file_count: int, example_path: Path | None) -> str:
        return f"{self.value}, skipped: {file_count:,}, such as {example_path}."


@dataclass
class ScanResult:
    images: list[ImageRecord] = field(default_factory=list)
    skipped: dict[Path, SkipReason] = field(default_factory=dict)
    # The annotation files that the labels were read from. They are not counted as skipped.
    label_files: list[Path] = field(default_factory=list)

    def add_image(self, path: Path, labels: Collection[str], split: str | None = None, group: str = "") -> None:
        """Add the image at `path` if `labels` has exactly one class, and record it as skipped otherwise."""
        if len(labels) == 1:
            (label,) = labels
            self.images.append(ImageRecord(path, normalize_label(label), split, group=group))
        else:
            self.skipped[path] = SkipReason.SEVERAL_CLASSES if labels else SkipReason.NO_CLASS

    def merge(self, other: ScanResult, split: str | None = None) -> None:
        """Add the contents of `other`. Its images that have no split are assigned to `split`."""
        self.images += [replace(image, split=split) if split and not image.split else image for image in other.images]
        self.skipped |= other.skipped
        self.label_files += other.label_files

    def get_used_files(self) -> set[Path]:
        return {image.path for image in self.images}.union(self.label_files)

    def skip_unused_files(self, paths: Iterable[Path]) -> None:
        """Record as skipped each of `paths` that is neither a labeled image nor a label file."""
        used_files = self.get_used_files()
        for path in paths:
            if path not in used_files:
                self.skipped.setdefault(
                    path, SkipReason.NO_CLASS if is_image_name(path.name) else SkipReason.OTHER_KIND
                )

    def group_skipped_by_reason(self) -> dict[SkipReason, list[Path]]:
        """Return the skipped paths for every SkipReason. A reason that never occurred has an empty list."""
        paths_by_reason = defaultdict(list)
        for path, reason in self.skipped.items():
            paths_by_reason[reason].append(path)
        return {reason: paths_by_reason[reason] for reason in SkipReason}

    def print_skipped(self) -> None:
        for reason, paths in self.group_skipped_by_reason().items():
            if paths:
                print_status(reason.format_summary(len(paths), paths[0]))
