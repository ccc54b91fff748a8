"""The `Task` interface, through which the trainers and the pipeline stay independent of what is being learned."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from firmware_gen.model.model import Model
from firmware_gen.utils.arrays import Array
from qat.data.batches import DatasetSplit, normalize_pixels
from qat.data.dataset import Dataset
from qat.quantization.network import QuantizedNetwork
from qat.runs.recipe import Recipe

# Tensors with one row per image. Each task defines their meaning. A row of zeros must contribute no loss.
Targets = Sequence[Tensor]


class Task[Postprocessing = Any, Scores = Any](ABC):
    """A supervised learning problem on one dataset.

    `Postprocessing` is what the task fits after training and exports with the model. `Scores` holds the predictions
    for one dataset split, from which the task's metrics are computed.
    """

    def __init__(self, dataset: Dataset, recipe: Recipe) -> None:
        self.dataset, self.recipe = dataset, recipe

    # Targets

    @abstractmethod
    def build_targets(self, soft_labels: Tensor | None = None, soft_label_weight: float = 0.0) -> Targets:
        """Return the targets of all training images, with any `soft_labels` blended in at `soft_label_weight`."""

    @abstractmethod
    def fit_soft_labels(self, teacher_features: Tensor) -> Tensor:
        """Return soft labels for `build_targets`, from a teacher's [training images, channels] global features."""

    @abstractmethod
    def augment_batch(
        self,
        images: Tensor,
        transforms: Tensor,
        targets: Targets,
        spatial_tensors: Sequence[Tensor] = (),
        global_tensors: Sequence[Tensor] = (),
    ) -> Targets:
        """Return `targets` updated for `images`, to which the affine `transforms` have been applied.

        A task may also mix the images of the batch in place. It must then mix the NHWC `spatial_tensors` and the
        per-image `global_tensors` in the same way.
        """

    # Head

    @abstractmethod
    def build_network(self, recipe: Recipe) -> nn.Module:
        """Return the network `recipe.model` with this task's head."""

    @abstractmethod
    def reset_head(self, network: nn.Module) -> None:
        """Discard the weights of a head that was trained for other labels."""

    @abstractmethod
    def fit_head(self, network: nn.Module, device: torch.device) -> None:
        """If the head has been reset, fit it on the frozen features of the training images. Otherwise do nothing."""

    # Loss

    @abstractmethod
    def compute_loss(self, outputs: Tensor, targets: Targets) -> Tensor:
        """Return the scalar training loss of one batch."""

    @abstractmethod
    def compute_distillation_loss(self, outputs: Tensor, teacher_outputs: Tensor) -> Tensor:
        """Return the scalar distance between a student's and a teacher's outputs."""

    @abstractmethod
    def score_validation_outputs(self, outputs: Tensor) -> tuple[Tensor, float]:
        """Return the loss and the score, from 0 to 1, of a network's `outputs` for the whole validation split."""

    @abstractmethod
    def compute_validation_interval(self, score: float) -> tuple[float, float]:
        """Return the 95% confidence interval of a validation `score`."""

    # Postprocessing

    @abstractmethod
    def fit_postprocessing(self, network: QuantizedNetwork, device: torch.device) -> Postprocessing:
        """Fit the parameters that turn the outputs of the trained `network` into predictions."""

    @abstractmethod
    def decode_outputs(self, outputs: Tensor) -> Array:
        """Return one prediction per image from the outputs of a PyTorch network."""

    # Metrics

    @abstractmethod
    def score_model_outputs(
        self, model: Model, split: DatasetSplit, outputs: Iterable[bytes], variants: Mapping[str, Array]
    ) -> Scores:
        """Return the scores of the integer `model`, from its raw `outputs` for each image of `split`.

        `variants` maps the names of other forms of the model, such as "float", to their predictions for comparison.
        """

    @abstractmethod
    def find_problems(self, test_scores: Scores, val_scores: Scores) -> list[str]:
        """Return the reasons why the trained model is unusable, each with a hint. A usable model has none."""


@torch.no_grad()
def predict_split(
    network: nn.Module, split: DatasetSplit, device: torch.device, sample_indices: Tensor | None = None
) -> Tensor:
    """Run `network` in evaluation mode on `sample_indices`, or on all of `split`. Return the outputs on the CPU."""
    network.eval()
    outputs = [
        network(normalize_pixels(split.read_pixels(batch_indices).to(device)))
        for batch_indices in split.split_into_batches(sample_indices, device)
    ]
    return torch.cat(outputs).cpu()
