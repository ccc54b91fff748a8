"""Post-training calibration of activation ranges, scales and biases."""

import pytest
import torch
from torch import nn

from firmware_gen.compiler.isa import INSTRUCTION_SETS
from firmware_gen.compiler.planning.plan import compile_model
from qat.models import build_network
from qat.runs.recipe import Recipe
from tests.support.export_checks import (
    calibrate_on_images,
    export_model,
    make_random_images,
    quantize_and_calibrate,
    quantize_network,
)
from tests.support.operator_networks import SIZE, build_operator_network


@pytest.mark.parametrize(("outlier_weight", "covers_outliers"), [(0.0, False), (1.0, True)])
def test_range_covers_outliers_only_if_logits_depend_on_them(outlier_weight, covers_outliers):
    network = nn.Sequential(nn.Linear(3, 2, bias=False), nn.Flatten(), nn.Linear(32, 2)).requires_grad_(False)
    # Channel 0 has the range [0, 1], and channel 1 has [0, 30].
    network[0].weight.copy_(torch.tensor([[1.0, 0, 0], [0, 30.0, 0]]))
    network[2].weight.copy_(torch.tensor([1.0, outlier_weight]).repeat(2, 16))
    quantized = quantize_and_calibrate(network, torch.rand(64, 4, 4, 3, generator=torch.Generator().manual_seed(0)))
    assert (255 * quantized.nodes[1].output_quantizer.scale > 29) == covers_outliers


def test_dead_relu_gets_scales_that_need_no_fallback_kernel():
    torch.manual_seed(0)
    network, images = build_network(Recipe(), 5).eval(), torch.randn(4, 32, 32, 3)
    nn.init.constant_(network.get_submodule("affix9.transformer.2.attention.value.0").bias, -50)
    layers = compile_model(export_model(quantize_and_calibrate(network, images)), INSTRUCTION_SETS["dsp"]).layers
    # A feature flag or the "add_rescaled" kernel would mean that a layer needs a slower, more general code path.
    assert not any(layer.feature_flags or layer.kernel == "add_rescaled" for layer in layers)


def test_bias_correction_removes_mean_error_of_weight_quantization():
    images = make_random_images(SIZE, count=16)
    quantized = quantize_network(build_operator_network(lambda _, x: x.sigmoid()), SIZE, bits=3)
    classifier = quantized.nodes[-1]
    float_weight, float_bias = classifier.layer.weight.detach().clone(), classifier.layer.bias.detach().clone()
    calibrate_on_images(quantized, images).enable_fake_quant(False)
    features = dict(quantized.run_nodes(images))[classifier.inputs[0]]
    expected = classifier.params.apply(features, float_weight, float_bias)

    def measure_mean_error(bias):
        return (classifier.params.apply(features, classifier.quantize_weights().value, bias) - expected).mean(0).norm()

    assert measure_mean_error(classifier.layer.bias) < measure_mean_error(float_bias) / 100
