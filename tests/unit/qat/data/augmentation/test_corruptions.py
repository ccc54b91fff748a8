"""Tests the camera corruptions that evaluation applies."""

import numpy as np
import pytest

from firmware_gen.imaging.input_spec import InputSpec, ResizeMode
from firmware_gen.imaging.preprocessing import convert_to_grayscale, resize_to_input
from qat.data.augmentation import corruptions


def test_each_evaluation_corruption_has_its_documented_strength():
    gray, rng = np.full((64, 64, 3), 100, np.uint8), np.random.default_rng(0)
    stripes = np.tile(np.array([60, 140], np.uint8)[:, None], (64, 32, 3))
    step_edge = np.repeat(np.array([0, 255], np.uint8), 32)[None, :, None] * np.ones_like(gray)

    def apply_corruption(name, pixels):
        _, corrupt = corruptions.CORRUPTIONS[name]
        return corrupt(pixels, rng).astype(float)

    noisy = apply_corruption("noise", gray)
    assert (noisy.mean(), noisy.std()) == pytest.approx((100, 10), abs=0.3)
    assert (apply_corruption("colour_cast", gray) == [115, 100, 85]).all()
    assert (apply_corruption("exposure", gray) == 50).all()
    assert (apply_corruption("low_resolution", stripes) == 100).all()
    # The derivative of a blurred step edge is the blur kernel, whose variance must be 1.
    blur_kernel = np.diff(apply_corruption("blur", step_edge)[0, :, 0]) / 255
    assert blur_kernel @ (np.arange(63) - 31) ** 2 == pytest.approx(1, abs=0.1)
    assert 2 < np.abs(apply_corruption("compression", noisy.astype(np.uint8)) - noisy).mean() < 12


@pytest.mark.parametrize("name", ["colour_cast", "exposure", "blur", "compression", "low_resolution"])
def test_gray_image_is_corrupted_like_its_rgb_copy(name):
    gray, (_, corrupt) = np.random.default_rng(0).integers(0, 256, (20, 30, 1), np.uint8), corruptions.CORRUPTIONS[name]
    assert np.array_equal(corrupt(gray, None), convert_to_grayscale(corrupt(gray.repeat(3, 2), None)))


@pytest.mark.parametrize("source_width", [1, 12])
def test_letterbox_padding_is_not_corrupted(source_width):
    input_spec, rng = InputSpec(16, 32, 3, ResizeMode.LETTERBOX), np.random.default_rng(0)
    pixels = resize_to_input(rng.integers(0, 100, (16, source_width, 3), np.uint8), input_spec)
    for corrupted in corruptions.apply_corruptions(pixels, input_spec, rng):
        assert (corrupted[pixels == 128] == 128).all() and (corrupted != pixels).any()
