"""Generates distinct images and copies of them, for the tests of near-duplicate detection."""

import io

import numpy as np
from PIL import Image, ImageDraw

from firmware_gen.imaging.image_hash import compute_image_hash

IMAGE_SIZE = 128


def generate_textures(count, amplitude, seed=0):
    """Return `count` images of smooth color noise that deviates from mid-gray by up to `amplitude` levels."""
    generator = np.random.default_rng(seed)
    textures = [(128 + generator.uniform(-amplitude, amplitude, (10, 10, 3))).round() for _ in range(count)]
    size = IMAGE_SIZE, IMAGE_SIZE
    return [Image.fromarray(texture.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC) for texture in textures]


def generate_inspection_images(count, background, seed, max_exposure_offset=4):
    """Return simulated factory inspection images: `background` plus sensor noise.

    The images cycle through three cases: no defect, a scratch and a pit.
    """
    generator, images = np.random.default_rng(seed), []
    for index in range(count):
        offset = generator.uniform(-max_exposure_offset, max_exposure_offset)
        levels = background + offset + generator.normal(0, 3, (IMAGE_SIZE, IMAGE_SIZE, 3))
        images.append(Image.fromarray(levels.clip(0, 255).astype(np.uint8)))
        x, y = generator.integers(10, 100, 2).tolist()
        if index % 3 == 1:
            ImageDraw.Draw(images[-1]).line([x, y, x + 20, y + int(generator.integers(-15, 15))], "black")
        elif index % 3 == 2:
            ImageDraw.Draw(images[-1]).ellipse([x, y, x + 4, y + 4], "black")
    return images


def encode_jpeg(image, quality):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return Image.open(buffer)


def hash_images(images):
    return [compute_image_hash(np.asarray(image)) for image in images]


# Each transform makes a near-duplicate of an image.
COPY_TRANSFORMS = {
    "jpeg": lambda image: encode_jpeg(image, 80),
    "half": lambda image: image.resize((64, 64), Image.Resampling.LANCZOS),
    "nearest": lambda image: image.resize((100, 100), Image.Resampling.NEAREST),
    "stretched_jpeg": lambda image: encode_jpeg(image.resize((300, 200), Image.Resampling.BILINEAR), 85),
}
_RADIUS_SQUARED = (np.mgrid[-1 : 1 : IMAGE_SIZE * 1j, -1 : 1 : IMAGE_SIZE * 1j] ** 2).sum(0)[..., None]
INSPECTION_BACKGROUNDS = {
    "flat": 150,
    "vignette": 150 - 20 * _RADIUS_SQUARED,
    "fixed_scene": np.asarray(generate_textures(1, 80)[0]),
}
