"""Prepares a training run's dataset (decoding, leakage checks and splitting), and opens the prepared dataset.

The --init run is the earlier run that this run fine-tunes. An image's group consists of the image, its duplicates and
its augmented copies. A pixel cache is a file of decoded, resized images.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from firmware_gen.datasets.image_record import ImageRecord
from firmware_gen.datasets.leakage_index import SPLITS, TRAINING_SPLITS, LeakageIndex, read_leakage_index
from firmware_gen.datasets.manifest import read_bit_depth, read_manifest, write_manifest
from firmware_gen.datasets.sources import list_source_images, rename_labels
from firmware_gen.imaging.bit_depth import detect_bit_depth
from firmware_gen.imaging.input_spec import ResizeMode
from firmware_gen.storage.formats import LEGACY_BIT_DEPTH
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.terminal import print_status
from qat.data.audit import ISSUE_TITLES, find_dataset_issues
from qat.data.batches import DatasetSplit
from qat.data.derived_names import group_derived_images
from qat.data.duplicates import group_duplicates, merge_groups
from qat.data.pixel_cache import PixelCache
from qat.data.splits import UNUSED_SPLIT, complete_splits, find_leaked_indices
from qat.data.unlabeled import cache_unlabeled_images
from qat.runs.directory import UNLABELED_ROLES, RunDirectory, RunSettings
from qat.runs.init_checkpoint import find_init_checkpoint

# Dark images leave the high bits of a pixel value unused, so their detected bit depth is too low. If the detected depth
# is at most this many bits below that of the --init run, the data is assumed to come from the same sensor.
MAX_UNUSED_BITS = 2


@dataclass(frozen=True)
class Dataset:
    labels: list[str]
    train: DatasetSplit
    val: DatasetSplit
    test: DatasetSplit
    # Out-of-distribution images (--unknown), images for a teacher model to label (--unlabelled), and replacement
    # backgrounds (--backgrounds). Each is None if its option was not given.
    unknown: PixelCache | None = None
    unlabelled: PixelCache | None = None
    backgrounds: PixelCache | None = None
    # The bit depth of the data in 16-bit files, or None if there are no such files.
    bit_depth: int | None = None


def list_run_images(settings: RunSettings) -> list[ImageRecord]:
    """Return the images of `settings.data` with --label-map applied. The built-in dataset gives an empty list."""
    return rename_labels(list_source_images(settings.data), settings.renames)


def prepare_dataset(run: RunDirectory, final_directory: Path, images: list[ImageRecord] | None = None) -> None:
    """Write those dataset files of `run` that do not exist yet.

    Those files are the manifest (each image's label and split), the leakage index (image hashes) and the pixel caches.
    `final_directory` is the directory that the run will be moved to. If `images` is given, the run's data sources are
    not scanned again.
    """
    cache = _get_labeled_cache(run)
    if not run.manifest.exists():
        images = (images or list_run_images(run.settings)) if run.settings.data else _write_built_in_dataset(run)
        _cache_and_split_images(run, final_directory, images, cache)
    elif not cache.path.exists():
        cache.write_images([image.path for image in read_manifest(run.manifest)], read_bit_depth(run.manifest))
    for role, unlabeled_cache in _get_unlabeled_caches(run).items():
        if not unlabeled_cache.path.exists():
            cache_unlabeled_images(getattr(run.settings, role), unlabeled_cache, read_bit_depth(run.manifest))


def open_dataset(run: RunDirectory) -> Dataset:
    """Return the dataset that `prepare_dataset` wrote for `run`."""
    images = read_manifest(run.manifest)
    labels = list(run.settings.recipe.labels or sorted({image.label for image in images}))
    train, val, test = (DatasetSplit(split, images, labels, _get_labeled_cache(run)) for split in SPLITS)
    # The exported model must scale 16-bit files in the same way as the pixel cache. Earlier releases stored no bit
    # depth, and always used LEGACY_BIT_DEPTH.
    bit_depth = read_bit_depth(run.manifest, default=LEGACY_BIT_DEPTH)
    return Dataset(labels, train, val, test, **_get_unlabeled_caches(run), bit_depth=bit_depth)


def _cache_and_split_images(
    run: RunDirectory, final_directory: Path, images: list[ImageRecord], cache: PixelCache
) -> None:
    recipe, paths = run.settings.recipe, [image.path for image in images]
    init_run = find_init_checkpoint(run.settings.init) if run.settings.init else None
    bit_depth = _select_bit_depth(paths, init_run)
    image_hashes = cache.write_images(paths, bit_depth)
    duplicate_ids, origin_ids = group_duplicates(image_hashes), group_derived_images(images)
    for key, issue_sets in find_dataset_issues(images, duplicate_ids, origin_ids).items():
        if issue_sets and key != "duplicates":
            example = " = ".join(issue_sets[0][:2])
            print_status(f"{ISSUE_TITLES[key]}: {len(issue_sets):,}, such as {example}. `qat data` lists them.")
    group_ids = merge_groups(duplicate_ids, origin_ids)
    leakage_index = read_leakage_index(init_run) if init_run else LeakageIndex()
    previous_splits = leakage_index.find_splits(images, image_hashes, bit_depth)
    images = _drop_previously_trained_test_images(images, group_ids, previous_splits)
    if recipe.drop_test_duplicates:
        images = _drop_test_duplicates(images, group_ids)
    images = complete_splits(images, group_ids, recipe.seed, previous_splits)
    leakage_index.add_images(images, image_hashes, bit_depth)
    leakage_index.write(run.leakage_index)
    write_manifest(run.manifest, images, final_directory, bit_depth)


def _select_bit_depth(paths: list[Path], init_run: RunDirectory | None) -> int | None:
    """Return the bit depth of `paths`. Use that of `init_run` if it is slightly higher, or if none is detected."""
    detected_depth = detect_bit_depth(paths)
    inherited_depth = read_bit_depth(init_run.manifest) if init_run and init_run.manifest.exists() else None
    if inherited_depth and detected_depth and 0 < inherited_depth - detected_depth <= MAX_UNUSED_BITS:
        print_status(f"Scaling the 16-bit files as {inherited_depth}-bit data, as the --init run did.")
        return inherited_depth
    return detected_depth or inherited_depth


def _drop_previously_trained_test_images(
    images: list[ImageRecord], group_ids: list[int], previous_splits: list[str | None]
) -> list[ImageRecord]:
    """Return `images` with each test image marked as unused if the --init model was trained on its group."""
    trained_indices = [index for index, split in enumerate(previous_splits) if split in TRAINING_SPLITS]
    if not trained_indices:
        return images
    print_status(f"Images excluded from testing, since the --init model was trained on them: {len(trained_indices):,}.")
    trained_groups = {group_ids[index] for index in trained_indices}
    test_indices = (index for index, image in enumerate(images) if image.split == "test")
    return _mark_unused(images, {index for index in test_indices if group_ids[index] in trained_groups})


def _drop_test_duplicates(images: list[ImageRecord], group_ids: list[int]) -> list[ImageRecord]:
    """Return `images` with each train or val image marked as unused if its group contains a test image."""
    leaked_indices = find_leaked_indices(images, group_ids)
    if not leaked_indices:
        return images
    filtered_images = _mark_unused(images, leaked_indices)
    trainable_labels = {image.label for image in filtered_images if image.split in ("train", None)}
    if emptied_labels := sorted({images[index].label for index in leaked_indices} - trainable_labels):
        raise InputError(
            f"Every training image of {', '.join(emptied_labels)} is a duplicate or an augmented copy of a test image. "
            "Pass the images without splits, so that all copies of an image are assigned to one split."
        )
    print_status(f"Images excluded from train and val, since they are copies of a test image: {len(leaked_indices):,}.")
    return filtered_images


def _mark_unused(images: list[ImageRecord], indices: set[int]) -> list[ImageRecord]:
    return [replace(image, split=UNUSED_SPLIT) if index in indices else image for index, image in enumerate(images)]


def _get_labeled_cache(run: RunDirectory) -> PixelCache:
    return PixelCache(run.work / "pixels.bin", run.settings.recipe.input_spec)


def _get_unlabeled_caches(run: RunDirectory) -> dict[str, PixelCache]:
    roles = [role for role in UNLABELED_ROLES if getattr(run.settings, role)]
    input_specs = dict.fromkeys(UNLABELED_ROLES, input_spec := run.settings.recipe.input_spec)
    if input_spec.resize_mode == ResizeMode.LETTERBOX:
        # A random crop of a padded background could show only the padding.
        input_specs["backgrounds"] = replace(input_spec, resize_mode=ResizeMode.CROP)
    return {role: PixelCache(run.work / f"{role}-pixels.bin", input_specs[role]) for role in roles}


def _write_built_in_dataset(run: RunDirectory) -> list[ImageRecord]:
    from qat.data.digits import write_digits  # scikit-learn takes a second to import.

    return list_source_images([str(write_digits(run.digits))])
