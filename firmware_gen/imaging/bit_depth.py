"""Detects the bit depth of 16-bit image files and scales them to 8 bits.

Such files often contain 10-, 12- or 14-bit sensor data, and their headers do not state which.
"""

import re
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, TiffImagePlugin

from firmware_gen.imaging.image_files import open_image
from firmware_gen.imaging.orientation import load_oriented
from firmware_gen.imaging.size_guard import read_with_size_limit
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.terminal import print_status, track_progress
from firmware_gen.utils.threads import map_in_threads

BIT_DEPTHS = (8, 10, 12, 14, 16)
FULL_BIT_DEPTH = 16
MAX_SAMPLE = 2**FULL_BIT_DEPTH - 1
FORMATS_WITH_16_BITS = ("PNG", "TIFF", "PPM")
# Pillow's raw modes for 16-bit color, interleaved or planar. The last letter is the byte order.
COLOR_RAW_MODE = re.compile(r"(RGB[AX]?|LA|[RGBA]);16[BLN]")


def detect_bit_depth(paths: Sequence[Path]) -> int | None:
    """Return the smallest of BIT_DEPTHS that holds every sample of the 16-bit files in `paths`.

    Return None if `paths` has no 16-bit file.
    """
    max_samples = track_progress(map_in_threads(find_max_sample, paths), "Checking the bit depth", len(paths))
    candidates = [(sample, path) for sample, path in zip(max_samples, paths, strict=True) if sample is not None]
    if not candidates:
        return None
    max_sample, path = max(candidates)
    bit_depth = next(depth for depth in BIT_DEPTHS if max_sample < 2**depth)
    print_status(
        f"16-bit files: {len(candidates):,}, with {bit_depth}-bit data. The maximum is {max_sample:,}, in {path}."
    )
    return bit_depth


def find_max_sample(path: Path) -> int | None:
    """Return the maximum color sample of a 16-bit file, or None for any other file or an unreadable one."""
    try:
        return read_with_size_limit(partial(_read_max_sample, path))
    except InputError:
        return None


def _read_max_sample(path: Path) -> int | None:
    with open_image(path, FORMATS_WITH_16_BITS) as image:
        return int(_read_samples(image, path)[..., :3].max()) if has_16_bit_samples(image) else None


def has_16_bit_samples(image: Image.Image) -> bool:
    """Return whether `image` has 16-bit samples whose bit depth its header does not state. Call this before loading."""
    if image.format not in FORMATS_WITH_16_BITS or not isinstance(image, ImageFile.ImageFile) or not image.tile:
        return False
    codec, _, _, arguments = image.tile[0]
    if codec.startswith("ppm"):
        # A header whose maxval is below MAX_SAMPLE defines the range, and Pillow scales the samples by it.
        is_readable = image.mode == "I" or (codec, image.mode) == ("ppm", "RGB")
        return is_readable and isinstance(arguments, tuple) and arguments[-1] == MAX_SAMPLE
    return image.mode.startswith("I") or bool(COLOR_RAW_MODE.fullmatch(_get_raw_mode(image.tile[0])))


def scale_to_8_bits(image: Image.Image, path: Path, bit_depth: int) -> Image.Image:
    """Scale the samples of `image` from `bit_depth` bits to 8, apply its EXIF orientation, and return the result.

    Scaling drops the low bits. A sample that does not fit in `bit_depth` bits saturates to 255.
    """
    if _is_compressed_planar(image):
        raise ValueError(f"{bit_depth}-bit data in a compressed planar TIFF is not supported. Save it interleaved.")
    samples = _read_samples(image, path)
    scaled = (samples >> (bit_depth - 8)).clip(max=255).astype(np.uint8)
    if samples.shape[2] == 4 and samples[..., 3].max() >> bit_depth:
        # The alpha channel uses the file's full range.
        scaled[..., 3] = samples[..., 3] >> 8
    return Image.fromarray(scaled[..., 0] if samples.shape[2] == 1 else scaled)


def _read_samples(image: Image.Image, path: Path) -> NDArray[np.uint16]:
    """Return the 16-bit samples as [height, width, channels], with the EXIF orientation applied."""
    if image.mode.startswith("I"):
        return np.asarray(load_oriented(image)).clip(0, MAX_SAMPLE).astype(np.uint16)[..., None]
    # Pillow decodes only one byte of a color sample, so the file is decoded once for each byte.
    high_bytes, low_bytes = (_read_sample_bytes(path, is_low_byte) for is_low_byte in (False, True))
    return high_bytes.astype(np.uint16) << 8 | low_bytes


def _read_sample_bytes(path: Path, is_low_byte: bool) -> NDArray[np.uint8]:
    with open_image(path) as image:
        assert isinstance(image, ImageFile.ImageFile)
        if image.format == "PPM":
            image.tile = [image.tile[0]._replace(codec_name="raw", args="RGB;16B")]
        is_gray_alpha = _get_raw_mode(image.tile[0]).startswith("LA")
        if is_low_byte:
            image.tile = list(map(_swap_byte_order, image.tile))
        sample_bytes = np.asarray(load_oriented(image))
    return sample_bytes[..., [1, 1, 1, 3]] if is_gray_alpha and is_low_byte else sample_bytes


def _swap_byte_order(tile: ImageFile._Tile) -> ImageFile._Tile:
    """Return Pillow's decoder descriptor `tile`, changed to decode each sample's low byte instead of its high byte."""
    raw_mode = _get_raw_mode(tile)
    is_big_endian = raw_mode.endswith("B") or (raw_mode.endswith("N") and sys.byteorder == "big")
    # Pillow has no LA;16L. As RGBA, the low bytes are channels 1 and 3.
    swapped_mode = "RGBA" if raw_mode.startswith("LA") else raw_mode[:-1] + ("L" if is_big_endian else "B")
    return tile._replace(args=(swapped_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped_mode)


def _get_raw_mode(tile: ImageFile._Tile) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) else tile.args)


def _is_compressed_planar(image: Image.Image) -> bool:
    """Return whether `image` is a compressed planar TIFF. Pillow can read only the high bytes of such a file."""
    return (
        isinstance(image, TiffImagePlugin.TiffImageFile)
        and image.use_load_libtiff
        and image.tag_v2.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2
        and len(image.getbands()) > 1
    )
