"""Determines which class each output of a training run's model represents."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.stats import binom

from firmware_gen.utils.arrays import Array
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.terminal import print_status
from qat.data.batches import DatasetSplit
from qat.data.dataset import open_dataset
from qat.models import build_network
from qat.runs.directory import RunDirectory, RunSettings
from qat.runs.init_checkpoint import find_init_checkpoint
from qat.tasks.base import predict_split
from qat.training.loaded_weights import LoadedWeights, read_metadata_labels

# `require_best_class_order` samples about this many images per split (val and train), and at least this many per class.
CHECK_IMAGE_COUNT, MIN_IMAGES_PER_CLASS = 200, 4
SIGNIFICANCE_LEVEL = 0.01
# A class order is plausible only if it maps at least this fraction of the classes to the output that the network
# predicts most often for that class.
MIN_MATCHED_FRACTION = 0.7
MAX_LISTED_LABELS = 20


def resolve_class_order(
    settings: RunSettings, labels: list[str], loaded_weights: LoadedWeights
) -> tuple[RunSettings, bool]:
    """Return `settings` with the class order from `--labels`, the `--init` checkpoint or the model's metadata.

    The second result is True if a pretrained classifier's order is unknown. The caller must then call
    `require_best_class_order`.
    """
    recipe = settings.recipe
    if recipe.labels is not None:
        _require_same_classes(recipe.labels, labels)
        return settings, False
    if settings.init:
        declared_labels: Sequence[str] | None = find_init_checkpoint(settings.init).settings.recipe.labels
    elif loaded_weights.has_classifier:
        if not (declared_labels := read_metadata_labels(recipe.model, labels)):
            return settings, True
    else:
        return settings, False
    if declared_labels and sorted(declared_labels) == labels:
        origin = settings.init or f"the metadata of {recipe.model}"
        print_status(f"Class order, from {origin}: {_format_labels(declared_labels)}.")
        return replace(settings, recipe=recipe.model_copy(update={"labels": tuple(declared_labels)})), False
    if declared_labels and not settings.init:
        print_status(
            f"The metadata of {recipe.model} names other classes than --data ({_format_labels(declared_labels)}), so a "
            "new classifier is fitted. To keep the trained one, pass --labels with the names that --data uses."
        )
    return settings, False


def require_best_class_order(run: RunDirectory) -> None:
    """Reject a pretrained classifier whose accuracy is significantly higher with a non-alphabetical class order."""
    dataset = open_dataset(run)
    network = build_network(run.resolve_network_copy(run.settings.recipe), len(dataset.labels))
    # The val split alone may be too small to show a difference. This run has not trained yet, so the train split
    # is sampled too.
    samples = [(split, _sample_per_class(split)) for split in (dataset.val, dataset.train)]
    logits = torch.cat([predict_split(network, split, torch.device("cpu"), indices) for split, indices in samples])
    predictions = logits.argmax(1).numpy()
    targets = torch.cat([split.class_indices[indices] for split, indices in samples]).numpy()
    if (order := find_better_order(predictions, targets, len(dataset.labels))) is not None:
        raise InputError(
            f"{run.settings.recipe.model} does not specify its class order, and alphabetical order does not fit: "
            f"it gives {np.mean(predictions == targets):.1%} top-1 on {len(targets):,} val and train images, where the "
            f"order {_format_labels([dataset.labels[index] for index in order])} gives "
            f"{np.mean(order[predictions] == targets):.1%}. Pass --labels FILE, with one class name per line in the "
            "order of the network's outputs."
        )
    print_status("The network does not specify its class order. Using alphabetical order: no other is clearly better.")


def find_better_order(predictions: Array, targets: Array, class_count: int) -> Array | None:
    """Return the class index of each output, or None if no plausible mapping is better than the identity mapping.

    The comparison is an exact McNemar test. It uses two-fold cross-validation, because a mapping can win by chance on
    the images that it was fitted to.
    """
    in_first_fold = np.zeros(len(targets), bool)
    in_first_fold[np.argsort(targets, kind="stable")[::2]] = True
    remapped = np.empty_like(predictions)
    for fold in (in_first_fold, ~in_first_fold):
        remapped[fold] = _fit_order(predictions[~fold], targets[~fold], class_count)[predictions[fold]]
    gained_count = np.sum((remapped == targets) & (predictions != targets))
    lost_count = np.sum((remapped != targets) & (predictions == targets))
    p_value = binom.sf(gained_count - 1, gained_count + lost_count, 0.5)
    order = _fit_order(predictions, targets, class_count)
    # A network that was trained for an unrelated task can also gain accuracy from a permutation. Such a network
    # predicts the same output for many classes, so MIN_MATCHED_FRACTION rules it out.
    recalls = _compute_recalls(predictions, targets, class_count)[np.argsort(order)]
    matched_fraction = np.mean(recalls.diagonal() == recalls.max(0))
    return order if p_value < SIGNIFICANCE_LEVEL and matched_fraction >= MIN_MATCHED_FRACTION else None


def _fit_order(predictions: Array, targets: Array, class_count: int) -> Array:
    """Return the permutation with the highest mean recall. Ties go to the identity."""
    recalls = _compute_recalls(predictions, targets, class_count) + 1e-9 * np.eye(class_count)
    order: Array = linear_sum_assignment(recalls, maximize=True)[1]
    return order


def _compute_recalls(predictions: Array, targets: Array, class_count: int) -> Array:
    """Return [output, class]: the fraction of the class's images that get that output."""
    recalls = np.zeros((class_count, class_count))
    np.add.at(recalls, (predictions, targets), 1 / np.bincount(targets)[targets])
    return recalls


def _sample_per_class(split: DatasetSplit) -> torch.Tensor:
    images_per_class = max(MIN_IMAGES_PER_CLASS, CHECK_IMAGE_COUNT // split.class_count)
    shuffled_indices = torch.randperm(len(split), generator=torch.Generator().manual_seed(0))
    return torch.cat(
        [
            shuffled_indices[split.class_indices[shuffled_indices] == index][:images_per_class]
            for index in range(split.class_count)
        ]
    )


def _require_same_classes(requested_labels: Sequence[str], labels: Sequence[str]) -> None:
    differences = {
        "Missing": set(labels) - set(requested_labels),
        "Not in --data": set(requested_labels) - set(labels),
        "Repeated": {label for label, count in Counter(requested_labels).items() if count > 1},
    }
    if details := [f"{title}: {_format_labels(sorted(names))}." for title, names in differences.items() if names]:
        raise InputError(f"--labels must name each class of --data exactly once. {' '.join(details)}")


def _format_labels(labels: Collection[str]) -> str:
    label_list = ", ".join(map(repr, list(labels)[:MAX_LISTED_LABELS]))
    return label_list + (f" and {len(labels) - MAX_LISTED_LABELS:,} more" if len(labels) > MAX_LISTED_LABELS else "")
