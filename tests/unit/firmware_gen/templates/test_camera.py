"""The generated C code that converts and resizes camera frames is bit-exact with the Python image preprocessing."""

import ctypes
from functools import cache

import numpy as np
import pytest
from PIL import Image

from firmware_gen.backends.base import add_api_headers, add_camera_front_end
from firmware_gen.imaging.camera_frames import BYTES_PER_PIXEL, FrameFormat, FrameLayout
from firmware_gen.imaging.input_spec import InputSpec, ResizeMode
from firmware_gen.imaging.preprocessing import convert_channels, resize_to_input
from firmware_gen.targets.source_tree import SourceTree
from firmware_gen.utils.external_tools import get_clang_command, run_tool
from tests.support.fake_sensors import encode_sensor_frame
from tests.support.small_models import build_small_model

FeedCallback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t)
# Written after the end of the workspace, to detect an overrun.
CANARY = 0xDEADBEEF
# The tests use the streaming interface with their own callback, so they need no engine.
ENGINE_STUBS = "int model_begin, model_feed_pixels, model_best_class;"


class CameraState(ctypes.Structure):
    """Mirrors the struct `model_camera`."""

    _fields_ = (
        ("format", ctypes.c_int),
        ("sizes", ctypes.c_int32 * 5),
        ("feed", FeedCallback),
        ("workspace", ctypes.c_void_p),
        ("row_counts", ctypes.c_int32 * 2),
    )


@pytest.fixture(scope="module")
def get_library(tmp_path_factory):
    """A function that returns the compiled front end of a model with a given resize mode."""

    @cache
    def build_library(resize_mode):
        tree, model = SourceTree(tmp_path_factory.mktemp("camera")), build_small_model(resize_mode=resize_mode)
        add_api_headers(tree, model, "model", arena_bytes=0)
        add_camera_front_end(tree, model, "model")
        (tree.directory / "stubs.c").write_text(ENGINE_STUBS)
        flags = "-O2", "-shared", "-fPIC", "-Iinclude"
        run_tool([*get_clang_command(), *flags, *tree.sources, "stubs.c", "-o", "camera.so"], tree.directory)
        return ctypes.CDLL(str(tree.directory / "camera.so"))

    return build_library


def create_camera_state(layout, width, height, channels, output_rows, failing_row=None):
    """Return a `CameraState` pointer and its workspace.

    The `feed` callback appends resized rows to `output_rows`, and returns an error for the row index `failing_row`.
    """
    workspace = np.full(3 * layout.width + (6 * layout.width + 3 * width + 3) // 4 + 1, CANARY, np.uint32)

    def append_row(pixels, count):
        output_rows.append(ctypes.string_at(pixels, count))
        return -1 if len(output_rows) - 1 == failing_row else len(output_rows) == height

    sizes = layout.width, layout.height, width, height, channels
    return ctypes.pointer(CameraState(layout.format, sizes, FeedCallback(append_row), workspace.ctypes.data)), workspace


@pytest.mark.parametrize("resize_mode", ResizeMode)
@pytest.mark.parametrize("frame_format", FrameFormat, ids=lambda frame_format: frame_format.name)
def test_resized_frames_are_bit_exact_with_python(frame_format, resize_mode, get_library):
    library, rng = get_library(resize_mode), np.random.default_rng(frame_format)
    is_planar = frame_format == FrameFormat.YUV420
    is_yuv = is_planar or frame_format in (FrameFormat.YUYV, FrameFormat.UYVY)
    # Each entry is the frame's width and height, then the model's.
    sizes = [(320, 240, 256, 256), (640, 480, 96, 96), (64, 64, 64, 64), (2, 2, 9, 7), (90, 70, 1, 1)]
    sizes += [(16384, 2, 3, 5), (2, 16384, 5, 3), (6, 2, 16384, 1), (2, 2, 2, 2), (324, 244, 96, 64)]
    # With a crop or a letterbox, these have a scale of 1.
    sizes += [(20, 10, 9, 10), (20, 10, 20, 7), (20, 10, 25, 10), (20, 10, 20, 13)] * 3
    sizes += (rng.integers(1, 40, (100, 4)) * [1 + is_yuv, 1 + is_planar, 1, 1]).tolist()
    for frame_width, frame_height, width, height in sizes:
        stride = frame_width * BYTES_PER_PIXEL.get(frame_format, 2) + int(rng.choice([0, 6]))
        layout, channels = FrameLayout(frame_format, frame_width, frame_height, stride), int(rng.choice([1, 3]))
        frame, output_rows = rng.bytes(layout.byte_count), []
        state, workspace = create_camera_state(layout, width, height, channels, output_rows)
        assert library.model_camera_begin(state) == 0
        if is_planar or rng.random() < 0.5:
            assert library.model_camera_feed_frame(state, frame, ctypes.c_size_t(stride)) == 1
        else:
            rows = (frame[y * stride : (y + 1) * stride] for y in range(frame_height))
            assert [library.model_camera_feed_row(state, row) for row in rows] == [0] * (frame_height - 1) + [1]
        assert library.model_camera_feed_row(state, frame) == -1
        spec = InputSpec(height, width, channels, resize_mode)
        expected = convert_channels(resize_to_input(layout.convert_to_rgb(frame), spec), spec)
        assert output_rows == [row.tobytes() for row in expected], (layout, spec)
        assert workspace[-1] == CANARY


@pytest.mark.parametrize("resize_mode", ResizeMode)
def test_callback_error_stops_the_frame(resize_mode, get_library):
    library = get_library(resize_mode)
    # The crop of the tall frame discards rows, and the letterbox of the wide frame adds rows.
    for layout in FrameLayout(FrameFormat.GREY, 4, 16, 4), FrameLayout(FrameFormat.GREY, 16, 4, 16):
        for failing_row in range(8):
            state, _workspace = create_camera_state(layout, 8, 8, 1, output_rows := [], failing_row)
            library.model_camera_begin(state)
            assert library.model_camera_feed_frame(state, bytes(64), ctypes.c_size_t(layout.stride)) == -1
            assert len(output_rows) == failing_row + 1


def test_zoom_by_pointer_offset_and_stride_is_bit_exact_with_a_slice(get_library):
    library, rgb = get_library(ResizeMode.CROP), np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
    region = rgb[5:22, 7:38]
    state, _workspace = create_camera_state(FrameLayout(FrameFormat.RGB888, 31, 17, 120), 8, 9, 3, output_rows := [])
    library.model_camera_begin(state)
    assert library.model_camera_feed_frame(state, ctypes.c_void_p(region.ctypes.data), ctypes.c_size_t(120)) == 1
    assert b"".join(output_rows) == resize_to_input(region, InputSpec(9, 8, 3, ResizeMode.CROP)).tobytes()


def test_python_color_conversion_is_within_1_lsb_of_pillow():
    rgb = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8).repeat(2, 0).repeat(2, 1)
    yuv_image = Image.fromarray(rgb).convert("YCbCr")
    luma, u, v = np.asarray(yuv_image).transpose(2, 0, 1)
    chroma = np.stack([u[:, ::2], v[:, ::2]], 2).reshape(luma.shape)
    _, big_endian = encode_sensor_frame(rgb, FrameFormat.RGB565_BIG_ENDIAN)
    little_endian = np.frombuffer(big_endian, np.uint16).byteswap().tobytes()
    rgb565_image = Image.frombytes("RGB", yuv_image.size, little_endian, "raw", "BGR;16")
    for frame_format, content, stride, expected in (
        (FrameFormat.YUYV, np.stack([luma, chroma], 2).tobytes(), 32, yuv_image),
        (FrameFormat.UYVY, np.stack([chroma, luma], 2).tobytes(), 32, yuv_image),
        (FrameFormat.YUV420, encode_sensor_frame(rgb, FrameFormat.YUV420, 64)[1], 64, yuv_image),
        (FrameFormat.RGB565, little_endian, 32, rgb565_image),
        (FrameFormat.RGB565_BIG_ENDIAN, big_endian, 32, rgb565_image),
    ):
        actual = FrameLayout(frame_format, 16, 12, stride).convert_to_rgb(content)
        assert np.abs(actual.astype(int) - np.asarray(expected.convert("RGB"))).max() <= 1, frame_format


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(FrameLayout(FrameFormat.YUYV, 5, 4, 10), id="odd width"),
        pytest.param(FrameLayout(FrameFormat.YUV420, 4, 5, 4), id="odd height"),
        pytest.param(FrameLayout(FrameFormat.YUV420, 4, 4, 5), id="odd stride"),
        pytest.param(FrameLayout(FrameFormat.RGB888, 4, 4, 11), id="short stride"),
    ],
)
def test_invalid_layout_is_rejected(layout, get_library):
    library = get_library(ResizeMode.STRETCH)
    state, _workspace = create_camera_state(layout, 8, 8, 3, output_rows := [])
    library.model_camera_begin(state)
    assert library.model_camera_feed_frame(state, bytes(99), ctypes.c_size_t(layout.stride)) == -1
    assert output_rows == []
