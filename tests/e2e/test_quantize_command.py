"""`qat quantize` makes a run from a trained network and unlabeled images, and the other commands accept that run."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from firmware_gen.errors import ToolError
from qat import api
from qat.evaluation import agreement
from qat.pipeline import post_training
from qat.runs.directory import RunDirectory
from qat.runs.weights import load_tensors
from tests.support.commands import run_command
from tests.support.onnx_models import GraphBuilder

# The class of an image is its brightest channel. This order is not alphabetical.
LABELS = ["red", "green", "blue"]
CLASSIFIER_WEIGHT = 20 * np.eye(3) - 6 + np.arange(9).reshape(3, 3) / 100


def write_color_images(root, seed):
    generator = np.random.default_rng(seed)
    for channel, label in enumerate(LABELS):
        (root / label).mkdir(parents=True)
        for index in range(10):
            pixels = generator.integers(0, 130, (8, 8, 3)) + 120 * np.eye(3)[channel]
            Image.fromarray(pixels.astype(np.uint8)).resize((16, 16)).save(root / label / f"{index}.png")
    return root


def write_network(directory, weight=CLASSIFIER_WEIGHT, shape=(1, 3, 12, 16), **options):
    builder = GraphBuilder(shape).add("Conv", np.eye(3).reshape(3, 3, 1, 1)).add("Relu").add("GlobalAveragePool")
    return builder.add("Flatten").add("Gemm", weight, np.zeros(weight.shape[1])).save(directory, **options)


def build_untrained_module(class_count):
    return nn.Sequential(
        nn.Conv2d(3, 8, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, class_count)
    )


def build_module_without_classifier(class_count):
    network = build_untrained_module(class_count)
    network[0].weight.data = (torch.eye(8, 3) + torch.arange(24).view(8, 3) / 1000).view(8, 3, 1, 1)
    network[0].bias.data.zero_()
    return network


def build_trained_module(class_count):
    network = build_module_without_classifier(class_count)
    network[-1].weight.data = 20 * torch.eye(3, 8)
    network[-1].bias.data.zero_()
    return network


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write_color_images(tmp_path_factory.mktemp("calibration"), seed=0)


@pytest.fixture(scope="module")
def run(images, tmp_path_factory):
    """A run of the command. Its ONNX file is deleted afterwards, because the run must not depend on that file."""
    directory = tmp_path_factory.mktemp("quantize")
    (directory / "labels.txt").write_text("\n".join(LABELS))
    options = "--labels=labels.txt", "--normalize=0:1", "--out=run", "--json=result.json", "--board=mps2-an386"
    output = run_command("qat", "quantize", write_network(directory), "--calibration", images, *options, cwd=directory)
    assert "Agreement with float on all 6 held-out images: 100.0%" in output
    assert "fits mps2-an386" in output
    (directory / "net.onnx").unlink()
    return RunDirectory(directory / "run")


def test_run_keeps_weights_and_reports_agreement(run):
    result = json.loads((run.directory.parent / "result.json").read_text())
    assert (result["calibration_images"], result["confident_images"], result["confident_agreement"]) == (24, 6, 1.0)
    assert (result["labels"], result["problems"], result["warnings"]) == (LABELS, [], [])
    assert run.settings.recipe.size == (16, 12)
    assert run.is_finished and not run.work.exists()
    matrices = [tensor for tensor in load_tensors(run.float_weights)[0].values() if tensor.shape == (3, 3)]
    assert [sorted(matrix.flatten().tolist()) for matrix in matrices] == [pytest.approx(sorted(CLASSIFIER_WEIGHT.flat))]


def test_evaluation_excludes_calibration_images(run, images):
    output = run_command("qat", "eval", run.directory, "--data", images, "--json", run.directory.parent / "eval.json")
    assert "Evaluating 6 images, and excluding 24" in output
    metrics = json.loads((run.directory.parent / "eval.json").read_text())
    assert (metrics["float_top1"], metrics["int8_top1"]) == (1.0, 1.0)
    assert metrics["held_out"] is None
    assert [prediction.label for prediction in api.predict(run.directory, images / "red" / "0.png")] == ["red"]


def test_run_can_be_fine_tuned_and_compared(run, tmp_path):
    data = write_color_images(tmp_path / "data", seed=1)
    tuned = api.train(
        data, init=run.directory, out=tmp_path / "tuned", epochs=1, qat_epochs=0, board="none", report=False
    )
    assert (tuned.metrics["labels"], tuned.metrics["int8_top1"]) == (LABELS, 1.0)
    run_command("qat", "compare", run.directory, tuned.folder, "--data", data)


def test_firmware_verifies_without_labeled_images(run, tmp_path):
    run_command("firmware_gen", "--board=host", "--model", run.directory, "--out", tmp_path / "firmware")
    run_command("firmware_gen", "verify", tmp_path / "firmware")


def test_poor_agreement_fails_and_report_shows_escaped_disagreements(images, tmp_path, monkeypatch):
    def predict_next_class(runner, pixels):
        probabilities, classes = agreement.run_integer_model(runner, pixels)
        return probabilities, (classes + 1) % 3

    monkeypatch.setattr(post_training, "run_integer_model", predict_next_class)
    options = {"labels": ["<i>", "crane", "crane"], "normalize": "0:1", "size": 8}
    result = api.quantize(f"{__name__}:build_trained_module", images, out=tmp_path, **options)
    assert result.metrics["labels"] == ["<i>", "crane (1)", "crane (2)"]
    assert "agrees with float on 0 of 6 confident" in result.problems[0]
    report = (tmp_path / "report.html").read_text()
    assert report.count("<img") == 6
    assert "&lt;i&gt;" in report and "<i>" not in report


def test_command_exits_with_1_below_min_agreement(images, tmp_path):
    # The first two logits differ by far less than 1 LSB. The integer model mostly ties them, and reports the first.
    weight = np.array([[30, 30.01], [30, 30.01], [30, 30.01]])
    network = write_network(tmp_path, weight, metadata={"names": "a,b"})
    output = run_command(
        "qat", "quantize", network, "--calibration", images, "--normalize=0:255", status=1, cwd=tmp_path
    )
    assert "FAILED. The integer model agrees with float on" in output
    assert "predicts 'b' for every image" in output


@pytest.mark.parametrize(
    ("network", "options", "expected_error"),
    [
        ({}, {"normalize": None}, "does not specify their input normalization"),
        ({}, {"labels": None}, "does not name its classes"),
        ({}, {"labels": LABELS[:2]}, "no trained classifier for 2 classes"),
        ({}, {"labels": [0, 1, 2]}, "must be a non-empty string, not 0"),
        ({}, {"labels": ["red", "", "blue"]}, "must be a non-empty string, not ''"),
        ({"shape": (1, 3, "height", "width")}, {}, "does not specify its input size"),
        ({"weight": CLASSIFIER_WEIGHT / 1000}, {}, "appears to be untrained"),
        ({}, {"epochs": 3}, "does not support the setting 'epochs'"),
        ({}, {"min_agreement": 90}, "from 0 to 1"),
        ({}, {"overwrite": False}, "holds a finished run"),
        (f"{__name__}:build_trained_module", {}, "does not specify its input size"),
        (f"{__name__}:build_untrained_module", {"size": 8}, "is untrained"),
        (f"{__name__}:build_module_without_classifier", {"size": 8}, "no trained classifier"),
        ("utvaa-tiny", {}, "untrained architecture"),
        ("missing.onnx", {}, "is not a file"),
        ("my net.keras", {}, r"load_model\('my net.keras'.*export\('my net.onnx', format='onnx'\)"),
        ("net.h5", {}, "is a Keras model"),
        ("net.pt", {}, r"torch.onnx.export\(model.eval\(\)"),
    ],
)
def test_invalid_request_leaves_existing_run_unchanged(network, options, expected_error, run, images, tmp_path):
    output_directory = shutil.copytree(run.directory, tmp_path / "run")
    network = network if isinstance(network, str) else write_network(tmp_path, **network)
    with pytest.raises(ToolError, match=expected_error):
        api.quantize(
            network, images, out=output_directory, **{"labels": LABELS, "normalize": "0:1", "overwrite": True} | options
        )
    assert read_files(output_directory) == read_files(run.directory)


@pytest.mark.parametrize("json_name", ["net.onnx", "labels.txt", "run", "run/model.tflite", "run/settings.json"])
def test_json_option_cannot_overwrite_inputs_or_run(json_name, images, tmp_path):
    network = write_network(tmp_path)
    (tmp_path / "labels.txt").write_text("\n".join(LABELS))
    expected_files = read_files(tmp_path)
    options = "--labels=labels.txt", "--normalize=0:1", "--out=run", f"--json={json_name}"
    output = run_command("qat", "quantize", network, "--calibration", images, *options, status=2, cwd=tmp_path)
    assert f"--json {json_name} would overwrite" in output
    assert read_files(tmp_path) == expected_files


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}
