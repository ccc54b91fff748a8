"""Applies the EXIF orientation, and tolerates errors in the rest of the EXIF block."""

import struct
from contextlib import suppress

from PIL import ExifTags, Image

TRANSPOSE_BY_ORIENTATION: dict[object, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# These orientations swap the width and the height.
TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)
# The decoders of these formats apply the orientation.
PREORIENTED_FORMATS = ("TIFF", "HEIF")
IFD_ENTRY_BYTES = 12
SHORT_TYPE = 3


def load_oriented(image: Image.Image) -> Image.Image:
    """Load `image`, and return it rotated or flipped according to its EXIF orientation.

    `ImageOps.exif_transpose` is not used, because it also rewrites the tags and fails on an invalid one.
    """
    if not isinstance(image.info.get("xmp", b""), bytes | str):
        # The TIFF decoder searches this tag during `load`, and fails if it is not a string.
        image.info["xmp"] = b""
    image.load()
    if image.format in PREORIENTED_FORMATS:
        return image
    method = TRANSPOSE_BY_ORIENTATION.get(_read_orientation(image))
    return image if method is None else image.transpose(method)


def get_oriented_size(image: Image.Image) -> tuple[int, int]:
    """Return the (width, height) of `image` after its EXIF orientation is applied, without loading it.

    An EXIF block that follows the pixel data, which PNG allows, is not read.
    """
    # `image.getexif` is not used, because it loads a PNG file.
    is_transposed = _scan_first_ifd(image.info.get("exif")) in TRANSPOSING_ORIENTATIONS
    return (image.height, image.width) if is_transposed and image.format not in PREORIENTED_FORMATS else image.size


def _read_orientation(image: Image.Image) -> object:
    # Pillow raises arbitrary exception types on a malformed block.
    with suppress(Exception):
        if orientation := image.getexif().get(ExifTags.Base.Orientation):
            return orientation
    return _scan_first_ifd(image.info.get("exif"))


def _scan_first_ifd(exif: object) -> int | None:
    """Return the orientation in the raw `exif` block. Unlike Pillow's parser, this continues past an invalid tag."""
    if not isinstance(exif, bytes):
        return None
    tiff = exif.removeprefix(b"Exif\0\0")
    if byte_order := {b"II": "<", b"MM": ">"}.get(tiff[:2]):
        with suppress(struct.error):
            (ifd_offset,) = struct.unpack_from(byte_order + "I", tiff, 4)
            (entry_count,) = struct.unpack_from(byte_order + "H", tiff, ifd_offset)
            for index in range(entry_count):
                *header, value = struct.unpack_from(byte_order + "HHIH", tiff, ifd_offset + 2 + index * IFD_ENTRY_BYTES)
                if header == [ExifTags.Base.Orientation, SHORT_TYPE, 1]:
                    return int(value)
    return None
