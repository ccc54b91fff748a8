"""Each command decodes each image file once."""

from collections import Counter
from pathlib import Path

import pytest
from PIL import Image, ImageFile

from firmware_gen import cli as firmware_cli
from firmware_gen.imaging import image_cache
from firmware_gen.model.model import Model
from qat import api, cli
from tests.support.fast_training import reduce_final_steps
from tests.support.firmware import build_firmware
from tests.support.images import write_images
from tests.support.training import TINY_MODEL

pytestmark = pytest.mark.usefixtures("fast_training")

TRAINING_SETTINGS = {"model": TINY_MODEL, "size": 16, "epochs": 1, "qat_epochs": 0}


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("decoding")
    with pytest.MonkeyPatch.context() as patch:
        reduce_final_steps(patch)
        return api.train(
            write_images(directory / "data"), out=directory / "run", report=False, **TRAINING_SETTINGS
        ).folder


@pytest.fixture
def dataset(tmp_path):
    """Nine new images. Two classes are swapped, so that a report has misclassified images to show."""
    root = write_images(tmp_path / "data", count=3, seed=1)
    for old_name, new_name in (("red", "swapped"), ("blue", "red"), ("swapped", "blue")):
        (root / old_name).rename(root / new_name)
    return root


@pytest.fixture
def decode_counts(dataset, monkeypatch):
    """The number of times that Pillow has decoded the pixels of each file in `dataset`."""
    counts, load = Counter(), ImageFile.ImageFile.load

    def count_and_load(image):
        if image.tile and Path(image.filename).is_relative_to(dataset):
            counts[image.filename] += 1
        return load(image)

    monkeypatch.setattr(ImageFile.ImageFile, "load", count_and_load)
    return counts


def test_train_decodes_each_image_once(dataset, decode_counts, tmp_path):
    api.train(dataset, out=tmp_path / "run", **TRAINING_SETTINGS)
    assert list(decode_counts.values()) == [1] * 9


def test_data_decodes_each_image_once(dataset, decode_counts):
    cli.app(["data", str(dataset)], standalone_mode=False)
    assert list(decode_counts.values()) == [1] * 9


def test_predict_decodes_each_image_once(run_directory, dataset, decode_counts):
    list(api.predict(run_directory, dataset.glob("*/*")))
    assert list(decode_counts.values()) == [1] * 9


def test_eval_with_a_report_decodes_each_image_once(run_directory, dataset, decode_counts, tmp_path):
    assert api.evaluate(run_directory, dataset, html=tmp_path / "report.html")["int8_top1"] < 1
    assert list(decode_counts.values()) == [1] * 9


def test_eval_decodes_again_the_images_beyond_the_cache_limit(run_directory, dataset, decode_counts, monkeypatch):
    expected_metrics = api.evaluate(run_directory, dataset)
    decode_counts.clear()
    monkeypatch.setattr(image_cache, "MAX_CACHE_BYTES", 1)
    assert api.evaluate(run_directory, dataset) == expected_metrics
    assert list(decode_counts.values()) == [2] * 9


def test_verify_with_a_report_decodes_each_image_once(run_directory, dataset, decode_counts, tmp_path):
    firmware = build_firmware(run_directory, "host", tmp_path / "firmware")
    options = "--data", str(dataset), "--limit", "4", "--html", str(tmp_path / "verify.html")
    firmware_cli.app(["verify", str(firmware.directory), *options], standalone_mode=False)
    assert "data:image/" in (tmp_path / "verify.html").read_text()
    assert list(decode_counts.values()) == [1] * 9


def test_cached_pixels_of_a_changed_file_are_not_used_after_the_evaluation(run_directory, dataset):
    model, path = Model.load(run_directory / "model.tflite"), dataset / "red/0.png"
    model.create_image_cache()
    model.load_image(path, use_cache=True)
    Image.new("RGB", (16, 16), "white").save(path)
    assert model.load_image(path).min() == 255
    model.create_image_cache()
    assert model.load_image(path, use_cache=True).min() == 255
