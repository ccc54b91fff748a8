"""RandAugment's color operations.

Each takes NHWC RGB or grayscale `images` with values from 0 to 255, and returns new images. `magnitude` has the
shape [batch, 1, 1, 1] and values from -1 to 1.
"""

from functools import cache

import torch
from torch import Tensor

LUMA_WEIGHTS = (0.299, 0.587, 0.114)
# At magnitude 1, brightness, saturation, contrast and sharpness increase by this fraction.
MAX_ENHANCEMENT = 0.9


@cache
def get_luma_weights(device: torch.device, channel_count: int) -> Tensor:
    return torch.tensor(LUMA_WEIGHTS if channel_count == 3 else (1.0,), device=device)


def compute_luma(images: Tensor) -> Tensor:
    return (images @ get_luma_weights(images.device, images.shape[3])).unsqueeze(3)


def adjust_brightness(images: Tensor, magnitude: Tensor) -> Tensor:
    return (images * (1 + MAX_ENHANCEMENT * magnitude)).clamp_(max=255)


def adjust_saturation(images: Tensor, magnitude: Tensor) -> Tensor:
    return _extrapolate(images, torch.cat([compute_luma(images)] * images.shape[3], 3), magnitude)


def adjust_contrast(images: Tensor, magnitude: Tensor) -> Tensor:
    return _extrapolate(images, compute_luma(images).mean((1, 2), keepdim=True), magnitude)


def adjust_sharpness(images: Tensor, magnitude: Tensor) -> Tensor:
    return _extrapolate(images, _average_neighbors(_average_neighbors(images, 1), 2), magnitude)


def posterize(images: Tensor, magnitude: Tensor) -> Tensor:
    """Clear up to 4 of the low bits of each value."""
    bin_width = (4 * magnitude.abs()).round().exp2()
    return (images / bin_width).floor_().mul_(bin_width)


def solarize(images: Tensor, magnitude: Tensor) -> Tensor:
    """Invert the values above a threshold, which decreases as abs(`magnitude`) increases."""
    return torch.where(images >= 255 * (1 - magnitude.abs()), 255 - images, images)


def stretch_contrast(images: Tensor, _magnitude: Tensor) -> Tensor:
    """Scale each channel of each image to span 0..255. RandAugment calls this AutoContrast."""
    # On a CPU, reducing the rows first is several times faster than reducing both axes at once.
    minimum, maximum = images.amin(1, True).amin(2, True), images.amax(1, True).amax(2, True)
    is_stretched = maximum - minimum >= 1
    scale_factor = (255 / (maximum - minimum)).masked_fill(~is_stretched, 1)
    offset, scale_factor = (row.repeat(1, 1, images.shape[2], 1) for row in (minimum * is_stretched, scale_factor))
    return (images - offset).mul_(scale_factor).clamp_(0, 255)


def equalize_histogram(images: Tensor, _magnitude: Tensor) -> Tensor:
    levels = images.long().flatten(1, 2)
    histogram = images.new_zeros(len(images), 256, images.shape[3])
    histogram.scatter_add_(1, levels, images.new_ones(()).expand(levels.shape))
    return (histogram.cumsum(1) * (255 / levels.shape[1])).clamp(max=255).gather(1, levels).view_as(images)


def _extrapolate(images: Tensor, baseline: Tensor, magnitude: Tensor) -> Tensor:
    """Move `images` away from `baseline` for a positive `magnitude`, and toward it for a negative one."""
    return images.lerp(baseline, -MAX_ENHANCEMENT * magnitude).clamp_(0, 255)


def _average_neighbors(images: Tensor, axis: int) -> Tensor:
    """Apply a box filter of 3 pixels along `axis`, without padding. `avg_pool2d` is several times slower on a CPU."""
    sums, counts, length = images.clone(), torch.ones_like(images[:1]), images.shape[axis] - 1
    for target_start, source_start in ((0, 1), (1, 0)):
        sums.narrow(axis, target_start, length).add_(images.narrow(axis, source_start, length))
        counts.narrow(axis, target_start, length).add_(1)
    return sums.div_(counts)
