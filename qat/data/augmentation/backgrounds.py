"""Background replacement: segments an object from a uniform background, and pastes it onto another image.

This keeps the network from learning a correlation between the background and the class.
"""

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch import Tensor
from torch.nn import functional

from firmware_gen.imaging.preprocessing import Pixels, Rectangle
from qat.data.augmentation.batch_transforms import compute_sampling_grid, resample_affine
from qat.data.augmentation.camera import apply_gain
from qat.data.augmentation.sampling import (
    StratifiedSample,
    count_candidates,
    sample_subset,
    sample_uniform,
)

# In pixels: the size of the square mask, and the width of the border from which the background color is estimated.
MASK_SIZE, BORDER_WIDTH = 96, 3
# Distances from the background color in the (Cb, Cr) plane. Luma is ignored, so that shadows count as background.
MAX_BORDER_DISTANCE, MIN_FOREGROUND_DISTANCE = 3.5, 5.0
# An image with no chroma is segmented by luma. Shading varies more than chroma, so luma distances are scaled by this.
LUMA_DISTANCE_SCALE = 0.25
# The border is uniform if this fraction of its pixels is within MAX_BORDER_DISTANCE.
MIN_UNIFORM_BORDER_FRACTION = 0.7
# A foreground pixel's distance must also exceed THRESHOLD_FRACTION * quantile(all distances, THRESHOLD_QUANTILE).
THRESHOLD_QUANTILE, THRESHOLD_FRACTION = 0.9, 0.4
# The accepted range of the foreground's fraction of the image.
FOREGROUND_AREA_RANGE = (0.06, 0.8)
# A hole in the foreground is filled if it is smaller than this fraction of the foreground's area.
MAX_HOLE_FRACTION = 0.08
# The probabilities of pasting at least two, and three copies of the foreground.
SECOND_COPY_PROBABILITY, THIRD_COPY_PROBABILITY = 0.4, 0.2


def compute_foreground_mask(pixels: Pixels, content: Rectangle | None = None) -> Pixels:
    """Return a square mask that is 255 on the largest object in the RGB `pixels` that differs from the background.

    Only the rectangle `content`, by default the whole image, is segmented. The mask is all zeros if the border of that
    rectangle is not uniform, or if no such object has a plausible size.
    """
    if content is None or pixels[content.slices].shape == pixels.shape:
        return _segment_foreground(pixels)
    mask = np.zeros(pixels.shape[:2], np.uint8)
    content_mask = Image.fromarray(_segment_foreground(pixels[content.slices]))
    mask[content.slices] = np.asarray(content_mask.resize((content.width, content.height), Image.Resampling.BILINEAR))
    return np.array(Image.fromarray(mask).resize((MASK_SIZE, MASK_SIZE), Image.Resampling.BILINEAR))


def _segment_foreground(pixels: Pixels) -> Pixels:
    # SciPy is slow to import, and most runs replace no backgrounds.
    from scipy import ndimage

    empty_mask = np.zeros((MASK_SIZE, MASK_SIZE), np.uint8)
    thumbnail = Image.fromarray(pixels).resize((MASK_SIZE, MASK_SIZE), Image.Resampling.BOX)
    ycbcr = np.asarray(thumbnail.convert("YCbCr"), np.float32)
    is_gray = (pixels == pixels[:, :, :1]).all()
    colors = LUMA_DISTANCE_SCALE * ycbcr[:, :, :1] if is_gray else ycbcr[:, :, 1:]
    is_border = np.ones((MASK_SIZE, MASK_SIZE), bool)
    is_border[BORDER_WIDTH:-BORDER_WIDTH, BORDER_WIDTH:-BORDER_WIDTH] = False
    background_color = np.median(colors[is_border], 0)
    distance = np.linalg.norm(colors - background_color, axis=2)
    if np.quantile(distance[is_border], MIN_UNIFORM_BORDER_FRACTION) > MAX_BORDER_DISTANCE:
        return empty_mask
    threshold = max(MIN_FOREGROUND_DISTANCE, THRESHOLD_FRACTION * np.quantile(distance, THRESHOLD_QUANTILE))
    is_candidate = distance > threshold
    component_ids, component_count = ndimage.label(ndimage.binary_opening(is_candidate))
    if not component_count:
        return empty_mask
    is_foreground = component_ids == 1 + np.bincount(component_ids.ravel())[1:].argmax()
    hole_ids, _ = ndimage.label(~is_foreground)
    is_foreground |= (np.bincount(hole_ids.ravel()) < MAX_HOLE_FRACTION * is_foreground.sum())[hole_ids]
    if not FOREGROUND_AREA_RANGE[0] < is_foreground.mean() < FOREGROUND_AREA_RANGE[1]:
        return empty_mask
    return np.array(Image.fromarray(is_foreground.astype(np.uint8) * 255).filter(ImageFilter.BoxBlur(0.5)))


def count_backgrounds(batch_size: int, probability: float) -> int:
    """Return the number of background images that `replace_backgrounds` needs."""
    return count_candidates(batch_size, probability)


def replace_backgrounds(
    pixels: Tensor, masks: Tensor, backgrounds: Tensor, probability: float
) -> tuple[Tensor, Tensor]:
    """Return `pixels` with each background replaced with `probability`, and whether each one was replaced.

    `pixels` and `backgrounds` are NHWC uint8. `masks` holds each image's `compute_foreground_mask`; an image with an
    empty mask is unchanged. A new image has one to three scaled copies of the foreground on a crop of a background.
    """
    is_replaced = pixels.new_zeros(len(pixels), dtype=torch.bool)
    if not probability:
        return pixels, is_replaced
    subset = sample_subset(pixels, probability)
    originals, masks = pixels.index_select(0, subset.indices), masks.index_select(0, subset.indices)
    composites = _sample_background_crops(backgrounds, *pixels.shape[1:3])
    _paste_foregrounds(composites, originals, masks)
    is_replaced[subset.indices] = is_selected = subset.is_selected & (masks.amax((1, 2)) > 0)
    new_pixels = pixels.clone()
    composites = composites.round_().byte().permute(0, 2, 3, 1)
    new_pixels[subset.indices] = composites.where(is_selected[:, None, None, None], originals)
    return new_pixels, is_replaced


def _sample_background_crops(backgrounds: Tensor, height: int, width: int) -> Tensor:
    """Return an NCHW random crop of each background, with a random gain. Upscaling the crop imitates defocus."""
    crop_size = sample_uniform(backgrounds, -3.5, 0, 1).exp2()
    transforms = _build_transforms(crop_size, (1 - crop_size) * sample_uniform(backgrounds, -1, 1, 2))
    return apply_gain(resample_affine(backgrounds, transforms, height, width), sample_uniform(backgrounds, 0.7, 1.5, 1))


def _paste_foregrounds(composites: Tensor, pixels: Tensor, masks: Tensor) -> None:
    """Paste one to three copies of the foreground of each of the NHWC `pixels` on the NCHW `composites`, in place."""
    # The gain is the product of a random exposure and a random white balance.
    gains = sample_uniform(pixels, 0.85, 1.6, 1) * sample_uniform(pixels, 0.88, 1.12, pixels.shape[3])
    copy_counts = StratifiedSample(len(pixels), pixels.device)
    has_multiple_copies = copy_counts.values[:, None] < SECOND_COPY_PROBABILITY
    row_arguments = pixels, masks[:, None] / 255, gains, has_multiple_copies
    _paste_copy(composites, *row_arguments)
    for probability in (SECOND_COPY_PROBABILITY, THIRD_COPY_PROBABILITY):
        copy_counts.select(0, probability).apply(composites, _paste_copy, *row_arguments)


def _paste_copy(
    composites: Tensor, pixels: Tensor, opacity: Tensor, gains: Tensor, has_multiple_copies: Tensor
) -> Tensor:
    # The scale and the offset are fractions of the image size. Multiple copies are smaller and spread out.
    scale = sample_uniform(pixels, 0.45, 0.8, 1).where(has_multiple_copies, sample_uniform(pixels, 0.7, 1.15, 1))
    offset = sample_uniform(pixels, -0.3, 0.3, 2).where(has_multiple_copies, sample_uniform(pixels, -0.1, 0.1, 2))
    sampling_grid = compute_sampling_grid(_build_transforms(1 / scale, 2 * offset / scale), *composites.shape[2:])
    foregrounds = pixels.permute(0, 3, 1, 2).float()
    foregrounds = functional.grid_sample(foregrounds, sampling_grid, padding_mode="reflection", align_corners=False)
    # Zero padding makes everything outside the copy transparent.
    opacity = functional.grid_sample(opacity, sampling_grid, align_corners=False)
    return composites.lerp_(apply_gain(foregrounds, gains), opacity)


def _build_transforms(scale: Tensor, origin: Tensor) -> Tensor:
    """Return the [batch, 2, 3] transforms that sample the source at `scale` * position + `origin`."""
    return torch.cat([scale[:, :, None] * torch.eye(2, device=scale.device), origin[:, :, None]], 2)
