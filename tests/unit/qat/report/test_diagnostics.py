"""Tests the per-layer quantization error of the report."""

import torch

from qat.export.tflite import export_tflite_model
from qat.models import build_network
from qat.quantization.network import QuantizedNetwork
from qat.report.diagnostics import compute_layer_sqnr
from qat.runs.recipe import Recipe
from tests.support.export_checks import make_random_images, quantize_and_calibrate
from tests.support.training import TINY_MODEL


def test_sqnr_from_a_trained_network_equals_that_from_a_new_trace():
    torch.manual_seed(0)
    recipe = Recipe(model=TINY_MODEL, size=16)
    float_network = build_network(recipe, 3).eval()
    trained_network = quantize_and_calibrate(float_network, make_random_images(recipe.size))
    for parameter in trained_network.parameters():
        parameter.detach().add_(0.02 * torch.randn_like(parameter))
    model = export_tflite_model(trained_network, list("abc"))
    images = torch.randint(256, (2, *recipe.input_spec.shape), dtype=torch.uint8).numpy()

    expected_sqnr = compute_layer_sqnr(QuantizedNetwork(float_network, recipe.input_spec, bits=8), model, images)
    assert expected_sqnr
    assert compute_layer_sqnr(trained_network, model, images) == expected_sqnr
    assert export_tflite_model(trained_network, list("abc")).content == model.content
