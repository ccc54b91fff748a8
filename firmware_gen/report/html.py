"""Renders self-contained HTML reports: images are embedded as data URLs, and all text is escaped."""

import base64
import io
from pathlib import Path

import jinja2
from PIL import Image

from firmware_gen.imaging.preprocessing import Pixels
from firmware_gen.storage.files import write_bytes
from firmware_gen.utils.terminal import print_status

# The maximum width and height of a thumbnail, in pixels.
THUMBNAIL_SIZE = 144
THUMBNAIL_JPEG_QUALITY = 88
# The maximum number of images in one gallery.
MAX_THUMBNAILS = 18


def encode_data_url(content: bytes, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def encode_thumbnail_url(pixels: Pixels) -> str:
    """Return a data URL with a JPEG thumbnail of `pixels`, which has the shape (height, width, 1 or 3)."""
    buffer, image = io.BytesIO(), Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels)
    image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    image.save(buffer, "JPEG", quality=THUMBNAIL_JPEG_QUALITY)
    return encode_data_url(buffer.getvalue(), "jpeg")


def write_html_report(path: Path, template_path: Path, /, **context: object) -> None:
    """Render the Jinja template `template_path` to `path`.

    The template can extend and import the templates of this package.

    Two filters are available: `percent` formats a fraction, and `grouped` formats a number with thousands separators.
    """
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([template_path.parent, Path(__file__).parent]),
        undefined=jinja2.StrictUndefined,
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        percent=lambda fraction: "\N{EN DASH}" if fraction is None else f"{fraction:.2%}",
        grouped=lambda number: f"{number:,.0f}",
    )
    write_bytes(path, environment.get_template(template_path.name).render(context).encode(errors="replace"))
    print_status(f"Report: {path}")
