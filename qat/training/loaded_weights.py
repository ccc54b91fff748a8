"""Detects whether an imported network loads pretrained weights, and reads the class names in its metadata."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from qat.layers import BATCH_NORM_LAYERS, get_classifier
from qat.models import ARCHITECTURES, build_network, find_architecture
from qat.models.catalog import is_custom_network, is_onnx_network, is_timm_network
from qat.models.from_onnx import read_onnx_labels
from qat.models.from_timm import read_timm_labels
from qat.runs.recipe import Recipe

# A fixed filter, such as an identity, a blur or a Sobel kernel, has fewer distinct values than this.
MIN_TRAINED_VALUE_COUNT = 16
RANDOM_OPERATORS = frozenset({"uniform_", "normal_", "normal", "rand", "randn", "rand_like", "randn_like"})
# The name that exporters write for an unnamed class, such as "LABEL_0".
PLACEHOLDER_LABEL = re.compile(r"(label|class)?\d+")


@dataclass(frozen=True)
class LoadedWeights:
    is_pretrained: bool
    # Whether the loaded weights include a classifier with one output for each class.
    has_classifier: bool


def detect_loaded_weights(recipe: Recipe, class_count: int) -> LoadedWeights:
    """Return which pretrained weights `recipe.model` loads when it is built for `class_count` classes."""
    if is_custom_network(recipe.model):
        return _detect_module_weights(recipe, class_count)
    if recipe.model in ARCHITECTURES or not find_architecture(recipe.model).is_pretrained():
        return LoadedWeights(is_pretrained=False, has_classifier=False)
    # The timm and ONNX importers replace a classifier that does not fit `class_count` with one that is all zeros.
    classifier = get_classifier(_build_with_seed(recipe, class_count, 0))
    return LoadedWeights(is_pretrained=True, has_classifier=classifier is None or bool(classifier.weight.any()))


def read_metadata_labels(model: str, labels: Sequence[str]) -> list[str] | None:
    """Return the class names in the metadata of `model`, in output order, spelled as in `labels` where they match.

    Return None if the metadata does not name `len(labels)` classes.
    """
    read_labels = read_onnx_labels if is_onnx_network(model) else read_timm_labels if is_timm_network(model) else None
    if not (names := read_labels and read_labels(model)):
        return None
    spellings = {_normalize_label(label): label for label in labels}
    names = [name if name in labels else spellings.get(_normalize_label(name), name) for name in names]
    if len(names) == 1 and len(labels) == 2 and names[0] in labels:
        # A single sigmoid output names only its positive class, which is imported as output 1.
        return [*(set(labels) - {names[0]}), names[0]]
    has_placeholders = all(PLACEHOLDER_LABEL.fullmatch(_normalize_label(name)) for name in names)
    if len(names) != len(labels) or (has_placeholders and sorted(names) != sorted(labels)):
        return None
    return names


def _normalize_label(label: str) -> str:
    return re.sub(r"[\s_-]", "", label.casefold())


def _detect_module_weights(recipe: Recipe, class_count: int) -> LoadedWeights:
    """Build the custom module with two seeds. A weight that is equal in both builds was loaded, not initialized."""
    network = _build_with_seed(recipe, class_count, 0)
    other_network = _build_with_seed(recipe, class_count, 1, _ShiftRandomValues())  # type: ignore[no-untyped-call]
    has_trained_layer = any(
        weight.ndim > 1 and _count_invariant_values(weight, other_weight) >= MIN_TRAINED_VALUE_COUNT
        for weight, other_weight in zip(_list_weights(network), _list_weights(other_network), strict=False)
    )
    # Nonzero running means are not enough: a constructor that runs the network to infer a shape sets them too.
    # Means that are set in that way differ between the two seeds, whereas loaded means are equal.
    has_trained_norm = any(
        mean.any() and torch.equal(mean, other_mean)
        for mean, other_mean in zip(_list_running_means(network), _list_running_means(other_network), strict=False)
    )
    is_pretrained = has_trained_layer or has_trained_norm
    classifier, other_classifier = get_classifier(network), get_classifier(other_network)
    if classifier is None or other_classifier is None:
        return LoadedWeights(is_pretrained, has_classifier=is_pretrained)
    has_classifier = _count_invariant_values(classifier.weight, other_classifier.weight) > 1
    return LoadedWeights(is_pretrained or has_classifier, has_classifier)


def _list_weights(network: nn.Module) -> list[Tensor]:
    """Return the parameters with "weight" in their name.

    Other parameters, such as a sinusoidal position embedding, are often computed by a formula and would look loaded.
    """
    return [parameter for name, parameter in network.named_parameters() if "weight" in name]


def _list_running_means(network: nn.Module) -> list[Tensor]:
    means = (layer.running_mean for layer in network.modules() if isinstance(layer, BATCH_NORM_LAYERS))
    return [mean for mean in means if mean is not None]


def _count_invariant_values(weight: Tensor, other_weight: Tensor) -> int:
    """Return the number of distinct values in `weight` if it equals `other_weight`, and 0 otherwise."""
    return len(weight.detach().unique()) if torch.equal(weight, other_weight) else 0  # type: ignore[no-untyped-call]


def _build_with_seed(
    recipe: Recipe, class_count: int, seed: int, mode: AbstractContextManager[object] | None = None
) -> nn.Module:
    with torch.random.fork_rng(devices=[]), mode or nullcontext():
        torch.default_generator.manual_seed(seed)
        return build_network(recipe, class_count)


class _ShiftRandomValues(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Rolls each random tensor by one element, so that two builds differ even if the module sets its own seed."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ in RANDOM_OPERATORS:
            result.copy_(result.roll(1))
        return result
