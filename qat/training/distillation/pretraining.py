"""Pretrains a backbone without labels. The backbone learns to predict a teacher's features.

The features of an image are a global embedding and a spatial feature map.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from firmware_gen.imaging.input_spec import InputSpec
from qat.data.augmentation.batch_transforms import sample_random_views
from qat.data.augmentation.camera import apply_camera_corruptions
from qat.data.batches import normalize_pixels, read_pixels
from qat.data.pixel_cache import PixelCache
from qat.distributed import DistributedContext
from qat.runs.recipe import Augmentation, Recipe
from qat.training.distillation.pca import PcaProjection
from qat.training.distillation.student import align_teacher_features, compute_feature_loss
from qat.training.distillation.teacher import Teacher
from qat.training.distillation.teacher_cache import TeacherFeatureCache, load_or_fit_projection
from qat.training.feature_maps import FeatureMapHook, ImageFeatures
from qat.training.loader import RawBatch, SampleTable
from qat.training.phases import Phase
from qat.training.trainer import BaseTrainer

# Every 20th image is held out for validation. A large dataset uses a longer stride, to hold out about 1,024 images.
MIN_VAL_STRIDE, TARGET_VAL_IMAGE_COUNT = 20, 1024
# `camera` is the probability of camera corruptions, such as blur and noise.
NO_AUGMENTATION = Augmentation(crop_area=1, flip_horizontal=False, rotation=0, color_jitter=0, camera=0)


class PretrainingBatch(NamedTuple):
    images: Tensor
    teacher_features: ImageFeatures
    # The affine transforms that augmentation applied to the images, and that `teacher_features` still need.
    transforms: Tensor | None = None


class FeatureSource(ABC):
    """Provides the teacher's projected features for the images of a pixel cache."""

    projection: PcaProjection

    @abstractmethod
    def read_rows(self, sample_indices: Tensor) -> RawBatch:
        """Return the pixels of the images at `sample_indices`, followed by the `stored_features` of `create_batch`."""

    @abstractmethod
    def create_batch(self, images: Tensor, transforms: Tensor, stored_features: list[Tensor]) -> PretrainingBatch:
        """Pair the augmented `images`, whose values are from 0 to 255, with the teacher's features."""


class CachedFeatures(FeatureSource):
    """Runs the teacher once per image. The global features then describe the whole image, not the augmented view."""

    def __init__(self, directory: Path, recipe: Recipe, pixel_cache: PixelCache, context: DistributedContext) -> None:
        self.read_pixels = partial(read_pixels, pixel_cache)
        self.cache = TeacherFeatureCache(directory, recipe, self.read_pixels, len(pixel_cache), context)
        self.projection = self.cache.projection

    def read_rows(self, sample_indices: Tensor) -> RawBatch:
        return self.read_pixels(sample_indices), *self.cache.read_features(sample_indices)

    def create_batch(self, images: Tensor, transforms: Tensor, stored_features: list[Tensor]) -> PretrainingBatch:
        return PretrainingBatch(images, ImageFeatures(*stored_features), transforms)


class OnlineFeatures(FeatureSource):
    """Runs the teacher on every augmented view (Beyer et al., 2022). This is slow without a GPU."""

    def __init__(self, directory: Path, recipe: Recipe, pixel_cache: PixelCache, context: DistributedContext) -> None:
        self.read_pixels = partial(read_pixels, pixel_cache)
        self.teacher = Teacher(str(recipe.teacher), recipe.teacher_size).freeze(context.device)
        self.projection = load_or_fit_projection(directory, self.teacher, self.read_pixels, len(pixel_cache), context)

    def read_rows(self, sample_indices: Tensor) -> RawBatch:
        return (self.read_pixels(sample_indices),)

    def create_batch(self, images: Tensor, transforms: Tensor, stored_features: list[Tensor]) -> PretrainingBatch:
        return PretrainingBatch(images, self.projection.project_features(self.teacher(images)))


class PretrainingStudent(nn.Module):
    """Predicts the global features with the network's classifier, and the feature map with an added linear head."""

    def __init__(self, network: nn.Module, input_spec: InputSpec, map_channel_count: int) -> None:
        super().__init__()
        self.network, self.hook = network, FeatureMapHook(network, input_spec)
        self.map_head = nn.Linear(self.hook.channel_count, map_channel_count)

    @property
    def classifier(self) -> nn.Linear:
        """The layer that `Optimizers` assigns to AdamW instead of Muon. Saved optimizer states assume this."""
        return self.map_head

    def forward(self, images: Tensor) -> ImageFeatures:
        global_features, feature_maps = self.hook.run_network(self.network, images)
        return ImageFeatures(global_features, self.map_head(feature_maps))


class PretrainingTrainer(BaseTrainer[PretrainingBatch]):
    def __init__(
        self,
        network: nn.Module,
        phase: Phase,
        recipe: Recipe,
        image_count: int,
        feature_source: FeatureSource,
        context: DistributedContext,
    ) -> None:
        sample_indices = torch.arange(image_count)
        is_val = sample_indices % max(MIN_VAL_STRIDE, image_count // TARGET_VAL_IMAGE_COUNT) == 0
        self.val_indices, self.train_indices = sample_indices[is_val], sample_indices[~is_val]
        self.image_count, self.feature_source = image_count, feature_source
        self.student = PretrainingStudent(network, recipe.input_spec, feature_source.projection.map_channel_count)
        super().__init__(self.student, phase, recipe, len(self.train_indices), context)
        self.val_batches = [
            self.prepare_batch(self.read_batch(batch_indices), recipe.input_spec, NO_AUGMENTATION)
            for batch_indices in torch.split(self.val_indices, self.batch_size)
        ]

    @contextmanager
    def attach_hooks(self) -> Iterator[None]:
        with super().attach_hooks(), self.student.hook.attach():
            yield

    def sample_epoch(self, generator: torch.Generator) -> Tensor:
        return self.train_indices[torch.randperm(len(self.train_indices), generator=generator)]

    def create_sample_table(self) -> SampleTable:
        return SampleTable(self.feature_source.read_rows, self.image_count, self.context.device)

    def prepare_batch(
        self, raw_batch: RawBatch, input_spec: InputSpec, augmentation: Augmentation | None = None
    ) -> PretrainingBatch:
        (pixels, *stored_features), augmentation = raw_batch, augmentation or self.recipe.augmentation
        images, transforms = sample_random_views(pixels, augmentation, input_spec)
        # The teacher sees the images without camera corruptions.
        batch = self.feature_source.create_batch(images, transforms, stored_features)
        apply_camera_corruptions(images, augmentation.camera)
        return batch._replace(images=normalize_pixels(images))

    def compute_loss(self, network: nn.Module, batch: PretrainingBatch) -> Tensor:
        features, teacher_features = network(batch.images), batch.teacher_features
        if batch.transforms is not None:
            height, width = features.feature_maps.shape[1:3]
            teacher_features = align_teacher_features(teacher_features, batch.transforms, height, width)
        return compute_feature_loss(features, teacher_features)

    @torch.no_grad()
    def compute_validation_metrics(self) -> tuple[float, None]:
        self.network.eval()
        loss_sum = sum(len(batch.images) * float(self.compute_loss(self.network, batch)) for batch in self.val_batches)
        return loss_sum / len(self.val_indices), None
