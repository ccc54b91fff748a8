"""Batched RandAugment (Cubuk et al., 2020).

Each image gets a random sequence of operations, drawn from a set of 14. All operations use one magnitude,
with a random sign.
"""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from qat.data.augmentation import color_operations
from qat.data.augmentation.sampling import StratifiedSample, convert_to_normalized_coordinates
from qat.runs.recipe import Augmentation

# The transforms at magnitude 1, in coordinates in which the image spans -1..1.
MAX_SHEAR, MAX_SHIFT, MAX_ROTATION = 0.3, 0.9, math.radians(30)
# The matrix logarithms of the geometric operations at magnitude 1: shear x, shear y, shift x, shift y and rotation.
AFFINE_GENERATORS = torch.tensor(
    [
        [[0, MAX_SHEAR, 0], [0, 0, 0], [0, 0, 0]],
        [[0, 0, 0], [MAX_SHEAR, 0, 0], [0, 0, 0]],
        [[0, 0, MAX_SHIFT], [0, 0, 0], [0, 0, 0]],
        [[0, 0, 0], [0, 0, MAX_SHIFT], [0, 0, 0]],
        [[0, -MAX_ROTATION, 0], [MAX_ROTATION, 0, 0], [0, 0, 0]],
    ]
)
COLOR_OPERATIONS = (
    color_operations.adjust_brightness,
    color_operations.adjust_saturation,
    color_operations.adjust_contrast,
    color_operations.adjust_sharpness,
    color_operations.posterize,
    color_operations.solarize,
    color_operations.stretch_contrast,
    color_operations.equalize_histogram,
)
# The operations are indexed in this order: geometric, color, identity.
OPERATION_COUNT = len(AFFINE_GENERATORS) + len(COLOR_OPERATIONS) + 1


@dataclass(frozen=True)
class SampledOperation:
    """One operation for each image. An image's value in `choices`, times OPERATION_COUNT, is its operation index."""

    choices: StratifiedSample
    magnitude: float
    # [batch]: 1 where the magnitude is negated, otherwise 0.
    sign_bits: Tensor

    def compute_affine_transforms(self, aspect_ratio: float) -> Tensor:
        """Return one [3, 3] matrix for each image. It is the identity unless the image's operation is geometric.

        `aspect_ratio` is the images' width / height.
        """
        operation_indices = (self.choices.values * OPERATION_COUNT).long().clamp(max=len(AFFINE_GENERATORS))
        transforms = _get_affine_table(self.magnitude, self.sign_bits.device)[self.sign_bits, operation_indices]
        return convert_to_normalized_coordinates(transforms, aspect_ratio)

    def apply_color_operations(self, images: Tensor) -> None:
        """Modify those NHWC `images` whose operation is a color operation, in place."""
        magnitudes = (self.magnitude * (1 - 2 * self.sign_bits)).view(-1, 1, 1, 1)
        for index, operation in enumerate(COLOR_OPERATIONS, len(AFFINE_GENERATORS)):
            subset = self.choices.select(index / OPERATION_COUNT, (index + 1) / OPERATION_COUNT)
            subset.apply(images, operation, magnitudes)


def sample_operations(batch_size: int, augmentation: Augmentation, device: torch.device) -> list[SampledOperation]:
    return [
        SampledOperation(
            StratifiedSample(batch_size, device),
            augmentation.rand_augment_magnitude,
            torch.randint(2, (batch_size,), device=device),
        )
        for _ in range(augmentation.rand_augment_operations)
    ]


@cache
def _get_affine_table(magnitude: float, device: torch.device) -> Tensor:
    """Return the matrices by sign bit and geometric operation index. One further index holds the identity."""
    generators = magnitude * torch.cat([AFFINE_GENERATORS, torch.zeros(1, 3, 3)])
    return torch.matrix_exp(torch.stack([generators, -generators])).to(device)
