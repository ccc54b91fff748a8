"""Feature distillation: the student's projection heads, the loss, and the trainer that adds it to a task's loss."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

from firmware_gen.imaging.input_spec import InputSpec
from qat.data.augmentation.batch_transforms import resample_affine
from qat.distributed import DistributedContext
from qat.layers import to_channels_last
from qat.runs.recipe import Recipe
from qat.tasks.base import Task
from qat.training.distillation.pca import PcaProjection
from qat.training.distillation.teacher import downsample_feature_maps
from qat.training.feature_maps import FeatureMapHook, ImageFeatures
from qat.training.phases import Phase
from qat.training.supervised import LabeledBatch, SupervisedTrainer


class StudentModel(nn.Module):
    """Wraps `network` with two linear heads that predict the teacher's features from the network's last feature map."""

    def __init__(
        self, network: nn.Module, input_spec: InputSpec, global_channel_count: int, map_channel_count: int
    ) -> None:
        super().__init__()
        self.hook = FeatureMapHook(network, input_spec)
        # Checkpoints depend on the names and the order of these submodules. `whole_head` predicts the teacher's
        # global embedding, and `map_head` predicts the teacher's spatial feature map.
        self.whole_head = nn.Linear(self.hook.channel_count, global_channel_count)
        self.map_head = nn.Linear(self.hook.channel_count, map_channel_count)
        self.network = network

    def forward(self, images: Tensor) -> Tensor | tuple[Tensor, ImageFeatures]:
        """Return the network's outputs and, in training mode only, the predicted features."""
        outputs, feature_maps = self.hook.run_network(self.network, images)
        if not self.training:
            return outputs
        feature_maps = downsample_feature_maps(feature_maps)
        return outputs, ImageFeatures(self.whole_head(feature_maps.mean((1, 2))), self.map_head(feature_maps))


class DistillationTrainer(SupervisedTrainer):
    """Adds a feature loss to the task's loss. A subclass sets `LabeledBatch.teacher` in `prepare_batch`."""

    def __init__(
        self,
        network: nn.Module,
        phase: Phase,
        recipe: Recipe,
        task: Task,
        context: DistributedContext,
        projection: PcaProjection,
        images_per_epoch: int | None = None,
    ) -> None:
        # Loading the teacher can advance the random generator. Reseeding gives the heads the same initial weights
        # whether or not the teacher was loaded.
        torch.manual_seed(recipe.seed)
        channel_counts = projection.global_channel_count, projection.map_channel_count
        self.student = StudentModel(network, recipe.input_spec, *channel_counts)
        super().__init__(self.student, phase, recipe, task, context, images_per_epoch=images_per_epoch)

    @contextmanager
    def attach_hooks(self) -> Iterator[None]:
        with super().attach_hooks(), self.student.hook.attach():
            yield

    def compute_loss(self, network: nn.Module, batch: LabeledBatch) -> Tensor:
        assert batch.teacher is not None
        outputs, features = network(batch.images)
        task_loss = self.task.compute_loss(outputs, batch.targets)
        output_loss = self.add_distillation_loss(task_loss, outputs, batch.teacher.outputs)
        feature_loss = compute_feature_loss(features, batch.teacher.features, batch.teacher.map_weights)
        feature_weight = self.recipe.teacher_features * (1 - self.recipe.teacher_features_decay * self.progress)
        return output_loss + feature_weight * feature_loss


def align_teacher_features(features: ImageFeatures, transforms: Tensor, height: int, width: int) -> ImageFeatures:
    """Apply the images' affine `transforms` to their cached feature maps, and resample those to `height` x `width`."""
    feature_maps = to_channels_last(resample_affine(features.feature_maps, transforms, height, width))
    return ImageFeatures(features.global_features.float(), feature_maps)


def compute_feature_loss(student: ImageFeatures, teacher: ImageFeatures, map_weights: Tensor | None = None) -> Tensor:
    """Return the mean squared error of the global features plus that of the feature maps.

    Each axis is pooled to the shorter of its two lengths. `map_weights`, of shape [batch], multiplies both maps.
    """
    feature_maps = [student.feature_maps, teacher.feature_maps]
    if map_weights is not None:
        feature_maps = [maps * map_weights[:, None, None, None] for maps in feature_maps]
    height, width = (min(maps.shape[axis] for maps in feature_maps) for axis in (1, 2))
    student_maps, teacher_maps = (downsample_feature_maps(maps, height, width) for maps in feature_maps)
    map_loss = functional.mse_loss(student_maps, teacher_maps)
    return functional.mse_loss(student.global_features, teacher.global_features) + map_loss
