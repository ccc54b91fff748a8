"""The schedule of each training phase: its number of epochs, image sizes and learning rates."""

import math
from dataclasses import dataclass

from firmware_gen.imaging.input_spec import InputSpec
from qat.models import ARCHITECTURES, find_architecture
from qat.runs.recipe import Recipe


@dataclass(frozen=True)
class DefaultEpochCount:
    """A phase's default length: enough epochs to process about `total_images`, within bounds."""

    total_images: int
    min_epochs: int
    max_epochs: int

    def compute_epoch_count(self, requested_epochs: int | None, images_per_epoch: int) -> int:
        if requested_epochs is not None:
            return requested_epochs
        return min(self.max_epochs, max(self.min_epochs, round(self.total_images / images_per_epoch)))


# Float training has one budget for each source of initial weights: random initialization, a backbone from
# `qat pretrain`, an earlier training run, or a third-party pretrained network.
FROM_SCRATCH_BUDGET = DefaultEpochCount(160_000, 10, 100)
FROM_BACKBONE_BUDGET = DefaultEpochCount(160_000, 10, 45)
FROM_RUN_BUDGET = DefaultEpochCount(8_000, 5, 40)
FROM_PRETRAINED_BUDGET = DefaultEpochCount(12_000, 10, 80)
PRETRAINING_BUDGET = DefaultEpochCount(10_000_000, 10, 100)
QAT_BUDGET = DefaultEpochCount(4_000, 1, 3)
QAT_LEARNING_RATE = 1e-4
# Weights with at most MAX_LOW_BITS bits need a longer QAT phase and a higher learning rate.
MAX_LOW_BITS = 5
LOW_BIT_QAT_BUDGET = DefaultEpochCount(40_000, 2, 25)
LOW_BIT_QAT_LEARNING_RATE = 6e-4

# Progressive resizing in float training: (progress after which the stage applies, fraction of the full image size).
RESIZING_STAGES = ((0.0, 0.5), (0.7, 0.75), (0.85, 1.0))
# Progressive resizing never reduces the longer side of an image below this size, in pixels.
MIN_STAGE_SIZE = 128
# Pretraining scales images by PRETRAINING_WARMUP_SCALE until its progress (0 to 1) reaches PRETRAINING_WARMUP_END.
PRETRAINING_WARMUP_END, PRETRAINING_WARMUP_SCALE = 0.4, 2 / 3
# From progress PRETRAINING_MULTISCALE_START on, pretraining cycles through the image scales PRETRAINING_SCALES. The
# last epoch uses the first scale, the second-to-last epoch uses the second, and so on.
PRETRAINING_MULTISCALE_START, PRETRAINING_SCALES = 0.82, (1.0, 4 / 3, 1.0, 5 / 3)


@dataclass(frozen=True, kw_only=True)
class Phase:
    # The name is also part of each epoch's random seed.
    name: str
    # The training image size of each epoch.
    input_specs: tuple[InputSpec, ...]
    learning_rate: float
    final_learning_rate: float = 0.0
    # The shape of the decay after the warmup: "linear" or "cosine".
    schedule: str
    warmup_fraction: float
    weight_decay: float = 0.0
    # The fraction of the supervision that comes from a teacher instead of the labels.
    distillation_weight: float = 0.0
    is_quantized: bool = False
    # Whether the network is already trained, in which case the phase must not reduce its accuracy.
    is_fine_tuning: bool = False
    # Whether AdamW scales each weight tensor's learning rate by that tensor's root mean square.
    scale_learning_rate: bool = False

    @property
    def epochs(self) -> int:
        return len(self.input_specs)

    def compute_learning_rate(self, progress: float) -> float:
        """Return the learning rate at `progress`, which runs from 0 to 1 over the phase."""
        if progress < self.warmup_fraction:
            return self.learning_rate * progress / self.warmup_fraction
        decay_progress = (progress - self.warmup_fraction) / (1 - self.warmup_fraction)
        factor = (1 + math.cos(math.pi * decay_progress)) / 2 if self.schedule == "cosine" else 1 - decay_progress
        return self.final_learning_rate + (self.learning_rate - self.final_learning_rate) * factor


def create_float_phase(
    recipe: Recipe, image_count: int, budget: DefaultEpochCount = FROM_SCRATCH_BUDGET, *, is_fine_tuning: bool = False
) -> Phase:
    epochs = budget.compute_epoch_count(recipe.epochs, image_count)
    input_specs = tuple(_compute_progressive_spec(recipe, (epoch_index + 1) / epochs) for epoch_index in range(epochs))
    # A short run gets a lower learning rate: the first Adam or Muon updates have full magnitude even if the gradient
    # is mostly noise, and a short run cannot recover from them. A run is short below `full_rate_steps` steps.
    step_count = epochs * max(1, image_count // recipe.batch_size)
    rate_factor = min(1.0, math.sqrt(step_count / recipe.full_rate_steps))
    return Phase(
        name="float",
        input_specs=input_specs,
        learning_rate=recipe.learning_rate * rate_factor,
        final_learning_rate=recipe.final_learning_rate,
        schedule=recipe.schedule,
        warmup_fraction=recipe.warmup,
        weight_decay=recipe.weight_decay,
        distillation_weight=recipe.teacher_distillation if recipe.teacher else 0.0,
        is_fine_tuning=is_fine_tuning,
        scale_learning_rate=recipe.scale_learning_rate,
    )


def create_pretraining_phase(recipe: Recipe, image_count: int) -> Phase:
    """Return a phase that starts on small images for speed, and ends on several sizes.

    The final sizes let the backbone be fine-tuned at any input size.
    """
    epochs = PRETRAINING_BUDGET.compute_epoch_count(recipe.epochs, image_count)
    return Phase(
        name="pretraining",
        input_specs=tuple(_compute_pretraining_spec(recipe, epoch_index, epochs) for epoch_index in range(epochs)),
        learning_rate=recipe.learning_rate,
        final_learning_rate=recipe.final_learning_rate,
        schedule=recipe.schedule,
        warmup_fraction=recipe.warmup,
        weight_decay=recipe.weight_decay,
        distillation_weight=1.0,
    )


def create_qat_phase(recipe: Recipe, image_count: int) -> Phase:
    is_low_bit = recipe.bits <= MAX_LOW_BITS
    epochs = (LOW_BIT_QAT_BUDGET if is_low_bit else QAT_BUDGET).compute_epoch_count(recipe.qat_epochs, image_count)
    return Phase(
        name="qat",
        input_specs=(recipe.input_spec,) * epochs,
        learning_rate=recipe.qat_learning_rate or (LOW_BIT_QAT_LEARNING_RATE if is_low_bit else QAT_LEARNING_RATE),
        schedule=recipe.schedule,
        warmup_fraction=recipe.warmup,
        distillation_weight=recipe.qat_distillation,
        is_quantized=True,
    )


def create_teacher_phase(recipe: Recipe) -> Phase:
    """Return the phase that fine-tunes the teacher for `--teacher-epochs`."""
    return Phase(
        name="teacher",
        input_specs=(recipe.input_spec,) * recipe.teacher_epochs,
        learning_rate=recipe.teacher_learning_rate,
        schedule="linear",
        warmup_fraction=0.1,
    )


def _uses_progressive_sizes(recipe: Recipe) -> bool:
    # An imported network may accept only one input size.
    return recipe.progressive_sizes and recipe.model in ARCHITECTURES


def _compute_progressive_spec(recipe: Recipe, progress: float) -> InputSpec:
    if not _uses_progressive_sizes(recipe):
        return recipe.input_spec
    scale = max(stage_scale for stage_start, stage_scale in RESIZING_STAGES if progress > stage_start)
    sizes, full_size = find_architecture(recipe.model).sizes, recipe.input_spec.longer_side
    stage_size = math.ceil(max(MIN_STAGE_SIZE, scale * full_size) / sizes.step) * sizes.step
    return recipe.scale_input(min(full_size, stage_size), sizes).input_spec


def _compute_pretraining_spec(recipe: Recipe, epoch_index: int, epochs: int) -> InputSpec:
    scale = 1.0
    if _uses_progressive_sizes(recipe):
        if epoch_index < PRETRAINING_WARMUP_END * epochs:
            scale = PRETRAINING_WARMUP_SCALE
        elif epoch_index >= PRETRAINING_MULTISCALE_START * epochs:
            scale = PRETRAINING_SCALES[(epochs - 1 - epoch_index) % len(PRETRAINING_SCALES)]
    sizes, target_size = find_architecture(recipe.model).sizes, scale * recipe.input_spec.longer_side
    return recipe.scale_input(min(sizes, key=lambda size: abs(size - target_size)), sizes).input_spec
