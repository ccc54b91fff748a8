"""Label maps: CSV files of (old name, new name) rows that rename classes. An empty new name excludes the class."""

import pytest

from firmware_gen.datasets.sources import list_evaluation_images, load_label_map, rename_labels
from firmware_gen.utils.errors import InputError
from tests.support.datasets import list_images, write_files
from tests.support.images import write_images


@pytest.fixture
def dataset(tmp_path):
    return write_files(tmp_path / "data", dict.fromkeys(["red/1.jpg", "leaf_mold/2.jpg"]))


@pytest.fixture
def label_map(tmp_path):
    return tmp_path / "map.csv"


def test_label_map_merges_and_excludes_classes(label_map, tmp_path):
    label_map.write_text("\ufeffOld;New\r\nred;green\r\nblue;\r\n")
    images = rename_labels(list_images(write_images(tmp_path / "data", count=1)), load_label_map(label_map))
    assert [image.label for image in images] == ["green", "green"]


def test_label_map_with_conflicting_rows_is_rejected(label_map):
    label_map.write_text("red,green\nred,blue\n")
    with pytest.raises(InputError, match="Row 2"):
        load_label_map(label_map)


def test_renaming_missing_class_is_rejected_for_training(dataset):
    with pytest.raises(InputError, match="does not have: blue"):
        rename_labels(list_images(dataset), {"red": "warm", "blue": "cold"})


def test_renaming_missing_class_is_reported_for_evaluation(dataset, label_map, capsys):
    label_map.write_text("red,warm\nblue,cold\n")
    assert [image.label for image in list_evaluation_images([dataset], label_map)] == ["leaf_mold", "warm"]
    assert "no such class: blue." in capsys.readouterr().out


def test_renaming_misspelled_class_is_rejected_for_evaluation(dataset, label_map):
    label_map.write_text("Leaf mold,\n")
    with pytest.raises(InputError, match="does not have: Leaf mold"):
        list_evaluation_images([dataset], label_map)
