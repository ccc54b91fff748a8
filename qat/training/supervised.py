"""Trains a network on the labeled data of a `Task`, in float or with fake quantization."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from firmware_gen.imaging.input_spec import InputSpec
from qat.data.augmentation.batch_transforms import sample_random_views
from qat.data.augmentation.camera import apply_camera_corruptions
from qat.data.batches import normalize_pixels
from qat.distributed import DistributedContext
from qat.runs.recipe import Recipe
from qat.tasks.base import Targets, Task, predict_split
from qat.training.background_replacement import BackgroundReplacer
from qat.training.batch_norm_statistics import recalibrate_batch_norms
from qat.training.feature_maps import ImageFeatures
from qat.training.loader import RawBatch, SampleTable
from qat.training.phases import Phase
from qat.training.trainer import BaseTrainer, EpochMetrics


class TeacherTargets(NamedTuple):
    """What a `DistillationTrainer`'s teacher provides for one batch."""

    features: ImageFeatures
    # The teacher's outputs for the task, such as logits, if it has been fine-tuned.
    outputs: Tensor | None = None
    # [batch]: a factor on each image's feature map error. None means 1.
    map_weights: Tensor | None = None


class LabeledBatch(NamedTuple):
    # [batch, height, width, channels], augmented and normalized.
    images: Tensor
    targets: Targets
    teacher: TeacherTargets | None = None


class RandomViews(NamedTuple):
    # [batch, height, width, channels], from 0 to 255.
    images: Tensor
    # The affine transform that augmentation applied to each image.
    transforms: Tensor
    has_new_background: Tensor
    # The columns of the sample table that follow the pixels.
    other_columns: list[Tensor]


class SupervisedTrainer(BaseTrainer[LabeledBatch]):
    """Minimizes the loss of `task`. QAT passes `float_network`, which then serves as a distillation teacher."""

    def __init__(
        self,
        network: nn.Module,
        phase: Phase,
        recipe: Recipe,
        task: Task,
        context: DistributedContext,
        float_network: nn.Module | None = None,
        images_per_epoch: int | None = None,
    ) -> None:
        super().__init__(network, phase, recipe, images_per_epoch or len(task.dataset.train), context)
        self.task, self.dataset = task, task.dataset
        self.backgrounds = BackgroundReplacer(self.dataset, recipe.augmentation.backgrounds, context.device)
        self.float_network = float_network if phase.distillation_weight else None

    def sample_epoch(self, generator: torch.Generator) -> Tensor:
        return self.dataset.train.sample_epoch(self.recipe.balance, generator)

    def create_sample_table(self) -> SampleTable:
        train_split, targets = self.dataset.train, self.task.build_targets()
        return SampleTable(
            lambda indices: (train_split.read_pixels(indices), *(target[indices] for target in targets)),
            len(train_split),
            self.context.device,
        )

    def read_batch(self, sample_indices: Tensor) -> RawBatch:
        return *self.backgrounds.read_batch(sample_indices), *super().read_batch(sample_indices)

    def prepare_batch(self, raw_batch: RawBatch, input_spec: InputSpec) -> LabeledBatch:
        images, transforms, _, targets = self.sample_views(raw_batch, input_spec, self.recipe.augmentation.camera)
        augmented_targets = self.task.augment_batch(images, transforms, targets)
        return LabeledBatch(normalize_pixels(images), augmented_targets)

    def sample_views(self, raw_batch: RawBatch, input_spec: InputSpec, camera_probability: float) -> RandomViews:
        """Replace backgrounds, apply camera corruptions, and then apply all geometric and color augmentation."""
        masks, backgrounds, pixels, *other_columns = raw_batch
        pixels, has_new_background = self.backgrounds.replace(pixels, masks, backgrounds)
        pixels = pixels.float()
        apply_camera_corruptions(pixels, camera_probability)
        images, transforms = sample_random_views(pixels, self.recipe.augmentation, input_spec)
        return RandomViews(images, transforms, has_new_background, other_columns)

    def compute_loss(self, network: nn.Module, batch: LabeledBatch) -> Tensor:
        outputs = network(batch.images)
        with torch.no_grad():
            float_outputs = self.float_network(batch.images) if self.float_network else None
        return self.add_distillation_loss(self.task.compute_loss(outputs, batch.targets), outputs, float_outputs)

    def add_distillation_loss(self, task_loss: Tensor, outputs: Tensor, teacher_outputs: Tensor | None) -> Tensor:
        """Return `task_loss` blended with the distance to `teacher_outputs`, by the phase's `distillation_weight`."""
        if teacher_outputs is None:
            return task_loss
        distillation_loss = self.task.compute_distillation_loss(outputs, teacher_outputs)
        return task_loss.lerp(distillation_loss, self.phase.distillation_weight)

    def compute_validation_metrics(self) -> tuple[float, float]:
        outputs = predict_split(self.network, self.dataset.val, self.context.device)
        task_loss, score = self.task.score_validation_outputs(outputs)
        return float(self.add_distillation_loss(task_loss, outputs, self._float_val_outputs)), score

    def finish_epoch(self, epoch_number: int) -> None:
        # The final weights need recalibrated BatchNorm statistics. With early stopping, any epoch may be the one kept.
        if self.phase.is_fine_tuning and (epoch_number == self.phase.epochs or self.recipe.patience):
            recalibrate_batch_norms(self.network, self.dataset.train, self.recipe)

    def select_best_epoch(self) -> EpochMetrics:
        if self.float_network:
            # In QAT, top-1 differs between epochs by only an image or two, so the loss is a more reliable criterion.
            return min(self.history, key=lambda epoch: epoch.val_loss)
        best_epoch = max(self.history, key=lambda epoch: (epoch.val_top1, -epoch.val_loss))
        if self.recipe.patience or len(self.history) <= self.phase.epochs or self._has_regressed():
            return best_epoch
        # On a small validation split, the highest score is mostly noise. The last epoch has completed the learning
        # rate schedule, so it is kept unless its confidence interval lies entirely below the best epoch's.
        best_lower_bound, _ = self._compute_score_interval(best_epoch)
        _, last_upper_bound = self._compute_score_interval(self.history[-1])
        return best_epoch if best_lower_bound > last_upper_bound else self.history[-1]

    def should_stop_early(self) -> bool:
        """Return whether `recipe.patience` epochs have passed with no better validation score or loss.

        Epochs on reduced-size images do not count. Validation uses full-size images, so its score lags in those epochs.
        """
        if not self.recipe.patience:
            return False
        full_pixel_count = self.recipe.input_spec.pixel_count
        reduced_size_epoch_count = sum(spec.pixel_count < full_pixel_count for spec in self.phase.input_specs)
        lowest_loss_epoch = min(self.history, key=lambda epoch: epoch.val_loss)
        last_improvement = max(self.select_best_epoch().number, lowest_loss_epoch.number, reduced_size_epoch_count)
        return self.history[-1].number - last_improvement >= self.recipe.patience

    def _has_regressed(self) -> bool:
        """Return whether fine-tuning has made the validation score significantly worse than it was at epoch 0."""
        _, last_upper_bound = self._compute_score_interval(self.history[-1])
        return self.phase.is_fine_tuning and (self.history[0].val_top1 or 0) > last_upper_bound

    def _compute_score_interval(self, epoch: EpochMetrics) -> tuple[float, float]:
        return self.task.compute_validation_interval(epoch.val_top1 or 0)

    @cached_property
    def _float_val_outputs(self) -> Tensor | None:
        return predict_split(self.float_network, self.dataset.val, self.context.device) if self.float_network else None
