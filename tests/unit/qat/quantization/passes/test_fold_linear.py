import pytest
import torch
from torch import nn

from qat.models import build_network
from qat.quantization.quantized_convolution import QuantConvNode
from qat.runs.recipe import Recipe
from tests.support.export_checks import assert_same_function, make_random_images, quantize_network, randomize_parameters
from tests.support.operator_networks import SIZE, apply_layers, build_operator_network


def get_convolutions(quantized):
    return {node.name: node for node in quantized.nodes if isinstance(node, QuantConvNode)}


def test_utvaa_attention_average_is_hoisted_and_projections_are_merged():
    """UtVAA is the default network. Its mean over tokens is moved before the key projection."""
    torch.manual_seed(0)
    network = randomize_parameters(build_network(Recipe(), 5), size=64)
    quantized = quantize_network(network, size=64)
    convolutions = get_convolutions(quantized)
    # Each of the five key projections runs on one averaged token for each of the four sequences.
    assert [node.shape[:3] for name, node in convolutions.items() if name.endswith(".key")] == [(1, 4, 1)] * 5
    # These linear layers are merged into adjacent layers.
    assert not {"affix6.project", "affix9.project", "block2.project.0"} & set(convolutions)
    assert_same_function(quantized, network, make_random_images(64))


@pytest.mark.parametrize(("hidden_channels", "expected_count"), [(16, 2), (2, 3)])
def test_convolutions_merge_only_if_weight_count_does_not_grow(hidden_channels, expected_count):
    """The first 1x1 convolution always merges into the stem convolution.

    The second merges only with 16 hidden channels. With 2, merging it would increase the weight count.
    """
    layers = nn.Conv2d(8, hidden_channels, 1), nn.Conv2d(hidden_channels, 8, 1), nn.ReLU()
    network = build_operator_network(apply_layers, *layers)
    quantized = quantize_network(network, SIZE)
    assert len(get_convolutions(quantized)) == expected_count
    assert_same_function(quantized, network, make_random_images(SIZE))


def test_folding_preserves_swift_lite_cvt_logits():
    torch.manual_seed(0)
    network, images = build_network(Recipe(model="swift-lite-cvt"), 5).eval(), torch.randn(2, 52, 52, 3)
    quantized = quantize_network(network, size=52)
    quantized.enable_fake_quant(False)
    assert torch.allclose(quantized(images), network(images), atol=2e-3)
