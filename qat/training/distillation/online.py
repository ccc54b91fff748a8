"""Online distillation, for `--teacher-epochs` (Beyer et al., 2022).

The teacher is first fine-tuned on the task, and then runs on every augmented batch that the student sees. Because the
teacher labels each batch, the student can also learn from unlabeled images, and from crops for which the original
label is wrong.
"""

import torch
from torch import Tensor, nn

from firmware_gen.imaging.input_spec import InputSpec
from qat.data.augmentation.camera import apply_camera_corruptions
from qat.data.batches import INPUT_OFFSET, INPUT_SCALE, ConcatDataset, normalize_pixels
from qat.distributed import DistributedContext
from qat.runs.directory import RunDirectory
from qat.tasks.base import Task
from qat.training.distillation.student import DistillationTrainer
from qat.training.distillation.teacher import Teacher
from qat.training.distillation.teacher_cache import load_or_fit_projection
from qat.training.feature_maps import ImageFeatures
from qat.training.loader import RawBatch, SampleTable
from qat.training.phases import Phase, create_teacher_phase
from qat.training.supervised import LabeledBatch, SupervisedTrainer, TeacherTargets

# Scaling the logits raises the new head's effective learning rate far above that of the pretrained layers.
LOGIT_SCALE = 30.0
MAX_TEACHER_BATCH_SIZE = 128
# The number of `--unlabelled` and `--unknown` (out-of-distribution) images in an epoch, per labeled image.
UNLABELED_RATIO, UNKNOWN_RATIO = 0.3, 0.1


class FineTunedTeacher(nn.Module):
    """A teacher with a linear classifier on its global features."""

    def __init__(self, teacher: Teacher, class_count: int) -> None:
        super().__init__()
        self.teacher = teacher
        global_features, _ = teacher(torch.zeros(2, teacher.input_size, teacher.input_size, 3))
        self.head = nn.Linear(global_features.shape[1], class_count)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        # DistributedDataParallel rejects trainable parameters that get no gradient, such as a mask token.
        global_features.sum().backward()
        for parameter in teacher.parameters():
            parameter.requires_grad_(parameter.grad is not None)
        teacher.zero_grad()

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits of `images`, which are normalized for the student."""
        return self.compute_logits_and_features(images / INPUT_SCALE + INPUT_OFFSET)[0]

    def compute_logits_and_features(self, pixels: Tensor) -> tuple[Tensor, ImageFeatures]:
        """Run the teacher on `pixels`, whose values are from 0 to 255."""
        features = self.teacher(pixels)
        return LOGIT_SCALE * self.head(features.global_features), features


def fine_tune_teacher(run: RunDirectory, task: Task, context: DistributedContext) -> FineTunedTeacher:
    """Return the run's teacher, trained on `task` and then frozen."""
    recipe = run.settings.recipe
    model = FineTunedTeacher(Teacher(str(recipe.teacher), recipe.teacher_size), len(task.dataset.labels))
    batch_size = min(recipe.batch_size, MAX_TEACHER_BATCH_SIZE)
    overrides = {"model": recipe.teacher, "optimizer": "adamw", "batch_size": batch_size, "coarse_activations": False}
    trainer = SupervisedTrainer(model, create_teacher_phase(recipe), recipe.model_copy(update=overrides), task, context)
    trainer.fit(run.get_checkpoint_path("teacher"))
    model.teacher.freeze(context.device)
    return model.eval()


class OnlineDistillationTrainer(DistillationTrainer):
    def __init__(
        self, network: nn.Module, phase: Phase, run: RunDirectory, task: Task, context: DistributedContext
    ) -> None:
        recipe, dataset = run.settings.recipe, task.dataset
        self.fine_tuned_teacher = fine_tune_teacher(run, task, context)
        sources = [(dataset.unlabelled, UNLABELED_RATIO), (dataset.unknown, UNKNOWN_RATIO)]
        self.combined_dataset = ConcatDataset(dataset.train, [(cache, ratio) for cache, ratio in sources if cache])
        epoch_indices = self.combined_dataset.sample_epoch(recipe.balance, torch.Generator().manual_seed(recipe.seed))
        self.projection = load_or_fit_projection(
            run.teacher_cache,
            self.fine_tuned_teacher.teacher,
            lambda indices: self.combined_dataset.read_pixels(epoch_indices[indices]),
            len(epoch_indices),
            context,
        )
        super().__init__(network, phase, recipe, task, context, self.projection, len(epoch_indices))

    def sample_epoch(self, generator: torch.Generator) -> Tensor:
        return self.combined_dataset.sample_epoch(self.recipe.balance, generator)

    def create_sample_table(self) -> SampleTable:
        # Unlabeled images have sample indices beyond the labeled ones, and share an appended row of zeros.
        targets = [torch.cat([target, torch.zeros_like(target[:1])]) for target in self.task.build_targets()]

        def read_rows(indices: Tensor) -> RawBatch:
            target_indices = indices.clamp(max=len(self.dataset.train))
            return self.combined_dataset.read_pixels(indices), *(target[target_indices] for target in targets)

        return SampleTable(read_rows, len(self.combined_dataset), self.context.device)

    @torch.no_grad()
    def prepare_batch(self, raw_batch: RawBatch, input_spec: InputSpec) -> LabeledBatch:
        # The teacher sees the images without camera corruptions, so the student learns to ignore those.
        clean_images, transforms, _, targets = self.sample_views(raw_batch, input_spec, camera_probability=0)
        images = clean_images.clone()
        apply_camera_corruptions(images, self.recipe.augmentation.camera)
        augmented_targets = self.task.augment_batch(images, transforms, targets, [clean_images])
        logits, features = self.fine_tuned_teacher.compute_logits_and_features(clean_images)
        teacher_targets = TeacherTargets(self.projection.project_features(features), logits)
        return LabeledBatch(normalize_pixels(images), augmented_targets, teacher_targets)
