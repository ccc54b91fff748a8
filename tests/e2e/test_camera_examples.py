"""Each camera example prints the same results as Python, given frames from a fake sensor in the sensor's format."""

import json
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from firmware_gen import api
from firmware_gen.backends.native.host_engine import IntegerModelRunner
from firmware_gen.imaging.camera_frames import FrameFormat
from firmware_gen.imaging.input_spec import ResizeMode
from firmware_gen.imaging.preprocessing import convert_channels, decode_image, resize_to_input
from firmware_gen.targets.catalog import load_board
from tests.support.commands import run_command
from tests.support.fake_sensors import build_sketches, encode_sensor_frame, load_sample_images
from tests.support.fake_serial_port import open_pty
from tests.support.firmware import build_firmware, skip_compilation
from tests.support.paths import get_documented_code, require_programs
from tests.support.small_models import build_small_model

pytestmark = require_programs("gcc", "g++")

FRAME_COUNT = 20
# The width, height and format of each board's sensor.
SENSOR_MODES = {
    "nano33ble": (176, 144, FrameFormat.RGB565_BIG_ENDIAN),
    "nicla-vision": (320, 240, FrameFormat.RGB565_BIG_ENDIAN),
    "portenta-h7": (320, 240, FrameFormat.GREY),
}
SMALL_MODEL_INPUTS = {
    "nano33ble": ((1, 24, 24, 3), ResizeMode.LETTERBOX),
    "portenta-h7": ((1, 16, 24, 1), ResizeMode.CROP),
    "rpi4": ((1, 24, 19, 3), ResizeMode.CROP),
    "rpi-armv7": ((1, 16, 24, 1), ResizeMode.LETTERBOX),
}
FAKE_PICAMERA2 = """
import numpy as np

class Picamera2:
    def __enter__(self): return self
    def __exit__(self, *_): pass
    def create_preview_configuration(self, main={}): return {"main": {"format": "XBGR8888", "size": (640, 480)} | main}
    def configure(self, configuration): self.main = configuration["main"]
    def start(self): self.frames = list(np.load("frames.npy"))
    def capture_array(self):
        if not self.frames:
            raise KeyboardInterrupt
        assert self.frames[0].shape[1::-1] == self.main["size"]
        order = {"BGR888": "RGB", "RGB888": "BGR", "XBGR8888": "RGBX", "XRGB8888": "BGRX"}[self.main["format"]]
        rgbx = np.pad(self.frames.pop(0), [(0, 0), (0, 0), (0, 1)], constant_values=255)
        return rgbx[..., list(map("RGBX".index, order))].copy()
"""


class CameraSketches(NamedTuple):
    firmware: api.Firmware
    # One host program for each of the board's sensors.
    programs: list
    frames_path: Path
    # The frames in `frames_path`, decoded to RGB.
    images: list


def select_model(board):
    """Return the model to test on `board`.

    Two boards get the shipped "tomato" model, which covers out-of-distribution detection. The rest get a faster model.
    """
    if board in ("nicla-vision", "host"):
        return "tomato"
    shape, resize_mode = SMALL_MODEL_INPUTS[board]
    return build_small_model(seed=3, shape=shape, resize_mode=resize_mode)


def predict_in_python(model, images):
    """Return the `ClassPrediction` and the raw scores for each of `images`."""
    spec, runner = model.pixel_input.spec, IntegerModelRunner(model, len(images))
    inputs = [convert_channels(resize_to_input(image, spec), spec) for image in images]
    outputs = [runner.run(model.encode_pixels(pixels)) for pixels in inputs]
    return [(model.postprocess(output), model.split_outputs(output)[0].tolist()) for output in outputs]


def format_label(model, prediction):
    prefix = "unknown, nearest to " if prediction.is_in_distribution is False else ""
    return prefix + model.labels[prediction.index]


@cache
def build_camera_sketches(board_name, directory):
    width, height, frame_format = SENSOR_MODES[board_name]
    directory.mkdir()
    board = load_board(board_name).model_copy(update={"isa": "portable"})
    with pytest.MonkeyPatch.context() as monkeypatch:
        skip_compilation(monkeypatch)
        firmware = build_firmware(select_model(board_name), board, directory)
    programs = build_sketches(firmware, directory, *(f"Camera{sensor.upper()}" for sensor in board.camera.sensors))
    frames = [encode_sensor_frame(image, frame_format) for image in load_sample_images(FRAME_COUNT, width, height)]
    (directory / "frames").write_bytes(b"".join(content for _, content in frames))
    images = [layout.convert_to_rgb(content) for layout, content in frames]
    return CameraSketches(firmware, programs, directory / "frames", images)


@pytest.fixture(scope="module")
def get_camera_sketches(tmp_path_factory):
    root = tmp_path_factory.mktemp("sketches")
    return lambda board_name: build_camera_sketches(board_name, root / board_name)


def read_serial_output(*command):
    """Return the lines that a sketch prints. Its standard input stays open, as a serial port does."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        return process.stdout.read().splitlines()


def read_i2c_writes(program, frames_path):
    """Return the value that the sketch writes to each (device address, register)."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen([program, frames_path], text=True, **pipes) as process:
        return {(address, register): value for address, register, value in map(bytes.fromhex, process.stderr)}


@contextmanager
def run_on_serial_port(*command):
    with open_pty() as (board_end, port), subprocess.Popen(command, stdin=board_end, stdout=board_end) as process:
        try:
            yield port
        finally:
            process.kill()


@pytest.mark.parametrize("board", SENSOR_MODES)
def test_arduino_sketch_prints_the_python_results(board, get_camera_sketches):
    firmware, programs, frames_path, images = get_camera_sketches(board)
    expected = [
        f"{format_label(firmware.model, prediction)}, {prediction.fixed_point_probability // 100}%, in 0 ms"
        for prediction, _ in predict_in_python(firmware.model, images)
    ]
    assert len(set(expected)) > 3
    for program in programs:
        assert read_serial_output(program, frames_path) == expected
        assert "returned no frame" in read_serial_output(program)[0]
    width, height, _ = SENSOR_MODES[board]
    # `workspace_bytes` is the buffer for converting and resizing a frame (MODEL_CAMERA_WORKSPACE_WORDS, in bytes), for
    # a model whose input is 256 pixels wide.
    frame_bytes, workspace_bytes = frames_path.stat().st_size // FRAME_COUNT, 18 * width + 3 * 256
    assert frame_bytes + workspace_bytes <= firmware.board.camera.ram
    assert images[0].shape == (height, width, 3)


def test_only_the_ov7675_sketch_programs_the_centered_window(get_camera_sketches):
    _, (ov7675_program, ov7670_program), frames_path, _ = get_camera_sketches("nano33ble")
    assert read_i2c_writes(ov7670_program, frames_path) == {}
    writes = read_i2c_writes(ov7675_program, frames_path)
    vref, hstart, hstop, vstart, vstop, href = (
        writes[0x21, register] for register in (3, 0x17, 0x18, 0x19, 0x1A, 0x32)
    )
    assert (hstart << 3 | href & 7, hstop << 3 | href >> 3 & 7) == (250, 24)
    assert (vstart << 2 | vref & 3, vstop << 2 | vref >> 2 & 3) == (120, 180)


def test_camera_sketch_also_works_with_the_verify_and_capture_commands(tmp_path, get_camera_sketches):
    firmware, programs, frames_path, images = get_camera_sketches("nano33ble")
    with run_on_serial_port(programs[0], frames_path, "repeat") as port:
        result = api.verify(firmware, limit=2, ports=port)
        assert result.passed
        # The fake Arduino.h simulates the host pausing while it sends the first image. The sketch then classifies a
        # camera frame and discards the partial image. The host sends that image again, which counts as one restart.
        assert result.figures["link"]["restarts"] == 1
        options = "--port", port, "--label", "early blight", "--count", 3, "--interval", 0
        assert "Saved 3 images" in run_command("firmware_gen", "capture", *options, cwd=tmp_path)
    sensor_frames = [image.tobytes() for image in images]
    saved_paths = sorted(tmp_path.glob("photos/early blight/*"))
    saved_indices = [sensor_frames.index(decode_image(path).tobytes()) for path in saved_paths]
    assert saved_indices == [(saved_indices[0] + offset) % FRAME_COUNT for offset in range(3)]


@pytest.mark.parametrize(("board", "emulator"), [("rpi4", "qemu-aarch64"), ("rpi-armv7", "qemu-arm")])
def test_raspberry_pi_executable_prints_json_for_rpicam_vid_frames(board, emulator, tmp_path):
    firmware = build_firmware(select_model(board), board, tmp_path)
    documented_options = get_documented_code("first-board.md", "--json").split("./firmware")[-1].split()
    for width, height, stride, options in (
        (640, 480, 640, documented_options),
        (100, 76, 128, ["--json", "--stride", "128", "--raw", "100x76", "yuv420"]),
    ):
        images = load_sample_images(FRAME_COUNT, width, height)
        frames = [encode_sensor_frame(image, FrameFormat.YUV420, stride) for image in images]
        stream = b"".join(content for _, content in frames)
        result = subprocess.run([emulator, firmware.binary, *options], input=stream, capture_output=True)
        expected = predict_in_python(firmware.model, [layout.convert_to_rgb(content) for layout, content in frames])
        assert (result.returncode, result.stderr) == (0, b"")
        assert list(map(json.loads, result.stdout.splitlines())) == [
            {
                "frame": frame_index,
                "class": prediction.index,
                "label": firmware.model.labels[prediction.index],
                "probability": prediction.probability,
                # "known" means in-distribution.
                "known": prediction.is_in_distribution,
                "scores": scores,
            }
            for frame_index, (prediction, scores) in enumerate(expected)
        ]


def test_picamera2_example_prints_the_python_results(tmp_path):
    firmware = build_firmware(select_model("host"), "host", tmp_path)
    np.save(tmp_path / "frames.npy", images := load_sample_images(FRAME_COUNT, 640, 480))
    (tmp_path / "picamera2.py").write_text(FAKE_PICAMERA2)
    command = [sys.executable, firmware.directory / "python/watch_camera.py"]
    assert subprocess.check_output(command, cwd=tmp_path, env={"PYTHONPATH": "."}, text=True).splitlines() == [
        f"{format_label(firmware.model, prediction)}, {prediction.probability:.0%}"
        for prediction, _ in predict_in_python(firmware.model, images)
    ]
