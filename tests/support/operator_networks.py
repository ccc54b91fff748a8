"""Builds a minimal NCHW classifier around the PyTorch operators under test."""

import torch
from torch import nn

from firmware_gen.imaging.input_spec import InputSpec
from qat.layers import update_bn_statistics
from qat.models.adaptation import adapt_network
from tests.support.export_checks import make_random_images, quantize_and_calibrate, randomize_parameters

SIZE = 10


class OperatorNetwork(nn.Module):
    """A convolution to [batch, 8, SIZE, SIZE], then `body(self, x)`, then a linear layer on the flattened result.

    `body` can use `layers`, `channel_scales` and `position_embedding`.
    """

    def __init__(self, body, *layers):
        super().__init__()
        self.stem, self.layers, self.body = nn.Conv2d(3, 8, 3, padding=1), nn.ModuleList(layers), body
        self.channel_scales = nn.Parameter(torch.randn(8, 1, 1))
        self.position_embedding = nn.Parameter(torch.randn(1, 8, SIZE, SIZE))
        self.head = nn.Linear(body(self, torch.zeros(2, 8, SIZE, SIZE))[0].numel(), 5)

    def forward(self, images):
        return self.head(self.body(self, self.stem(images)).flatten(1))


def build_operator_network(body, *layers):
    """Return a seeded `OperatorNetwork` in evaluation mode, wrapped so that it takes NHWC images."""
    torch.manual_seed(0)
    return randomize_parameters(adapt_network(OperatorNetwork(body, *layers), InputSpec.square(SIZE), None), SIZE)


def apply_layers(network, x):
    """A `body` that applies the network's `layers` in order."""
    return nn.Sequential(*network.layers)(x)


def build_unbalanced_network(activation):
    """Return a network in which the channel ranges at `activation` differ by a factor of up to 100.

    The depthwise convolution after `activation` divides each channel by that channel's scale, so channels with a small
    range affect the logits as much as the others.
    """
    norm, depthwise = nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3, groups=8)
    network = build_operator_network(apply_layers, norm, activation, depthwise, nn.BatchNorm2d(8), nn.ReLU())
    channel_scales = torch.logspace(-2, 0, 8)
    with torch.no_grad():
        norm.weight.copy_(channel_scales)
        norm.bias.zero_()
        depthwise.weight.div_(channel_scales.view(-1, 1, 1, 1))
    update_bn_statistics(network, make_random_images(SIZE))
    return network.eval()


def measure_quantization_error(network):
    """Return the relative error of the logits after post-training quantization."""
    images = make_random_images(SIZE, count=32)
    quantized = quantize_and_calibrate(network.eval(), images)
    with torch.no_grad():
        return float((quantized(images) - network(images)).norm() / network(images).norm())
