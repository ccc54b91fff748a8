"""Compares the model files of a real training run with its checkpoints."""

import json

import numpy as np
import pytest
import torch

from firmware_gen.datasets.manifest import read_manifest
from firmware_gen.model.model import Model
from qat.models import build_network
from qat.quantization.quantized_convolution import QuantConvNode
from qat.runs.recipe import Recipe
from qat.runs.weights import load_tensors
from tests.support.export_checks import quantize_network
from tests.support.layer_errors import assert_within_one_lsb, measure_brevitas_errors, measure_onnx_errors
from tests.support.oracle import run_onnx


@pytest.fixture(scope="module")
def float_network(trained_run):
    network = build_network(Recipe(), 10).eval()
    network.load_state_dict(load_tensors(trained_run / "float.safetensors")[0])
    return network


@pytest.fixture(scope="module")
def model(trained_run):
    return Model.load(trained_run / "model.tflite")


@pytest.fixture(scope="module")
def model_inputs(trained_run, model):
    records = read_manifest(trained_run / "split.json")[::150]
    return [model.encode_pixels(model.load_image(record.path)) for record in records]


@pytest.fixture(scope="module")
def traced_network(float_network):
    """The quantized network and a copy of its initial state. Tracing is slow, so all tests share one instance."""
    network = quantize_network(float_network, size=32)
    return network, {key: tensor.clone() for key, tensor in network.state_dict().items()}


@pytest.fixture
def quantized_network(trained_run, traced_network):
    """The quantized network with the weights and scales from the end of QAT."""
    network, _ = traced_network
    network.load_state_dict(load_tensors(trained_run / "quantized.safetensors")[0])
    network.enable_fake_quant(True)
    return network


def test_int8_model_is_as_accurate_as_float_and_agrees_with_brevitas(trained_run):
    metrics = json.loads((trained_run / "metrics.json").read_text())
    assert metrics["float_top1"] > 0.9
    assert metrics["int8_top1"] > metrics["float_top1"] - 0.02
    assert metrics["simulation_agreement"] >= 0.98


def test_batch_norm_folding_preserves_logits(float_network, traced_network, model_inputs):
    network, initial_state = traced_network
    network.load_state_dict(initial_state)
    network.enable_fake_quant(False)
    images = torch.tensor(np.concatenate(model_inputs)) / 128
    assert torch.allclose(network(images), float_network(images), atol=2e-3)


def test_tflite_has_only_integer_tensors_of_rank_four_or_less(model):
    tensors = model.graph.list_tensors()
    assert {tensor.dtype.name for tensor in tensors} == {"int8", "int32"}
    assert max(len(tensor.shape) for tensor in tensors) == 4


def test_tflite_stores_brevitas_qparams_and_integer_weights(quantized_network, model):
    tensors = {tensor.name: tensor for tensor in model.graph.list_tensors()}
    for node in quantized_network.nodes:
        if node.quantizer:
            tensor, proxy = tensors.get(node.name) or tensors[f"{node.name}/map"], node.quantizer.act_quant
            assert (tensor.scale, tensor.zero_point) == (proxy.scale().item(), proxy.zero_point().item())
        if isinstance(node, QuantConvNode):
            expected, stored = node.quantize_weights(), tensors[f"{node.name}/weights"]
            oihw_weights = np.moveaxis(stored.data, (stored.channel_axis, 3 - stored.channel_axis), (0, 1))
            assert np.array_equal(oihw_weights, expected.int())
            assert np.array_equal(stored.scales, expected.scale.detach().ravel())


def test_each_fake_quantized_node_is_within_one_lsb_of_integer_model(quantized_network, model, model_inputs):
    assert_within_one_lsb(measure_brevitas_errors(quantized_network, model, model_inputs[0]), min_layer_count=150)


def test_float_onnx_matches_float_network(trained_run, float_network, model_inputs):
    for model_input in model_inputs[:4]:
        image = model_input.astype(np.float32) / 128
        expected = float_network(torch.tensor(image)).detach()
        assert np.allclose(run_onnx(trained_run / "float.onnx", image), expected, atol=1e-3)


def test_each_int8_onnx_tensor_is_within_one_lsb_of_integer_model(trained_run, model, model_inputs):
    content = (trained_run / "int8.onnx").read_bytes()
    for model_input in model_inputs[:4]:
        assert_within_one_lsb(measure_onnx_errors(content, model, model_input), min_layer_count=150)
