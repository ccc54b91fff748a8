"""Measures each channel's range, and how strongly rounding errors in that channel affect the logits."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from qat.quantization.network import QuantizedNetwork
from qat.quantization.nodes import Node
from qat.quantization.quantizers import INT8_MAX, INT8_MIN


@dataclass(frozen=True)
class ChannelStatistics:
    """The statistics of one node's float output. Each tensor has one value for each channel."""

    minimum: Tensor
    maximum: Tensor
    variance: Tensor
    # The variance that independent noise of variance 1 in the channel adds to the logits, as a fraction of their
    # variance between images.
    sensitivity: Tensor

    def scale_channels(self, factors: Tensor) -> ChannelStatistics:
        """Return the statistics after each channel is multiplied by its positive factor, and its consumers divided."""
        return ChannelStatistics(
            self.minimum * factors, self.maximum * factors, self.variance * factors**2, self.sensitivity / factors**2
        )


def compute_rounding_variance(range_width: Tensor, level_count: int = INT8_MAX - INT8_MIN) -> Tensor:
    """Return the variance of the rounding error if `level_count` quantization intervals cover `range_width`."""
    return (range_width / level_count).square() / 12


def measure_channel_statistics(network: QuantizedNetwork, batches: Iterable[Tensor]) -> dict[Node, ChannelStatistics]:
    """Return the statistics of every node of `network` on the images in `batches`. Fake quantization must be off.

    The sensitivity is a first-order estimate. Each image's logits are projected onto one random vector, so that one
    backward pass gives the gradients for all nodes.
    """
    generator = torch.Generator().manual_seed(0)
    summaries: dict[Node, list[Tensor]] = {node: [] for node in network.nodes}
    all_logits = []
    for images in batches:
        outputs = [output for _, output in network.run_nodes(images.clone().requires_grad_())]
        logits = outputs[-1] - outputs[-1].mean(1, keepdim=True)
        projection = torch.randn(logits.shape, generator=generator).to(logits.device)
        gradients = torch.autograd.grad((logits * projection).sum(), outputs, materialize_grads=True)
        for node, output, gradient in zip(network.nodes, outputs, gradients, strict=True):
            summaries[node].append(_summarize_batch(output.detach(), gradient))
        all_logits.append(logits.detach())
    logits = torch.cat(all_logits)
    logit_energy = (logits - logits.mean(0)).square().sum().clamp(min=torch.finfo(logits.dtype).eps)
    statistics = {}
    for node, batch_summaries in summaries.items():
        minimum, maximum, mean, mean_square, squared_gradient = torch.stack(batch_summaries, 1)
        variance = (mean_square.mean(0) - mean.mean(0).square()).clamp(min=0)
        sensitivity = squared_gradient.sum(0) / logit_energy
        statistics[node] = ChannelStatistics(minimum.amin(0), maximum.amax(0), variance, sensitivity)
    return statistics


def _summarize_batch(output: Tensor, gradient: Tensor) -> Tensor:
    """Return each channel's minimum, maximum, mean, mean square and sum of squared gradients, as [5, channels]."""
    values, gradient = output.flatten(0, -2), gradient.flatten(0, -2)
    # Zero is represented exactly, so the zeros of a ReLU have no rounding error.
    squared_gradient = values.sign().mul_(gradient).square_().sum(0)
    return torch.stack([values.amin(0), values.amax(0), values.mean(0), values.square().mean(0), squared_gradient])
