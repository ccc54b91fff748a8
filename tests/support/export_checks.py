"""Quantizes and exports a float network, and compares each stage with the previous one."""

from collections import Counter

import numpy as np
import pytest
import torch

from firmware_gen.imaging.input_spec import InputSpec
from firmware_gen.reference.interpreter import run_graph
from qat.distributed import DistributedContext
from qat.export.float_onnx import export_float_onnx
from qat.export.qdq_onnx import export_qdq_onnx
from qat.export.tflite import export_tflite_model
from qat.layers import update_bn_statistics
from qat.quantization.calibration import calibrate_network
from qat.quantization.network import QuantizedNetwork
from tests.support.layer_errors import assert_within_one_lsb, measure_brevitas_errors, measure_onnx_errors
from tests.support.oracle import run_onnx, run_tflm_reference

CPU_CONTEXT = DistributedContext(torch.device("cpu"))


def make_random_images(size, count=4):
    """Return seeded random images of shape [count, size, size, 3]. Each value is an int8 divided by 128."""
    return torch.randint(-128, 128, (count, size, size, 3), generator=torch.Generator().manual_seed(0)) / 128


def convert_to_pixels(images):
    """Return normalized `images` as a uint8 array."""
    return (128 * images + 128).byte().numpy()


@torch.no_grad()
def randomize_parameters(network, size):
    """Perturb the parameters that equal 0 or 1, and update the BatchNorm statistics, so no layer is an identity."""
    for parameter in network.parameters():
        parameter.add_(torch.randn_like(parameter) * ((parameter == 0) | (parameter == 1)), alpha=0.3)
    update_bn_statistics(network, make_random_images(size))
    return network.eval()


def quantize_network(network, size, bits=8):
    """Return the uncalibrated `QuantizedNetwork` of `network`, for square images of `size` pixels."""
    return QuantizedNetwork(network, InputSpec.square(size), bits)


def calibrate_on_images(quantized, images):
    calibrate_network(quantized, lambda: [images], CPU_CONTEXT)
    return quantized


def quantize_and_calibrate(network, images):
    return calibrate_on_images(quantize_network(network, images.shape[1]), images)


def export_model(quantized):
    """Return the .tflite `Model` of `quantized`, with the class indices as labels."""
    return export_tflite_model(quantized, list(map(str, range(quantized.nodes[-1].shape[1]))))


def assert_same_function(quantized, network, images):
    """Assert that `quantized`, without fake quantization, returns the logits of `network` up to a constant offset."""
    quantized.enable_fake_quant(False)
    with torch.no_grad():
        expected, actual = (x - x.mean(1, keepdim=True) for x in (network(images.clone()), quantized(images)))
    quantized.enable_fake_quant(True)
    assert (expected - actual).norm() < 1e-3 * expected.norm()


def assert_float_onnx_matches(network, size):
    image = make_random_images(size, count=1)
    logits = run_onnx(export_float_onnx(network, InputSpec.square(size)), image.numpy())
    assert logits == pytest.approx(network(image).detach(), abs=1e-4)


def export_and_verify(network, size):
    """Return the .tflite `Model` of `network`, after checking it against Brevitas, its QDQ ONNX export and TFLM."""
    images, quantized = make_random_images(size), quantize_network(network, size)
    assert_same_function(quantized, network, images)
    model = export_model(calibrate_on_images(quantized, images))
    model_input = (128 * images[:1]).numpy().astype(np.int8)
    assert [run_graph(model.graph, model_input)] == run_tflm_reference(model, [model_input])
    assert_within_one_lsb(measure_brevitas_errors(quantized, model, model_input), min_layer_count=2)
    assert_within_one_lsb(measure_onnx_errors(export_qdq_onnx(model.graph), model, model_input), min_layer_count=2)
    return model


def count_operators(model):
    return Counter(operator.kind for operator in model.graph.operators)
