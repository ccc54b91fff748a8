"""Refines cross-layer equalization: selects the per-channel factors that minimize the estimated noise in the logits.

`equalization` never scales a channel down, and treats all channels alike. Here a channel that hardly affects the
logits, such as one that a squeeze-and-excitation gate always suppresses, gives up its precision to the others.
"""

import math

import torch
from torch import Tensor

from firmware_gen.tflite import graph
from qat.quantization.channel_groups import ChannelGroup
from qat.quantization.equalization import EQUALIZATION_BASE, find_scalable_groups, scale_channels
from qat.quantization.network import QuantizedNetwork
from qat.quantization.nodes import Node
from qat.quantization.quantized_convolution import QuantConvNode
from qat.quantization.sensitivity import ChannelStatistics, compute_rounding_variance

# The bound on each factor and on its reciprocal. A channel can be more active on other images than on the calibration
# images, and a large factor would then clip it.
MAX_FACTOR = 8
# The optimizer works on the natural logarithms of the factors.
STEP_COUNT, LEARNING_RATE = 40, 0.25
# A group is rescaled only if its estimated noise is at least MIN_NOISE of the variance of the logits, and rescaling
# multiplies it by less than MAX_NOISE_RATIO.
MIN_NOISE, MAX_NOISE_RATIO = 2e-4, 0.7


def minimize_rounding_noise(network: QuantizedNetwork, statistics: dict[Node, ChannelStatistics]) -> None:
    """Rescale the channels of `network` in place, preserving its float function, and update `statistics` to match."""
    for group in find_scalable_groups(network):
        # The upper bound of a fused ReLU6 does not scale with the channel.
        if any(isinstance(node, QuantConvNode) and node.params.activation == graph.RELU6 for node in group.members):
            continue
        original_noise = _estimate_noise(group, statistics, torch.ones_like(statistics[group.members[0]].maximum))
        if original_noise < MIN_NOISE:
            continue
        factors = _optimize_factors(group, statistics)
        if _estimate_noise(group, statistics, factors) < MAX_NOISE_RATIO * original_noise:
            scale_channels(group, factors)
            statistics.update({node: statistics[node].scale_channels(factors) for node in group.members})


def _optimize_factors(group: ChannelGroup, statistics: dict[Node, ChannelStatistics]) -> Tensor:
    """Return the best factors for `group`, as non-negative integer powers of EQUALIZATION_BASE.

    The logarithm of the noise is convex in the logarithms of the factors, so it has no other local minimum.
    """
    log_factors = torch.zeros_like(statistics[group.members[0]].maximum, requires_grad=True)
    optimizer = torch.optim.Adam([log_factors])
    for step in range(STEP_COUNT):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / STEP_COUNT)
        optimizer.zero_grad()
        noise = _estimate_noise(group, statistics, log_factors.exp())
        (noise + torch.finfo(noise.dtype).tiny).log().backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        log_factors.data.clamp_(-math.log(MAX_FACTOR), math.log(MAX_FACTOR))
    exponents = (log_factors.detach().nan_to_num() / math.log(EQUALIZATION_BASE)).round()
    factors: Tensor = EQUALIZATION_BASE ** (exponents - exponents.min())
    return factors


def _estimate_noise(group: ChannelGroup, statistics: dict[Node, ChannelStatistics], factors: Tensor) -> Tensor:
    """Return the relative logit variance from rounding the activations of `group` and the weights of its consumers."""
    noise = factors.sum() * 0
    for node in group.members:
        if node.quantizer:
            scaled = statistics[node].scale_channels(factors)
            range_width = _compute_soft_maximum(scaled.maximum.relu()) + _compute_soft_maximum((-scaled.minimum).relu())
            noise = noise + compute_rounding_variance(range_width) * scaled.sensitivity.sum()
    for consumer in group.consumers:
        # A depthwise consumer has a separate weight scale for each input channel, so the factors do not affect it.
        if isinstance(consumer, QuantConvNode) and consumer.params.groups == 1:
            weight = consumer.layer.weight.detach()
            weight_absmax = (weight.abs().amax((2, 3)) / factors).amax(1)
            weight_variance = compute_rounding_variance(weight_absmax, consumer.max_weight_level)
            input_energy = (statistics[consumer.inputs[0]].variance * factors**2).sum() * weight[0, 0].numel()
            noise = noise + input_energy * (weight_variance * statistics[consumer].sensitivity).sum()
    return noise


def _compute_soft_maximum(values: Tensor) -> Tensor:
    """Return a high-order norm of the non-negative `values`. Unlike the maximum, it has a gradient for each of them."""
    scale = values.detach().max().clamp(min=torch.finfo(values.dtype).eps)
    norm: Tensor = torch.linalg.vector_norm(values / scale, ord=12)
    return norm * scale
