"""Reads batches of a dataset split from the pixel cache, and samples class-balanced epochs.

The pixel cache is a file of decoded and resized images. An image's source is the `--data` argument that it came from.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from firmware_gen.datasets.image_record import ImageRecord
from firmware_gen.imaging.input_spec import DEFAULT_NORMALIZATION, InputSpec
from firmware_gen.imaging.preprocessing import Pixels
from qat.data.pixel_cache import PixelCache

INPUT_SCALE = 1 / DEFAULT_NORMALIZATION.std[0]
INPUT_OFFSET = DEFAULT_NORMALIZATION.mean[0]
# The pixel count of an evaluation batch: small enough for a CPU's cache, or large enough to saturate a GPU.
CPU_EVALUATION_PIXELS, GPU_EVALUATION_PIXELS = 2**19, 2**22


def normalize_pixels(images: Tensor) -> Tensor:
    """Return the network input, as floats in -1..1, for `images` in 0..255."""
    return (images.float() - INPUT_OFFSET).mul_(INPUT_SCALE)


def split_into_batches(
    sample_indices: Tensor, input_spec: InputSpec, device: torch.device | None = None
) -> tuple[Tensor, ...]:
    """Return `sample_indices` in batches whose size suits evaluation on `device`, which defaults to the CPU."""
    batch_pixel_count = GPU_EVALUATION_PIXELS if device and device.type == "cuda" else CPU_EVALUATION_PIXELS
    return torch.split(sample_indices, max(1, batch_pixel_count // input_spec.pixel_count))


def read_pixels(cache: PixelCache, sample_indices: Tensor) -> Tensor:
    """Return the images at `sample_indices` in `cache`, as an NHWC uint8 tensor."""
    return torch.from_numpy(cache.read(sample_indices.tolist()))


class DatasetSplit:
    """The `images` that belong to the split `name`.

    A sample index is an index into this split. A cache index is an index into `cache`, which holds all splits.
    """

    def __init__(self, name: str, images: Sequence[ImageRecord], labels: Sequence[str], cache: PixelCache) -> None:
        self.cache = cache
        self.cache_indices = [index for index, image in enumerate(images) if image.split == name]
        self.images = [images[index] for index in self.cache_indices]
        self.class_count = len(labels)
        class_index_by_label = {label: index for index, label in enumerate(labels)}
        self.class_indices = torch.tensor([class_index_by_label[image.label] for image in self.images])

    def __len__(self) -> int:
        return len(self.cache_indices)

    def read_pixels(self, sample_indices: Tensor) -> Tensor:
        """Return the images at `sample_indices`, as an NHWC uint8 tensor."""
        return torch.from_numpy(self.cache.read([self.cache_indices[index] for index in sample_indices.tolist()]))

    def read_image(self, sample_index: int) -> Pixels:
        pixels: Pixels = self.cache.read([self.cache_indices[sample_index]])[0]
        return pixels

    def get_one_hot_labels(self, sample_indices: Tensor) -> Tensor:
        return functional.one_hot(self.class_indices[sample_indices], self.class_count).float()

    def split_into_batches(
        self, sample_indices: Tensor | None = None, device: torch.device | None = None
    ) -> tuple[Tensor, ...]:
        """Return `sample_indices`, by default those of the whole split, in evaluation batches for `device`."""
        sample_indices = torch.arange(len(self)) if sample_indices is None else sample_indices
        return split_into_batches(sample_indices, self.cache.input_spec, device)

    def compute_class_prior(self, balance: float, strength: float) -> Tensor:
        """Return a class distribution for each sample, with shape [samples, classes].

        With a `strength` of 1, a sample's row is the class distribution that `sample_epoch` draws from that sample's
        source. With a `strength` of 0, the row is uniform. Other values interpolate linearly.
        """
        sources = sorted({image.source for image in self.images})
        source_indices = torch.tensor([sources.index(image.source) for image in self.images])
        total_weights = torch.zeros(len(sources), self.class_count)
        sample_weights = self._compute_sample_weights(balance).float()
        total_weights.index_put_((source_indices, self.class_indices), sample_weights, accumulate=True)
        priors = strength * total_weights / total_weights.sum(1, keepdim=True) + (1 - strength) / self.class_count
        return priors[source_indices]

    def sample_epoch(self, balance: float, generator: torch.Generator) -> Tensor:
        """Return len(self) shuffled sample indices, in which the rare combinations of source and class are oversampled.

        A `balance` of 0 draws each sample once, and 1 draws each combination equally often. This is systematic
        sampling, so the number of times that a sample is drawn differs from its expected value by less than one.
        """
        weights, order = self._compute_sample_weights(balance), torch.randperm(len(self), generator=generator)
        cumulative_weights = (weights[order] * (len(self) / weights.sum())).cumsum(0)
        sampling_points = torch.arange(len(self)).double() + torch.rand((), generator=generator)
        sample_indices = order[torch.searchsorted(cumulative_weights, sampling_points).clamp(max=len(self) - 1)]
        return sample_indices[torch.randperm(len(self), generator=generator)]

    def _compute_sample_weights(self, balance: float) -> Tensor:
        counts = Counter((image.source, image.label) for image in self.images)
        return torch.tensor([counts[image.source, image.label] for image in self.images]).double() ** -balance


class UnlabeledSource(NamedTuple):
    cache: PixelCache
    # The sample indices of the cache's images in the ConcatDataset.
    index_range: range
    samples_per_epoch: int


class ConcatDataset:
    """A labeled split followed by caches of unlabeled images, all addressed by consecutive sample indices."""

    def __init__(self, split: DatasetSplit, unlabeled_caches: Sequence[tuple[PixelCache, float]]) -> None:
        """`unlabeled_caches` has (cache, ratio) pairs. An epoch draws `ratio * len(split)` images from a cache."""
        self.split = split
        self.unlabeled_sources: list[UnlabeledSource] = []
        start = len(split)
        for cache, ratio in unlabeled_caches:
            index_range = range(start, start + len(cache))
            self.unlabeled_sources.append(UnlabeledSource(cache, index_range, round(ratio * len(split))))
            start = index_range.stop

    def __len__(self) -> int:
        return len(self.split) + sum(len(source.index_range) for source in self.unlabeled_sources)

    def sample_epoch(self, balance: float, generator: torch.Generator) -> Tensor:
        """Return one epoch of the split, shuffled together with unlabeled indices that are drawn with replacement."""
        unlabeled_indices = [
            torch.randint(index_range.start, index_range.stop, (sample_count,), generator=generator)
            for _, index_range, sample_count in self.unlabeled_sources
        ]
        sample_indices = torch.cat([self.split.sample_epoch(balance, generator), *unlabeled_indices])
        return sample_indices[torch.randperm(len(sample_indices), generator=generator)]

    def read_pixels(self, sample_indices: Tensor) -> Tensor:
        """Return the images at `sample_indices`, as an NHWC uint8 tensor."""
        input_spec, is_labeled = self.split.cache.input_spec, sample_indices < len(self.split)
        pixels = torch.empty(len(sample_indices), *input_spec.shape, dtype=torch.uint8)
        pixels[is_labeled] = self.split.read_pixels(sample_indices[is_labeled])
        for cache, index_range, _ in self.unlabeled_sources:
            is_in_cache = (sample_indices >= index_range.start) & (sample_indices < index_range.stop)
            pixels[is_in_cache] = read_pixels(cache, sample_indices[is_in_cache] - index_range.start)
        return pixels
