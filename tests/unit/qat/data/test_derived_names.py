"""Augmented copies are grouped by their file names, and stay in one split."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from firmware_gen.datasets.image_record import ImageRecord
from firmware_gen.datasets.manifest import read_manifest
from firmware_gen.utils.errors import InputError
from qat.data.audit import audit_dataset
from qat.data.dataset import list_run_images, prepare_dataset
from qat.data.derived_names import group_derived_images
from qat.runs.directory import RunDirectory, RunSettings
from qat.runs.recipe import Recipe

UUID = "3f2b8c1e-7a4d-4e9b-b1c2-0123456789a"
HASH = "0123456789abcdef0123456789abcde"
# The naming schemes of tools that copy or augment images. Each value lists the file names of one image and its copies.
# {n} is the image's number, and {random} is a random number.
SCHEMES = {
    "roboflow": [f"IMG_{{n}}_jpg.rf.{HASH}{version}.jpg" for version in range(3)],
    "roboflow_with_original": ["image ({n}).JPG", f"image-{{n}}-_JPG.rf.{HASH}0.jpg"],
    "roboflow_twice": [f"{{n}}_png_jpg.rf.{HASH}0.jpg", f"{{n}}_png_jpg.rf.{HASH}1_jpg.rf.{HASH}2.jpg"],
    "roboflow_without_extension": [f"leaf{{n}}.rf.{HASH}{version}.jpg" for version in range(2)],
    "augmentor": ["{n}.jpg", *(f"output/cat_original_{{n}}.jpg_{UUID}{version}.jpg" for version in range(2))],
    "keras": ["_{n}_{random}.png"] * 3,
    "keras_with_name_as_prefix": ["cat{n}.jpg", *["cat{n}_0_{random}.jpeg"] * 3],
    "new_plant_diseases": [
        f"{UUID}0___RS_HL {{n}}{suffix}.JPG"
        for suffix in ("_flipLR", "_flipTB", "_90deg", "_new30degFlipLR", "_newPixel25", "_newGRR", " copy 2_270deg")
    ],
    "file_managers": [
        *(f"image ({{n}}){suffix}.jpg" for suffix in (" - Copy", " - Copy (2)", " - Copy - Copy", " - Kopie")),
        *(f"image ({{n}}){suffix}.jpg" for suffix in (" copy", " copy 2", " (copy)", " (3rd copy)")),
        "Copy of image ({n}).jpg",
    ],
    "scripts": ["img{n}_aug_0.jpg", "img{n}_aug1.jpg", "img{n}_rot90.jpg", "img{n}_hflip.jpg"],
    "scripts_with_original": ["x{n}.png", "x{n}_blur.png", "x{n}_crop_2_noise.png", "aug_3_x{n}.png"],
}


def list_names(templates, image_count):
    generator = np.random.default_rng(0)
    return [
        [template.format(n=number, random=generator.integers(10**4)) for template in templates]
        for number in range(1, image_count + 1)
    ]


def find_groups(paths):
    """Return the groups of two or more of `paths`, which have the form SPLIT/LABEL/NAME."""
    images, groups = (
        [ImageRecord(Path(path), path.split("/")[1], path.split("/")[0]) for path in paths],
        defaultdict(list),
    )
    for path, group_id in zip(paths, group_derived_images(images), strict=True):
        groups[group_id].append(path)
    return [group for group in groups.values() if len(group) > 1]


def write_roboflow_export(root, select_split):
    """Write a dataset, and return a run that uses it.

    Each image has three versions. Their pixels are unrelated, so only their file names can group them.
    """
    generator = np.random.default_rng(0)
    for label in ("cat", "dog"):
        for number, names in enumerate(list_names(SCHEMES["roboflow"], 10)):
            for version, name in enumerate(names):
                path = root / "data" / select_split(number, version) / label / name
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(generator.integers(0, 256, (16, 16, 3), np.uint8)).save(path)
    run = RunDirectory(root / "run")
    run.write_settings(RunSettings(Recipe(size=32), (str(root / "data"),), None, {}))
    return run


def compute_splits_by_origin(run):
    prepare_dataset(run, run.directory)
    splits = defaultdict(set)
    for image in read_manifest(run.manifest):
        splits[image.label, image.path.name.split(".rf.")[0]].add(image.split)
    return {frozenset(names) for names in splits.values()}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_copies_are_grouped_by_origin_and_class(scheme):
    names = list_names(SCHEMES[scheme], 12)
    expected = [[f"train/{label}/{name}" for name in group] for label in ("cat", "dog") for group in names]
    assert find_groups([path for group in expected for path in group]) == expected


@pytest.mark.parametrize(
    "template",
    [
        *("image ({n}).JPG", "{n}.jpg", "leaf_3_{n}.jpg", "DSC_1211__{n}_.jpg", "IMG_20240101_1200{n}.jpg"),
        *("cat_aug_{n}.jpg", "aug_{n}.jpg", "black_rot_{n}.jpg", "leaf1_rot_{n}.jpg", "line2_noise_{n}.jpg"),
        *("hard copy {n}.jpg", "part_{n}deg.jpg", "aug_0_{random}.jpeg", "frame_{n}_{n}.png", "cam_1_10{n}.png"),
        f"image-{{n}}-_jpg.rf.{HASH}0.jpg",
        "image_jpg.rf.{n}.jpg",
    ],
)
def test_numbered_images_are_not_grouped(template):
    assert find_groups([f"train/cat/{name}" for (name,) in list_names([template], 60)]) == []


@pytest.mark.parametrize(
    "other_templates", [["test/cat/test_0_{random}.jpeg"], ["train/cat/leaf{n} copy.jpg"]], ids=["prefix", "copy"]
)
def test_keras_names_with_constant_index_are_not_grouped(other_templates):
    names = list_names(["train/cat/aug_0_{random}.jpeg", *other_templates], 30)
    assert find_groups([path for paths in names for path in paths]) == []


def test_whole_class_with_one_roboflow_stem_is_grouped_only_if_it_is_small():
    paths = [f"train/cat/image_jpg.rf.{number}.jpg" for number in range(30)]
    assert find_groups(paths) == []
    assert find_groups(paths[:3]) == [paths[:3]]


def test_copy_is_grouped_with_the_nearest_original_if_several_have_its_name():
    paths = ["train/cat/1.jpg", "train/cat/1_flipLR.jpg", "test/cat/1.jpg", "test/cat/1_90deg.jpg"]
    paths += ["train/cat/2.jpg", "test/cat/2.jpg", "train/cat/3.jpg", "test/cat/3_flipLR.jpg"]
    assert find_groups(paths) == [paths[:2], paths[2:4], paths[6:]]


def test_created_splits_keep_copies_together(tmp_path):
    run = write_roboflow_export(tmp_path, lambda number, version: "")
    assert compute_splits_by_origin(run) == {frozenset([name]) for name in ("train", "val", "test")}


def test_copies_of_test_images_are_reported_and_dropped(tmp_path):
    run = write_roboflow_export(tmp_path, lambda number, version: "test" if number < 2 and version == 0 else "train")
    assert compute_splits_by_origin(run) == set(map(frozenset, [["train"], ["val"], ["test", "unused"]]))
    report = audit_dataset(list_run_images(run.settings))
    assert (len(report["augmented_copies"]), len(report["augmented_copies_across_splits"])) == (20, 4)


def test_test_split_is_created_when_all_groups_span_train_and_val(tmp_path):
    run = write_roboflow_export(tmp_path, lambda number, version: "train" if version else "valid")
    assert compute_splits_by_origin(run) == set(map(frozenset, [["train", "val"], ["test", "unused"]]))


def test_fully_leaked_training_split_is_rejected(tmp_path):
    run = write_roboflow_export(tmp_path, lambda number, version: "train" if version else "test")
    with pytest.raises(InputError, match=r"Every training image of cat, dog .* copy of a test image"):
        prepare_dataset(run, run.directory)
