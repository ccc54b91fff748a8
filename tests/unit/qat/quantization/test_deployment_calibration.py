"""Tests `calibrate_for_deployment` and each of its stages: noise equalization, channel splitting and reconstruction."""

import numpy as np
import pytest
import torch
from torch import nn

from firmware_gen.deployment import IntegerModelRunner
from qat.layers import InputAdapter
from qat.quantization import calibration, reconstruction
from qat.quantization.channel_splitting import split_imbalanced_layers
from qat.quantization.nodes import is_operator
from qat.quantization.quantized_convolution import QuantConvNode
from qat.quantization.sensitivity import measure_channel_statistics
from tests.support.export_checks import (
    assert_same_function,
    count_operators,
    export_model,
    make_random_images,
    quantize_and_calibrate,
    quantize_network,
)
from tests.support.layer_errors import assert_within_one_lsb, measure_brevitas_errors
from tests.support.oracle import run_tflm_reference

SIZE = 8
# Neighboring pixels are correlated, as in real images. Reconstruction depends on that.
_IMAGES = make_random_images(SIZE // 4, count=96).repeat_interleave(4, 1).repeat_interleave(4, 2)
CALIBRATION_IMAGES, HELD_OUT_IMAGES = _IMAGES.split(64)
# These are not in ascending order, so that a split must permute the channels.
IMBALANCED_SCALES = torch.tensor([20, 0.05, 1, 0.03, 15, 0.8, 0.04, 1.2])


def build_network(activation, scales, *extra_layers):
    """Return a network whose first layer multiplies each channel by its scale, and whose second divides it again."""
    torch.manual_seed(0)
    first, depthwise = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 3, stride=2, padding=1, groups=8)
    classifier = nn.Linear(8 * 16, 6, bias=False)
    with torch.no_grad():
        first.weight.mul_(scales.view(-1, 1, 1, 1))
        first.bias.mul_(scales)
        depthwise.bias.zero_()
        depthwise.weight.div_(scales.view(-1, 1, 1, 1))
    layers = (
        first,
        activation,
        depthwise,
        nn.ReLU(),
        *extra_layers,
        nn.Conv2d(8, 8, 1, bias=False),
        nn.LeakyReLU(),
        nn.Flatten(),
    )
    return InputAdapter(nn.Sequential(*layers, classifier), expects_channels_first=True, scaling=None).eval()


def calibrate(network, bits=8):
    quantized = quantize_network(network, SIZE, bits)
    calibration.calibrate_for_deployment(quantized, lambda indices: CALIBRATION_IMAGES[indices].split(24), 64)
    return quantized


@torch.no_grad()
def measure_error(quantized, network):
    """Return the RMS logit error on the held-out images, relative to the variation of the logits between images."""
    expected = network(HELD_OUT_IMAGES)
    return float((quantized(HELD_OUT_IMAGES) - expected).norm() / (expected - expected.mean(0)).norm())


@pytest.mark.parametrize("activation", [nn.Hardswish(), nn.SiLU(), nn.GELU()], ids=str)
def test_split_preserves_float_function_and_weight_count(activation):
    network = build_network(activation, IMBALANCED_SCALES)
    quantized = quantize_network(network, SIZE)
    parameter_count = sum(parameter.numel() for parameter in quantized.parameters())
    quantized.enable_fake_quant(False)
    statistics = measure_channel_statistics(quantized, [CALIBRATION_IMAGES])
    quantized.rewrite_graph(lambda graph: split_imbalanced_layers(graph, statistics))
    (concatenation,) = (node for node in quantized.nodes if is_operator(node, "CONCATENATION"))
    # The first branch has the three smallest channels.
    assert concatenation.inputs[0].shape[-1] == 3
    assert sum(parameter.numel() for parameter in quantized.parameters()) == parameter_count
    assert_same_function(quantized, network, HELD_OUT_IMAGES)


def test_split_network_is_accurate_and_bit_exact():
    network = build_network(nn.Hardswish(), IMBALANCED_SCALES)
    quantized = calibrate(network)
    assert measure_error(quantize_and_calibrate(network, CALIBRATION_IMAGES), network) > 0.3
    assert measure_error(quantized, network) < 0.1
    model, model_input = export_model(quantized), (128 * HELD_OUT_IMAGES[:1]).numpy().astype(np.int8)
    assert_within_one_lsb(measure_brevitas_errors(quantized, model, model_input), min_layer_count=8)
    native_output = IntegerModelRunner(model, input_count=1000).run(model_input)
    assert [native_output] == run_tflm_reference(model, [model_input])


def test_split_keeps_range_limit_of_next_activation():
    network = build_network(nn.Hardswish(), IMBALANCED_SCALES)
    network.network[2].weight.data *= 50
    network.network[3] = nn.Hardswish()
    quantizer = next(node for node in calibrate(network).nodes if is_operator(node, "CONCATENATION")).output_quantizer
    assert (-128 - quantizer.zero_point) * quantizer.host_scale == pytest.approx(-3, abs=quantizer.host_scale)


def test_balanced_network_gets_no_extra_operators():
    network = build_network(nn.Hardswish(), torch.ones(8))
    expected = count_operators(export_model(quantize_and_calibrate(network, CALIBRATION_IMAGES)))
    assert count_operators(export_model(calibrate(network))) == expected


class SuppressingGate(nn.Module):
    """A squeeze-and-excitation gate that is always zero for channel 0."""

    def __init__(self):
        super().__init__()
        self.expand = nn.Conv2d(8, 8, 1)
        self.expand.weight.data[:, 0] = 0
        self.expand.bias.data[0] = -100

    def forward(self, x):
        return x * nn.functional.hardsigmoid(self.expand(x.mean((2, 3), keepdim=True)))


def test_suppressed_channel_gives_up_its_range(monkeypatch):
    network = build_network(nn.Hardswish(), torch.ones(8), SuppressingGate())
    network.network[2].weight.data[0] *= 300
    error = measure_error(calibrate(network), network)
    monkeypatch.setattr(calibration, "minimize_rounding_noise", lambda *_arguments: None)
    assert error < measure_error(calibrate(network), network) / 3


def test_saturated_gate_input_is_not_clipped():
    network = build_network(nn.Hardswish(), torch.ones(8), SuppressingGate())
    quantized = quantize_and_calibrate(network, CALIBRATION_IMAGES)
    outputs = {node.name: output for node, output in quantized.run_nodes(HELD_OUT_IMAGES)}
    assert not outputs["4.hardsigmoid"][..., 0].any()


@pytest.mark.parametrize(
    "create_layers",
    [
        lambda: [nn.Conv2d(8, 8, (3, 1), padding=(2, 0), dilation=2), nn.ReLU()],
        lambda: [nn.Conv2d(8, 8, 3, padding=1, groups=2), nn.ReLU()],
        lambda: [nn.Conv2d(8, 16, 3, padding=1, groups=8), nn.ReLU(), nn.Conv2d(16, 8, 1), nn.ReLU()],
    ],
    ids=["dilated", "grouped", "depth_multiplier"],
)
def test_reconstruction_reduces_error_of_4_bit_weights(create_layers, monkeypatch):
    torch.manual_seed(0)
    network = build_network(nn.Hardswish(), torch.ones(8), *create_layers())
    error = measure_error(calibrate(network, bits=4), network)
    # Every layer then gets only the bias correction.
    monkeypatch.setattr(reconstruction, "MAX_FAN_IN", 0)
    assert error < 0.9 * measure_error(calibrate(network, bits=4), network)


def test_pruned_weights_stay_zero():
    network = build_network(nn.Hardswish(), torch.ones(8))
    network.network[0].weight.data[:, 1] = 0
    first_layer = next(node for node in calibrate(network, bits=4).nodes if isinstance(node, QuantConvNode))
    assert first_layer.quantize_weights().value.any((0, 2, 3)).tolist() == [True, False, True]


def test_reconstruction_uses_fewer_images_if_memory_is_limited(monkeypatch):
    quantized = quantize_network(build_network(nn.Hardswish(), torch.ones(8)), SIZE)
    # At the peak, the input and the output of the first activation are live, each twice in float32.
    monkeypatch.setattr(reconstruction, "MAX_ACTIVATION_BYTES", 20 * 2 * SIZE * SIZE * 8 * 8)
    assert len(reconstruction._take_within_memory_limit(quantized, CALIBRATION_IMAGES.split(8))) == 2
    assert len(reconstruction._take_within_memory_limit(quantized, CALIBRATION_IMAGES.split(32))) == 1
