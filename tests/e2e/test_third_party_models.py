"""Tests the options --labels, --float-model and --normalize on a .tflite that another tool produced."""

import json

import numpy as np
import pytest
from PIL import Image

from firmware_gen import api
from firmware_gen.utils.errors import InputError
from tests.support.color_classifier import COLOR_LABELS, build_color_tflite, write_color_images, write_color_onnx
from tests.support.commands import run_command
from tests.support.echo_model import IMAGENET_NORMALIZED_PIXELS, TEST_PIXELS, build_echo_tflite
from tests.support.images import write_images


@pytest.fixture
def project_directory(tmp_path):
    """A directory with net.tflite, labels.txt and a dataset in images/."""
    write_color_images(tmp_path / "images")
    (tmp_path / "net.tflite").write_bytes(build_color_tflite())
    (tmp_path / "labels.txt").write_text("\n".join(COLOR_LABELS))
    return tmp_path


def test_firmware_directory_stores_the_labels_and_the_float_model(project_directory):
    write_color_onnx(project_directory / "net.onnx", np.eye(3))
    options = "--model", "net.tflite", "--labels", "labels.txt", "--float-model", "net.onnx"
    run_command("firmware_gen", "--board", "host", *options, "--out", "out", cwd=project_directory)
    for name in ("labels.txt", "net.onnx", "net.onnx.data"):
        (project_directory / name).unlink()
    verdict = api.verify(project_directory / "out", project_directory / "images")
    # `figures` holds the measured metrics.
    assert verdict.passed and verdict.figures["device_top1"] == verdict.figures["float_top1"] == 1
    with api.open_device(project_directory / "out") as device:
        assert device.classify(project_directory / "images/blue/120.png").label == "blue"


def test_verify_accepts_labels_and_a_float_model(project_directory):
    firmware = api.generate("host", project_directory / "net.tflite", out=project_directory / "out")
    swapped_weights = np.eye(3)[[1, 0, 2]]
    write_color_onnx(project_directory / "swapped.onnx", swapped_weights, shape=(1, 6, 4, 3), spatial_axes=(1, 2))
    options = "--data", "images", "--labels", "labels.txt", "--float-model", "swapped.onnx"
    output = run_command("firmware_gen", "verify", "out", *options, cwd=project_directory)
    assert "top-1 100.00% on 24 images, float 33.33%" in output
    (wrong_labels := project_directory / "wrong.txt").write_text("green\nblue\nred")
    assert not api.verify(firmware, project_directory / "images", labels=wrong_labels).passed
    assert api.verify(firmware, project_directory / "images").figures["device_top1"] is None


def test_mismatched_float_model_is_rejected_before_the_build(project_directory):
    for path, message in (
        (write_color_onnx(project_directory / "larger.onnx", np.eye(3), shape=(1, 3, 8, 8)), "does not match"),
        (write_color_onnx(project_directory / "five_classes.onnx", np.eye(3, 5)), "outputs 5 scores"),
        (project_directory / "labels.txt", "cannot be loaded"),
        (project_directory / "missing.onnx", "is not a file"),
    ):
        with pytest.raises(InputError, match=message):
            api.generate("host", project_directory / "net.tflite", out=project_directory / "out", float_model=path)
    assert not (project_directory / "out").exists()


def test_images_are_rejected_until_the_normalization_is_given(tmp_path):
    model_path, image_path, output_directory = tmp_path / "model.tflite", tmp_path / "image.png", tmp_path / "out"
    model_path.write_bytes(build_echo_tflite(-2.12, 2.65, (1, 3, 9, 13), np.float32))
    Image.fromarray(TEST_PIXELS).save(image_path)
    image_directory = write_images(tmp_path / "images", count=1)
    generate_command = "firmware_gen", "--board", "mps2-an386", "--model", model_path, "--out", output_directory
    assert "--normalize" in run_command(*generate_command)
    assert "int model_classify" not in (output_directory / "include/model.h").read_text()
    with pytest.raises(InputError, match=r"from -2\.11 to 2\.66.*--normalize"):
        api.verify(output_directory, image_directory)

    run_command(*generate_command, "--normalize", "imagenet")
    assert api.verify(output_directory, image_directory).passed
    run_command("firmware_gen", "run", output_directory, "--input", image_path, "--json", tmp_path / "run.json")
    levels = np.array(json.loads((tmp_path / "run.json").read_text())["output"])
    zero_point, scale = -15, 4.77 / 255
    assert np.allclose((levels - zero_point) * scale, IMAGENET_NORMALIZED_PIXELS.transpose(2, 0, 1).ravel(), atol=0.01)


def test_header_defines_the_input_quantization_and_the_output_names(tmp_path):
    (tmp_path / "model.tflite").write_bytes(build_echo_tflite(0, 255))
    firmware = api.generate("host", tmp_path / "model.tflite", out=tmp_path / "out")
    header = (firmware.folder / "include/model.h").read_text()
    for definition in ("INPUT_SCALE 1.000000000e+00f", "INPUT_ZERO_POINT (-128)", 'OUTPUT0_NAME "echo"'):
        assert f"#define MODEL_{definition}\n" in header
