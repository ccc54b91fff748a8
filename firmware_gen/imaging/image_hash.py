"""Perceptual image hashes, for finding duplicates.

A hash concatenates a digest of the exact pixels, a color thumbnail and a contrast-normalized luma thumbnail. The file
seen.json stores the hashes of the images in a model's dataset splits. The luma thumbnail is optional in that file, so
the length of a stored hash is either BASE_BYTES or IMAGE_HASH_BYTES.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from firmware_gen.imaging.image_cache import ImageCache
from firmware_gen.imaging.preprocessing import Pixels, decode_image
from firmware_gen.utils.terminal import track_progress
from firmware_gen.utils.threads import map_in_threads

DIGEST_BYTES = 9
# The width and height of each thumbnail, in pixels.
COLOR_SIZE, LUMA_SIZE = 5, 16
BASE_BYTES = DIGEST_BYTES + 3 * COLOR_SIZE**2
# Each value is (luma - mean) / scale, which preserves differences of less than one gray level.
LUMA_RECORD = np.dtype([("scale", "<f2"), ("values", np.int8, LUMA_SIZE**2)])
IMAGE_HASH_BYTES = BASE_BYTES + LUMA_RECORD.itemsize
# Prevents a division by zero for a uniform image.
MIN_LUMA_SCALE = 2**-10
# A smaller image is upsampled first, so that the thumbnail's low-pass filter is the same at every image size.
MIN_SOURCE_SIZE = 4 * LUMA_SIZE
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


def compute_image_hash(pixels: Pixels) -> bytes:
    """Return the hash of the RGB image `pixels`. Its length is IMAGE_HASH_BYTES."""
    digest = hashlib.sha256(np.ascontiguousarray(pixels).data).digest()[:DIGEST_BYTES]
    image = Image.fromarray(pixels)
    # Pillow's box filter is not used: it rounds its cells to whole pixels, so the result would depend on image size.
    color_thumbnail = image.resize((COLOR_SIZE,) * 2, Image.Resampling.BILINEAR)
    return digest + color_thumbnail.tobytes() + _encode_luma(image.convert("F"))


def _encode_luma(image: Image.Image) -> bytes:
    if min(image.size) < MIN_SOURCE_SIZE:
        image = image.resize((MIN_SOURCE_SIZE,) * 2, Image.Resampling.LANCZOS)
    luma = np.asarray(image.resize((LUMA_SIZE,) * 2, Image.Resampling.BILINEAR)).ravel()
    luma = luma - luma.mean()
    scale = max(np.abs(luma).max() / 127, MIN_LUMA_SCALE)
    return np.array((scale, np.round(luma / scale)), LUMA_RECORD).tobytes()


def hash_image_files(paths: Sequence[Path], bit_depth: int | None = None, *caches: ImageCache | None) -> list[bytes]:
    """Return the hash of each image file, and add the images to `caches`. `bit_depth` is passed to `decode_image`."""

    def hash_file(path: Path) -> bytes:
        pixels = decode_image(path, bit_depth)
        for cache in filter(None, caches):
            cache.add(path, bit_depth, pixels)
        return compute_image_hash(pixels)

    return list(track_progress(map_in_threads(hash_file, paths), "Hashing images", len(paths)))


def get_digest(image_hash: bytes) -> bytes:
    """Return the part of `image_hash` that is equal only for identical pixels."""
    return image_hash[:DIGEST_BYTES]


def unpack_color(image_hashes: Sequence[bytes]) -> NDArray[np.uint8]:
    """Return the color thumbnails, with shape [images, COLOR_SIZE ** 2, 3]."""
    content = b"".join(image_hash[DIGEST_BYTES:BASE_BYTES] for image_hash in image_hashes)
    return np.frombuffer(content, np.uint8).reshape(-1, COLOR_SIZE**2, 3)


def unpack_luma(image_hashes: Sequence[bytes], size: int) -> NDArray[np.float32]:
    """Return zero-mean luma in gray levels, with shape [images, size ** 2]. `size` is COLOR_SIZE or LUMA_SIZE."""
    if size == COLOR_SIZE:
        luma = unpack_color(image_hashes) @ LUMA_WEIGHTS
    else:
        records = np.frombuffer(b"".join(image_hash[BASE_BYTES:] for image_hash in image_hashes), LUMA_RECORD)
        luma = records["values"] * records["scale"].astype(np.float32)[:, None]
    return np.asarray(luma - luma.mean(1, keepdims=True), np.float32)
