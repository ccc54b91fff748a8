"""Finds and resizes the classifier of an imported network.

The classifier is the linear layer that produces the logits. A per-class tensor is a parameter or buffer with one entry
for each class. Both are found by inspecting the gradients of the logits.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from qat.layers import (
    BATCH_NORM_LAYERS,
    IMPORTED_CLASSIFIER_BIAS,
    LINEAR_LAYERS,
    BatchNorm,
    Conv,
    InputAdapter,
    reset_class_layer,
)
from qat.models.probing import enable_parameter_gradients, probe_mode
from qat.models.reparametrization import remove_reparametrization


def trace_classifier(network: InputAdapter, image: Tensor) -> tuple[str | None, dict[str, int]]:
    """Return the classifier's name, and the class axis of each per-class tensor by its key in the state dict.

    The output of every linear layer is detached, so the logits' gradient reaches only the last linear layers and the
    operators after them. A tensor is per-class if the gradient of logit `i` is nonzero only at index `i` of one axis.
    """
    calls: list[tuple[nn.Module, Tensor]] = []

    def record_output(layer: nn.Module, _inputs: object, output: Tensor) -> Tensor:
        if isinstance(layer, LINEAR_LAYERS) or not output.requires_grad:
            output = output.detach().requires_grad_()
        calls.append((layer, output))
        return output.clone()

    layer_names: dict[nn.Module, str] = {
        layer: name for name, layer in network.named_modules() if isinstance(layer, LINEAR_LAYERS + BATCH_NORM_LAYERS)
    }
    with probe_mode(network), enable_parameter_gradients(network) as parameters, ExitStack() as hooks:
        for layer in layer_names:
            hooks.enter_context(layer.register_forward_hook(record_output))
        logits = network(image)[0]
        tensors = [output for _, output in calls] + list(parameters.values())
        if not (logits.requires_grad and tensors):
            return None, {}
        first_gradients, last_gradients = (
            torch.autograd.grad(logits[index], tensors, retain_graph=True, allow_unused=True) for index in (0, -1)
        )
    gradients, class_count = list(zip(first_gradients, last_gradients, strict=True)), len(logits)
    class_layers = [
        layer
        for (layer, _), pair in zip(calls, gradients, strict=False)
        if _is_class_axis(pair, _get_channel_axis(layer), class_count)
    ]
    class_axes = {
        name: axis
        for (name, parameter), pair in zip(parameters.items(), gradients[len(calls) :], strict=True)
        for axis in reversed(range(parameter.ndim))
        if _is_class_axis(pair, axis, class_count)
    }
    if not (class_layers or class_axes):
        # An operation after the classifier mixes the classes, for example the softmax of an ensemble member.
        class_layers = [
            layer
            for (layer, output), (gradient, _) in zip(calls, gradients, strict=False)
            if gradient is not None and output.shape[_get_channel_axis(layer)] == class_count
        ]
    for layer in class_layers:
        for name, tensor in layer.state_dict(prefix=f"{layer_names[layer]}.").items():
            # Spectral normalization's `_v` vector has one entry per input feature, so its length can match by chance.
            if tensor.shape[:1] == (class_count,) and not (tensor.ndim == 1 and name.endswith("_v")):
                class_axes[name] = 0
    classifiers = [layer_names[layer] for layer in class_layers if isinstance(layer, LINEAR_LAYERS)]
    return (classifiers[-1] if classifiers else None), class_axes


def _get_channel_axis(layer: nn.Module) -> int:
    return -1 if isinstance(layer, nn.Linear | Conv | BatchNorm) else 1


def _is_class_axis(gradients: Sequence[Tensor | None], axis: int, class_count: int) -> bool:
    """Return whether `axis` indexes the classes, given the `gradients` of the first and the last logit."""
    first, last = gradients
    if first is None or last is None or first.shape[axis] != class_count:
        return False
    return not (first.movedim(axis, 0)[1:].any() or last.movedim(axis, 0)[:-1].any())


def prepend_zero_class(network: InputAdapter, image: Tensor) -> None:
    """Turn a single logit `z` into the two logits `[0, z]`, whose softmax is `[1 - sigmoid(z), sigmoid(z)]`."""
    classifier_name, _ = trace_classifier(network, image)
    if classifier_name and not prune.is_pruned(classifier := network.get_submodule(classifier_name)):
        # Weight normalization would turn the new class's row of zeros into NaN.
        remove_reparametrization(classifier)
    _replace_class_tensors(network, image, lambda tensor, axis: torch.cat([torch.zeros_like(tensor), tensor], axis))


def replace_classifier(network: InputAdapter, image: Tensor, class_count: int) -> None:
    """Resize the classifier to `class_count` outputs with zero weights, and reset any BatchNorm after it."""

    def repeat_mean(tensor: Tensor, axis: int) -> Tensor:
        return tensor.mean(axis, keepdim=True).repeat_interleave(class_count, axis)

    for module in _replace_class_tensors(network, image, repeat_mean):
        reset_class_layer(module, IMPORTED_CLASSIFIER_BIAS)


def _replace_class_tensors(
    network: InputAdapter, image: Tensor, resize: Callable[[Tensor, int], Tensor]
) -> set[nn.Module]:
    """Replace each per-class tensor by `resize(tensor, class_axis)`, and return the modules that hold them."""
    modules = set()
    for key, axis in trace_classifier(network, image)[1].items():
        module_name, _, tensor_name = key.rpartition(".")
        modules.add(module := network.get_submodule(module_name))
        tensor = getattr(module, tensor_name)
        resized = resize(tensor.detach(), axis)
        is_parameter = isinstance(tensor, nn.Parameter)
        setattr(module, tensor_name, nn.Parameter(resized, tensor.requires_grad) if is_parameter else resized)
        for attribute in ("out_features", "out_channels", "num_features"):
            if isinstance(module, LINEAR_LAYERS + BATCH_NORM_LAYERS) and hasattr(module, attribute):
                setattr(module, attribute, resized.shape[axis])
    return modules
