"""Post-training quantization: sets every scale and zero point from a sample of images.

`calibrate_network` averages all statistics over the distributed ranks, so every rank gets the same result.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from firmware_gen.deployment import has_exact_affine_form
from firmware_gen.tflite.graph import Operator
from qat.distributed import DistributedContext
from qat.quantization.channel_splitting import split_imbalanced_layers
from qat.quantization.equalization import equalize_channels
from qat.quantization.network import QuantizedNetwork
from qat.quantization.nodes import Node, OperatorNode
from qat.quantization.noise_equalization import minimize_rounding_noise
from qat.quantization.quantized_convolution import QuantConvNode
from qat.quantization.quantizers import INT8_MAX, INT8_MIN, ActivationQuantizer, compute_qparams
from qat.quantization.reconstruction import reconstruct_layers
from qat.quantization.sensitivity import measure_channel_statistics

# The candidate clipping thresholds, as multiples of a tensor's largest magnitude. That magnitude comes from the
# tensor's minimum and maximum in each batch, averaged over the batches.
CLIP_RATIOS = (1.3, 1.0, 0.77, 0.6, 0.46, 0.35, 0.27)
# Hard-swish and hard-sigmoid saturate abruptly at this magnitude. Smooth functions saturate gradually, and further out.
HARD_SATURATION_INPUT = 3.0
# The output scale of an ADD or SUB is repeatedly multiplied by this factor, until one multiply-add computes the
# operator bit-exactly. See `_adjust_scale_for_affine_add`.
ADD_SCALE_FACTOR = 1.0003
MAX_ADD_SCALE_ATTEMPTS = 8
# The number of images for each stage of `calibrate_for_deployment` that needs a backward pass.
MAX_STATISTICS_IMAGES = 80

# (minimum, maximum)
type Range = tuple[float, float]
# The tensors that each quantizer has received. A quantizer that is shared receives several in one forward pass.
type QuantizerInputs = dict[nn.Module, list[Tensor]]


def calibrate_network(
    network: QuantizedNetwork, batches: Callable[[], Iterable[Tensor]], context: DistributedContext
) -> None:
    """Equalize the channels of `network`, set its activation ranges and weight scales, and correct its biases.

    `batches` is called once for each pass over the data, and must yield the same normalized NHWC images each time.
    """
    network.enable_fake_quant(False)
    equalize_channels(network, batches(), context)
    _calibrate_scales(network, batches, context)
    _correct_biases(network, batches(), context)


def calibrate_for_deployment(
    network: QuantizedNetwork, read_batches: Callable[[range], Iterable[Tensor]], image_count: int
) -> None:
    """Calibrate `network`, on the CPU, for use without quantization-aware training.

    This is slower than `calibrate_network`, and may add operators to the graph. `read_batches` yields the normalized
    NHWC images with the given indices, which are below `image_count`.
    """
    context, indices = DistributedContext(torch.device("cpu")), range(image_count)
    # Rescaled channels fit the images that they were measured on too well, so the ranges come from other images.
    channel_indices, range_indices = indices[:MAX_STATISTICS_IMAGES], indices[-MAX_STATISTICS_IMAGES:]
    network.enable_fake_quant(False)
    equalize_channels(network, read_batches(channel_indices), context)
    statistics = measure_channel_statistics(network, read_batches(channel_indices))
    minimize_rounding_noise(network, statistics)
    network.rewrite_graph(lambda graph: split_imbalanced_layers(graph, statistics))
    _calibrate_scales(network, lambda: read_batches(range_indices), context)
    reconstruct_layers(network, read_batches(indices))


def _calibrate_scales(
    network: QuantizedNetwork, batches: Callable[[], Iterable[Tensor]], context: DistributedContext
) -> None:
    """Set the scales of the activations and the weights."""
    _calibrate_activation_ranges(network, batches, context)
    for node in network.nodes:
        if isinstance(node, QuantConvNode):
            node.calibrate_weights()
        if node.quantizer and not node.quantizer.is_fixed:
            # A layer whose output is always near zero gets a tiny scale, and its requantization would overflow.
            node.quantizer.clamp_min_scale(node.compute_min_scale())
            if isinstance(node, OperatorNode) and node.kind in ("ADD", "SUB"):
                _adjust_scale_for_affine_add(node)


def _calibrate_activation_ranges(
    network: QuantizedNetwork, batches: Callable[[], Iterable[Tensor]], context: DistributedContext
) -> None:
    """Give each activation quantizer the candidate range that changes the logits least.

    Outliers can be far larger than a tensor's typical values. Whether clipping them or using a coarser scale costs
    more accuracy depends on the rest of the network, so the error is measured at the logits.
    """
    quantizers = [quantizer for quantizer in network.get_quantizers() if not quantizer.is_fixed]
    with _record_quantizer_inputs(network, quantizers) as recorded:
        batch_ranges = torch.stack([_measure_ranges(network, images, recorded) for images in batches()])
        candidates = [
            _make_candidate_ranges(quantizer, minimum, maximum)
            for quantizer, (minimum, maximum) in zip(
                quantizers, context.all_reduce_mean(batch_ranges.mean(0)).tolist(), strict=True
            )
        ]
        generator = torch.Generator().manual_seed(context.rank)
        errors = [_estimate_logit_errors(network, images, recorded, candidates, generator) for images in batches()]
    best_indices = context.all_reduce_mean(torch.stack(errors).mean(0)).argmin(1)
    for quantizer, ranges, best_index in zip(quantizers, candidates, best_indices, strict=True):
        quantizer.set_range(*ranges[best_index])


@torch.no_grad()
def _correct_biases(network: QuantizedNetwork, batches: Iterable[Tensor], context: DistributedContext) -> None:
    """Subtract from each bias the mean output error that weight quantization causes (Nagel et al., 2019).

    The error is largest in layers with few weights per output channel.
    """
    convolutions = [node for node in network.nodes if isinstance(node, QuantConvNode)]
    channel_means: dict[Node, list[Tensor]] = {convolution.inputs[0]: [] for convolution in convolutions}
    network.enable_fake_quant(False)
    for images in batches:
        for node, output in network.run_nodes(images):
            if node in channel_means:
                channel_means[node].append(output.flatten(0, -2).mean(0))
    network.enable_fake_quant(True)
    for convolution in convolutions:
        input_mean = context.all_reduce_mean(torch.stack(channel_means[convolution.inputs[0]]).mean(0))
        weight_error = convolution.quantize_weights().value - convolution.layer.weight
        output_error = (weight_error * convolution.params.broadcast_to_weight(input_mean)).sum((1, 2, 3))
        convolution.layer.bias.sub_(output_error)


def _adjust_scale_for_affine_add(node: OperatorNode) -> None:
    """Increase the output scale of an ADD or SUB slightly, until the firmware can compute it with one multiply-add.

    TFLite Micro rounds three times in these operators. One multiply-add reproduces its results for most combinations
    of scales, but not for all.
    """
    for _ in range(MAX_ADD_SCALE_ATTEMPTS):
        inputs = [source.make_output_tensor() for source in node.inputs]
        if has_exact_affine_form(Operator(node.kind, inputs, [node.make_output_tensor()], node.options)):
            return
        node.output_quantizer.clamp_min_scale(ADD_SCALE_FACTOR * float(node.output_quantizer.scale))


@contextmanager
def _record_quantizer_inputs(
    network: QuantizedNetwork, quantizers: list[ActivationQuantizer]
) -> Iterator[QuantizerInputs]:
    """Disable fake quantization, and yield a dict that collects the inputs of `quantizers`."""
    recorded: QuantizerInputs = {quantizer: [] for quantizer in quantizers}
    hooks = [
        quantizer.register_forward_pre_hook(lambda module, inputs: recorded[module].append(inputs[0]))
        for quantizer in quantizers
    ]
    network.enable_fake_quant(False)
    try:
        yield recorded
    finally:
        network.enable_fake_quant(True)
        for hook in hooks:
            hook.remove()


def _pop_recorded_inputs(recorded: QuantizerInputs) -> list[list[Tensor]]:
    """Return the tensors of each quantizer, and clear `recorded` for the next batch."""
    inputs_by_quantizer = [list(tensors) for tensors in recorded.values()]
    for tensors in recorded.values():
        tensors.clear()
    return inputs_by_quantizer


@torch.no_grad()
def _measure_ranges(network: QuantizedNetwork, images: Tensor, recorded: QuantizerInputs) -> Tensor:
    """Return the minimum and maximum of each quantizer's inputs on `images`, with shape [quantizers, 2]."""
    network(images)
    ranges = []
    for tensors in _pop_recorded_inputs(recorded):
        bounds = torch.stack([bound for tensor in tensors for bound in tensor.aminmax()])
        ranges.append(torch.stack(bounds.aminmax()))
    return torch.stack(ranges)


def _make_candidate_ranges(quantizer: ActivationQuantizer, minimum: float, maximum: float) -> list[Range]:
    """Return a range for each of `CLIP_RATIOS`, for a tensor with the values `minimum` to `maximum`.

    A ratio above 1 scales both bounds. A ratio below 1 clamps both to `ratio` times the larger magnitude.
    """
    # Where the consumer saturates, its gradient is zero. The error estimate would take clipping those values for
    # harmless, although it moves them out of saturation. Such a bound is therefore never clipped.
    keeps_minimum = minimum < quantizer.range_min and quantizer.range_min >= -HARD_SATURATION_INPUT
    keeps_maximum = maximum > quantizer.range_max and quantizer.range_max <= HARD_SATURATION_INPUT
    minimum, maximum = max(minimum, quantizer.range_min), min(maximum, quantizer.range_max)
    absmax = max(-minimum, maximum)
    return [
        (
            minimum if keeps_minimum else max(minimum * max(ratio, 1), -ratio * absmax),
            maximum if keeps_maximum else min(maximum * max(ratio, 1), ratio * absmax),
        )
        for ratio in CLIP_RATIOS
    ]


def _estimate_logit_errors(
    network: QuantizedNetwork,
    images: Tensor,
    recorded: QuantizerInputs,
    candidates: list[list[Range]],
    generator: torch.Generator,
) -> Tensor:
    """Return the mean squared logit error of each candidate range, with shape [quantizers, candidates].

    The estimate is first-order. Each image's logits are projected onto one random vector, so that one backward pass
    gives the gradients for all quantizers.
    """
    logits = network(images.clone().requires_grad_())
    inputs_by_quantizer = _pop_recorded_inputs(recorded)
    projection = torch.randn(logits.shape, generator=generator).to(logits.device)
    all_inputs = [tensor for tensors in inputs_by_quantizer for tensor in tensors]
    gradients = iter(torch.autograd.grad((logits * projection).sum(), all_inputs))
    errors = []
    for tensors, ranges in zip(inputs_by_quantizer, candidates, strict=True):
        pairs = [(tensor.detach().flatten(1), next(gradients).flatten(1)) for tensor in tensors]
        for candidate in ranges:
            changes = [_estimate_output_change(tensor, gradient, candidate) for tensor, gradient in pairs]
            errors.append(torch.stack(changes).sum(0).square().mean())
    return torch.stack(errors).view(len(inputs_by_quantizer), -1)


def _estimate_output_change(x: Tensor, gradient: Tensor, candidate: Range) -> Tensor:
    """Return, for each image, the dot product of `gradient` with the error of quantizing `x` to `candidate`."""
    scale, zero_point = compute_qparams(*candidate)
    quantized = x.div(scale).round_().clamp_(INT8_MIN - zero_point, INT8_MAX - zero_point).mul_(scale)
    return quantized.sub_(x).mul_(gradient).sum(1)
