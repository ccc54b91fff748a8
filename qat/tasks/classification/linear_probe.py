"""Linear probes: logistic regressions on frozen features.

They initialize a new classifier, produce a teacher's soft labels, and fit the out-of-distribution head.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qat.data.batches import DatasetSplit
from qat.layers import flatten_positions, get_classifier
from qat.tasks.base import predict_split

MAX_CLASSIFIER_IMAGE_COUNT = 2048
CLASSIFIER_L2_PENALTY, SOFT_LABEL_L2_PENALTY = 100.0, 20.0
FOLD_COUNT = 5


class LinearProbe(NamedTuple):
    """The float64 parameters of `logits = features @ weight.T + bias`."""

    # [rows, channels] and [rows]. A probe for two classes has only one row, the log odds of the second class.
    weight: Tensor
    bias: Tensor
    # The class index of each row.
    class_indices: Tensor


def fit_linear_probe(features: Tensor, targets: Tensor, l2_penalty: float, max_iterations: int) -> LinearProbe:
    """Fit a probe on the [images, channels] `features`. `l2_penalty` applies to features with a mean variance of 1."""
    features = features.double()
    # All channels share one scale. Otherwise an almost constant channel would get a weight too large for int8.
    mean, scale = features.mean(0), features.var(0).mean().sqrt() + 1e-6
    regression = _fit_logistic_regression((features - mean) / scale, targets, l2_penalty, max_iterations)
    weight = torch.from_numpy(regression.coef_) / scale
    bias = torch.from_numpy(regression.intercept_) - weight @ mean
    return LinearProbe(weight, bias, torch.from_numpy(regression.classes_[-len(weight) :]))


@torch.no_grad()
def fit_new_classifier(network: nn.Module, train_split: DatasetSplit, device: torch.device) -> None:
    """Fit a linear probe as the classifier of `network`, if that layer is an all-zero linear layer or 1x1 convolution.

    The first fine-tuning steps then preserve the pretrained features, and `--epochs 0` gives a usable model.
    """
    classifier = get_classifier(network)
    if classifier is None or not isinstance(classifier.weight, nn.Parameter):
        return
    if classifier.weight.any() or classifier.weight[0].numel() != classifier.weight.shape[1]:
        return
    feature_batches: list[Tensor] = []

    def record_features(_layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        feature_batches.append(flatten_positions(classifier, inputs[0]).mean(1).cpu())

    image_count = min(len(train_split), MAX_CLASSIFIER_IMAGE_COUNT)
    sample_indices = torch.linspace(0, len(train_split) - 1, image_count).round().long()
    with classifier.register_forward_pre_hook(record_features):
        predict_split(network.to(device), train_split, device, sample_indices)
    features, class_indices = torch.cat(feature_batches), train_split.class_indices[sample_indices]
    if len(features) != image_count or len(set(class_indices.tolist())) < 2:
        return
    probe = fit_linear_probe(features, class_indices, CLASSIFIER_L2_PENALTY, max_iterations=300)
    weight = probe.weight.view(len(probe.weight), *classifier.weight.shape[1:])
    classifier.weight[probe.class_indices] = weight.to(classifier.weight)
    if classifier.bias is not None:
        classifier.bias[probe.class_indices] = probe.bias.to(classifier.bias)


def predict_out_of_fold_probabilities(features: Tensor, split: DatasetSplit) -> Tensor:
    """Return the [images, classes] probabilities of `split`, by stratified cross-validation on its `features`.

    Each image is predicted by a probe that was not fitted on that image. Otherwise it would just get its own label.
    """
    class_indices = split.class_indices
    probabilities = split.get_one_hot_labels(torch.arange(len(split)))
    fold_indices = class_indices.argsort(stable=True).argsort() % FOLD_COUNT
    for fold_index in set(fold_indices.tolist()):
        is_held_out = fold_indices == fold_index
        fitted_features, fitted_classes = features[~is_held_out], class_indices[~is_held_out]
        # If this fold holds a class's only image, the probe cannot learn that class. The fold keeps its one-hot labels.
        if len(set(fitted_classes.tolist())) == split.class_count:
            regression = _fit_logistic_regression(
                fitted_features, fitted_classes, SOFT_LABEL_L2_PENALTY, max_iterations=500
            )
            probabilities[is_held_out] = torch.from_numpy(regression.predict_proba(features[is_held_out])).float()
    return probabilities


def _fit_logistic_regression(features: Tensor, targets: Tensor, l2_penalty: float, max_iterations: int) -> Any:
    """Return a class-balanced scikit-learn `LogisticRegression` that is fitted to `targets`."""
    from sklearn.linear_model import LogisticRegression  # The import takes about a second.

    return LogisticRegression(alpha=l2_penalty, class_weight="balanced", max_iter=max_iterations).fit(features, targets)
