"""Layout detection for class directories, tables, and the exports of Edge Impulse, Roboflow and Kaggle."""

import json
from typing import NamedTuple

import pytest

from firmware_gen.datasets.evaluation_split import select_evaluation_split
from firmware_gen.datasets.scan_result import SkipReason
from firmware_gen.datasets.sources import resolve_source, scan_sources
from firmware_gen.storage.model_files import ModelFiles
from firmware_gen.utils.errors import InputError
from tests.support.datasets import (
    NON_UTF8_NAME,
    list_images,
    package_directory,
    read_dataset_content,
    requires_non_utf8_names,
    write_files,
    write_tar,
)
from tests.support.images import write_images

NOT_AN_IMAGE, NO_CLASS, SEVERAL_CLASSES = SkipReason.OTHER_KIND, SkipReason.NO_CLASS, SkipReason.SEVERAL_CLASSES


class SkippedTable(str):
    """The text of a table that is expected to be skipped."""


class Labeled(NamedTuple):
    split: str | None
    label: str


def format_info_labels(*samples):
    """Return the text of an Edge Impulse info.labels file. Each sample is (path, category, label)."""
    files = [
        {
            "path": path,
            "category": category,
            "label": {"type": "label", "label": label} if label else {"type": "unlabeled"},
            "boundingBoxes": [],
        }
        for path, category, label in samples
    ]
    return json.dumps({"version": 1, "files": files})


# In each layout, the path of a label file maps to its text. Any other path maps to its expected result: `Labeled`, or
# a `SkipReason`.
LAYOUTS = {
    "Edge Impulse, with labels in file names": {
        "training/cat.1.jpg.3sfp.ingestion-5c7-l4n.jpg": Labeled("train", "cat"),
        "training/cat.2.jpg": Labeled("train", "cat"),
        "training/dog.3.jpg": Labeled("train", "dog"),
        "training/IMG_4.jpg": NO_CLASS,
        "testing/dog.5.jpg": Labeled("test", "dog"),
        "README.txt": NOT_AN_IMAGE,
    },
    "Edge Impulse, with one label file": {
        "info.labels": format_info_labels(
            ("training/old.1.jpg", "training", "v1.5"),
            ("testing/b.jpg", "testing", "dog"),
            ("testing/c.3.jpg", "testing", ""),
        ),
        "training/info.labels": format_info_labels(("old.1.jpg", "training", "v1.5")),
        "training/old.1.jpg": Labeled("train", "v1.5"),
        "testing/b.jpg": Labeled("test", "dog"),
        "testing/c.3.jpg": NO_CLASS,
    },
    "Edge Impulse, with a label file per split": {
        "training/info.labels": format_info_labels(("old.1.jpg", "training", "cat")),
        "testing/info.labels": format_info_labels(("b.jpg", "testing", "dog")),
        "training/old.1.jpg": Labeled("train", "cat"),
        "testing/b.jpg": Labeled("test", "dog"),
    },
    "Roboflow": {
        "train/_classes.csv": (
            "filename, Unlabeled, cat, label\na.rf.1.jpg, 0, 1, 0\nb.jpg, 0, 1, 1\nc.jpg, 1, 0, 0\nd.jpg, 0, 0, 0"
        ),
        "valid/_classes.csv": "filename,cat,label\ne.jpg,0,1\n",
        "train/a.rf.1.jpg": Labeled("train", "cat"),
        "train/b.jpg": SEVERAL_CLASSES,
        "train/c.jpg": NO_CLASS,
        "train/d.jpg": NO_CLASS,
        "valid/e.jpg": Labeled("val", "label"),
        "README.roboflow.txt": NOT_AN_IMAGE,
    },
    "Kaggle, with extensions": {
        "train.csv": "image_id,label\n1.jpg,0\n2.jpg,3\n",
        "sample_submission.csv": SkippedTable("image_id,label\n1.jpg,4\n"),
        "train_images/1.jpg": Labeled(None, "0"),
        "train_images/2.jpg": Labeled(None, "3"),
        "test_images/1.jpg": NO_CLASS,
        "train_tfrecords/0.tfrec": NOT_AN_IMAGE,
    },
    "Kaggle, with bare IDs": {
        "train.csv": "id_code;diagnosis\n1;2\n2;1\n",
        "test.csv": SkippedTable("id_code;camera\n1;left\n"),
        "train_images/1.png": Labeled(None, "2"),
        "train_images/2.png": Labeled(None, "1"),
        "test_images/1.png": NO_CLASS,
    },
    "Kaggle, with a column for each class": {
        "train.csv": "image_id,healthy,rust,scab\nTrain_0,0,0,1\nTrain_1,1,0,0\nTrain_2,0,1,1\n",
        "test.csv": SkippedTable("image_id\nTest_0\n"),
        "sample_submission.csv": SkippedTable("image_id,healthy,rust,scab\nTest_0,1,0,0\n"),
        "images/Train_0.jpg": Labeled(None, "scab"),
        "images/Train_1.jpg": Labeled(None, "healthy"),
        "images/Train_2.jpg": SEVERAL_CLASSES,
        "images/Test_0.jpg": NO_CLASS,
    },
    "Kaggle, with lists of labels": {
        "train.csv": "image,labels\na.jpg,scab\nb.jpg,rust\nc.jpg,scab rust\nd.jpg,leaf mold\ne.jpg,scab\ne.jpg,rust\n",
        "train_images/a.jpg": Labeled(None, "scab"),
        "train_images/b.jpg": Labeled(None, "rust"),
        "train_images/c.jpg": SEVERAL_CLASSES,
        "train_images/d.jpg": Labeled(None, "leaf mold"),
        "train_images/e.jpg": SEVERAL_CLASSES,
    },
    "one table per split": {
        "train.csv": "id,label\n1,cat\n",
        "test.csv": "Image ID,label\n1,dog\n",
        "train/1.jpg": Labeled("train", "cat"),
        "test/1.jpg": Labeled("test", "dog"),
    },
    "one table for two directories": {
        "labels.csv": "id,label,set\n1,cat,train\n2,cat,val\n1,dog,test\n",
        "train/1.jpg": Labeled("train", "cat"),
        "train/2.jpg": Labeled("val", "cat"),
        "test/1.jpg": Labeled("test", "dog"),
    },
    "Intel Image Classification": {
        "seg_train/seg_train/sea/1.jpg": Labeled("train", "sea"),
        "seg_train/seg_train/street/2.jpg": Labeled("train", "street"),
        "seg_test/seg_test/sea/3.jpg": Labeled("test", "sea"),
        "seg_pred/seg_pred/4.jpg": NO_CLASS,
    },
    "splits in a wrapper directory": {
        "pets/Training Set/cat/1.jpg": Labeled("train", "cat"),
        "pets/TestSet/dog/2.jpg": Labeled("test", "dog"),
    },
    "class names that contain split names": {
        "bus/1.avif": Labeled(None, "bus"),
        "train/2.jpg": Labeled(None, "train"),
        "freight_train/3.jpg": Labeled(None, "freight_train"),
        "test tube/4.jpg": Labeled(None, "test tube"),
        "train/5.mp4": NOT_AN_IMAGE,
        "6.jpg": NO_CLASS,
    },
    "a class named train inside splits": {
        "train/bus/1.jpg": Labeled("train", "bus"),
        "train/train/2.jpg": Labeled("train", "train"),
        "test/train/3.jpg": Labeled("test", "train"),
    },
}


@pytest.mark.parametrize("container", ["directory", "zip", "tar"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_file_is_labeled_or_reported_as_skipped(layout, container, tmp_path, capsys):
    files = LAYOUTS[layout]
    source = package_directory(write_files(tmp_path / "download", files), container)
    scan_result = scan_sources([resolve_source(source)])

    # Each image file contains its own name.
    actual_labels = {image.path.read_text(): (image.split, image.label) for image in scan_result.images}
    assert actual_labels == {name: value for name, value in files.items() if isinstance(value, Labeled)}
    skipped = {path.as_posix().rpartition("/download/")[2]: reason for path, reason in scan_result.skipped.items()}
    assert skipped == {
        name: NOT_AN_IMAGE if isinstance(value, SkippedTable) else value
        for name, value in files.items()
        if isinstance(value, SkipReason | SkippedTable)
    }
    output = capsys.readouterr().out
    for reason, paths in scan_result.group_skipped_by_reason().items():
        assert (f"{reason.value}, skipped: {len(paths)}," in output) == bool(paths)


@pytest.mark.parametrize(
    ("layout", "subpath", "expected_labels"),
    [
        ("Kaggle, with bare IDs", "train.csv", ["2", "1"]),
        ("Roboflow", "valid", ["label"]),
        ("Edge Impulse, with one label file", "training", ["v1.5"]),
        ("Intel Image Classification", "seg_train", ["sea", "street"]),
    ],
)
def test_subpath_of_layout_is_valid_source(layout, subpath, expected_labels, tmp_path):
    images = list_images(write_files(tmp_path, LAYOUTS[layout]) / subpath)
    assert [image.label for image in images] == expected_labels
    assert all(image.path.exists() for image in images)


def test_split_names_are_case_insensitive_and_metadata_files_are_ignored(tmp_path):
    root = tmp_path / "data"
    for split in ("Train", "VALID", "testing"):
        write_images(root / split, count=1)
    expected_content = read_dataset_content(root)
    hidden_names = ".DS_Store", "Train/red/._0.png", "__MACOSX/Train/red/0.png", "Train/.git/x.png"
    write_files(root, dict.fromkeys([*hidden_names, "Train/red/Thumbs.db"]))
    (root / "Train/red/0.png").rename(root / "Train/red/0.png.JPG")
    assert read_dataset_content(root) == expected_content
    assert [split for split, _, _ in expected_content] == ["test"] * 3 + ["train"] * 3 + ["val"] * 3
    assert {image.split for image in select_evaluation_split(ModelFiles(tmp_path), [root]).images} == {"test"}


def test_directory_named_train_is_a_class_if_its_siblings_are_classes(tmp_path):
    images = list_images(write_images(tmp_path / "data", ("bus", "train"), count=1))
    assert [(image.label, image.split) for image in images] == [("bus", None), ("train", None)]


@pytest.mark.parametrize(
    "paths",
    [
        "train/1.jpg test/2.jpg",
        "train/1.jpg test/2.jpg extra/3.jpg",
        "training/IMG_1.jpg testing/IMG_2.jpg",
        "training/a.rf.1.jpg training/b.rf.2.jpg testing/c.rf.3.jpg",
        "train2017/1.jpg val2017/2.jpg",
        "cars_train/cars_train/1.jpg cars_test/cars_test/2.jpg",
        "train/images/1.jpg train/labels/1.txt valid/images/2.jpg",
        "images/train/1.jpg images/val/2.jpg",
        "train/cat/1.jpg train/dog/2.jpg val/images/3.jpg",
        "train_images/1.jpg",
        "train_images/1.jpg extra/2.jpg",
        "train/1.jpg unlabeled/2.jpg",
    ],
)
def test_split_directories_without_classes_are_rejected(paths, tmp_path):
    with pytest.raises(InputError, match=r"named like splits.*Sort them into directories"):
        list_images(write_files(tmp_path, dict.fromkeys(paths.split())))


@pytest.mark.parametrize(
    ("files", "expected_message"),
    [
        ({"train.csv": "id,label\n1,cat\n2,dog"}, "Row 3 .* no image has that name"),
        ({"train.csv": "id,label\n1,cat", "train/1.png": None}, "could be"),
        ({"train.csv": "id,age,kind\n1,5,cat", "test.csv": "id,age\n1,5"}, "2 columns that could contain"),
        ({"list.csv": "path,part\ntrain/1.jpg,train\ntest/1.jpg,test"}, "no column named 'label'"),
        ({"list.csv": "path,label,set\ntrain/1.jpg,a,train\ntest/1.jpg,b,holdout"}, "the split 'holdout'"),
        ({"train.csv": "id,cat,dog\n1,1,1"}, "exactly one class"),
        ({"train/_classes.csv": "Pixel Value, Class\n0, background"}, "lists no images"),
        ({"info.labels": "{"}, "not a valid Edge Impulse label file"),
        (
            {"info.labels": format_info_labels(("train/1.jpg", "training", "a")).replace("[]", "[{}]")},
            "object detection",
        ),
    ],
)
def test_invalid_or_ambiguous_label_file_is_rejected(files, expected_message, tmp_path):
    with pytest.raises(InputError, match=expected_message):
        list_images(write_files(tmp_path, {"train/1.jpg": None, "test/1.jpg": None} | files))


@pytest.mark.parametrize("directory_name", ["images", "train"])
def test_image_directory_of_invalid_table_is_not_read_as_class(directory_name, tmp_path):
    write_files(tmp_path, {f"{directory_name}/1.jpg": None, "train.csv": "id,cat,dog\n1,n/a,1"})
    with pytest.raises(InputError, match="2 columns that could contain"):
        list_images(tmp_path)


def test_table_beside_class_directories_sets_groups_but_not_labels(tmp_path):
    root = write_images(tmp_path / "classes", count=1)
    write_files(root, {"notes.csv": "who,when\n", "images.csv": "path,label,group\nred/0.png,x,leaf1\n"})
    assert [(image.label, image.group) for image in list_images(root)] == [
        ("blue", ""),
        ("green", ""),
        ("red", "leaf1"),
    ]


def test_table_beside_image_directory_sets_labels(tmp_path):
    members = {"set/images/1.jpg": b"", "set/labels.csv": b"file,label,split\nimages/1.jpg,cat,Valid"}
    images = list_images(write_tar(tmp_path / "a.tgz", members))
    assert [(image.label, image.split, image.path.exists()) for image in images] == [("cat", "val", True)]


@requires_non_utf8_names
@pytest.mark.parametrize("container", ["directory", "tar"])
def test_non_utf8_class_name_is_rejected(container, tmp_path):
    root = write_files(tmp_path / "download", dict.fromkeys([f"{NON_UTF8_NAME}/1.jpg", "tea/2.jpg"]))
    with pytest.raises(InputError, match=r"caf\\xe9.*not UTF-8"):
        list_images(package_directory(root, container))
