"""Computes the diagnostics of the HTML report: embeddings, Grad-CAM and per-layer quantization error."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from firmware_gen.deployment import compute_activations
from firmware_gen.imaging.preprocessing import Pixels
from firmware_gen.model.model import Model
from firmware_gen.utils.arrays import Array
from qat.data.batches import normalize_pixels
from qat.layers import flatten_positions, get_classifier
from qat.quantization.equalization import EQUALIZATION_BASE
from qat.quantization.network import QuantizedNetwork
from qat.quantization.quantized_convolution import QuantConvNode
from qat.training.feature_maps import FeatureMapRecorder

EPSILON = 1e-12


class _ModuleCall(NamedTuple):
    module: nn.Module
    first_input: Tensor
    output: Tensor


@torch.no_grad()
def extract_features(network: nn.Module, images: Sequence[Pixels]) -> Array:
    """Return the classifier's input as [images, features], or the logits if the network has no classifier layer."""
    classifier = get_classifier(network)
    with _record_calls([] if classifier is None else [classifier]) as calls:
        logits = network(normalize_pixels(torch.from_numpy(np.stack(images))))
    return np.asarray(flatten_positions(calls[-1].module, calls[-1].first_input).mean(1) if calls else logits)


def compute_grad_cam(network: nn.Module, pixels: Pixels, class_index: int) -> Array:
    """Return the Grad-CAM heatmap (Selvaraju et al., 2017) of the last feature map, with values in 0..1."""
    image = _convert_to_batch(pixels).requires_grad_()
    recorder = FeatureMapRecorder(network)
    logits, recorded = recorder.record_feature_maps(network, image, network.modules())
    feature_maps = [feature_map for _, feature_map in recorded if feature_map.requires_grad]
    empty_heatmap = np.zeros(pixels.shape[:2], np.float32)
    if not logits.requires_grad:
        return empty_heatmap
    image_gradient, *gradients = torch.autograd.grad(
        logits[0, class_index] - logits.mean(), [image, *feature_maps], allow_unused=True
    )
    used_maps = [
        (feature_map, gradient)
        for feature_map, gradient in zip(feature_maps, gradients, strict=True)
        if gradient is not None
    ]
    activations, gradient = map(recorder.to_channels_last, used_maps[-1]) if used_maps else (image, image_gradient)
    if gradient is None:
        # The feature extractor runs under `torch.no_grad`.
        return empty_heatmap
    heatmap = (activations.detach() * gradient.mean((1, 2), keepdim=True)).sum(3)[0].relu()
    return np.asarray(heatmap / (heatmap.max() + EPSILON))


@torch.no_grad()
def compute_layer_sqnr(network: QuantizedNetwork, model: Model, images: Iterable[Pixels]) -> dict[str, float]:
    """Return the signal-to-quantization-noise ratio (SQNR) in dB of each convolution or linear layer, by name.

    The signal is the layer's output in the float network that `network` was built from. The noise is the integer
    `model`'s difference from that output.
    """
    layers = [node for node in network.nodes if isinstance(node, QuantConvNode)]
    output_pairs: dict[QuantConvNode, list[tuple[Array, Array]]] = defaultdict(list)
    for pixels in images:
        activations = compute_activations(model.graph, model.encode_pixels(pixels))
        tensors_by_name = {tensor.name: tensor for tensor in activations}
        with network.restore_float_network(), _record_calls(layers) as calls:
            network(_convert_to_batch(pixels))
        for node, _, float_output in calls:
            assert isinstance(node, QuantConvNode)
            # A layer that the export reshapes into a 4-D feature map has its output under the name "NAME/map".
            tensor = tensors_by_name.get(node.name) or tensors_by_name.get(f"{node.name}/map")
            # A model that was exported by another version of this package can have different layers.
            if tensor and tensor.size == float_output.numel():
                dequantized = (activations[tensor].astype(np.float32) - tensor.zero_point) * tensor.scale
                shape = (-1, node.shape[-1])
                output_pairs[node].append((float_output.numpy().reshape(shape), dequantized.reshape(shape)))
    return {
        node.name: _compute_sqnr(node, *map(np.concatenate, zip(*pairs, strict=True)))
        for node, pairs in output_pairs.items()
    }


def _compute_sqnr(node: QuantConvNode, float_output: Array, dequantized: Array) -> float:
    """Return the SQNR in dB between two outputs of `node`, both of shape [positions, channels]."""
    # The activation function after `node` saturates outside the quantizer's range, so differences there have no effect.
    quantizer = node.output_quantizer
    float_output, dequantized = (
        values.clip(quantizer.range_min, quantizer.range_max) for values in (float_output, dequantized)
    )
    if not node.is_quantized_by_consumer:
        # Undo cross-layer equalization, which may have multiplied each channel by a power of EQUALIZATION_BASE.
        rms_ratios = np.sqrt((np.square(dequantized).sum(0) + EPSILON) / (np.square(float_output).sum(0) + EPSILON))
        dequantized = dequantized / EQUALIZATION_BASE ** np.emath.logn(EQUALIZATION_BASE, rms_ratios.clip(1)).round()
    signal_energy, noise_energy = np.square(float_output).sum(), np.square(float_output - dequantized).sum()
    return float(10 * np.log10((signal_energy + EPSILON) / (noise_energy + EPSILON)))


@contextmanager
def _record_calls(modules: Iterable[nn.Module]) -> Iterator[list[_ModuleCall]]:
    """Yield a list that receives every forward call of `modules` until the context exits."""
    calls: list[_ModuleCall] = []

    def record_call(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls.append(_ModuleCall(module, inputs[0], output))

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(record_call))
        yield calls


def _convert_to_batch(pixels: Pixels) -> Tensor:
    return normalize_pixels(torch.tensor(pixels)[None])
