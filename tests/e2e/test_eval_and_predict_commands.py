"""Tests the metrics, probabilities and out-of-distribution (OOD) results of a trained run."""

import json
import subprocess

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_images

from firmware_gen import api as firmware_api
from firmware_gen.datasets.manifest import read_manifest
from qat import api
from qat.data.augmentation.corruptions import CORRUPTIONS
from tests.support.commands import run_command


@pytest.fixture(scope="module")
def outlier_images(tmp_path_factory):
    """Crops of scikit-learn's two sample images. They are out of distribution for the model of handwritten digits.

    They are grayscale like the digits, so that the model cannot reject them by color alone.
    """
    directory, rng = tmp_path_factory.mktemp("outliers"), np.random.default_rng(0)
    for index, pixels in enumerate(load_sample_images().images * 20):
        top, left = rng.integers(0, 220), rng.integers(0, 440)
        Image.fromarray(pixels[top : top + 200, left : left + 200]).convert("L").save(directory / f"{index}.ppm")
    return sorted(directory.iterdir())


def read_json(path):
    return json.loads(path.read_text())


def get_result_fields(record):
    """`known` is true if the image is classified as in-distribution."""
    return record["label"], record["probability"], record["known"]


def test_eval_reproduces_the_accuracy_in_metrics_json(trained_run, tmp_path):
    run_command("qat", "eval", trained_run, "--json", tmp_path / "eval.json")
    metrics, run_metrics = read_json(tmp_path / "eval.json"), read_json(trained_run / "metrics.json")
    assert all(metrics[key] == run_metrics[key] for key in ("images", "float_top1", "int8_top1"))


@pytest.mark.usefixtures("fast_training")
def test_eval_report_shows_corruption_accuracy_and_coverage(trained_run, tmp_path):
    metrics = api.evaluate(trained_run, html=tmp_path / "report.html")
    # "camera" holds the accuracy under each image corruption.
    assert metrics["camera"] == read_json(trained_run / "metrics.json")["camera"]
    report = (tmp_path / "report.html").read_text()
    assert all(f"{title}<td>{metrics['camera'][key]:.2%}" in report for key, (title, _) in CORRUPTIONS.items())
    # "answering" has one entry per confidence threshold. "answered" is the fraction of images accepted at that
    # threshold, and "known" is the fraction that is classified as in distribution.
    lowest_threshold, *_, highest_threshold = metrics["answering"]
    assert highest_threshold["answered"] < lowest_threshold["answered"] == metrics["known"]
    assert f"<td>{lowest_threshold['answered']:.2%}<td>{lowest_threshold['precision']:.2%}" in report


def test_predict_writes_labels_and_normalized_probabilities(trained_run, tmp_path):
    images = sorted(trained_run.glob("digits/4/*.png"))[:5]
    run_command("qat", "predict", trained_run, *images, "--json", tmp_path / "predict.json")
    predictions = read_json(tmp_path / "predict.json")
    assert [prediction["label"] for prediction in predictions].count("4") >= 4
    assert sum(predictions[0]["probabilities"].values()) == pytest.approx(1)


def test_ood_head_rejects_outliers_without_outlier_training_data(trained_run, outlier_images):
    assert read_json(trained_run / "metrics.json")["known"] >= 0.95
    assert np.mean([prediction.known for prediction in api.predict(trained_run, outlier_images)]) <= 0.1


def test_all_interfaces_return_the_same_label_probability_and_ood_result(trained_run, outlier_images, tmp_path):
    digit_path = next(image.path for image in read_manifest(trained_run / "split.json") if image.split == "test")
    Image.open(digit_path).save(tmp_path / "digit.ppm")
    images = tmp_path / "digit.ppm", outlier_images[0]
    expected = [get_result_fields(vars(prediction)) for prediction in api.predict(trained_run, images)]
    assert [known for *_, known in expected] == [True, False]

    output = run_command("qat", "predict", trained_run, *images, "--json", tmp_path / "predict.json")
    assert "unknown, nearest to" in output
    assert list(map(get_result_fields, read_json(tmp_path / "predict.json"))) == expected

    firmware = firmware_api.generate("rpi4", trained_run, out=tmp_path / "firmware")
    with firmware_api.open_device(firmware) as device:
        assert [get_result_fields(vars(device.classify(image))) for image in images] == expected
    run_command("firmware_gen", "run", firmware.folder, "--input", images[1], "--json", tmp_path / "run.json")
    assert get_result_fields(read_json(tmp_path / "run.json")) == expected[1]

    lines = subprocess.check_output(["qemu-aarch64", firmware.binary, *images], text=True).splitlines()
    rows = [line.split("\t") for line in lines]
    assert [(label, float(probability), ood == "known") for _, label, _, probability, ood in rows] == expected
