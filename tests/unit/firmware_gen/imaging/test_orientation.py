"""A malformed EXIF block does not affect the pixels, and every decoding error names the image file."""

import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from firmware_gen.imaging.image_files import read_image_size
from firmware_gen.imaging.preprocessing import decode_image
from firmware_gen.utils.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)
# TIFF field types.
ASCII, SHORT, RATIONAL = 2, 3, 5
# Each entry is (tag, field type, count, value or offset).
INVALID_TAGS = {
    "resolution_as_text": (Tag.XResolution, ASCII, 3, b"72\0\0"),
    "resolution_without_value": (Tag.XResolution, RATIONAL, 0, bytes(4)),
    "make_as_rational": (Tag.Make, RATIONAL, 1, b"\0\0\0\0"),
    "make_with_invalid_offset": (Tag.Make, ASCII, 20, b"\x7f\x7f\x7f\x7f"),
    "exif_pointer_as_text": (Tag.ExifOffset, ASCII, 4, b"abc\0"),
}


def build_exif(orientation, *entries, byte_order="<"):
    entries = sorted([*entries, (Tag.Orientation, SHORT, 1, struct.pack(byte_order + "HH", orientation, 0))])
    header = {"<": b"II", ">": b"MM"}[byte_order] + struct.pack(byte_order + "HIH", 42, 8, len(entries))
    return b"Exif\0\0" + header + b"".join(struct.pack(byte_order + "HHI4s", *entry) for entry in entries) + bytes(4)


def save_image(path, exif):
    """Save PIXELS with the `exif` block, and return the pixels that the file decodes to without an orientation."""
    Image.fromarray(PIXELS).save(path)
    with Image.open(path) as image:
        stored_pixels = np.asarray(image)
    Image.fromarray(PIXELS).save(path, exif=exif)
    return stored_pixels


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("tag", INVALID_TAGS)
def test_orientation_is_applied_despite_invalid_tag(tag, byte_order, name, tmp_path):
    stored_pixels = save_image(tmp_path / name, build_exif(6, INVALID_TAGS[tag], byte_order=byte_order))
    assert np.array_equal(decode_image(tmp_path / name), np.rot90(stored_pixels, -1))


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
@pytest.mark.parametrize(
    "block", [b"not a TIFF header", b"II*\0", b"II*\0\xff\xff\xff\xff", b"MM\0*\0\0\0\x08\xff\xff"]
)
def test_malformed_exif_block_is_ignored(block, name, tmp_path):
    stored_pixels = save_image(tmp_path / name, b"Exif\0\0" + block)
    assert np.array_equal(decode_image(tmp_path / name), stored_pixels)


@pytest.mark.parametrize("name", ["a.png", "a.tiff"])
@pytest.mark.parametrize("orientation", range(10))
def test_orientation_matches_pillow(orientation, name, tmp_path):
    save_image(tmp_path / name, build_exif(orientation))
    with Image.open(tmp_path / name) as image:
        assert np.array_equal(decode_image(tmp_path / name), ImageOps.exif_transpose(image))


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif", "a.avif"])
@pytest.mark.parametrize("orientation", [3, 6])
def test_size_in_the_header_equals_the_decoded_size(orientation, name, tmp_path):
    exif = Image.Exif()
    exif[Tag.Orientation] = orientation
    Image.new("RGB", (24, 16)).save(path := tmp_path / name, exif=exif)
    height, width, _ = decode_image(path).shape
    assert read_image_size(path) == (width, height) == ((16, 24) if orientation == 6 else (24, 16))


def test_tiff_with_mistyped_xmp_tag_is_oriented(tmp_path):
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags.tagtype[Tag.XMLPacket] = SHORT
    tags[Tag.Orientation], tags[Tag.XMLPacket] = 6, 3
    Image.fromarray(PIXELS).save(tmp_path / "a.tiff", tiffinfo=tags)
    assert np.array_equal(decode_image(tmp_path / "a.tiff"), np.rot90(PIXELS, -1))


@pytest.mark.parametrize("exception_type", [TypeError, KeyError, struct.error, MemoryError])
def test_any_decoder_exception_names_the_file(exception_type, tmp_path, monkeypatch):
    def raise_exception(_image):
        raise exception_type

    save_image(tmp_path / "a.png", b"")
    monkeypatch.setattr(ImageFile.ImageFile, "load", raise_exception)
    with pytest.raises(InputError, match=rf"a\.png cannot be read.*{exception_type.__name__}"):
        decode_image(tmp_path / "a.png")


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM"])
def test_file_with_corrupt_header_is_decoded_or_named_in_the_error(image_format, tmp_path):
    buffer, generator = io.BytesIO(), np.random.default_rng(0)
    Image.fromarray(PIXELS).save(buffer, image_format, exif=build_exif(6))
    for _ in range(60):
        content = np.frombuffer(buffer.getvalue(), np.uint8).copy()
        content[generator.integers(0, 160, 2)] = generator.integers(0, 16, 2)
        (tmp_path / "corrupt").write_bytes(content.tobytes())
        try:
            assert decode_image(tmp_path / "corrupt").shape[2] == 3
        except InputError as error:
            assert str(tmp_path / "corrupt") in str(error)
