"""Random sampling with static shapes and no host synchronization."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class RandomSubset:
    """A random number of rows of a batch, in tensors of a static length.

    `indices` holds the candidate rows. Only its first and last entries can have a false `is_selected`.
    """

    indices: Tensor
    is_selected: Tensor

    def apply(self, images: Tensor, operation: Callable[..., Tensor], *row_arguments: Tensor) -> None:
        """Replace the selected rows of the 4-dimensional float `images` with the result of `operation`, in place.

        `operation` receives a copy of the candidate rows of `images` and of each of the `row_arguments`.
        """
        if not len(self.indices):
            return
        results = operation(*(rows.index_select(0, self.indices) for rows in (images, *row_arguments)))
        ends = slice(None, None, max(len(self.indices) - 1, 1))
        # With weights of 0 or 1, `lerp_` is an exact `where`, and several times faster on a CPU.
        restore_weights = (~self.is_selected[ends]).float().view(-1, 1, 1, 1)
        results[ends].lerp_(images.index_select(0, self.indices[ends]), restore_weights)
        images[self.indices] = results


class StratifiedSample:
    """One uniform value in [0, 1) for each row of a batch, with exactly one in each of `row_count` equal strata.

    The number of values in an interval is therefore bounded in advance. An operation with probability p runs on about
    p * `row_count` rows, although no shape depends on a random value.
    """

    def __init__(self, row_count: int, device: torch.device) -> None:
        sort_keys, offsets = torch.rand(2, row_count, device=device)
        self.order = sort_keys.argsort()
        self.sorted_values = (torch.arange(row_count, device=device) + offsets) / row_count

    @property
    def values(self) -> Tensor:
        return torch.scatter(self.sorted_values, 0, self.order, self.sorted_values)

    def select(self, low: float, high: float) -> RandomSubset:
        """Return the rows whose value is in [`low`, `high`)."""
        ranks = slice(math.floor(low * len(self.order)), count_candidates(len(self.order), high))
        values = self.sorted_values[ranks]
        return RandomSubset(self.order[ranks], (values >= low) & (values < high))


def count_candidates(row_count: int, probability: float) -> int:
    """Return the number of candidate rows in the result of `sample_subset`."""
    return math.ceil(row_count * probability)


def sample_subset(batch: Tensor, probability: float) -> RandomSubset:
    """Return a subset that selects each row of `batch` with `probability`."""
    return StratifiedSample(len(batch), batch.device).select(0, probability)


def sample_uniform(batch: Tensor, low: float, high: float, *row_shape: int) -> Tensor:
    """Return uniform values of shape [len(`batch`), *`row_shape`], on the device of `batch`."""
    return torch.empty(len(batch), *row_shape, device=batch.device).uniform_(low, high)


def sample_symmetric_beta(batch: Tensor, alpha: float) -> Tensor:
    """Return one value of Beta(`alpha`, `alpha`) for each row of `batch`.

    This is the closed form of Devroye (1996), which needs no gamma sampler on the device.
    """
    radius = ((1 - sample_uniform(batch, 0, 1)) ** (-1 / alpha) - 1).clamp(min=0).sqrt()
    return (torch.atan(radius * sample_uniform(batch, 0, math.pi).cos()).sin() + 1) / 2


@dataclass(frozen=True)
class RandomBoxes:
    """One box for each image. Both tensors are [batch, 2] as (y, x), in fractions of the image's height and width."""

    starts: Tensor
    stops: Tensor

    def compute_masks(self, height: int, width: int, channel_count: int) -> Tensor:
        """Return NHWC float masks that are 1 for the pixels whose center is inside the box, and 0 elsewhere."""
        axis_masks = []
        for axis, length in enumerate((height, width)):
            centers = (torch.arange(length, device=self.starts.device) + 0.5) / length
            axis_masks.append(((centers >= self.starts[:, axis, None]) & (centers < self.stops[:, axis, None])).float())
        row_masks, column_masks = axis_masks
        # On a CPU, broadcasting along a short innermost axis would prevent vectorization.
        return row_masks[:, :, None, None] * column_masks[:, None, :, None].repeat(1, 1, 1, channel_count)


def sample_boxes(area_fractions: Tensor) -> RandomBoxes:
    """Return randomly positioned boxes with the image's aspect ratio."""
    sizes = area_fractions.sqrt()[:, None]
    starts = (1 - sizes) * sample_uniform(sizes, 0, 1, 2)
    return RandomBoxes(starts, starts + sizes)


def convert_to_normalized_coordinates(transforms: Tensor, aspect_ratio: float) -> Tensor:
    """Convert the linear part of [..., 2 or 3, 2 or 3] `transforms` in place, from pixel to normalized coordinates.

    Normalized coordinates span -1..1 along both axes of an image whose width / height is `aspect_ratio`. An unconverted
    rotation would shear a non-square image.
    """
    transforms[..., 0, 1].div_(aspect_ratio)
    transforms[..., 1, 0].mul_(aspect_ratio)
    return transforms
