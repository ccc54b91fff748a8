"""Supplies training batches with the foreground masks and the `--backgrounds` images that their replacement needs."""

from functools import cached_property

import torch
from torch import Tensor

from firmware_gen.imaging.preprocessing import Pixels, find_content_rectangle, preprocess_image
from firmware_gen.utils.terminal import track_progress
from firmware_gen.utils.threads import map_in_threads
from qat.data.augmentation.backgrounds import (
    MASK_SIZE,
    compute_foreground_mask,
    count_backgrounds,
    replace_backgrounds,
)
from qat.data.batches import read_pixels
from qat.data.dataset import Dataset
from qat.training.loader import RawBatch, SampleTable


class BackgroundReplacer:
    """Replaces the background of each training image with `probability`, if the dataset has background images."""

    def __init__(self, dataset: Dataset, probability: float, device: torch.device) -> None:
        self.train_split, self.probability, self.device = dataset.train, probability, device
        self.bit_depth = dataset.bit_depth
        self.cache = dataset.backgrounds if probability else None

    def read_batch(self, sample_indices: Tensor) -> RawBatch:
        """Return the `masks` and the random `backgrounds` for `replace`. Both are empty if nothing is replaced."""
        if not self.cache:
            return (torch.empty(0, device=self.device),) * 2
        background_count = count_backgrounds(len(sample_indices), self.probability)
        background_indices = torch.randint(self._background_table.row_count, (background_count,))
        # Unlabeled images have sample indices beyond the training split, and share the last, empty mask.
        mask_indices = sample_indices.clamp(max=len(self.train_split))
        return *self._mask_table.read(mask_indices), *self._background_table.read(background_indices)

    def replace(self, pixels: Tensor, masks: Tensor, backgrounds: Tensor) -> tuple[Tensor, Tensor]:
        """Return the new pixels, and whether each image's background was replaced."""
        if not self.cache:
            return pixels, pixels.new_zeros(len(pixels), dtype=torch.bool)
        return replace_backgrounds(pixels, masks, backgrounds, self.probability)

    @cached_property
    def _background_table(self) -> SampleTable:
        cache = self.cache
        assert cache is not None
        return SampleTable(lambda indices: [read_pixels(cache, indices)], len(cache), self.device)

    @cached_property
    def _mask_table(self) -> SampleTable:
        image_count = len(self.train_split)
        masks = torch.zeros(image_count + 1, MASK_SIZE, MASK_SIZE, dtype=torch.uint8)
        computed_masks = map_in_threads(self._compute_mask, range(image_count))
        for index, mask in enumerate(track_progress(computed_masks, "Segmenting foregrounds", image_count)):
            masks.numpy()[index] = mask
        return SampleTable(lambda indices: [masks[indices]], len(masks), self.device)

    def _compute_mask(self, sample_index: int) -> Pixels:
        split, input_spec = self.train_split, self.train_split.cache.input_spec
        if input_spec.channels == 3:
            pixels = split.read_image(sample_index)
        else:
            # Segmentation is more reliable with chroma, which a grayscale cache does not have.
            pixels = preprocess_image(split.images[sample_index].path, input_spec, self.bit_depth)
        return compute_foreground_mask(pixels, find_content_rectangle(pixels, input_spec))
