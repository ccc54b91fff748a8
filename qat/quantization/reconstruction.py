"""Layer-wise reconstruction: rounds each layer's weights so that its output best matches the float network's.

The layers are visited in execution order, and each receives the output of the quantized layers before it, so it can
compensate for their errors. The rounding is that of GPTQ (Frantar et al., 2023). No gradient and no label is needed.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from firmware_gen.tflite import graph
from qat.quantization.convolution import ConvParams
from qat.quantization.network import QuantizedNetwork
from qat.quantization.nodes import Node
from qat.quantization.quantized_convolution import QuantConvNode

# The activations of all images are in memory at once. Images beyond this limit are not used.
MAX_ACTIVATION_BYTES = 2**29
# A layer's input patches are sampled: about this many values in total, and at least this many patches per weight of
# one output channel.
PATCH_VALUE_COUNT, MIN_PATCHES_PER_WEIGHT = 2**22, 16
# The time is cubic in the number of weights per output channel. A layer with more gets only a bias correction.
MAX_FAN_IN = 2304
# The regularization toward the float weights, relative to the variance of each input.
MIN_DAMPING = 0.01


@torch.no_grad()
def reconstruct_layers(network: QuantizedNetwork, batches: Iterable[Tensor]) -> None:
    """Round the weights and correct the biases of `network`. Its scales must be set, and its parameters be float."""
    images = _take_within_memory_limit(network, batches)
    generator = torch.Generator().manual_seed(0)
    float_outputs: dict[Node, list[Tensor]] = {}
    quantized_outputs: dict[Node, list[Tensor]] = {}
    for node in network.nodes:
        float_inputs, quantized_inputs = (
            [outputs[source] for source in node.inputs] or [images] for outputs in (float_outputs, quantized_outputs)
        )
        network.enable_fake_quant(False)
        float_outputs[node] = list(map(node, *float_inputs, strict=True))
        network.enable_fake_quant(True)
        if isinstance(node, QuantConvNode):
            _reconstruct_convolution(node, float_inputs[0], quantized_inputs[0], generator)
        quantized_outputs[node] = list(map(node, *quantized_inputs, strict=True))
        for source in set(node.inputs):
            if network.last_consumers[source] is node:
                del float_outputs[source], quantized_outputs[source]


def _take_within_memory_limit(network: QuantizedNetwork, batches: Iterable[Tensor]) -> list[Tensor]:
    """Return the first of `batches`, and as many more as MAX_ACTIVATION_BYTES allows."""
    live_count = peak_count = 0
    for node in network.nodes:
        live_count += math.prod(node.shape)
        peak_count = max(peak_count, live_count)
        live_count -= sum(
            math.prod(source.shape) for source in {*node.inputs} if network.last_consumers[source] is node
        )
    # Each value is stored twice, in float32.
    remaining_image_count = MAX_ACTIVATION_BYTES // (8 * peak_count)
    selected_batches: list[Tensor] = []
    for images in batches:
        remaining_image_count -= len(images)
        if selected_batches and remaining_image_count < 0:
            break
        selected_batches.append(images)
    return selected_batches


def _reconstruct_convolution(
    node: QuantConvNode, float_inputs: list[Tensor], quantized_inputs: list[Tensor], generator: torch.Generator
) -> None:
    params, weight = replace(node.params, activation=graph.NO_ACTIVATION), node.layer.weight
    float_mean = _compute_mean_output(params, float_inputs, weight)
    if weight[0].numel() <= MAX_FAN_IN:
        float_patches, patches = _sample_patches(node, float_inputs, quantized_inputs, generator)
        # [groups, output channels per group, fan-in]
        grouped_weight = weight.reshape(params.groups, -1, weight[0].numel())
        scales = node.quantize_weights().scale.reshape(params.groups, -1)
        covariance = patches.mT @ patches
        variances = covariance.diagonal(dim1=1, dim2=2)
        damping = MIN_DAMPING + patches.shape[2] / patches.shape[1]
        variances += damping * (variances + 0.1 * variances.mean(1, keepdim=True)) + 1e-12
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(covariance.double()))
        residuals = (float_patches - patches) @ grouped_weight.mT
        fitted_weight = grouped_weight + (inverse.float() @ (patches.mT @ residuals)).mT
        max_levels = (grouped_weight != 0) * float(node.max_weight_level)
        levels = _round_with_error_feedback(fitted_weight / scales[..., None], inverse, max_levels)
        weight.copy_((levels * scales[..., None]).reshape_as(weight))
    node.layer.bias.add_(float_mean - _compute_mean_output(params, quantized_inputs, node.quantize_weights().value))


def _compute_mean_output(params: ConvParams, inputs: list[Tensor], weight: Tensor) -> Tensor:
    """Return each channel's mean output without the bias. The convolution is linear, so one mean image suffices."""
    mean_input = torch.stack([batch.sum(0, keepdim=True) for batch in inputs]).sum(0) / sum(map(len, inputs))
    return params.apply(mean_input, weight, weight.new_zeros(len(weight))).flatten(0, -2).mean(0)


def _sample_patches(
    node: QuantConvNode, float_inputs: list[Tensor], quantized_inputs: list[Tensor], generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Return the same random input patches from both lists, centered, each as [groups, patches, fan-in]."""
    params, fan_in = node.params, node.layer.weight[0].numel()
    patch_count = max(PATCH_VALUE_COUNT // (params.groups * fan_in), MIN_PATCHES_PER_WEIGHT * fan_in)
    samples: list[list[Tensor]] = [[], []]
    for batch_pair in zip(float_inputs, quantized_inputs, strict=True):
        windows = [_view_windows(params, batch) for batch in batch_pair]
        positions_shape = windows[0].shape[:3]
        indices = torch.randperm(positions_shape.numel(), generator=generator)[: -(-patch_count // len(float_inputs))]
        positions = torch.unravel_index(indices.to(windows[0].device), positions_shape)
        for sample, batch_windows in zip(samples, windows, strict=True):
            sample.append(batch_windows[positions].reshape(-1, params.groups, fan_in).transpose(0, 1))
    float_patches, quantized_patches = (torch.cat(sample, 1) for sample in samples)
    return float_patches.sub_(float_patches.mean(1, True)), quantized_patches.sub_(quantized_patches.mean(1, True))


def _view_windows(params: ConvParams, x: Tensor) -> Tensor:
    """Return each output position's input, as [batch, height, width, channels, kernel height, kernel width]."""
    if params.is_pointwise:
        return x.reshape(-1, 1, 1, x.shape[-1], 1, 1)
    pad_height, pad_width = params.padding
    x = functional.pad(x, (0, 0, pad_width, pad_width, pad_height, pad_height))
    for axis, kernel_size, stride, dilation in zip(
        (1, 2), params.weight.shape[2:], params.stride, params.dilation, strict=True
    ):
        x = x.unfold(axis, (kernel_size - 1) * dilation + 1, stride)[..., ::dilation]
    return x


def _round_with_error_feedback(weight: Tensor, inverse_covariance: Tensor, max_levels: Tensor) -> Tensor:
    """Round `weight` one input at a time, and let the remaining inputs' weights compensate for each rounding error."""
    factor = torch.linalg.cholesky(inverse_covariance)
    factor = (factor / factor.diagonal(dim1=1, dim2=2)[:, None]).float().contiguous()
    # [groups, fan-in, output channels per group]
    weight, max_levels = weight.mT.contiguous(), max_levels.mT.contiguous()
    levels, errors = torch.empty_like(weight), torch.empty_like(weight)
    for index in range(weight.shape[1]):
        target = weight[:, index] - (factor[:, index, None, :index] @ errors[:, :index]).squeeze(1)
        levels[:, index] = target.round().clamp(-max_levels[:, index], max_levels[:, index])
        errors[:, index] = target - levels[:, index]
    return levels.mT
