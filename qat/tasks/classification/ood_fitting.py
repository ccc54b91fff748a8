"""Fits the three scores of the out-of-distribution (OOD) head, and their thresholds.

- The similarity score estimates how closely an image resembles its nearest training images.
- The outlier score separates the training images from synthetic images, generic images and any `--unknown` images.
- The blank score separates the training images from images of a covered lens.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from firmware_gen.imaging.input_spec import ResizeMode
from firmware_gen.imaging.preprocessing import (
    LETTERBOX_FILL,
    Pixels,
    convert_channels,
    find_content_rectangle,
    resize_to_input,
)
from qat.data.augmentation.batch_transforms import sample_random_views
from qat.data.augmentation.camera import apply_camera_corruptions
from qat.data.batches import read_pixels, split_into_batches
from qat.data.dataset import Dataset
from qat.quantization.network import QuantizedNetwork
from qat.runs.recipe import Recipe
from qat.tasks.classification.linear_probe import fit_linear_probe
from qat.tasks.classification.ood_features import Features, concatenate_features, extract_features
from qat.tasks.classification.ood_head import LinearScore, OodHead
from qat.tasks.classification.ood_thresholds import (
    select_blank_threshold,
    select_outlier_threshold,
    select_similarity_threshold,
)
from qat.tasks.classification.outlier_features import (
    ReferenceBackbone,
    load_outlier_features,
    transfer_outlier_features,
)
from qat.tasks.classification.similarity_score import Samples, fit_similarity_score
from qat.tasks.classification.synthetic_outliers import generate_blank_image, generate_outlier_image

# A view is an augmented image. The minimum applies to the training images and to the `--unknown` images.
MIN_VIEW_COUNT, MAX_VIEW_COUNT, MAX_UNKNOWN_VIEW_COUNT = 384, 768, 8192
# The number of unaugmented training images among which the nearest neighbors are found.
MAX_ORIGINAL_COUNT = 384
SYNTHETIC_OUTLIER_COUNT, BLANK_IMAGE_COUNT = 768, 128
MAX_SYNTHETIC_IMAGE_SIZE = 256
LOGISTIC_L2_PENALTY = 1.0
# The final features of a barely trained network do not show whether an image is blank. If the blank score's balanced
# error rate on them exceeds this, it reads the early features.
MAX_BLANK_ERROR_RATE = 0.05


def fit_ood_head(
    network: QuantizedNetwork, dataset: Dataset, recipe: Recipe, device: torch.device, val_features: Features
) -> OodHead:
    """Return the head of `network`. `val_features` are the network's features of the validation split."""
    images, reference_backbone = _ImageSampler(dataset, recipe, device), ReferenceBackbone(device)

    def extract_samples(batches: Iterable[Tensor], image_indices: Tensor) -> tuple[Samples, Tensor]:
        """Return the samples for the similarity score, and the final features of the same images."""
        pairs = [(extract_features(network, batch), reference_backbone.extract_features(batch)) for batch in batches]
        features = concatenate_features(pair[0] for pair in pairs)
        return Samples(features.early, torch.cat([pair[1] for pair in pairs]), image_indices), features.final

    epoch_indices = dataset.train.sample_epoch(1.0, torch.Generator().manual_seed(recipe.seed))
    view_indices = _repeat_indices(epoch_indices, MAX_VIEW_COUNT)
    original_indices = torch.unique(epoch_indices[:MAX_ORIGINAL_COUNT])
    originals, _ = extract_samples(images.read_training_images(original_indices), original_indices)
    views, final_views = extract_samples(map(images.augment, images.read_training_images(view_indices)), view_indices)
    synthetic, final_synthetic = extract_samples(images.generate_outliers(), torch.full([SYNTHETIC_OUTLIER_COUNT], -1))
    final_generic = transfer_outlier_features(
        torch.cat([views.reference_features, synthetic.reference_features]), torch.cat([final_views, final_synthetic])
    )
    final_unknown = [extract_features(network, batch).final for batch in images.read_unknown_images()]
    blanks = concatenate_features(extract_features(network, batch) for batch in images.generate_blank_images())
    blank = _fit_log_odds(final_views, [blanks.final])
    is_blank_early = _compute_error_rate(blank, final_views, blanks.final) > MAX_BLANK_ERROR_RATE
    if is_blank_early:
        blank = _fit_log_odds(views.early_features, [blanks.early])

    similarity, train_scores, view_scores = fit_similarity_score(originals, views, synthetic, load_outlier_features())
    early_features = torch.cat([views.early_features, synthetic.early_features])
    head = OodHead(
        network,
        (float(early_features.min()), float(early_features.max())),
        similarity,
        outlier=_fit_log_odds(final_views, [final_synthetic, final_generic, *final_unknown]),
        blank=blank,
        is_blank_early=is_blank_early,
    )
    val_blank_scores = head.blank.compute_scores(val_features.early if is_blank_early else val_features.final)
    _apply_thresholds(head, dataset, val_features, val_blank_scores, train_scores, view_scores)
    return head


def _repeat_indices(indices: Tensor, max_count: int) -> Tensor:
    """Return `indices`, repeated up to a length of MIN_VIEW_COUNT, and truncated to `max_count`."""
    return indices[torch.arange(min(max(len(indices), MIN_VIEW_COUNT), max_count)) % len(indices)]


def _fit_log_odds(inliers: Tensor, outlier_batches: list[Tensor]) -> LinearScore:
    """Return the log odds that an image belongs to `inliers` and not to `outlier_batches`."""
    features = torch.cat([inliers, *outlier_batches])
    is_inlier = torch.arange(len(features)) < len(inliers)
    probe = fit_linear_probe(features, is_inlier, LOGISTIC_L2_PENALTY, max_iterations=1000)
    return LinearScore(probe.weight[0].float(), float(probe.bias[0]), inliers.mean(0))


def _compute_error_rate(score: LinearScore, inliers: Tensor, outliers: Tensor) -> float:
    """Return the mean of the fraction of `inliers` that `score` rejects and the fraction of `outliers` it accepts."""
    inlier_scores, outlier_scores = (features @ score.weight + score.bias for features in (inliers, outliers))
    return float((inlier_scores < 0).float().mean() + (outlier_scores >= 0).float().mean()) / 2


def _apply_thresholds(
    head: OodHead,
    dataset: Dataset,
    val_features: Features,
    blank_scores: Tensor,
    train_scores: Tensor,
    view_scores: Tensor,
) -> None:
    """Subtract each score's threshold from its bias.

    `blank_scores` are those of the validation images. `train_scores` and `view_scores` are similarity scores.
    """
    sources = [image.source for image in dataset.val.images]
    outlier_scores = head.outlier.compute_scores(val_features.final)
    outlier_threshold = select_outlier_threshold(outlier_scores, sources, has_unknown_images=bool(dataset.unknown))
    blank_threshold = select_blank_threshold(blank_scores, sources)
    is_rejected = (outlier_scores < outlier_threshold) | (blank_scores < blank_threshold)
    val_scores = head.similarity.compute_scores(val_features.early)
    similarity_threshold = select_similarity_threshold(train_scores, view_scores, val_scores, sources, is_rejected)
    head.outlier.subtract_offset(outlier_threshold)
    head.blank.subtract_offset(blank_threshold)
    head.similarity.subtract_offset(similarity_threshold)


class _ImageSampler:
    """Yields batches of NHWC images on `device`, with the network's input shape and values from 0 to 255."""

    def __init__(self, dataset: Dataset, recipe: Recipe, device: torch.device) -> None:
        self.dataset, self.augmentation, self.input_spec = dataset, recipe.augmentation, recipe.input_spec
        self.device, self.rng = device, np.random.default_rng(recipe.seed)

    def augment(self, pixels: Tensor) -> Tensor:
        images, _ = sample_random_views(pixels.to(self.device), self.augmentation, self.input_spec)
        apply_camera_corruptions(images, self.augmentation.camera)
        return images

    def read_training_images(self, sample_indices: Tensor) -> Iterator[Tensor]:
        for batch_indices in split_into_batches(sample_indices, self.input_spec):
            yield self.dataset.train.read_pixels(batch_indices).to(self.device)

    def read_unknown_images(self) -> Iterator[Tensor]:
        """Yield augmented `--unknown` images. A small set is repeated, or the other outliers would outweigh it."""
        if unknown := self.dataset.unknown:
            sample_indices = _repeat_indices(torch.randperm(len(unknown)), MAX_UNKNOWN_VIEW_COUNT)
            for batch_indices in split_into_batches(sample_indices, self.input_spec):
                yield self.augment(read_pixels(unknown, batch_indices))

    def generate_outliers(self) -> Iterator[Tensor]:
        size = min(self.input_spec.longer_side, MAX_SYNTHETIC_IMAGE_SIZE)
        for batch_indices in split_into_batches(torch.arange(SYNTHETIC_OUTLIER_COUNT), self.input_spec):
            images = [self._add_letterbox_padding(generate_outlier_image(size, self.rng)) for _ in batch_indices]
            yield self.augment(torch.from_numpy(np.stack(images)))

    def generate_blank_images(self) -> Iterator[Tensor]:
        """Yield images of a covered lens. Half have no letterbox padding, as from a camera of the input's shape."""

        def generate_image(index: int) -> Pixels:
            pixels = generate_blank_image(self.input_spec.height, self.input_spec.width, self.rng)
            return convert_channels(self._add_letterbox_padding(pixels) if index % 2 else pixels, self.input_spec)

        for batch_indices in split_into_batches(torch.arange(BLANK_IMAGE_COUNT), self.input_spec):
            yield torch.from_numpy(np.stack(list(map(generate_image, batch_indices.tolist())))).to(self.device)

    def _add_letterbox_padding(self, pixels: Pixels) -> Pixels:
        """In letterbox mode, give `pixels` a random training image's padding, so that padding identifies no inlier."""
        if self.input_spec.resize_mode != ResizeMode.LETTERBOX:
            return pixels
        training_image = self.dataset.train.read_image(int(self.rng.integers(len(self.dataset.train))))
        content = find_content_rectangle(training_image, self.input_spec).slices
        resized = resize_to_input(pixels, replace(self.input_spec, resize_mode=ResizeMode.CROP))
        padded = np.full_like(resized, LETTERBOX_FILL)
        padded[content] = resized[content]
        return padded
