"""Writes 16-bit image files and datasets."""

import struct
import zlib

import numpy as np
from PIL import Image

IMAGE_SIZE = 32


def write_16_bit_png(path, samples):
    """Write `samples` of shape [height, width, channels]. Pillow cannot write 16-bit color."""

    def build_chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    height, width, channel_count = samples.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channel_count], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(build_chunk, chunks)))


def write_16_bit_dataset(root, bit_depth, labels=("bright", "dark"), seed=0):
    """Write 12 images per class. The classes differ only in exposure, which per-image scaling would remove."""
    generator = np.random.default_rng(seed)
    for label in labels:
        (root / label).mkdir(parents=True)
        for index in range(12):
            limit = 2**bit_depth // (1 if label == "bright" else 4)
            write_16_bit_png(root / label / f"{index}.png", generator.integers(0, limit, (IMAGE_SIZE, IMAGE_SIZE, 1)))
    return root


def read_scaled_pixels(path, bit_depth):
    """Return a grayscale file as RGB, scaled from `bit_depth` bits to 8 without using `firmware_gen.imaging`."""
    with Image.open(path) as image:
        return (np.asarray(image)[..., None] >> (bit_depth - 8)).repeat(3, 2)
