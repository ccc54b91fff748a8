"""Structured pruning of the channels between a float network's layers, with least-squares reconstruction.

A pruned channel stays in the float network, but its weights in every consumer layer are zero. The export removes
the channel.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from firmware_gen.imaging.input_spec import InputSpec
from qat.layers import WEIGHT_LAYERS, flatten_positions
from qat.quantization.convolution import ConvNode
from qat.quantization.network import build_node_graph
from qat.quantization.nodes import is_operator
from qat.quantization.passes.dead_channels import find_prunable_groups

# The firmware's inference kernels are fastest when the channel count is a multiple of this.
CHANNEL_ALIGNMENT = 4
MIN_CHANNEL_COUNT = 16
# The ridge regularization, relative to the mean variance of the channels.
RIDGE_FRACTION = 0.01

WeightLayer = nn.Linear | nn.Conv2d
# The layers that consume one set of channels, and that therefore must be pruned together.
ConsumerGroup = list[WeightLayer]


def find_prunable_layers(network: nn.Module, input_spec: InputSpec) -> list[ConsumerGroup]:
    """Return the consumers of each prunable tensor. Residual sums and tensors with few channels are not pruned."""
    graph = build_node_graph(network, input_spec)
    layer_by_path = dict(network.named_modules())
    call_counts = Counter(node.module_path for node in graph.nodes if isinstance(node, ConvNode))
    consumer_groups = []
    for channel_group in find_prunable_groups(graph):
        channel_count = channel_group.members[0].shape[-1]
        paths = [node.module_path for node in channel_group.consumers if isinstance(node, ConvNode)]
        consumers = [
            layer
            for path in paths
            if call_counts[path] == 1 and isinstance(layer := layer_by_path.get(path), WEIGHT_LAYERS)
        ]
        is_residual = any(is_operator(member, "ADD", "SUB") for member in channel_group.members)
        # A reparametrized weight is recomputed in every forward pass, which would discard the pruned values.
        is_writable = all(isinstance(layer.weight, nn.Parameter) for layer in consumers)
        if not is_residual and is_writable and channel_count > MIN_CHANNEL_COUNT and len(consumers) == len(paths):
            consumer_groups.append(consumers)
    return consumer_groups


@torch.no_grad()
def prune_channels(
    network: nn.Module, groups: list[ConsumerGroup], keep_fraction: float, batches: Iterable[Tensor]
) -> None:
    """Keep `keep_fraction` of each group's input channels, and zero the weights of the others.

    The removed channels are those that the remaining ones reconstruct best on the images in `batches`.
    """
    moments_by_layer = {layer: _InputMoments() for group in groups for layer in group}
    with ExitStack() as hooks:
        for layer, moments in moments_by_layer.items():
            hooks.enter_context(layer.register_forward_pre_hook(moments.accumulate_inputs))
        for images in batches:
            network.eval()(images)
    for group in groups:
        channel_count = group[0].weight.shape[1]
        aligned_count = CHANNEL_ALIGNMENT * round(keep_fraction * channel_count / CHANNEL_ALIGNMENT)
        kept_count = min(channel_count, max(MIN_CHANNEL_COUNT, aligned_count))
        _remove_channels([_LayerPruner(layer, moments_by_layer[layer]) for layer in group], channel_count - kept_count)


@contextmanager
def mask_pruned_gradients(groups: list[ConsumerGroup]) -> Iterator[None]:
    """Zero the gradients of pruned weights, so that every optimizer leaves those weights at zero."""
    with ExitStack() as hooks:
        for layer in (layer for group in groups for layer in group if layer.weight.requires_grad):
            hooks.enter_context(layer.weight.register_hook(partial(_mask_gradient, layer)))  # type: ignore[no-untyped-call]
        yield


@dataclass
class _InputMoments:
    """The first and second moments of a layer's input channels."""

    position_count: int = 0
    channel_sums: Tensor | int = 0
    gram_matrix: Tensor | int = 0

    def accumulate_inputs(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        x = flatten_positions(layer, inputs[0]).flatten(0, 1).cpu().double()
        self.position_count += len(x)
        self.channel_sums = self.channel_sums + x.sum(0)
        self.gram_matrix = self.gram_matrix + x.T @ x

    @property
    def mean(self) -> Tensor:
        return torch.as_tensor(self.channel_sums) / self.position_count

    @property
    def covariance(self) -> Tensor:
        return self.gram_matrix / self.position_count - self.mean.outer(self.mean)


class _LayerPruner:
    """Removes a layer's input channels one at a time, and refits the remaining weights by least squares."""

    def __init__(self, layer: WeightLayer, moments: _InputMoments) -> None:
        self.layer, self.input_mean, covariance = layer, moments.mean, moments.covariance
        # [output channels * kernel positions, input channels]
        self.weights = layer.weight.movedim(1, -1).flatten(0, -2).cpu().double()
        ridge = RIDGE_FRACTION * covariance.diag().mean() + 1e-12
        self.inverse_covariance = torch.linalg.inv(covariance + ridge * torch.eye(len(covariance)))
        self.output_variance = (self.weights @ covariance * self.weights).sum() + 1e-12

    def compute_saliencies(self) -> Tensor:
        """Return, for each input channel, the fraction of the output variance that its removal would lose."""
        saliencies: Tensor = self.weights.square().sum(0) / (self.inverse_covariance.diag() * self.output_variance)
        return saliencies

    def remove_channel(self, channel: int) -> None:
        coefficients = self.inverse_covariance[channel] / self.inverse_covariance[channel, channel]
        self.weights -= self.weights[:, channel].outer(coefficients)
        self.inverse_covariance -= self.inverse_covariance[:, channel].outer(coefficients)

    def write_weights(self, is_removed: Tensor) -> None:
        """Copy the refitted weights into the layer, and correct its bias so that the output mean is unchanged."""
        weight = self.layer.weight.movedim(1, -1)
        pruned_weight = self.weights.masked_fill(is_removed, 0).view(weight.shape)
        if self.layer.bias is not None:
            mean_error = (weight.cpu() - pruned_weight) @ self.input_mean
            self.layer.bias += mean_error.reshape(len(weight), -1).sum(1).to(weight)
        weight.copy_(pruned_weight)


def _remove_channels(pruners: list[_LayerPruner], removal_count: int) -> None:
    is_removed = torch.zeros_like(pruners[0].input_mean, dtype=torch.bool)
    for _ in range(removal_count):
        saliencies = torch.stack([pruner.compute_saliencies() for pruner in pruners]).sum(0)
        channel = int(saliencies.masked_fill(is_removed, torch.inf).argmin())
        is_removed[channel] = True
        for pruner in pruners:
            pruner.remove_channel(channel)
    for pruner in pruners:
        pruner.write_weights(is_removed)


def _mask_gradient(layer: WeightLayer, gradient: Tensor) -> Tensor:
    is_used = layer.weight.detach().any([0, *range(2, gradient.ndim)], keepdim=True)
    # A channel whose weights are all zero counts as pruned. The exception is an all-zero layer, such as a new
    # classifier, which is not masked.
    return gradient * (is_used | ~is_used.any())
