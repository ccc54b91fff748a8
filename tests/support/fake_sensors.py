"""Encodes images in sensor pixel formats, and builds Arduino sketches for the host against fake vendor libraries."""

import subprocess
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from firmware_gen.imaging.camera_frames import FrameFormat, FrameLayout
from firmware_gen.imaging.preprocessing import convert_to_grayscale, decode_image, resize_image
from tests.support.paths import SHARED_DIRECTORY

FAKE_ARDUINO_DIRECTORY = Path(__file__).with_name("fake_arduino")


def load_sample_images(count, width, height):
    """Return `count` RGB images of tomato leaves, or of colored blobs if the shared datasets are missing."""
    return [resize_image(image, height, width) for image in _load_source_images(count)]


def encode_sensor_frame(rgb, frame_format, stride=None):
    """Return the `FrameLayout` and the bytes of the image `rgb` in `frame_format`. `stride` applies only to YUV420."""
    height, width, _ = rgb.shape
    if frame_format == FrameFormat.YUV420:
        luma, *chroma = np.asarray(Image.fromarray(rgb).convert("YCbCr")).transpose(2, 0, 1)
        stride = stride or width
        planes = [_pad_rows(luma, stride), *(_pad_rows(plane[::2, ::2], stride // 2) for plane in chroma)]
        return FrameLayout(frame_format, width, height, stride), b"".join(plane.tobytes() for plane in planes)
    red, green, blue = rgb.astype(np.uint16).transpose(2, 0, 1)
    packed = {
        FrameFormat.RGB888: rgb,
        FrameFormat.GREY: convert_to_grayscale(rgb),
        FrameFormat.RGB565_BIG_ENDIAN: (red >> 3 << 11 | green >> 2 << 5 | blue >> 3).astype(">u2"),
    }[frame_format]
    return FrameLayout(frame_format, width, height, packed[0].nbytes), packed.tobytes()


def build_sketches(firmware, directory, *sketch_names):
    """Build example sketches of `firmware` as host programs in `directory`, and return their paths.

    `firmware` must use the portable instruction set. fake_arduino/Arduino.h describes the programs' arguments.
    """
    library = firmware.directory / "library"
    library_sources = FAKE_ARDUINO_DIRECTORY / "mbed_hal.c", *library.glob("src/*.c")
    subprocess.run(["gcc", "-O1", "-c", *library_sources], cwd=directory, check=True)
    flags = "-Wall", "-Wextra", "-Werror", "-D__MBED__", f"-I{FAKE_ARDUINO_DIRECTORY}", f"-I{library / 'src'}"
    for name in sketch_names:
        sketch_directory = library / "examples" / name
        sources = *directory.glob("*.o"), *sketch_directory.glob("*.c"), "-x", "c++", sketch_directory / f"{name}.ino"
        subprocess.run(["gcc", *flags, *sources, "-o", directory / name], check=True)
    return [directory / name for name in sketch_names]


@cache
def _load_source_images(count):
    """Alternate between laboratory images (PlantVillage) and field images (PlantDoc), across all classes."""
    datasets = [sorted(SHARED_DIRECTORY.glob(f"data/{name}-tomato/test/*/*")) for name in ("plantvillage", "plantdoc")]
    if not all(datasets):
        return list(np.random.default_rng(0).integers(0, 256, (count, 4, 4, 3), np.uint8))
    return [decode_image(datasets[index % 2][index * len(datasets[index % 2]) // count]) for index in range(count)]


def _pad_rows(plane, stride):
    return np.pad(plane, [(0, 0), (0, stride - plane.shape[1])], constant_values=255)
