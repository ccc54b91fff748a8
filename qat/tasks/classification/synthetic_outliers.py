"""Generates synthetic out-of-distribution (OOD) images, so that an OOD detector can be fitted without extra data."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from firmware_gen.imaging.preprocessing import Pixels
from firmware_gen.utils.arrays import Array

# In gray levels.
MAX_BLANK_NOISE_STD = 12


def generate_outlier_image(size: int, rng: np.random.Generator) -> Pixels:
    """Return a random [size, size, 3] uint8 image of textures or shapes."""
    generate_image = _choose_item(IMAGE_GENERATORS, rng)
    return np.asarray(generate_image(size, rng).clip(0, 255), np.uint8)


def generate_blank_image(height: int, width: int, rng: np.random.Generator) -> Pixels:
    """Return a random [height, width, 3] uint8 image of a covered lens: one color, often dark, with sensor noise."""
    color = _choose_item([_sample_color(rng), rng.uniform(0, 255, 3), np.full(3, rng.uniform(0, 280))], rng)
    exposure = _choose_item([1, 1, 0.3 * rng.random() ** 2], rng)
    y, x = np.ogrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]
    shading = 1 + _choose_item([0, 0.1], rng) * (rng.normal() * y + rng.normal() * x - rng.random() * (x * x + y * y))
    noise_std = _choose_item([0, MAX_BLANK_NOISE_STD], rng) * rng.random()
    noise = noise_std * rng.standard_normal((height, width, _choose_item([1, 3], rng)), np.float32)
    return np.asarray((exposure * color * shading[:, :, None] + noise).clip(0, 255), np.uint8)


def _choose_item[Item](items: Sequence[Item], rng: np.random.Generator) -> Item:
    """Return the same item as `rng.choice(items)`, without its slow conversion to an array."""
    return items[int(rng.integers(len(items)))]


def _sample_color(rng: np.random.Generator) -> Array:
    """Return an unclipped RGB color. As in real scenes, most colors have a low saturation."""
    return rng.uniform(15, 240) + rng.normal(0, _choose_item([8, 25, 60], rng), 3)


def _generate_fractal_noise(size: int, rng: np.random.Generator) -> Array:
    """Return [size, size, 1] noise with unit variance and a power-law spectrum, which may be anisotropic."""
    y_frequencies, x_frequencies = np.fft.fftfreq(size)[:, None], np.fft.rfftfreq(size)
    angle, anisotropy = rng.uniform(0, np.pi), _choose_item([1, 1, 3, 12], rng)
    rotated_y = y_frequencies * np.cos(angle) + x_frequencies * np.sin(angle)
    rotated_x = x_frequencies * np.cos(angle) - y_frequencies * np.sin(angle)
    radii = np.sqrt(np.square(anisotropy * rotated_y) + np.square(rotated_x))
    # Single precision is several times faster, and is enough for 8-bit pixels.
    amplitudes = (radii.astype(np.float32) + 1 / size) ** -rng.uniform(0.6, 2.0)
    amplitudes[0, 0] = 0
    phases = (2 * np.pi * rng.random(amplitudes.shape)).astype(np.float32)
    noise = np.fft.irfft2(amplitudes * (np.cos(phases) + 1j * np.sin(phases)), (size, size))
    return np.asarray(noise / noise.std())[:, :, None]


def _generate_texture(size: int, rng: np.random.Generator) -> Array:
    """Return one texture with random contrast. At the lowest contrast it resembles a wall or a covered lens."""
    contrast = 10 ** rng.uniform(-2, -0.3)
    return np.asarray(_sample_color(rng) + _generate_fractal_noise(size, rng) * _sample_color(rng) * contrast)


def _generate_layered_textures(size: int, rng: np.random.Generator) -> Array:
    """Return several textures, blended through irregular masks."""
    image = _generate_texture(size, rng)
    for _ in range(rng.integers(1, 4)):
        mask = (_generate_fractal_noise(size, rng) * rng.uniform(1, 12) + rng.normal(-1, 2)).clip(0, 1)
        image = image + mask * (_generate_texture(size, rng) - image)
    return image


def _generate_dead_leaves(size: int, rng: np.random.Generator) -> Array:
    """Return occluding shapes of all sizes: the dead leaves model of natural images (Lee et al., 2001)."""
    image = Image.fromarray(_generate_texture(size, rng).clip(0, 255).astype(np.uint8))
    draw, palette = ImageDraw.Draw(image), [_sample_color(rng).tolist() for _ in range(rng.integers(2, 8))]
    # With the smaller `center_std`, the shapes cluster into one object in front of a background.
    center_std, center_mean = size * _choose_item([0.12, 0.4], rng), (size * rng.uniform(0.35, 0.65, 2)).tolist()
    radii = size * 0.35 * rng.random(_choose_item([6, 25, 100], rng)) ** 3 + 1
    # The loop uses Python scalars, because NumPy's overhead on short arrays would take most of the time.
    for radius in sorted(radii.tolist(), reverse=True):
        base_color, brightness = _choose_item(palette, rng), rng.uniform(0.6, 1.3)
        color = tuple(int(min(max(value * brightness, 0), 255)) for value in base_color)
        x, y = (rng.normal(mean, center_std) for mean in center_mean)
        half_width, half_height = (radius * rng.uniform(0.3, 1) for _ in range(2))
        bounding_box, shape_index = [x - half_width, y - half_height, x + half_width, y + half_height], rng.integers(4)
        vertices = [rng.normal(mean, radius + 0.05 * size) for mean in (x, y) * 3]
        if shape_index == 0:
            draw.ellipse(bounding_box, color)
        elif shape_index == 1:
            draw.rectangle(bounding_box, color)
        elif shape_index == 2:
            draw.polygon(vertices, color)
        else:
            draw.line(vertices, color, int(1 + radius / 8))
    shading = 1 + rng.uniform(0.03, 0.25) * _generate_fractal_noise(size, rng)
    return np.asarray(np.asarray(image) * shading)


# `_generate_dead_leaves` is listed twice, so that it produces half of the images.
IMAGE_GENERATORS = (_generate_texture, _generate_layered_textures, _generate_dead_leaves, _generate_dead_leaves)
