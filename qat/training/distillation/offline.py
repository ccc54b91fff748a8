"""Offline distillation, for `--teacher`: the teacher runs once per image, and its features are cached.

Each cached feature map gets the same geometric augmentation as its image.
"""

import torch
from torch import Tensor, nn

from firmware_gen.imaging.input_spec import InputSpec
from qat.data.batches import normalize_pixels
from qat.distributed import DistributedContext
from qat.runs.directory import RunDirectory
from qat.tasks.base import Task
from qat.training.distillation.student import DistillationTrainer, align_teacher_features
from qat.training.distillation.teacher_cache import IMAGES_PER_SHARD, TeacherFeatureCache
from qat.training.feature_maps import ImageFeatures
from qat.training.loader import RawBatch, SampleTable
from qat.training.phases import Phase
from qat.training.supervised import LabeledBatch, TeacherTargets


class OfflineDistillationTrainer(DistillationTrainer):
    def __init__(
        self, network: nn.Module, phase: Phase, run: RunDirectory, task: Task, context: DistributedContext
    ) -> None:
        recipe, train_split = run.settings.recipe, task.dataset.train
        self.cache = TeacherFeatureCache(run.teacher_cache, recipe, train_split.read_pixels, len(train_split), context)
        super().__init__(network, phase, recipe, task, context, self.cache.projection)
        self.soft_labels = context.run_on_main_process(self._fit_soft_labels) if phase.distillation_weight else None

    def create_sample_table(self) -> SampleTable:
        train_split = self.dataset.train
        targets = self.task.build_targets(self.soft_labels, self.phase.distillation_weight)

        def read_rows(indices: Tensor) -> RawBatch:
            target_rows = [target[indices] for target in targets]
            return train_split.read_pixels(indices), *target_rows, *self.cache.read_features(indices)

        return SampleTable(read_rows, len(train_split), self.context.device)

    def prepare_batch(self, raw_batch: RawBatch, input_spec: InputSpec) -> LabeledBatch:
        views = self.sample_views(raw_batch, input_spec, self.recipe.augmentation.camera)
        images, transforms, has_new_background, other_columns = views
        *targets, global_features, feature_maps = other_columns
        # Background replacement moves the foreground, so the cached feature map no longer matches such an image.
        is_aligned = (~has_new_background).float()
        cached_features = ImageFeatures(global_features, feature_maps)
        features = align_teacher_features(cached_features, transforms, *feature_maps.shape[1:3])
        augmented_targets = self.task.augment_batch(
            images, transforms, targets, [features.feature_maps], [features.global_features, is_aligned]
        )
        teacher_targets = TeacherTargets(features, map_weights=is_aligned)
        return LabeledBatch(normalize_pixels(images), augmented_targets, teacher_targets)

    def _fit_soft_labels(self) -> Tensor:
        # Reading in batches avoids holding every feature map in memory.
        index_batches = torch.split(torch.arange(len(self.dataset.train)), IMAGES_PER_SHARD)
        global_features = [self.cache.read_features(indices).global_features.float() for indices in index_batches]
        return self.task.fit_soft_labels(torch.cat(global_features))
