"""Fits a trained network's softmax temperature and its out-of-distribution (OOD) head. The network is not changed."""

import torch
from torch import Tensor
from torch.nn import functional

from qat.data.dataset import Dataset
from qat.quantization.network import QuantizedNetwork
from qat.runs.recipe import Recipe
from qat.tasks.classification.ood_features import concatenate_features, extract_features
from qat.tasks.classification.ood_fitting import fit_ood_head
from qat.tasks.classification.ood_head import Confidence

# The range is wide because a briefly trained network can rank classes correctly with logit differences near 0.01.
CANDIDATE_TEMPERATURES = torch.logspace(-3, 2, 201)


@torch.no_grad()
def fit_confidence(network: QuantizedNetwork, dataset: Dataset, recipe: Recipe, device: torch.device) -> Confidence:
    """Fit the OOD head on the training and validation splits, and the temperature on the validation split."""
    torch.manual_seed(recipe.seed)
    network.eval()
    val_batches = map(dataset.val.read_pixels, dataset.val.split_into_batches())
    val_features = concatenate_features(extract_features(network, pixels.to(device)) for pixels in val_batches)
    # With 0 epochs of float training, the logits come from the pretrained weights.
    temperature = fit_temperature(val_features.logits, dataset.val.class_indices, is_pretrained=recipe.epochs == 0)
    return Confidence(temperature, fit_ood_head(network, dataset, recipe, device, val_features).output)


def fit_temperature(logits: Tensor, class_indices: Tensor, is_pretrained: bool = False) -> float:
    """Return the softmax temperature with the lowest cross-entropy on validation `logits` (Guo et al., 2017).

    As in Platt scaling, the targets are smoothed as if the split had about one misclassified image. Otherwise a small
    split with no errors would give probabilities of 1. If `is_pretrained` is set and the split has no errors, nothing
    shows that the model is overconfident, so the temperature is capped at 1.
    """
    error_rate = (1 - 1 / logits.shape[1]) / (len(class_indices) + 2)
    losses = [
        _compute_smoothed_loss(logits / temperature, class_indices, error_rate)
        for temperature in CANDIDATE_TEMPERATURES
    ]
    best_temperature = float(CANDIDATE_TEMPERATURES[torch.stack(losses).argmin()])
    has_no_errors = torch.equal(logits.argmax(1), class_indices)
    return min(best_temperature, 1.0) if is_pretrained and has_no_errors else best_temperature


def _compute_smoothed_loss(logits: Tensor, class_indices: Tensor, error_rate: float) -> Tensor:
    """Return the cross-entropy for targets that put `error_rate` on all wrong classes combined.

    Ordinary label smoothing would give each wrong class an equal target. A class with a very low logit would then have
    a large loss, and would raise the fitted temperature.
    """
    log_probabilities = logits.log_softmax(1)
    log_error_probabilities = log_probabilities.scatter(1, class_indices[:, None], -torch.inf).logsumexp(1)
    return functional.nll_loss(log_probabilities, class_indices).lerp(-log_error_probabilities.mean(), error_rate)
