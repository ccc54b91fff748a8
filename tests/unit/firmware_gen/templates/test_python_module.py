"""The Python module that `firmware_gen` generates to classify images with a compiled model."""

import importlib.util
import json
import re
import subprocess

import numpy as np
import pytest
from PIL import Image

from firmware_gen.imaging.camera_frames import FrameFormat
from firmware_gen.imaging.input_spec import ResizeMode
from firmware_gen.imaging.preprocessing import convert_channels, convert_to_grayscale, resize_to_input
from firmware_gen.reference.interpreter import run_graph
from firmware_gen.utils.threads import map_in_threads
from tests.support.fake_sensors import encode_sensor_frame, load_sample_images
from tests.support.firmware import build_firmware
from tests.support.paths import DOCS_DIRECTORY
from tests.support.small_models import build_small_model

# These labels need escaping in C and in JSON.
LABELS = 'a"b\\', "晚疫病", "tab\tbed", "gray"
IMAGES = load_sample_images(4, 50, 36)


@pytest.fixture(scope="module")
def firmware(tmp_path_factory):
    model = build_small_model(labels=LABELS)
    return build_firmware(model, "host", tmp_path_factory.mktemp("module"), name="leaves", threads=2)


def import_module(firmware):
    spec = importlib.util.spec_from_file_location("leaves", firmware.directory / "python/leaves.py")
    spec.loader.exec_module(loaded_module := importlib.util.module_from_spec(spec))
    return loaded_module


@pytest.fixture(scope="module")
def module(firmware):
    return import_module(firmware)


def compute_reference_scores(model, rgb):
    spec = model.pixel_input.spec
    pixels = convert_channels(resize_to_input(rgb, spec), spec)
    return list(np.frombuffer(run_graph(model.graph, model.encode_pixels(pixels)), np.int8))


@pytest.mark.parametrize("resize_mode", ResizeMode)
def test_module_and_executable_apply_the_resize_mode_of_a_grayscale_model(resize_mode, tmp_path):
    model = build_small_model(shape=(1, 8, 12, 1), resize_mode=resize_mode)
    firmware = build_firmware(model, "host", tmp_path, name="leaves")
    module, rng = import_module(firmware), np.random.default_rng(0)
    assert (12, 8, 1, resize_mode) == (module.WIDTH, module.HEIGHT, module.CHANNELS, module.RESIZE_MODE)
    images = [rng.integers(0, 256, (height, width, 3), np.uint8) for height, width in rng.integers(1, 30, (12, 2))]
    expected = [compute_reference_scores(model, image) for image in images]
    assert len(set(map(tuple, expected))) > 6
    assert [list(module.classify(image).scores) for image in images] == expected
    stream = b"".join(b"P6 %d %d 255 " % image.shape[1::-1] + image.tobytes() for image in images)
    output = subprocess.check_output([firmware.binary, "--json", "-"], input=stream)
    assert [json.loads(line)["scores"] for line in output.splitlines()] == expected


def test_every_input_type_gives_the_reference_scores(firmware, module):
    rgb = IMAGES[0]
    layout, planes = encode_sensor_frame(rgb, FrameFormat.YUV420, 64)
    palette_image, gray = Image.fromarray(rgb).quantize(16), convert_to_grayscale(rgb)
    for result, equivalent_rgb in (
        (module.classify(rgb), rgb),
        (module.classify(rgb[::-1, 3::2, ::-1]), rgb[::-1, 3::2, ::-1]),
        (module.classify(rgb[:1]), rgb[:1]),
        (module.classify(np.dstack([rgb, rgb[..., 0]])), rgb),
        (module.classify(gray[..., 0]), gray.repeat(3, 2)),
        (module.classify(palette_image), np.asarray(palette_image.convert("RGB"))),
        (module.classify_yuv420(np.frombuffer(planes, np.uint8).reshape(-1, 64), 50), layout.convert_to_rgb(planes)),
    ):
        assert list(result.scores) == compute_reference_scores(firmware.model, equivalent_rgb)
        assert result.label == LABELS[result.scores.argmax()]
    assert module.LABELS == LABELS


@pytest.mark.parametrize("channel_count", [3, 4])
def test_documented_bgr_expression_gives_the_rgb_scores(channel_count, firmware, module):
    rgb = IMAGES[0]
    frame = np.dstack([rgb[..., ::-1], np.full_like(rgb[..., 0], 255)])[..., :channel_count].copy()
    for text in (module.classify.__doc__, (DOCS_DIRECTORY / "cameras.md").read_text()):
        (expression,) = set(re.findall(r"`(frame\[.*?\])`", text))
        result = module.classify(eval(expression, {"frame": frame}))
        assert list(result.scores) == compute_reference_scores(firmware.model, rgb)


def test_channel_reversed_frame_is_rejected_if_its_first_channel_is_padding(firmware, module):
    rgb, padding = IMAGES[0], np.full_like(IMAGES[0][..., 0], 255)
    with pytest.raises(ValueError, match=r"Pass `frame\[\.\.\., 2::-1\]`"):
        module.classify(np.dstack([rgb, padding])[..., ::-1])
    xbgr = np.dstack([padding, rgb[..., ::-1]])
    assert list(module.classify(xbgr[..., ::-1]).scores) == compute_reference_scores(firmware.model, rgb)


def test_classify_is_thread_safe(firmware, module):
    expected = [compute_reference_scores(firmware.model, image) for image in IMAGES]
    assert [list(result.scores) for result in map_in_threads(module.classify, IMAGES * 20)] == expected * 20


@pytest.mark.parametrize(
    ("frame", "expected_message"),
    [(IMAGES[0] / 255, "uint8"), (IMAGES[0].T, "channels last"), (IMAGES[0][:0], "from 1 to 16384")],
)
def test_invalid_frame_is_rejected_with_the_cause(frame, expected_message, module):
    with pytest.raises(ValueError, match=expected_message):
        module.classify(frame)


def test_executable_escapes_labels_in_its_json_output(firmware):
    frames = np.random.default_rng(0).choice(np.uint8([0, 255]), (200, 12, 10, 3))
    output = subprocess.check_output([firmware.binary, "--raw", "10x12", "--json"], input=frames.tobytes())
    results = map(json.loads, output.splitlines())
    assert {(result["class"], result["label"]) for result in results} == set(enumerate(LABELS))
