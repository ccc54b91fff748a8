"""The fixed corruptions that simulate a low-cost camera in evaluation. Each takes an RGB or grayscale image."""

import io
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageFilter

from firmware_gen.imaging.input_spec import InputSpec
from firmware_gen.imaging.preprocessing import Pixels, convert_to_grayscale, find_content_rectangle


def apply_corruptions(pixels: Pixels, input_spec: InputSpec, generator: np.random.Generator) -> list[Pixels]:
    """Return one copy of the preprocessed image `pixels` for each of CORRUPTIONS.

    Letterbox padding is not corrupted, because the device adds it to the camera's frame.
    """
    content_slices = find_content_rectangle(pixels, input_spec).slices
    copies = [pixels.copy() for _ in CORRUPTIONS]
    for copy, (_, corrupt) in zip(copies, CORRUPTIONS.values(), strict=True):
        copy[content_slices] = corrupt(pixels[content_slices], generator)
    return copies


def apply_gain(pixels: Pixels, gains: ArrayLike) -> Pixels:
    """Return `pixels` multiplied by `gains`, which is a scalar, or one factor for each of red, green and blue."""
    levels = 255 * np.linspace(0, 1, 256)
    lookup_tables = (np.broadcast_to(gains, 3)[:, None] * levels).round().clip(0, 255).astype(np.uint8)
    if pixels.shape[2] == 1:
        lookup_tables = convert_to_grayscale(lookup_tables.T)
    return _convert_to_pixels(_convert_to_image(pixels).point(lookup_tables.ravel().tolist()))


def add_noise(pixels: Pixels, sigma: float, generator: np.random.Generator) -> Pixels:
    """Return `pixels` with Gaussian noise whose standard deviation is `sigma` gray levels."""
    noisy_pixels = generator.standard_normal(pixels.shape, np.float32) * np.float32(sigma) + pixels
    return np.asarray(noisy_pixels.round().clip(0, 255), np.uint8)


def apply_blur(pixels: Pixels, sigma: float) -> Pixels:
    """Return `pixels` after a Gaussian blur whose standard deviation is `sigma` pixels."""
    return _convert_to_pixels(_convert_to_image(pixels).filter(ImageFilter.GaussianBlur(sigma)))


def reduce_resolution(pixels: Pixels, scale: float) -> Pixels:
    """Return `pixels` downscaled by the factor `scale`, and then upscaled to the original size."""
    image = _convert_to_image(pixels)
    width, height = (max(1, round(length * scale)) for length in image.size)
    downscaled = image.resize((width, height), Image.Resampling.BOX)
    return _convert_to_pixels(downscaled.resize(image.size, Image.Resampling.BILINEAR))


def apply_jpeg_compression(pixels: Pixels, quality: int) -> Pixels:
    _convert_to_image(pixels).save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return _convert_to_pixels(Image.open(buffer))


def _convert_to_image(pixels: Pixels) -> Image.Image:
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)


def _convert_to_pixels(image: Image.Image) -> Pixels:
    return np.atleast_3d(np.asarray(image))


# The title and the function of each evaluation corruption, by its key in metrics.json. These are applied after the
# image has been resized to the model's input size.
CORRUPTIONS: dict[str, tuple[str, Callable[[Pixels, np.random.Generator], Pixels]]] = {
    "noise": ("Gaussian noise, sigma 10", lambda pixels, generator: add_noise(pixels, 10, generator)),
    "colour_cast": ("Color cast: red 1.15, blue 0.85", lambda pixels, _: apply_gain(pixels, (1.15, 1, 0.85))),
    "exposure": ("Half brightness", lambda pixels, _: apply_gain(pixels, 0.5)),
    "blur": ("Gaussian blur, sigma 1 px", lambda pixels, _: apply_blur(pixels, 1)),
    "compression": ("JPEG, quality 30", lambda pixels, _: apply_jpeg_compression(pixels, 30)),
    "low_resolution": ("Half resolution", lambda pixels, _: reduce_resolution(pixels, 0.5)),
}
