"""The leakage index (seen.json) holds each split's image hashes, so that evaluation can exclude training images.

Inspection images are synthetic images of a production line. They are nearly identical, but are not duplicates.
"""

import json
from dataclasses import replace

import pytest

from firmware_gen.datasets.evaluation_split import select_evaluation_split
from firmware_gen.datasets.image_record import ImageRecord
from firmware_gen.datasets.layouts import list_directory_images
from firmware_gen.datasets.leakage_index import LeakageIndex, read_leakage_index
from firmware_gen.datasets.manifest import write_manifest
from firmware_gen.imaging.image_hash import hash_image_files
from firmware_gen.storage.model_files import ModelFiles
from firmware_gen.utils.errors import DamagedFileError
from tests.support.datasets import list_images
from tests.support.images import write_images
from tests.support.near_duplicates import (
    COPY_TRANSFORMS,
    INSPECTION_BACKGROUNDS,
    generate_inspection_images,
    generate_textures,
    hash_images,
)


def write_training_index(directory, images, has_luma):
    """Write a seen.json with `images` as its train split.

    Without `has_luma`, omit the optional keys, including "luma", which holds a grayscale thumbnail for each hash.
    """
    files, leakage_index = ModelFiles(directory), LeakageIndex()
    leakage_index.add_images([ImageRecord(directory, "part", "train")] * len(images), hash_images(images))
    leakage_index.write(files.leakage_index)
    if not has_luma:
        record = json.loads(files.leakage_index.read_text())
        required_fields = {key: record[key] for key in ("format", "train", "val", "test", "moved")}
        files.leakage_index.write_text(json.dumps(required_fields))
    return files


def save_dataset(root, images):
    (root / "part").mkdir(parents=True)
    for index, image in enumerate(images):
        image.save(root / f"part/{index:03}.bmp")
    return root


@pytest.mark.parametrize("max_exposure_offset", [4, 70])
@pytest.mark.parametrize("has_luma", [True, False])
@pytest.mark.parametrize("background", INSPECTION_BACKGROUNDS)
def test_new_inspection_images_are_selected_and_training_images_are_not(
    background, has_luma, max_exposure_offset, tmp_path
):
    training_images, new_images = (
        generate_inspection_images(45, INSPECTION_BACKGROUNDS[background], seed, max_exposure_offset) for seed in (0, 1)
    )
    files = write_training_index(tmp_path / "run", training_images, has_luma)
    dataset = save_dataset(tmp_path / "data", new_images + training_images)
    selected_paths = [image.path for image in select_evaluation_split(files, [dataset]).images]
    assert selected_paths == sorted(dataset.glob("*/*"))[:45]


def test_index_is_built_from_manifest_if_seen_json_is_missing(tmp_path):
    dataset, files = write_images(tmp_path / "data"), ModelFiles(tmp_path / "run")
    images = list_images(dataset)
    split_images = [replace(image, split="train" if index % 6 else "test") for index, image in enumerate(images)]
    write_manifest(files.manifest, split_images)
    assert select_evaluation_split(files, [dataset]).images == images[::6]
    assert len(select_evaluation_split(files, [write_images(tmp_path / "other", seed=1)]).images) == len(images)


def test_hashes_with_and_without_luma_are_stored_together(tmp_path):
    originals = generate_textures(6, 100)
    files = write_training_index(tmp_path / "run", originals[:3], has_luma=False)
    leakage_index = read_leakage_index(files)
    added_images = [ImageRecord(tmp_path, "part", split) for split in ("test", "train", "val")]
    leakage_index.add_images(added_images, hash_images(originals[2:5]))
    leakage_index.write(files.leakage_index)
    copies = list_directory_images(save_dataset(tmp_path / "data", map(COPY_TRANSFORMS["stretched_jpeg"], originals)))
    splits = read_leakage_index(files).find_splits(copies, hash_image_files([image.path for image in copies]))
    assert splits == ["train", "train", "train", "train", "val", None]


@pytest.mark.parametrize("fields", [{"train": ""}, {"luma": {"train": "AAAA"}}, {"luma": 3}, {"bit_depths": [7]}])
def test_corrupt_index_is_rejected(fields, tmp_path):
    files = write_training_index(tmp_path, generate_textures(2, 100), has_luma=True)
    files.leakage_index.write_text(json.dumps(json.loads(files.leakage_index.read_text()) | fields))
    with pytest.raises(DamagedFileError, match=r"seen\.json is damaged"):
        read_leakage_index(files)
