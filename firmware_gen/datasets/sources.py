"""Reads `--data` sources, and applies `--label-map`. A source is a directory, a CSV, an archive or a dataset's name."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from firmware_gen.datasets import tables
from firmware_gen.datasets.archives import extract_to_cache, list_unextracted_files
from firmware_gen.datasets.directories import list_files, walk_files
from firmware_gen.datasets.downloads import PUBLIC_DATASETS, download_dataset
from firmware_gen.datasets.image_record import ImageRecord
from firmware_gen.datasets.layouts import scan_directory
from firmware_gen.datasets.scan_result import ScanResult, SkipReason
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.terminal import print_status


def resolve_source(source: str | Path) -> str:
    """Return `source` as an absolute path if that path exists, and otherwise as a key of PUBLIC_DATASETS."""
    if Path(source).exists():
        return str(Path(source).resolve())
    if str(source) not in PUBLIC_DATASETS:
        raise InputError(
            f"{source} does not exist. Pass a directory of class directories, a CSV, an archive, or one of: "
            f"{', '.join(PUBLIC_DATASETS)}."
        )
    return str(source)


def list_source_images(sources: Sequence[str]) -> list[ImageRecord]:
    """Call `scan_sources`, and return its images without the list of skipped files."""
    return scan_sources(sources).images


def scan_sources(sources: Sequence[str]) -> ScanResult:
    """Scan `sources`, and print a summary of the skipped files. Each source is a result of `resolve_source`."""
    if len(set(sources)) < len(sources):
        repeated_source = next(source for source in sources if sources.count(source) > 1)
        raise InputError(f"--data {repeated_source} is given twice.")
    has_equal_names = len({Path(source).name for source in sources}) < len(sources)
    combined_result = ScanResult()
    for source in sources:
        scan_result, source_name = _scan_source(source), source if has_equal_names else Path(source).name
        scan_result.images = [
            ImageRecord(image.path, image.label, image.split, source_name, image.group) for image in scan_result.images
        ]
        combined_result.merge(scan_result)
    # A file that one source skips may be used by another, for example if two CSV files share an image directory.
    if len(sources) > 1:
        for path in combined_result.get_used_files():
            combined_result.skipped.pop(path, None)
    combined_result.print_skipped()
    return combined_result


def rename_labels(images: list[ImageRecord], renames: Mapping[str, str]) -> list[ImageRecord]:
    """Call `apply_label_map`, and return its images without the list of skipped files."""
    return apply_label_map(images, renames).images


def apply_label_map(images: list[ImageRecord], renames: Mapping[str, str]) -> ScanResult:
    """Return `images` with labels mapped through `renames`. A class whose new name is "" is reported and skipped."""
    if missing_labels := sorted(set(renames) - {image.label for image in images}):
        raise InputError(f"The label map renames classes that the dataset does not have: {', '.join(missing_labels)}.")
    scan_result = ScanResult()
    for image in images:
        if image.label not in renames:
            scan_result.images.append(image)
        elif renames[image.label]:
            scan_result.images.append(replace(image, label=renames[image.label]))
        else:
            scan_result.skipped[image.path] = SkipReason.LABEL_MAP
    if images and not scan_result.images:
        raise InputError("The label map excludes every class.")
    scan_result.print_skipped()
    return scan_result


def load_label_map(label_map: str | Path | None) -> dict[str, str]:
    """Read the CSV file `label_map` into a dict from old class name to new name. Return {} if `label_map` is None."""
    return tables.read_label_map(Path(label_map)) if label_map else {}


def list_evaluation_images(sources: Sequence[str | Path], label_map: str | Path | None) -> list[ImageRecord]:
    """Resolve and scan `sources`, and return their images with the classes renamed by the CSV file `label_map`.

    Unlike a training dataset, an evaluation dataset need not have every class that the label map renames.
    """
    images, renames = list_source_images(list(map(resolve_source, sources))), load_label_map(label_map)
    unused_names = _find_unused_renames({image.label for image in images}, renames)
    if unused_names:
        print_status(f"Ignoring rows of the label map, since the dataset has no such class: {', '.join(unused_names)}.")
    return rename_labels(images, {old_name: renames[old_name] for old_name in renames.keys() - unused_names})


def _find_unused_renames(labels: set[str], renames: Mapping[str, str]) -> list[str]:
    """Return the keys of `renames` that are not in `labels`, except probable typos.

    A key is a probable typo if it differs only in case or punctuation from a label that `renames` does not mention.
    Such a key is omitted from the result, so that `apply_label_map` rejects it later.
    """

    def normalize_name(name: str) -> str:
        return "".join(filter(str.isalnum, name.casefold()))

    unmapped_labels = {normalize_name(label) for label in labels - {*renames, *renames.values()}}
    return [name for name in renames if name not in labels and normalize_name(name) not in unmapped_labels]


def _scan_source(source: str) -> ScanResult:
    if source in PUBLIC_DATASETS:
        root = download_dataset(source)
        get_group = PUBLIC_DATASETS[source].load_group_lookup(root)
        return ScanResult([replace(image, group=get_group(image)) for image in scan_directory(root).images])
    path = Path(source)
    if path.is_file() and tables.is_table_name(path.name):
        scan_result = tables.read_image_table(path).scan_result
        # The CSV file's directory may contain unrelated files. Only the directories that contain a listed image are
        # searched for unused files.
        directories = sorted({image.path.parent for image in scan_result.images})
        scan_result.skip_unused_files(
            file for directory in directories if directory.is_dir() for file in list_files(directory)
        )
    else:
        root = path if path.is_dir() else extract_to_cache(path)
        scan_result = scan_directory(root)
        scan_result.skip_unused_files(walk_files(root))
        if not path.is_dir():
            scan_result.skipped |= {path / name: SkipReason.OTHER_KIND for name in list_unextracted_files(root)}
    if scan_result.images:
        return scan_result
    if SkipReason.SEVERAL_CLASSES in scan_result.skipped.values():
        raise InputError(f"No image in {path} has exactly one class. Multi-label classification is not supported.")
    raise InputError(f"{path} contains no images in class directories. Expected a path like {path / 'cat' / '1.jpg'}.")
