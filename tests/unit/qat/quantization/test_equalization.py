import pytest
from torch import nn

from qat.quantization import calibration
from qat.quantization.equalization import equalize_channels
from tests.support.export_checks import CPU_CONTEXT, assert_same_function, make_random_images, quantize_network
from tests.support.operator_networks import SIZE, build_unbalanced_network, measure_quantization_error


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.ReLU6(), nn.LeakyReLU()], ids=str)
def test_equalization_preserves_function_and_halves_quantization_error(activation, monkeypatch):
    network, images = build_unbalanced_network(activation), make_random_images(SIZE)
    quantized = quantize_network(network, SIZE)
    quantized.enable_fake_quant(False)
    equalize_channels(quantized, [images], CPU_CONTEXT)
    assert_same_function(quantized, network, images)

    equalized_error = measure_quantization_error(network)
    monkeypatch.setattr(calibration, "equalize_channels", lambda *_arguments: None)
    assert equalized_error < measure_quantization_error(network) / 2
