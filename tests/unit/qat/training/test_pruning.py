"""Structured channel pruning."""

import torch
from torch import nn

from firmware_gen.imaging.input_spec import InputSpec
from qat.models import build_network
from qat.models.adaptation import adapt_network
from qat.quantization.network import QuantizedNetwork
from qat.runs.recipe import Recipe
from qat.training.pruning import find_prunable_layers, mask_pruned_gradients, prune_channels
from tests.support.export_checks import assert_same_function, make_random_images, randomize_parameters
from tests.support.host_sync import forbid_host_synchronization


def count_parameters(network):
    return sum(parameter.numel() for parameter in network.parameters())


def test_export_omits_pruned_channels():
    torch.manual_seed(0)
    input_spec = InputSpec.square(32)
    network, images = randomize_parameters(build_network(Recipe(), 5), 32), make_random_images(32)
    original_count = count_parameters(network)
    prune_channels(network, find_prunable_layers(network, input_spec), 0.5, [images])
    quantized = QuantizedNetwork(network, input_spec, 8)
    assert 0.5 * original_count < count_parameters(quantized) < 0.65 * original_count
    assert_same_function(quantized, network, images)


@torch.no_grad()
def test_pruning_removes_linearly_dependent_channels():
    torch.manual_seed(0)
    input_spec, images = InputSpec.square(10), make_random_images(10)
    producer, consumer = nn.Conv2d(8, 32, 3), nn.Conv2d(32, 4, 3, padding=1)
    # With this seed, every channel of `producer` is active on some image. The loop below makes channel i + 16 equal
    # to twice channel i, so pruning must keep exactly one channel of each such pair.
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), producer, nn.ReLU(), consumer, nn.Flatten(), nn.Linear(256, 5)
    network = adapt_network(nn.Sequential(*layers), input_spec, None).eval()
    for parameter in (producer.weight, producer.bias):
        parameter[16:] = 2 * parameter[:16]
    expected_logits = network(images)
    prune_channels(network, find_prunable_layers(network, input_spec), 0.5, [images])
    assert (network(images) - expected_logits).norm() < 0.05 * expected_logits.norm()
    is_channel_used = consumer.weight.any((0, 2, 3))
    assert (is_channel_used[:16] ^ is_channel_used[16:]).all()


def test_gradients_of_pruned_channels_are_masked_without_host_synchronization():
    layer = nn.Conv2d(3, 4, 1)
    nn.init.ones_(layer.weight).detach()[:, 1] = 0
    with mask_pruned_gradients([[layer]]), forbid_host_synchronization():
        layer(torch.ones(1, 3, 1, 1)).sum().backward()
    assert layer.weight.grad.flatten(1).tolist() == [[1, 0, 1]] * 4
