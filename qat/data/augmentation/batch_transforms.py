"""Random views of a batch: geometric transforms, color jitter, RandAugment and random erasing.

All geometric transforms of an image are composed into one affine resampling, and all color jitter into one matrix.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from firmware_gen.imaging.input_spec import InputSpec
from qat.data.augmentation import rand_augment
from qat.data.augmentation.color_operations import compute_luma, get_luma_weights
from qat.data.augmentation.sampling import (
    convert_to_normalized_coordinates,
    sample_boxes,
    sample_subset,
    sample_uniform,
)
from qat.layers import to_channels_first
from qat.runs.recipe import Augmentation

# The maximum ratio of a random crop's longer side to its shorter side, relative to the image's own aspect ratio.
MAX_ASPECT_RATIO = 4 / 3
# The range of the fraction of an image that random erasing fills with mid-gray.
ERASED_AREA_RANGE = (0.02, 0.33)


def sample_random_views(pixels: Tensor, augmentation: Augmentation, input_spec: InputSpec) -> tuple[Tensor, Tensor]:
    """Return one randomly augmented view of each image in the NHWC uint8 `pixels`, and its affine transform.

    The views are NHWC floats in 0..255, with the shape of `input_spec`. If `pixels` has another aspect ratio, it is
    cropped. The transforms have shape [batch, 3, 3], and `resample_affine` applies them to other spatial tensors, such
    as distillation targets.
    """
    height, width = input_spec.height, input_spec.width
    if pixels.shape[3] > input_spec.channels:
        pixels = compute_luma(pixels.float())
    # Interpolation blurs an image, and the network should also train on sharp images. So, with the probability
    # `augmentation.untouched`, an image skips the random crop, shift, rotation and color jitter; flips and 90-degree
    # turns still apply. Nothing is skipped if the images must be resized to the input size, because that blurs too.
    has_input_size = pixels.shape[1:3] == (height, width)
    is_jittered = sample_uniform(pixels, 0, 1) >= (augmentation.untouched if has_input_size else 0)
    transforms = _sample_affine_transforms(is_jittered, augmentation, pixels.shape[2] / pixels.shape[1], width / height)
    operations = rand_augment.sample_operations(len(pixels), augmentation, pixels.device)
    for operation in operations:
        transforms = _multiply_matrices(transforms, operation.compute_affine_transforms(width / height))
    images = resample_affine(pixels, transforms, height, width)
    images = _apply_color_jitter(images, augmentation.color_jitter, is_jittered)
    for operation in operations:
        operation.apply_color_operations(images)
    if augmentation.erasing:
        sample_subset(images, augmentation.erasing).apply(images, _erase_random_boxes)
    return images, transforms


def resample_affine(pixels: Tensor, transforms: Tensor, height: int, width: int) -> Tensor:
    """Return the NHWC `pixels`, of any size, resampled with `transforms`, as [batch, channels, height, width]."""
    sampling_grid = compute_sampling_grid(transforms, height, width)
    return functional.grid_sample(
        to_channels_first(pixels.float()), sampling_grid, padding_mode="reflection", align_corners=False
    )


def compute_sampling_grid(transforms: Tensor, height: int, width: int) -> Tensor:
    """Return the [batch, height, width, 2] source coordinates for `grid_sample`. `affine_grid` is slower."""
    # The output pixel (x, y) samples the source at origin + x * x_axis + y * y_axis. Each vector is [batch, 2].
    y, x = ((2 * torch.arange(length, device=transforms.device) + 1) / length - 1 for length in (height, width))
    x_axis, y_axis, origin = transforms[:, :2].unbind(2)
    center_row = (x[None, :, None] * x_axis[:, None] + origin[:, None]).flatten(1)  # [batch, width * 2]
    sampling_grid = torch.addcmul(center_row[:, None], y[None, :, None], y_axis.repeat(1, width)[:, None])
    return sampling_grid.view(-1, height, width, 2)


def _sample_affine_transforms(
    is_jittered: Tensor, augmentation: Augmentation, source_aspect_ratio: float, output_aspect_ratio: float
) -> Tensor:
    """Return [batch, 3, 3] matrices from output coordinates to source coordinates, both normalized to -1..1.

    An image gets a random crop, rotation and shift only if its entry in `is_jittered` is true. The aspect
    ratios are width / height.
    """
    count, device = len(is_jittered), is_jittered.device
    area = sample_uniform(is_jittered, augmentation.crop_area, 1)
    max_log_ratio = math.log(MAX_ASPECT_RATIO) * (augmentation.crop_area < 1)
    aspect_ratio = sample_uniform(is_jittered, -max_log_ratio, max_log_ratio).exp()
    crop_size = torch.stack([area * aspect_ratio, area / aspect_ratio], 1).sqrt().clamp(max=1)
    crop_size = crop_size.masked_fill(~is_jittered[:, None], 1)
    crop_size[:, 0].mul_(min(1, output_aspect_ratio / source_aspect_ratio))
    crop_size[:, 1].mul_(min(1, source_aspect_ratio / output_aspect_ratio))
    angle = sample_uniform(is_jittered, -1, 1) * math.radians(augmentation.rotation) * is_jittered
    if augmentation.quarter_turns:
        angle += torch.randint(4, (count,), device=device) * (math.pi / 2)
    rotation = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(count, 2, 2)
    max_offset = 1 - crop_size + 2 * augmentation.shift * is_jittered[:, None]
    transforms = torch.eye(3, device=device).repeat(count, 1, 1)
    transforms[:, :2, :2] = crop_size[:, :, None] * convert_to_normalized_coordinates(rotation, output_aspect_ratio)
    transforms[:, :2, 2] = max_offset * sample_uniform(is_jittered, -1, 1, 2)
    for axis, is_enabled in enumerate((augmentation.flip_horizontal, augmentation.flip_vertical)):
        if is_enabled:
            transforms[:, :2, axis].mul_(1 - 2 * torch.randint(2, (count, 1), device=device))
    return transforms


def _multiply_matrices(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` in full precision. TF32 would shift an image by a fraction of a pixel, and blur it."""
    return (left[:, :, :, None] * right[:, None]).sum(2)


def _apply_color_jitter(images: Tensor, strength: float, is_jittered: Tensor) -> Tensor:
    """Return the NCHW `images` as NHWC, with random brightness, contrast, saturation and white balance."""
    count, channel_count, height, width = images.shape
    max_deviation = strength * is_jittered[:, None, None]
    brightness, contrast, saturation = (1 + max_deviation * sample_uniform(images, -1, 1, 1, 3)).chunk(3, 2)
    luma_weights = get_luma_weights(images.device, channel_count)[:, None]
    saturation_matrix = saturation * torch.eye(channel_count, device=images.device) + (1 - saturation) * luma_weights
    color_matrix = saturation_matrix * contrast * brightness
    if channel_count == 3:
        white_balance = 1 + max_deviation / 4 * sample_uniform(images, -1, 1, 1, 3)
        color_matrix = color_matrix * white_balance
    flat_images = images.flatten(2)
    offset = flat_images.mean((1, 2), keepdim=True) * (1 - contrast) * brightness
    return torch.baddbmm(offset, flat_images.mT, color_matrix).clamp_(0, 255).view(count, height, width, channel_count)


def _erase_random_boxes(images: Tensor) -> Tensor:
    boxes = sample_boxes(sample_uniform(images, *ERASED_AREA_RANGE))
    return images.lerp_(images.new_full((), 128), boxes.compute_masks(*images.shape[1:]))
