"""Tests the fake quantization that the recipe setting `coarse_activations` enables."""

import torch

from qat.layers import BatchNorm
from qat.training.fixed_scale_fake_quant import apply_fixed_scale_fake_quant


def test_activations_are_rounded_only_in_training_and_outliers_are_penalized():
    network, x = torch.nn.Sequential(BatchNorm(2), torch.nn.SiLU()), torch.randn(8, 4, 4, 2)
    network[0].weight.data = torch.tensor([1.0, 30.0])
    float_output = network(x).detach()
    with apply_fixed_scale_fake_quant(network):
        training_output = network(x)
        evaluation_output = network.eval()(x)
    assert not torch.equal(evaluation_output * 16, (evaluation_output * 16).round())
    assert torch.equal(training_output * 16, (training_output * 16).round())
    assert (training_output - float_output).abs().max() < 1.1 / 16
    # With a zero loss, the only gradient is the penalty on the channel that exceeds the range.
    (0 * training_output).sum().backward()
    assert network[0].weight.grad.sign().tolist() == [0, 1]
    assert torch.equal(network.train()(x), float_output)
