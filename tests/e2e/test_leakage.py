"""Evaluation and fine-tuning exclude a model's training images, even if they were moved, renamed or re-encoded.

The image counts do not depend on the weights, so the tests use a run with a real split and an untrained model.
"""

import json
import shutil

import pytest
from PIL import Image

import firmware_gen.api as firmware_api
from firmware_gen.datasets.manifest import read_manifest
from firmware_gen.utils.errors import InputError
from qat import api
from tests.support.datasets import prepare_run
from tests.support.images import write_images
from tests.support.paths import SHARED_DIRECTORY, requires_shared_data
from tests.support.small_models import build_small_model

TEST_COUNT, TRAIN_AND_VAL_COUNT = 9, 51


@pytest.fixture(scope="module")
def moved_project(tmp_path_factory):
    """A directory that contains a dataset and its run, and was renamed after the run was written."""
    directory = tmp_path_factory.mktemp("leakage") / "project"
    run = prepare_run(directory / "run", write_images(directory / "images", count=20, size=64))
    run.tflite.write_bytes(build_small_model().content)
    run.float_weights.touch()
    return directory.rename(directory.with_name("moved"))


@pytest.fixture
def project(moved_project, tmp_path):
    return shutil.copytree(moved_project, tmp_path / "project")


def convert_to_format_1(run_directory):
    """Convert a run to the first stored format, which has split.json (image paths) but no seen.json (hashes)."""
    (run_directory / "seen.json").unlink()
    manifest = run_directory / "split.json"
    manifest.write_text(json.dumps({"format": 1, "photos": json.loads(manifest.read_text())["photos"]}))


def list_split_paths(run_directory, *splits):
    return [image.path for image in read_manifest(run_directory / "split.json") if image.split in splits]


def count_evaluated_and_excluded(run_directory, *datasets):
    metrics = api.evaluate(run_directory, datasets)
    # "seen_images" counts the images that were excluded because the model was trained or validated on them.
    return metrics["images"], metrics["seen_images"]


def delete_test_images(project):
    for path in list_split_paths(project / "run", "test"):
        path.unlink()


def test_run_moved_with_its_dataset_finds_test_split(project):
    assert count_evaluated_and_excluded(project / "run") == (TEST_COUNT, 0)


def test_renamed_resized_and_reencoded_training_images_are_excluded(project):
    dataset = write_images(project / "mixed", count=5, size=64, seed=1)
    for index, path in enumerate(sorted(project.glob("images/*/*.png"))):
        copy = Image.open(path).resize((100, 80), Image.Resampling.BICUBIC) if index % 2 else Image.open(path)
        copy.save(dataset / path.parent.name / f"copy{index}.{'jpg' if index % 2 else 'bmp'}", quality=90)
    shutil.rmtree(project / "images")
    expected_counts = TEST_COUNT + 15, TRAIN_AND_VAL_COUNT
    assert count_evaluated_and_excluded(project / "run", dataset) == expected_counts
    firmware = firmware_api.generate("host", project / "run", out=project / "firmware")
    metrics = firmware_api.verify(firmware, dataset).figures
    assert (metrics["images"], metrics["seen_images"]) == expected_counts


def test_dataset_of_only_training_images_is_rejected(project):
    delete_test_images(project)
    with pytest.raises(InputError, match=f"has seen all {TRAIN_AND_VAL_COUNT}"):
        api.evaluate(project / "run", project / "images")


def test_format_1_run_recognizes_moved_images_by_name(project):
    convert_to_format_1(project / "run")
    dataset = (project / "images").rename(project / "renamed")
    assert count_evaluated_and_excluded(project / "run", dataset) == (TEST_COUNT, TRAIN_AND_VAL_COUNT)


def test_fine_tuning_does_not_test_on_training_images_of_init_run(project):
    trained_paths = set(list_split_paths(project / "run", "train", "val"))
    for path in write_images(project / "new", count=10, size=64, seed=2).glob("*/*"):
        path.rename(project / "images" / path.parent.name / f"new{path.name}")
    fine_tuned_run = prepare_run(project / "fine-tuned", project / "images", init=project / "run", seed=5)
    test_paths = set(list_split_paths(fine_tuned_run.directory, "test"))
    assert len(test_paths) == 12 and not test_paths & trained_paths


def test_fine_tuned_run_inherits_leakage_index(project):
    new_dataset = write_images(project / "new", size=64, seed=2)
    fine_tuned_run = prepare_run(project / "fine-tuned", new_dataset, init=project / "run", seed=5)
    shutil.copy(project / "run/model.tflite", fine_tuned_run.tflite)
    counts = count_evaluated_and_excluded(fine_tuned_run.directory, project / "images")
    assert counts == (TEST_COUNT, TRAIN_AND_VAL_COUNT)


def test_fine_tuning_without_new_images_is_rejected(project):
    delete_test_images(project)
    with pytest.raises(InputError, match="No image is left to test on"):
        prepare_run(project / "fine-tuned", project / "images", init=project / "run")


@requires_shared_data
def test_shipped_model_is_not_evaluated_on_its_training_images():
    metrics = api.evaluate("tomato", SHARED_DIRECTORY / "data/plantdoc-tomato/train")
    assert metrics["images"] <= 4 and metrics["seen_images"] >= 658
