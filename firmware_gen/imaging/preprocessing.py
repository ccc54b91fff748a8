"""Image preprocessing: decoding to 8-bit RGB with the EXIF orientation applied, and resizing in integer arithmetic.

Training, evaluation and on-device tests all use these functions, and the firmware's resizer is bit-exact with them.
"""

from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from firmware_gen.imaging.bit_depth import FULL_BIT_DEPTH, has_16_bit_samples, scale_to_8_bits
from firmware_gen.imaging.image_files import open_image
from firmware_gen.imaging.input_spec import InputSpec, ResizeMode
from firmware_gen.imaging.orientation import load_oriented
from firmware_gen.imaging.size_guard import read_with_size_limit

# An image of shape [height, width, channels], or a batch of such images.
Pixels = NDArray[np.uint8]

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".gif", ".avif", ".heic", ".heif", ".hif"),
)
# The value of letterbox padding: mid-gray, which the default normalization maps to 0.
LETTERBOX_FILL = 128


class Rectangle(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    @property
    def slices(self) -> tuple[slice, slice]:
        """The index of this rectangle in an image."""
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)


class ResizeGeometry(NamedTuple):
    """Resizing maps the rectangle `source` of an image to the rectangle `destination` of the model's input."""

    source: Rectangle
    destination: Rectangle


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def preprocess_image(path: Path, input_spec: InputSpec, bit_depth: int | None = None) -> Pixels:
    """Decode the image in `path` with `decode_image`, and resize it to the height and width of `input_spec`."""
    return resize_to_input(decode_image(path, bit_depth), input_spec)


def resize_to_input(pixels: Pixels, input_spec: InputSpec) -> Pixels:
    """Return `pixels` with the height and width of `input_spec`, resized by `input_spec.resize_mode`."""
    source, destination = compute_resize_geometry(pixels.shape[0], pixels.shape[1], input_spec)
    content = resize_image(pixels[source.slices], destination.height, destination.width)
    if input_spec.resize_mode != ResizeMode.LETTERBOX:
        return content
    padded = np.full((input_spec.height, input_spec.width, pixels.shape[2]), LETTERBOX_FILL, np.uint8)
    padded[destination.slices] = content
    return padded


def compute_resize_geometry(source_height: int, source_width: int, input_spec: InputSpec) -> ResizeGeometry:
    """Return the rectangles for `input_spec.resize_mode`. The firmware's camera front end computes the same ones."""
    source, destination = Rectangle(0, 0, source_height, source_width), Rectangle(0, 0, *input_spec.shape[:2])
    match input_spec.resize_mode:
        case ResizeMode.STRETCH:
            return ResizeGeometry(source, destination)
        case ResizeMode.CROP:
            return ResizeGeometry(_fit_rectangle(destination, source), destination)
        case ResizeMode.LETTERBOX:
            return ResizeGeometry(source, _fit_rectangle(source, destination))


def _fit_rectangle(shape: Rectangle, bounds: Rectangle) -> Rectangle:
    """Return the largest rectangle with the aspect ratio of `shape` that is centered in `bounds`.

    Its size is rounded to nearest, and its position is rounded down.
    """
    height, width = bounds.height, bounds.width
    if shape.width * height >= width * shape.height:
        height = max(1, (width * shape.height + shape.width // 2) // shape.width)
    else:
        width = max(1, (height * shape.width + shape.height // 2) // shape.height)
    return Rectangle((bounds.height - height) // 2, (bounds.width - width) // 2, height, width)


def find_content_rectangle(pixels: Pixels, input_spec: InputSpec) -> Rectangle:
    """Return the part of `pixels`, a result of `resize_to_input` for `input_spec`, that is not letterbox padding.

    An image's own outer rows and columns count as padding if all their values are LETTERBOX_FILL.
    """
    if input_spec.resize_mode != ResizeMode.LETTERBOX or not (is_content := pixels != LETTERBOX_FILL).any():
        return Rectangle(0, 0, *pixels.shape[:2])
    rows, columns = (np.flatnonzero(is_content.any(axes)).tolist() for axes in ((1, 2), (0, 2)))
    return Rectangle(rows[0], columns[0], rows[-1] + 1 - rows[0], columns[-1] + 1 - columns[0])


def convert_channels(pixels: Pixels, input_spec: InputSpec) -> Pixels:
    """Return RGB `pixels` with the channel count of `input_spec`."""
    return pixels if input_spec.channels == 3 else convert_to_grayscale(pixels)


def decode_image(path: Path, bit_depth: int | None = None) -> Pixels:
    """Return the image in `path` as 8-bit RGB of shape [height, width, 3], with its EXIF orientation applied.

    `bit_depth` is the number of significant bits in each sample of a 16-bit file. The default is 16.
    """
    return read_with_size_limit(partial(_decode_file, path, bit_depth))


def _decode_file(path: Path, bit_depth: int | None) -> Pixels:
    with open_image(path) as image:
        if bit_depth and bit_depth < FULL_BIT_DEPTH and has_16_bit_samples(image):
            return np.asarray(_convert_to_rgb(scale_to_8_bits(image, path, bit_depth)))
        return np.asarray(_convert_to_rgb(load_oriented(image)))


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    """Return `image` in the mode RGB. Transparent pixels are composited over white."""
    if image.mode == "F":
        raise ValueError("its pixels are floating point, so their range is unknown")
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit grayscale at 255 instead of scaling it.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def convert_to_grayscale(pixels: Pixels) -> Pixels:
    """Return the BT.601 luma of RGB `pixels`, with shape [height, width, 1]."""
    # The weights are 0.299, 0.587 and 0.114 in Q8 fixed point, and 128 rounds the result to nearest.
    return np.asarray((pixels @ np.array([[77], [150], [29]], np.uint32) + 128) >> 8, np.uint8)


def resize_image(pixels: Pixels, height: int, width: int) -> Pixels:
    """Return `pixels` resized to `height` by `width` with a separable box filter, applied vertically first.

    The box is one output pixel wide when downscaling, which is area averaging. It is one source pixel wide when
    upscaling, which is bilinear interpolation. The arithmetic is integer-only, so that firmware can reproduce it.
    """
    return np.ascontiguousarray(_resize_rows(_resize_rows(pixels, height).swapaxes(0, 1), width).swapaxes(0, 1))


def _resize_rows(pixels: Pixels, output_length: int) -> Pixels:
    """Return `pixels` resized to `output_length` along axis 0, with each value rounded to nearest."""
    source_length = len(pixels)
    if source_length == output_length:
        return pixels
    half_window = max(source_length, output_length)
    # The initial value is half of the divisor, for rounding.
    accumulators = np.full((output_length, *pixels.shape[1:]), half_window, np.uint32)
    for row_indices, weights in zip(*_compute_filter_taps(source_length, output_length), strict=True):
        accumulators += pixels[row_indices] * weights[:, None, None]
    return (accumulators // np.uint32(2 * half_window)).astype(np.uint8)


@lru_cache(maxsize=64)
def _compute_filter_taps(source_length: int, output_length: int) -> tuple[NDArray[np.int64], NDArray[np.uint32]]:
    """Return the source row index and the weight of each filter tap, both with shape [taps, output_length].

    A weight is the overlap of the box with the source row. Coordinates are scaled so that a source row spans
    2 * `output_length` units, which makes all of them integers.
    """
    row_span, half_window = 2 * output_length, max(source_length, output_length)
    centers = (2 * np.arange(output_length) + 1) * source_length
    starts, ends = centers - half_window, centers + half_window
    first_rows, last_rows = starts // row_span, (ends - 1) // row_span
    row_indices = first_rows + np.arange((last_rows - first_rows).max() + 1)[:, None]
    overlap = np.minimum(ends, (row_indices + 1) * row_span) - np.maximum(starts, row_indices * row_span)
    return row_indices.clip(0, source_length - 1), overlap.clip(0).astype(np.uint32)
