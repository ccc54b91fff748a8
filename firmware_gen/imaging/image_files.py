"""Opens an image file, and converts every decoder failure to an error that names the file."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pillow_heif
from PIL import Image, JpegImagePlugin, UnidentifiedImageError

from firmware_gen.imaging.orientation import get_oriented_size
from firmware_gen.imaging.size_guard import PillowLimitError, check_image_size, suppress_size_warning
from firmware_gen.utils.errors import InputError

PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "PPM", "GIF", "AVIF")
FORMATS = (*PILLOW_FORMATS, "HEIF")


class _JpegWithoutDpi(JpegImagePlugin.JpegImageFile):
    """A JPEG reader that ignores the EXIF resolution. Pillow's own reader rejects a file if that tag has no value."""

    def _read_dpi_from_exif(self) -> None:
        pass


@contextmanager
def open_image(path: Path, formats: tuple[str, ...] = FORMATS) -> Iterator[Image.Image]:
    """Yield the image in `path`, with its pixels not yet loaded. Call this within `size_guard.read_with_size_limit`.

    Any exception, including one from the `with` block, is converted to an InputError.
    """
    try:
        with suppress_size_warning(), _open_by_content(path, formats) as image:
            check_image_size(image)
            yield image
    except InputError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise PillowLimitError(path) from error
    except UnidentifiedImageError as error:
        raise InputError(f"{path} is not an image in a known format ({', '.join(formats)}).") from error
    except Exception as error:
        # Pillow's parsers raise arbitrary exception types on malformed input.
        raise InputError(f"{path} cannot be read as an image: {str(error) or type(error).__name__}") from error


def read_image_size(path: Path) -> tuple[int, int] | None:
    """Return the (width, height) in the header of `path`, after EXIF rotation. None if Pillow rejects the file."""
    with suppress(InputError), open_image(path) as image:
        return get_oriented_size(image)
    return None


def _open_by_content(path: Path, formats: tuple[str, ...]) -> Image.Image:
    """Open `path` in the format that its content has, regardless of its extension."""
    try:
        return Image.open(path, formats=[name for name in formats if name in PILLOW_FORMATS])
    except UnidentifiedImageError:
        if "JPEG" in formats:
            with suppress(SyntaxError):
                return _JpegWithoutDpi(path)
        if "HEIF" not in formats or not pillow_heif.is_supported(path):
            raise
    # The HEIF plugin is not registered with Pillow, because that would affect the whole process.
    image: Image.Image = pillow_heif.HeifImageFile(path)
    return image
