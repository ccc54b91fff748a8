"""The `Task` that assigns one class to each image."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from firmware_gen.model.model import Model
from firmware_gen.tasks.confidence_intervals import compute_wilson_interval
from firmware_gen.utils.arrays import Array
from firmware_gen.utils.terminal import print_status
from qat.data.augmentation.mixing import mix_batch
from qat.data.batches import DatasetSplit
from qat.layers import reset_classifier
from qat.models import build_network
from qat.quantization.network import QuantizedNetwork
from qat.runs.recipe import Recipe
from qat.tasks.base import Targets, Task
from qat.tasks.classification.confidence import fit_confidence
from qat.tasks.classification.linear_probe import fit_new_classifier, predict_out_of_fold_probabilities
from qat.tasks.classification.metrics import ClassificationScores
from qat.tasks.classification.ood_head import Confidence
from qat.tasks.classification.quality_checks import find_problems

DISTILLATION_TEMPERATURE = 2.0


class ClassificationTask(Task[Confidence, ClassificationScores]):
    """The network outputs [batch, classes] logits, and the validation score is top-1 accuracy."""

    def build_targets(self, soft_labels: Tensor | None = None, soft_label_weight: float = 0.0) -> Targets:
        """Return the smoothed target probabilities and the logit offsets, both [training images, classes].

        The offsets are the logit adjustment of Menon et al. (2021): the loss adds the log class prior of each image's
        source dataset to the logits. The offsets already account for each source's class frequencies, so the network
        gains nothing by recognizing which source an image comes from.
        """
        train_split = self.dataset.train
        probabilities = train_split.get_one_hot_labels(torch.arange(len(train_split)))
        if soft_labels is not None:
            probabilities = probabilities.lerp(soft_labels, soft_label_weight)
        class_prior = train_split.compute_class_prior(self.recipe.balance, self.recipe.source_correction)
        logit_offsets = (class_prior * train_split.class_count).log()
        return probabilities.lerp(class_prior, self.recipe.label_smoothing), logit_offsets

    def fit_soft_labels(self, teacher_features: Tensor) -> Tensor:
        train_split = self.dataset.train
        probabilities = predict_out_of_fold_probabilities(teacher_features, train_split)
        top1 = (probabilities.argmax(1) == train_split.class_indices).float().mean()
        print_status(f"The teacher's top-1 on the training images is {top1:.2%}.")
        return probabilities

    def augment_batch(
        self,
        images: Tensor,
        transforms: Tensor,
        targets: Targets,
        spatial_tensors: Sequence[Tensor] = (),
        global_tensors: Sequence[Tensor] = (),
    ) -> Targets:
        """Apply CutMix or MixUp in place. The geometric `transforms` are unused: they do not change a class."""
        mix_batch(self.recipe.augmentation, [images, *spatial_tensors], [*targets, *global_tensors])
        return targets

    def build_network(self, recipe: Recipe) -> nn.Module:
        return build_network(recipe, len(self.dataset.labels))

    def reset_head(self, network: nn.Module) -> None:
        reset_classifier(network)

    def fit_head(self, network: nn.Module, device: torch.device) -> None:
        fit_new_classifier(network, self.dataset.train, device)

    def compute_loss(self, outputs: Tensor, targets: Targets) -> Tensor:
        probabilities, logit_offsets = targets
        return functional.cross_entropy(outputs + logit_offsets, probabilities)

    def compute_distillation_loss(self, outputs: Tensor, teacher_outputs: Tensor) -> Tensor:
        """Return the KL divergence between the two softmax distributions at DISTILLATION_TEMPERATURE."""
        student, teacher = (
            (logits.float() / DISTILLATION_TEMPERATURE).log_softmax(1) for logits in (outputs, teacher_outputs)
        )
        return functional.kl_div(student, teacher, reduction="batchmean", log_target=True) * DISTILLATION_TEMPERATURE**2

    def score_validation_outputs(self, outputs: Tensor) -> tuple[Tensor, float]:
        class_indices = self.dataset.val.class_indices
        correct_count = int((outputs.argmax(1) == class_indices).sum())
        return functional.cross_entropy(outputs, class_indices), correct_count / len(self.dataset.val)

    def compute_validation_interval(self, score: float) -> tuple[float, float]:
        image_count = len(self.dataset.val)
        return compute_wilson_interval(round(score * image_count), image_count)

    def fit_postprocessing(self, network: QuantizedNetwork, device: torch.device) -> Confidence:
        return fit_confidence(network, self.dataset, self.recipe, device)

    def decode_outputs(self, outputs: Tensor) -> Array:
        return outputs.argmax(1).numpy()

    def score_model_outputs(
        self, model: Model, split: DatasetSplit, outputs: Iterable[bytes], variants: Mapping[str, Array]
    ) -> ClassificationScores:
        return ClassificationScores.from_outputs(model, split.images, outputs, variants)

    def find_problems(self, test_scores: ClassificationScores, val_scores: ClassificationScores) -> list[str]:
        train_counts = Counter(image.label for image in self.dataset.train.images)
        return find_problems(test_scores, val_scores, train_counts, self.recipe)
