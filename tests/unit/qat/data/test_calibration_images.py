import shutil

import pytest

from firmware_gen.imaging.input_spec import InputSpec
from firmware_gen.utils.errors import InputError
from qat.data import calibration_images
from qat.data.calibration_images import select_image_paths, split_calibration_images
from qat.data.pixel_cache import PixelCache
from tests.support.images import write_images


def split_directory(directory):
    cache = PixelCache(directory.parent / "pixels.bin", InputSpec.square(8))
    return split_calibration_images(select_image_paths([str(directory)], seed=0), cache)


def test_test_split_is_excluded_but_a_class_named_test_is_not(tmp_path):
    for seed, split in enumerate(("train", "test")):
        write_images(tmp_path / split, labels=("test", "tube"), count=6, seed=seed)
    assert set(select_image_paths([str(tmp_path)], seed=0)) == set((tmp_path / "train").rglob("*.png"))


def test_copies_of_an_image_count_once(tmp_path):
    directory = write_images(tmp_path / "images", labels=("red",), count=20)
    shutil.copytree(directory / "red", directory / "copies")
    images = split_directory(directory)
    calibration_names, held_out_names = (
        [images.paths[index].name for index in indices]
        for indices in (images.calibration_indices, images.held_out_indices)
    )
    assert (len(calibration_names), len(held_out_names)) == (16, 4)
    assert len({*calibration_names, *held_out_names}) == 20
    assert [len(images.leakage_index.hashes_by_split[split]) for split in ("train", "test")] == [32, 8]


def test_too_few_distinct_images_are_rejected(tmp_path):
    directory = write_images(tmp_path / "images", labels=("red",), count=6)
    with pytest.raises(InputError, match="at least 10 images, and has 6"):
        split_directory(directory)
    shutil.copytree(directory / "red", directory / "copies")
    with pytest.raises(InputError, match="at least 10 distinct images, and has 6"):
        split_directory(directory)


def test_large_directory_is_sampled(tmp_path, monkeypatch):
    monkeypatch.setattr(calibration_images, "MAX_CALIBRATION_COUNT", 8)
    monkeypatch.setattr(calibration_images, "MAX_HELD_OUT_COUNT", 12)
    images = split_directory(write_images(tmp_path / "images"))
    assert (len(images.cache), len(images.calibration_indices), len(images.held_out_indices)) == (20, 8, 12)
