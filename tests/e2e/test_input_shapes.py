"""Non-square and grayscale models, from `qat train` to bit-exact firmware."""

import json
import subprocess

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from torch import nn

import firmware_gen.api as firmware_api
from firmware_gen.imaging.input_spec import InputSpec, ResizeMode
from firmware_gen.model.model import Model
from qat import api
from qat.data.pixel_cache import PixelCache
from qat.runs.directory import RunDirectory
from tests.support.commands import run_command
from tests.support.fast_training import FAST_QAT
from tests.support.oracle import run_tflm_reference
from tests.support.paths import SHARED_DIRECTORY, requires_shared_data

pytestmark = pytest.mark.usefixtures("fast_training")


def build_gray_network(class_count):
    layers = nn.Conv2d(1, 8, 4, 4), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, class_count))


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    """Color images in two classes of brightness. They are 60x80, so that each resize mode gives another input."""
    root, rng = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for label, min_level in (("dark", 0), ("light", 155)):
        (root / label).mkdir()
        for index in range(20):
            noise = Image.fromarray(rng.integers(min_level, min_level + 100, (8, 6, 3), np.uint8))
            noise.resize((60, 80), Image.Resampling.BILINEAR).save(root / label / f"{index}.png")
    return root


@pytest.mark.parametrize("resize_mode", ResizeMode)
def test_grayscale_model_reaches_bit_exact_firmware_and_camera_front_end(resize_mode, image_directory, tmp_path):
    run_path, recipe_path = tmp_path / "run", tmp_path / "recipe.toml"
    recipe_path.write_text("epochs = 6\nqat_epochs = 1\nbatch_size = 8\nlearning_rate = 0.05\naugmentation.camera = 0")
    options = ["--model", f"{__name__}:build_gray_network", "--recipe", recipe_path, "--no-report"]
    options += ["--size", "96x64", "--grayscale", "--resize", resize_mode]
    run_command(FAST_QAT, "train", "--data", image_directory, "--out", run_path, *options)

    model = Model.load(run_path / "model.tflite")
    assert model.pixel_input.spec == InputSpec(64, 96, 1, resize_mode)
    assert onnxruntime.InferenceSession(run_path / "float.onnx").get_inputs()[0].shape == [1, 64, 96, 1]
    metrics = api.evaluate(run_path)
    assert metrics["int8_top1"] == metrics["float_top1"] == 1

    firmware = firmware_api.generate("host", run_path, out=tmp_path / "firmware")
    assert firmware_api.verify(firmware).passed
    image_path = image_directory / "light/0.png"
    pixels = model.load_image(image_path)
    assert (pixels[:, :24] == 128).all() == (resize_mode == ResizeMode.LETTERBOX)
    training_cache = PixelCache(tmp_path / "pixels.bin", RunDirectory(run_path).settings.recipe.input_spec)
    training_cache.write_images([image_path])
    assert np.array_equal(training_cache.read([0])[0], pixels)
    with firmware_api.open_device(firmware) as device:
        output = b"".join(values.tobytes() for values in device.classify(image_path).outputs)
    assert [output] == run_tflm_reference(model, [model.encode_pixels(pixels)])

    # Only the middle rows are bright, so the frame's mean brightness depends on the resize mode.
    frame = np.zeros((320, 240, 3), np.uint8)
    frame[80:240] = 200
    Image.fromarray(frame).save(frame_path := tmp_path / "frame.png")
    command = [firmware.binary, "--raw", "240x320", "rgb888", "--json"]
    result = json.loads(subprocess.run(command, input=frame.tobytes(), capture_output=True, check=True).stdout)
    (expected_output,) = run_tflm_reference(model, [model.encode_pixels(model.load_image(frame_path))])
    assert result["scores"] == np.frombuffer(expected_output, np.int8)[:2].tolist()


@requires_shared_data
@pytest.mark.parametrize("file_name", ["non_square.onnx", "grey.onnx"])
def test_onnx_file_runs_at_its_own_shape(file_name, image_directory, tmp_path):
    path = SHARED_DIRECTORY / "cases/onnx" / file_name
    settings = {"model": str(path), "normalize": "-1:1", "epochs": 0, "qat_epochs": 0}
    run = api.train(image_directory, out=tmp_path / "run", report=file_name == "grey.onnx", **settings)
    _, channel_count, height, width = onnxruntime.InferenceSession(path).get_inputs()[0].shape
    assert Model.load(run.folder / "model.tflite").input.shape == (1, height, width, channel_count)
