"""The executable for a Raspberry Pi or the host: its command line, its TCP server and frame capture over TCP."""

import subprocess
import threading
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from PIL import Image

from firmware_gen import api
from firmware_gen.harness.capture import capture_images, get_class_directory
from firmware_gen.imaging.camera_frames import FrameFormat
from firmware_gen.imaging.preprocessing import decode_image
from firmware_gen.reference.interpreter import run_graph
from firmware_gen.utils.errors import DeviceError, InputError
from tests.support.fake_sensors import encode_sensor_frame, load_sample_images
from tests.support.firmware import get_small_firmware

FRAMES = np.random.default_rng(0).integers(0, 256, (3, 31, 47, 3), np.uint8)


@pytest.fixture(params=["host", "rpi4"])
def firmware(request, tmp_path_factory):
    return get_small_firmware(request.param, tmp_path_factory)


@pytest.fixture
def host_firmware(tmp_path_factory):
    return get_small_firmware("host", tmp_path_factory)


def build_command(firmware, *arguments):
    emulator = [] if firmware.board.name == "host" else ["qemu-aarch64"]
    return [*emulator, firmware.binary, *arguments]


def compute_expected_line(model, image_path):
    scores = np.frombuffer(run_graph(model.graph, model.encode_pixels(model.load_image(image_path))), np.int8)
    return f"{scores.argmax()}\t{model.labels[scores.argmax()]}\t{' '.join(map(str, scores))}\n".encode()


@contextmanager
def serve_on_tcp(firmware, *options, frame=b""):
    """Run the executable's TCP server, and yield its URL. A thread keeps writing `frame` to the server's stdin."""

    def write_frames():
        with suppress(OSError, ValueError), server.stdin:
            while frame:
                server.stdin.write(frame)

    command = build_command(firmware, "--tcp", "0", *options)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as server:
        threading.Thread(target=write_frames, daemon=True).start()
        try:
            yield server.stdout.readline().split()[-1].decode()
        finally:
            server.kill()


def test_files_and_streams_give_the_reference_results(firmware, tmp_path):
    paths = [tmp_path / f"{index}.ppm" for index in range(3)]
    Image.fromarray(FRAMES[0]).save(paths[0])
    paths[1].write_bytes(b"P6\n# Made by GIMP\n47 31\n255\n" + FRAMES[1].tobytes() + b"\n")
    Image.fromarray(FRAMES[2, :, :, 0]).save(paths[2])
    lines = [compute_expected_line(firmware.model, path) for path in paths]
    assert subprocess.check_output(build_command(firmware, *paths)) == b"".join(lines)
    concatenated_files = b"".join(path.read_bytes() for path in paths)
    assert subprocess.check_output(build_command(firmware, "-"), input=concatenated_files) == b"".join(lines)
    raw_output = subprocess.check_output(build_command(firmware, "--raw", "47x31"), input=FRAMES[:2].tobytes())
    assert raw_output == b"".join(lines[:2])


@pytest.mark.parametrize(
    ("arguments", "stdin_bytes", "expected_message"),
    [
        (["-"], b"\xff\xd8\xff", "not a binary PPM"),
        (["-"], b"P6 4 4 255\n123", "truncated"),
        (["-"], b"P6 4 4 255\n", "truncated"),
        (["-"], b"P6 4 4 65535\n", "maximum value is not 255"),
        (["-"], b"P6 99999 4 255\n", "1 to 16384"),
        (["--raw", "5x4", "yuyv"], bytes(40), "even width"),
        (["--raw", "4x5", "yuv420"], b"", "even height"),
        (["--raw", "4x4", "--stride", "11"], b"", "less than the size of a row"),
        (["--raw", "4x16384", "--stride", "999999999"], b"", "at most 1 GiB"),
        (["--raw", "100x4", "yuv420"], bytes(7), "pass the padded size as --stride"),
        (["--stride", "64", "-"], b"", "usage"),
        (["--raw", "big"], b"", "320x240"),
        (["--tcp", "70000"], b"", "expected PORT"),
        ([], b"", "usage"),
    ],
)
def test_invalid_input_is_rejected_with_the_cause(firmware, arguments, stdin_bytes, expected_message):
    result = subprocess.run(build_command(firmware, *arguments), input=stdin_bytes, capture_output=True)
    assert (result.returncode, result.stdout) == (2, b"")
    assert expected_message in result.stderr.decode()


def test_tcp_server_listens_on_loopback_and_serves_consecutive_clients(firmware):
    with serve_on_tcp(firmware) as url:
        assert url.startswith("socket://127.0.0.1:")
        assert all(api.verify(firmware, limit=2, ports=url).passed for _ in range(2))


def test_capture_saves_frames_without_overwriting_existing_ones(host_firmware, tmp_path):
    layout, frame = encode_sensor_frame(load_sample_images(1, 200, 150)[0], FrameFormat.YUV420, 256)
    with serve_on_tcp(host_firmware, "--raw", "200x150", "yuv420", "--stride", "256", frame=frame) as url:
        for _ in range(2):
            list(capture_images(url, 921600, 10, tmp_path, count=2, interval_seconds=0))
    assert [decode_image(path).tobytes() for path in tmp_path.iterdir()] == [layout.convert_to_rgb(frame).tobytes()] * 4


@pytest.mark.parametrize(
    ("options", "expected_message"), [((), "has no camera"), (("--raw", "8x8"), "returned no frame")]
)
def test_capture_without_frames_reports_the_cause(options, expected_message, host_firmware, tmp_path):
    with serve_on_tcp(host_firmware, *options) as url, pytest.raises(DeviceError, match=expected_message):
        list(capture_images(url, 921600, 10, tmp_path / "class", count=1, interval_seconds=0))
    assert not (tmp_path / "class").exists()


@pytest.mark.parametrize("label", ["", "..", "a/b", "a\\b", "what?", "nul", ".hidden", "test"])
def test_capture_label_that_is_not_a_valid_class_directory_is_rejected(label, tmp_path):
    with pytest.raises(InputError, match="cannot name a class"):
        get_class_directory(tmp_path, label)
