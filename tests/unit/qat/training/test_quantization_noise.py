"""BatchNorm weight clamping and quantization noise, which prepare a float network for int8."""

import copy

import torch
from torch import nn

from firmware_gen.imaging.input_spec import InputSpec
from qat.layers import update_bn_statistics
from qat.training.quantization_noise import clamp_batch_norm_weights, inject_quantization_noise
from tests.support.export_checks import make_random_images
from tests.support.operator_networks import SIZE, build_unbalanced_network, measure_quantization_error


def test_clamping_halves_quantization_error_of_unbalanced_hard_swish_channels():
    network = build_unbalanced_network(nn.Hardswish())
    clamped = copy.deepcopy(network)
    clamp_batch_norm_weights(clamped, InputSpec.square(SIZE))
    update_bn_statistics(clamped, make_random_images(SIZE))
    assert measure_quantization_error(clamped) < measure_quantization_error(network) / 2


def test_noise_is_below_one_lsb_and_applies_only_in_training():
    network, images = build_unbalanced_network(nn.Hardswish()), make_random_images(SIZE)
    norm, x = network.network.layers[3], torch.randn(4, 8, 5, 5)
    clean_logits, clean_output = network(images), copy.deepcopy(norm).train()(x)
    with inject_quantization_noise(network):
        assert torch.equal(network(images), clean_logits)
        noise = norm.train()(x) - clean_output
    assert 0 < noise.abs().max() < (clean_output.max() - clean_output.min()) / 255
