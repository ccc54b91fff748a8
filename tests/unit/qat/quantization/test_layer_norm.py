"""The int8 export keeps a LayerNorm's epsilon if the epsilon is large, and drops it if it is small."""

import pytest
import torch
from torch import nn

from firmware_gen.utils.errors import InputError
from qat.layers import Conv
from qat.preflight.equivalence import require_equivalent_export
from tests.support.export_checks import count_operators, export_and_verify, make_random_images, quantize_and_calibrate

SIZE, WIDTH = 4, 16
KERAS_EPSILON, PYTORCH_EPSILON = 1e-3, 1e-5


def build_layer_norm_network(epsilon, input_scale):
    """Return a classifier in which `input_scale` multiplies the LayerNorm's input."""
    torch.manual_seed(0)
    stem = Conv(3, WIDTH, 1, bias=False)
    stem.weight.data *= input_scale
    return nn.Sequential(stem, nn.LayerNorm(WIDTH, epsilon), nn.Flatten(), nn.Linear(WIDTH * SIZE**2, 5)).eval()


@pytest.mark.parametrize("input_scale", [0.03, 0.1, 1, 30])
def test_large_epsilon_is_exported(input_scale):
    network, images = build_layer_norm_network(KERAS_EPSILON, input_scale), make_random_images(SIZE)
    export_and_verify(network, SIZE)
    expected = network(images)
    assert (quantize_and_calibrate(network, images)(images) - expected).norm() < 0.1 * expected.norm()


def test_small_epsilon_adds_no_operator():
    model = export_and_verify(build_layer_norm_network(PYTORCH_EPSILON, input_scale=1), SIZE)
    assert not count_operators(model).keys() & {"PADV2", "SLICE"}


def test_export_is_rejected_only_if_dropping_epsilon_exceeds_the_quantization_error():
    images = make_random_images(SIZE)
    require_equivalent_export(build_layer_norm_network(PYTORCH_EPSILON, input_scale=0.15), images, "network", 8)
    with pytest.raises(InputError, match=r"LayerNorm.*near its epsilon"):
        require_equivalent_export(build_layer_norm_network(PYTORCH_EPSILON, input_scale=0.01), images, "network", 8)
