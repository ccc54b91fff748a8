"""Compares the batched camera corruptions with the PIL corruptions of evaluation."""

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_image

from qat.data.augmentation import camera, corruptions

FUNCTION_NAMES = ("apply_blur", "reduce_resolution", "apply_gamma", "apply_gain", "add_noise", "compress_jpeg")


def apply_gamma(pixels, gamma):
    return (255 * (pixels / 255) ** gamma).round()


def reduce_float_resolution(pixels, scale):
    """Process each channel as a float image, so that PIL does not round."""
    return np.dstack([corruptions.reduce_resolution(plane, scale) for plane in np.dsplit(np.float32(pixels), 3)])


# `tolerance` bounds the mean absolute difference in gray levels. PIL's rounding to integers contributes 0.25 or more,
# and PIL approximates a Gaussian with three box filters.
@pytest.mark.parametrize(
    ("corrupt", "corrupt_reference", "parameters", "tolerance"),
    [
        (camera.apply_blur, corruptions.apply_blur, [0.55, 0.6, 1.0, 1.8], 0.8),
        (camera.reduce_resolution, reduce_float_resolution, [0.3, 0.5, 0.63, 0.8], 0.01),
        (camera.apply_gamma, apply_gamma, [0.78, 1.27], 0.3),
        (camera.apply_gain, corruptions.apply_gain, [(0.4, 0.4, 0.4), (1.22, 0.92, 0.78)], 0.3),
        (camera.compress_jpeg, corruptions.apply_jpeg_compression, [15, 30, 60, 85], 1.5),
    ],
    ids=["blur", "resolution", "gamma", "gain", "jpeg"],
)
# At these sizes no pixel center is on the edge of a downscaled pixel, where rounding errors would decide.
@pytest.mark.parametrize("size", [(96, 96), (74, 58)], ids=str)
def test_batched_corruption_matches_pil(corrupt, corrupt_reference, parameters, tolerance, size):
    pixels = np.array(Image.fromarray(load_sample_image("china.jpg")).resize(size))
    images = torch.from_numpy(pixels).permute(2, 0, 1).float().repeat(len(parameters), 1, 1, 1)
    results = corrupt(images, torch.tensor(parameters).float()).permute(0, 2, 3, 1).numpy()
    for result, parameter in zip(results, parameters, strict=True):
        expected = corrupt_reference(pixels, parameter).astype(float)
        assert np.abs(result - expected).mean() < min(tolerance, np.abs(pixels - expected).mean() / 2)


@pytest.mark.parametrize(("corrupt", "parameter"), [(camera.apply_blur, 1.2), (camera.compress_jpeg, 30.0)])
def test_gray_image_is_corrupted_like_its_rgb_copy(corrupt, parameter):
    gray = torch.tensor(load_sample_image("china.jpg")[200:237, 100:150, 1]).float()[None, None]
    expected = corrupt(gray.repeat(1, 3, 1, 1), torch.tensor([parameter]))
    assert (corrupt(gray, torch.tensor([parameter])) - expected).abs().mean() < 0.05


def test_blur_kernel_has_each_images_sigma():
    sigma, offsets = torch.tensor([0.1, 0.3, 0.57, 0.58, 1.8]), torch.arange(-8.0, 9)
    impulses = ((offsets == 0) & (offsets[:, None] == 0)).float().repeat(5, 3, 1, 1)
    kernels = camera.apply_blur(impulses, sigma)
    for axis in (2, 3):
        assert torch.allclose((kernels.sum(axis) @ offsets**2).sqrt(), sigma[:, None], rtol=0.025)


def test_noise_has_each_images_sigma():
    torch.manual_seed(0)
    images = camera.add_noise(torch.full((2, 3, 64, 64), 100.0), torch.tensor([2.0, 16.0]))
    assert images.std((1, 2, 3)).tolist() == pytest.approx([2, 16], rel=0.03)
    assert images.mean((1, 2, 3)).tolist() == pytest.approx([100, 100], abs=0.5)


@pytest.mark.parametrize("function_name", FUNCTION_NAMES)
def test_each_corruption_has_its_probability(function_name, monkeypatch):
    torch.manual_seed(0)
    for name in FUNCTION_NAMES:
        monkeypatch.setattr(camera, name, lambda images, _, name=name: images + (name == function_name))
    images = torch.zeros(200, 2, 2, 3)
    camera.apply_camera_corruptions(images, 0.5)
    # Both the exposure error and the color cast apply a gain.
    assert float(images.mean()) == pytest.approx(0.3 if function_name == "apply_gain" else 0.15, abs=0.006)


@pytest.mark.parametrize("probability", [0, 0.4, 1])
def test_selected_images_get_independent_corruptions(probability):
    torch.manual_seed(0)
    images = 255 * torch.rand(1000, 16, 16, 3)
    original_images = images.clone()
    camera.apply_camera_corruptions(images, probability)
    changed_fraction = float((images != original_images).any((1, 2, 3)).float().mean())
    assert changed_fraction == pytest.approx(probability * (1 - 0.7**6), abs=0.03 * probability)
