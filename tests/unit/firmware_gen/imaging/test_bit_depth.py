"""The number of significant bits in 16-bit image files is detected from their pixel values, and used in decoding."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from PIL.ExifTags import Base as Tag

from firmware_gen.datasets.layouts import list_directory_images
from firmware_gen.imaging.preprocessing import decode_image
from qat.data.audit import audit_dataset
from tests.support.images_16_bit import write_16_bit_dataset, write_16_bit_png

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)


def write_tiff(path, samples, byte_order, is_compressed):
    """Write 16-bit `samples` as a TIFF file with one strip, which starts at byte 128."""
    height, width, channel_count = samples.shape
    strip = samples.astype(byte_order + "u2").tobytes()
    strip = zlib.compress(strip) if is_compressed else strip
    tags = {
        Tag.ImageWidth: width,
        Tag.ImageLength: height,
        Tag.BitsPerSample: 16,
        Tag.Compression: 8 if is_compressed else 1,  # Deflate or none.
        Tag.PhotometricInterpretation: 1 if channel_count == 1 else 2,  # Grayscale or RGB.
        Tag.StripOffsets: 128,
        Tag.SamplesPerPixel: channel_count,
        Tag.RowsPerStrip: height,
        Tag.StripByteCounts: len(strip),
    }
    header = {"<": b"II", ">": b"MM"}[byte_order] + struct.pack(byte_order + "HIH", 42, 8, len(tags))
    entries = b"".join(struct.pack(byte_order + "HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    path.write_bytes((header + entries).ljust(128, b"\0") + strip)


def write_netpbm(path, samples, max_value=65535):
    height, width, channel_count = samples.shape
    header = f"P{5 if channel_count == 1 else 6} {width} {height} {max_value}\n"
    path.write_bytes(header.encode() + samples.astype(">u2").tobytes())


WRITERS = {
    "png": write_16_bit_png,
    "png_with_alpha": lambda path, samples: write_16_bit_png(
        path, np.dstack([samples, np.full(samples.shape[:2], 65535)])
    ),
    "tiff_little_endian": lambda path, samples: write_tiff(path, samples, "<", False),
    "tiff_big_endian": lambda path, samples: write_tiff(path, samples, ">", False),
    "tiff_deflate": lambda path, samples: write_tiff(path, samples, ">", True),
    "netpbm": write_netpbm,
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
def test_bit_depth_is_detected_and_applied(bit_depth, channel_count, writer, tmp_path):
    expected, path = PIXELS[..., :channel_count], tmp_path / "a/0.png"
    path.parent.mkdir()
    WRITERS[writer](path, expected.astype(np.uint16) * 257 >> (16 - bit_depth))
    assert audit_dataset(list_directory_images(tmp_path))["bit_depth"] == bit_depth
    assert np.array_equal(decode_image(path, bit_depth), np.broadcast_to(expected, PIXELS.shape))


def test_bit_depth_is_ignored_for_8_bit_files_and_files_with_a_declared_max_value(tmp_path):
    (tmp_path / "a").mkdir()
    write_netpbm(tmp_path / "a/0.pgm", PIXELS[..., :1], max_value=1023)
    Image.fromarray(PIXELS).save(tmp_path / "a/1.png")
    assert audit_dataset(list_directory_images(tmp_path))["bit_depth"] is None
    for path in tmp_path.glob("a/*"):
        assert np.array_equal(decode_image(path, 10), decode_image(path))


def test_distinct_10_bit_images_are_not_reported_as_duplicates(tmp_path):
    assert audit_dataset(list_directory_images(write_16_bit_dataset(tmp_path, 10)))["duplicates"] == []
