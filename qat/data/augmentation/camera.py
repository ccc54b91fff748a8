"""Random corruptions that simulate a low-cost camera in training.

The individual corruptions take NCHW RGB or grayscale images in 0..255 and one parameter for each image, and may modify
the images.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from qat.data.augmentation.jpeg import compress_jpeg
from qat.data.augmentation.sampling import sample_subset, sample_uniform

# The probability of each corruption, for an image that `apply_camera_corruptions` selects.
CORRUPTION_PROBABILITY = 0.3
# Blur, downsampling and compression have their full severity at this image height, and are weaker on smaller images.
FULL_SEVERITY_HEIGHT = 256
# The blur's standard deviation at full severity, in pixels.
BLUR_SIGMA_RANGE = (0.3, 1.8)


def apply_camera_corruptions(images: Tensor, probability: float) -> None:
    """Select each of the NHWC float `images` with `probability`, and apply random corruptions to it in place."""
    if probability:
        sample_subset(images, probability).apply(images, _apply_random_corruptions)


def apply_blur(images: Tensor, sigma: Tensor) -> Tensor:
    """Apply a Gaussian blur whose standard deviation is `sigma` pixels, up to the maximum of BLUR_SIGMA_RANGE."""
    radius = round(3 * BLUR_SIGMA_RANGE[1])
    squared_offsets = torch.arange(-radius, radius + 1, device=images.device) ** 2
    # Sampling a narrow Gaussian gives too little variance. The three-tap kernel of the same variance replaces it.
    variance = sigma[:, None] ** 2
    three_taps = (squared_offsets == 0) * (1 - variance) + (squared_offsets == 1) * variance / 2
    kernels = torch.where(variance < 1 / 3, three_taps, (-squared_offsets / (2 * variance)).softmax(1))
    kernels = kernels[:, None].expand(-1, images.shape[1], -1).flatten(0, 1)
    planes = functional.pad(images, (radius,) * 4, "replicate").flatten(0, 1)[None]
    for weight in (kernels[:, None, :, None], kernels[:, None, None, :]):
        planes = functional.conv2d(planes, weight, groups=len(kernels))
    return planes.reshape(images.shape)


def reduce_resolution(images: Tensor, scale: Tensor) -> Tensor:
    """Downscale by the factor `scale` with a box filter, and upscale bilinearly to the original size."""
    return _reduce_row_resolution(_reduce_row_resolution(images.mT, scale).mT, scale)


def apply_gamma(images: Tensor, gamma: Tensor) -> Tensor:
    # The lower bound keeps the logarithm finite. On a CPU, `pow` with a tensor exponent is several times slower.
    return images.div_(255).clamp_(min=1e-9).log_().mul_(gamma.view(-1, 1, 1, 1)).exp_().mul_(255)


def apply_gain(images: Tensor, gains: Tensor) -> Tensor:
    """Multiply by `gains`, which is [batch, 1], or [batch, 3] for one factor per channel."""
    return images.mul_(gains[:, :, None, None]).clamp_(max=255)


def add_noise(images: Tensor, sigma: Tensor) -> Tensor:
    """Add Gaussian noise whose standard deviation is `sigma` gray levels."""
    return images.addcmul_(torch.randn_like(images), sigma.view(-1, 1, 1, 1)).clamp_(0, 255)


def _apply_random_corruptions(images: Tensor) -> Tensor:
    """Return the NHWC `images` with random subsets of the corruptions, in a camera's order: lens, sensor, encoder."""
    severity = math.sqrt(min(1.0, images.shape[1] / FULL_SEVERITY_HEIGHT))
    planar_images = images.permute(0, 3, 1, 2).contiguous()
    for corrupt in (
        lambda rows: apply_blur(rows, sample_uniform(rows, *BLUR_SIGMA_RANGE) * severity),
        lambda rows: reduce_resolution(rows, 1 - sample_uniform(rows, 0.2, 0.7) * severity),
        _apply_exposure_error,
        _apply_color_cast,
        lambda rows: add_noise(rows, sample_uniform(rows, 2, 16)),
        lambda rows: compress_jpeg(rows, (95 - sample_uniform(rows, 10, 80) * severity).round()),
    ):
        sample_subset(planar_images, CORRUPTION_PROBABILITY).apply(planar_images, corrupt)
    return planar_images.clamp_(0, 255).permute(0, 2, 3, 1).contiguous()


def _apply_exposure_error(images: Tensor) -> Tensor:
    images = apply_gamma(images, sample_uniform(images, -0.35, 0.35).exp2())
    return apply_gain(images, sample_uniform(images, -1.4, 0.6, 1).exp2())


def _apply_color_cast(images: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images
    warmth, tint = sample_uniform(images, -0.22, 0.22), sample_uniform(images, -0.08, 0.08)
    return apply_gain(images, 1 + torch.stack([warmth, tint, -warmth], 1))


def _reduce_row_resolution(images: Tensor, scale: Tensor) -> Tensor:
    """Apply `reduce_resolution` along the height only. Each downscaled plane fills the first rows of a full plane."""
    count, channel_count, height, width = images.shape
    reduced_height = (height * scale).round().clamp(min=1).view(count, 1, 1)
    # The center of each row, in the coordinates of the downscaled image.
    centers = (torch.arange(height, device=scale.device) + 0.5) * reduced_height / height
    plane_offsets = height * torch.arange(count * channel_count, device=scale.device).view(count, channel_count, 1)
    rows, box_indices = images.reshape(-1, width), (plane_offsets + centers.ceil().long() - 1).flatten()
    box_sizes = rows.new_zeros(len(rows)).scatter_add_(0, box_indices, rows.new_ones(len(rows))).clamp(min=1)
    box_means = torch.zeros_like(rows).index_add_(0, box_indices, rows).div_(box_sizes[:, None])
    positions = (centers - 0.5).clamp(min=0).minimum(reduced_height - 1)
    upper_rows, lower_rows = (
        box_means.index_select(0, (plane_offsets + row_indices.long()).flatten()).view(images.shape)
        for row_indices in (positions.floor(), positions.ceil())
    )
    return upper_rows.lerp_(lower_rows, (positions - positions.floor())[..., None])
